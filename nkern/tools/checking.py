"""Tries each layout rule that an op claims, piece by piece in one process, and its gradient by finite differences."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.api.custom import Op
from nkern.api.gradients import grad
from nkern.arrays import memory
from nkern.arrays.devices import HOST, DeviceArray, device_of, gpu, public
from nkern.arrays.transfers import copied, to_host
from nkern.backends.numpy.kernels import REDUCERS
from nkern.backends.routines.place import Place
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError, ArgumentTypeError, located
from nkern.infer.ir.graph import Graph
from nkern.infer.ir.inference import signature_under
from nkern.infer.ir.op import Factored, Rule, rules
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.calls import Call
from nkern.infer.primitives.halos import widened
from nkern.kernels import fuse
from nkern.runtime.tracing import plain_array

# A line, and a mesh, on which the rules meet in pairs.
MESHES: tuple[Any, ...] = ([0, 1, 2], [[0, 1], [2, 3]])

_ADVICE = (
    "If a position reads its neighbours, give that factor a halo. If it reads the whole axis, list the factor in "
    "whole=. If it depends on where it lies, take a parameter offset. If pieces do not combine, leave out reduction=."
)


def signatures(
    op: Factored, output: int, specs: Sequence[TensorSpec], rng: np.random.Generator, draws: int
) -> Iterator[tuple[tuple[Rule, ...], OpSignature]]:
    """Give each choice of a rule for each mesh axis, several times, with cuts that are uneven and may be empty."""
    for choice in itertools.product(rules(op.form(specs, output)), repeat=specs[0].placement.ndim):
        if len({rule.output.pending for rule in choice} - {None}) > 1:
            continue
        for _ in range(draws):
            upstream = [_cut(x.moved(sbp=[rule.inputs[at] for rule in choice]), rng) for at, x in enumerate(specs)]
            yield choice, signature_under(op.form(upstream, output), upstream, choice)


def _cut(spec: TensorSpec, rng: np.random.Generator) -> TensorSpec:
    cuts = [(0, *sorted(rng.integers(0, old[-1] + 1, len(old) - 2).tolist()), old[-1]) for old in spec.cuts]
    return replace(spec, cuts=tuple(cuts))


def wholes(spec: TensorSpec, shard_of: Callable[[int], Array]) -> list[Array]:
    """Return what each rank's shard makes up: one array for each copy that the layout keeps."""
    layers: dict[tuple[int, ...], dict[tuple[int, ...], Array]] = {}
    for rank in spec.placement.ranks:
        shard, place = shard_of(rank), spec.shard(rank)
        assert place is not None and shard.shape == place.shape
        position = list(zip(spec.sbp, spec.placement.coordinates(rank) or (), strict=True))
        copy, addend = (tuple(at for x, at in position if test(x)) for test in (lambda x: x is B, lambda x: x.pending))
        layers.setdefault(copy, {}).setdefault(addend, np.zeros(spec.shape, spec.storage_dtype))[place.slices] = shard
    reducer = REDUCERS[spec.pending or "sum"]
    return [reducer.reduce(np.stack([*x.values()]), 0, spec.storage_dtype) for x in layers.values()]


@located
def check_op(op: Op, /, *args: Any, tolerance: float | None = None, seed: int = 0, **kwargs: Any) -> None:
    """Raise an AssertionError unless an op gives the same results under every layout, and its gradient is right.

    Pass what the op takes, with NumPy's or CuPy's arrays as the operands, several times longer than any halo. It needs
    no MPI. A gradient is compared with finite differences, in float64 if the function takes that.

    Args:
        tolerance: the error that is allowed, as a share of the largest element. By default it suits the dtype.
        seed: chooses the cuts, and the directions of the differences.
    """
    if not isinstance(op, Op):
        raise ArgumentTypeError(f"{op!r:.60} is not an op.", "Pass what nk.op returns.")
    operands, numbers, static = op._separated(args, kwargs)
    if any(hasattr(x, "sbp") for x in operands):
        raise ArgumentTypeError("it takes arrays, not tensors.", "Pass x.numpy().")
    arrays, rng = list(map(plain_array, operands)), np.random.default_rng(seed)
    if not all(x.size for x in arrays):
        raise ArgumentError("an operand is empty, which would check nothing.")
    options = {**numbers, **{name: x for name, x, _ in static}}
    whole = fuse(lambda *xs: op(*xs, **options))
    expected = _listed(whole(*map(public, arrays)))
    device = gpu().name if DeviceArray in map(type, arrays) and not op._is_hosted else HOST
    for mesh in MESHES:
        placement, graph = Placement("cpu", mesh), Graph()
        inputs = [graph.input(TensorSpec.create(x.shape, x.dtype, placement, B), None) for x in arrays]
        op._added(*inputs, *numbers.values(), tuple(numbers), static)
        hosted = [*map(to_host, arrays), *map(np.asarray, numbers.values())]
        for value in graph.values:
            if not isinstance(value.op, Call):
                continue
            wanted = expected[value.output]
            draws = 8 // placement.ndim**2
            for choice, signature in signatures(value.op, value.output, value.signature.inputs, rng, draws):
                pieces = _Pieces(op, value.config, signature, hosted, device)
                # The terms of a sum may cancel, and it is they that were rounded.
                scale = max(map(_largest, hosted)) if signature.output.pending == "sum" else 0
                for found in wholes(signature.output, pieces.shard):
                    _compare(found, wanted, tolerance or _tolerance([wanted], 2 / 3), pieces.complaint(choice), scale)
    if op._gradient is not None:
        _check_gradient(op, arrays, options, whole, rng, tolerance)


class _Pieces:
    """One call of an op, as each rank of a layout would make it."""

    def __init__(self, op: Op, config: OpConfig, signature: OpSignature, arrays: Sequence[Array], device: str) -> None:
        self._op, self._config, self._signature, self._arrays, self._device = op, config, signature, arrays, device
        operands, results = ([term.split() for term in side.split(",")] for side in config["notation"].split("->"))
        self._operands, self._results, self._halos = operands, results, dict(config.get("halos", ()))

    def shard(self, rank: int) -> Array:
        blocks, origins, extents = [], [], dict[str, int]()
        for at, (spec, term) in enumerate(zip(self._signature.inputs, self._operands, strict=True)):
            region = spec.region(spec.placement.coordinates(rank) or ())
            bounds = [
                widened(*x, self._halos.get(name, (0, 0)), n)
                for x, name, n in zip(region, term, spec.shape, strict=True)
            ]
            origins.append(tuple(start for start, _ in bounds))
            block = memory.block(self._arrays[at], origins[-1], [stop - start for start, stop in bounds])
            blocks.append(public(copied(block, "cpu" if at in self._config.get("hosted", ()) else self._device)))
            extents |= {name: n for name, n, total in zip(term, block.shape, spec.shape, strict=True) if n != total}
        shapes = [
            (tuple(map(extents.get, term, shape)), dtype)
            for term, (shape, dtype) in zip(self._results, self._config["results"], strict=True)
        ]
        out = [copied(np.empty(*kind), self._device) for kind in shapes]
        if any(x.size for x in out):
            self._op._routine(Place(np, list(map(public, out)), origins), *blocks, **dict(self._config["options"]))
        own, index = self._signature.output.shard(rank), self._config["output"]
        assert own is not None
        places = zip(self._results[index], own.offsets, own.shape, strict=True)
        starts = [min(self._halos.get(name, (0,))[0], at) if n else 0 for name, at, n in places]
        return memory.block(to_host(out[index]), starts, own.shape)

    def complaint(self, choice: Sequence[Rule]) -> str:
        cuts = {
            name.replace(".", "leading axis "): bounds
            for spec, term in zip(self._signature.inputs, self._operands, strict=True)
            for name, bounds in zip(term, spec.cuts, strict=True)
            if len(bounds) > 2
        }
        if not cuts:
            return f"{self._op.__name__} gives other results when it is called again, so the ranks would disagree."
        listed = " and ".join(f"{name} is cut at {bounds}" for name, bounds in cuts.items())
        return f"{self._op.__name__} gives another result when {listed}, by the rule {choice[-1]}. {_ADVICE}"


def _listed(results: Any) -> list[Array]:
    return [to_host(plain_array(x)) for x in (results if isinstance(results, tuple) else [results])]


def _tolerance(arrays: Sequence[Any], power: float) -> float:
    return float(max((dtypes.epsilon(x.dtype) ** power for x in arrays if dtypes.is_inexact(x.dtype)), default=0))


def _largest(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0)) if dtypes.is_inexact(x.dtype) else 0


def _compare(found: Array, expected: Array, tolerance: float, complaint: str, scale: float = 0) -> None:
    if dtypes.is_inexact(expected.dtype):
        found, expected = (x.astype(dtypes.promote(x.dtype, dtypes.float64)) for x in (found, expected))
        differs = ~np.isclose(found, expected, 0, tolerance * max(_largest(expected), scale), equal_nan=True)
    else:
        differs = found != expected
    if differs.any():
        at = tuple(np.argwhere(differs)[0].tolist())
        raise AssertionError(f"{complaint}\nAt {at} it is {found[at]}, not {expected[at]}.")


def _check_gradient(
    op: Op,
    arrays: Sequence[Any],
    options: dict[str, Any],
    whole: Callable[..., Any],
    rng: np.random.Generator,
    tolerance: float | None,
) -> None:
    """Compare the slope of a random sum of the results, along a few random directions."""
    wide = [
        memory.copy(x, dtypes.promote(x.dtype, dtypes.float64)) if dtypes.is_inexact(x.dtype) else x for x in arrays
    ]
    # A function may have been compiled for one dtype.
    with contextlib.suppress(TypeError):
        whole(*map(public, wide))
        arrays = wide
    results = _listed(whole(*map(public, arrays)))

    def drawn(like: Any) -> Array:
        real, imaginary = rng.normal(size=(2, *like.shape))
        return np.asarray(real + 1j * imaginary if dtypes.is_complex(like.dtype) else real)

    weights = {at: drawn(y) for at, y in enumerate(results) if dtypes.is_inexact(y.dtype)}

    def total(ys: Sequence[Any]) -> Any:
        return sum((ys[at] * weight).real.sum() for at, weight in weights.items())

    def traced(*xs: Any) -> Any:
        ys = op(*xs, **options)
        return total(ys if isinstance(ys, tuple) else [ys])

    for at, x in enumerate(arrays):
        if not weights or not dtypes.is_inexact(x.dtype):
            continue
        (gradient,), start = _listed(fuse(grad(traced, at))(*map(public, arrays))), to_host(x)
        if at in op._constants:
            continue
        # Each element moves by a share of itself, so none crosses zero.
        step, sizes = _tolerance([x, *results], 1 / 3), np.abs(start) if start.any() else 1
        found, expected = [], []
        for _ in range(4):
            direction = drawn(x) * step * sizes
            ends = [(start + side * direction).astype(x.dtype) for side in (1, -1)]
            moved = [[*arrays[:at], copied(end, device_of(x)), *arrays[at + 1 :]] for end in ends]
            high, low = (total(_listed(whole(*map(public, each)))) for each in moved)
            found.append((gradient.conj() * (ends[0].astype(direction.dtype) - ends[1])).real.sum() / step / 2)
            expected.append((high - low) / step / 2)
        complaint = f"The gradient of {op.__name__} for operand {at} differs from finite differences."
        _compare(np.array(found), np.array(expected), tolerance or _tolerance([x, *results], 1 / 3) * 4, complaint)
