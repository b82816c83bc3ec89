"""Cuts attention and its gradient into tiles, and lays out their scratch memory."""

import math
from collections.abc import Sequence
from dataclasses import astuple

from nkern.backends.cpu import attention, attention_gradient, tiles
from nkern.backends.cpu.launch import (
    Launch,
    batch_of,
    claims_of,
    grained,
    laid_out,
    operand_of,
    pieces_of,
    pitch_of,
    rounded,
    step_of,
    swapped,
)
from nkern.backends.cpu.target import Target
from nkern.infer.ir.steps import AttentionGradientStep, AttentionStep
from nkern.infer.ir.views import View

# The most queries in a block.
_QUERIES = 384
# The keys that attention takes at a time.
_KEYS = 256


def of_attention(kernel: AttentionStep, target: Target, threads: int) -> list[Launch]:
    """Return attention's launch."""
    q, k, v, scale, *mask, out = kernel.views
    views = [q, swapped(k), v, scale, *mask, out]
    code = attention.AttentionKernel(operand_of(q), operand_of(swapped(k)), operand_of(v), _mask_operand(mask))
    length, width = q.shape[-2:]
    keys, columns = v.shape[-2:]
    size = code.dtype.itemsize
    tile_width = tiles.tile_width(target, code.dtype)
    height = target.blocks.rows

    claims = _claims(q, v, target, threads)
    blocks = max(pieces_of(length, _QUERIES), pieces_of(claims, batch_of(views)))
    queries = step_of(length, blocks, height)

    q_pitch = pitch_of(width, size)
    k_pitch = rounded(width, 16) * tile_width * size
    v_pitch = _KEYS * tile_width * size
    scores_pitch = pitch_of(_KEYS, size)
    sums_pitch = pitch_of(rounded(columns, tile_width), size)
    k_panels, v_panels, scores, sums, states, total = laid_out(
        rounded(queries, 16) * q_pitch,
        _KEYS // tile_width * k_pitch,
        pieces_of(columns, tile_width) * v_pitch,
        height * scores_pitch,
        queries * sums_pitch,
        queries * attention.STATE,
    )
    layout = attention.Layout(
        width,
        keys,
        kernel.reach,
        key_step=_KEYS,
        thin=length <= height,
        strict=kernel.is_strict,
        q_pitch=q_pitch,
        k_panels=k_panels,
        k_pitch=k_pitch,
        v_panels=v_panels,
        v_pitch=v_pitch,
        scores=scores,
        scores_pitch=scores_pitch,
        sums=sums,
        sums_pitch=sums_pitch,
        states=states,
    )
    launch = Launch(code, views, (length, columns), (queries, columns), astuple(layout), total)
    return [grained(launch, claims)]


def of_attention_gradient(kernel: AttentionGradientStep, target: Target, threads: int) -> list[Launch]:
    """Return the launch of attention's gradient."""
    q, k, v, _, g, *mask = kernel.views[:-3]
    operands = (operand_of(q), operand_of(k), operand_of(v), operand_of(g))
    code = attention_gradient.GradientKernel(*operands, _mask_operand(mask))
    length, width = q.shape[-2:]
    keys, columns = v.shape[-2:]
    size = code.dtype.itemsize
    tile_width = tiles.tile_width(target, code.dtype)
    # A short block wastes less beside a causal diagonal, and a long one reads the keys' sums less often.
    queries = 48 if length <= 512 else 96
    # The keys' sums gain whole strips.
    padded_keys = keys + target.blocks.rows

    def rows_of(count: int, extent: int) -> tuple[int, int]:
        return pitch_of(rounded(extent, tile_width), size), count

    def panels_of(depth: int, extent: int) -> tuple[int, int]:
        return rounded(depth, 16) * tile_width * size, pieces_of(extent, tile_width)

    # The pitch of each area's rows or panels, and their number.
    by_name = {
        "q_rows": rows_of(queries, width),
        "g_rows": rows_of(queries, columns),
        "q": panels_of(queries, width),
        "g": panels_of(queries, columns),
        "k": panels_of(keys, width),
        "k_turned": panels_of(width, keys),
        "v_turned": panels_of(columns, keys),
        "weights": rows_of(queries, padded_keys),
        "slopes": rows_of(queries, padded_keys),
        "for_q": rows_of(queries, width),
        "for_k": rows_of(padded_keys, width),
        "for_v": rows_of(padded_keys, columns),
    }
    areas = [by_name[name] for name in attention_gradient.AREAS]
    *offsets, total = laid_out(queries * attention.STATE, *(pitch * count for pitch, count in areas))
    extra = astuple(attention_gradient.Layout(width, keys, kernel.reach, queries, states=0))
    for (pitch, _), offset in zip(areas, offsets, strict=True):
        extra += (pitch, offset)
    launch = Launch(code, kernel.views, (length, columns), (length, columns), extra, total)
    return [grained(launch, _claims(q, v, target, threads))]


def _mask_operand(mask: Sequence[View]) -> tiles.Operand | None:
    return operand_of(mask[0]) if mask else None


def _claims(q: View, v: View, target: Target, threads: int) -> int:
    *batch, length, width = q.shape
    keys, columns = v.shape[-2:]
    strips = math.prod(batch) * pieces_of(length, target.blocks.rows)
    return claims_of(strips * keys * (width + columns), threads)
