"""Eager ops on large arrays, in the form of `cases`. One expression serves both NumPy and nkern, as `xp`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from cases import Call

# 48 MB in float64. Sorts and transforms take a third of that, which keeps the whole table short.
ROWS, COLUMNS = 3000, 2000
SIZE, SHORT = ROWS * COLUMNS, 2**21

# An expression's parameters name its operands.
OPERANDS: dict[str, Callable[[Any], Any]] = {
    "a": lambda rng: rng.standard_normal((ROWS, COLUMNS)),
    "b": lambda rng: rng.standard_normal((ROWS, COLUMNS)),
    "single": lambda rng: rng.standard_normal((ROWS, COLUMNS), np.float32),
    "positive": lambda rng: rng.uniform(0.5, 2, (ROWS, COLUMNS)),
    "gappy": lambda rng: np.where(rng.random((ROWS, COLUMNS)) < 0.1, np.nan, rng.random((ROWS, COLUMNS))),
    "mask": lambda rng: rng.random((ROWS, COLUMNS)) < 0.5,
    "row": lambda rng: rng.standard_normal(COLUMNS),
    "z": lambda rng: rng.standard_normal((ROWS, COLUMNS)).view(np.complex128),
    "w": lambda rng: rng.standard_normal((ROWS, COLUMNS)).view(np.complex128),
    "flat": lambda rng: rng.standard_normal(SIZE),
    "short": lambda rng: rng.standard_normal(SHORT),
    "signal": lambda rng: rng.standard_normal(2 * SHORT).view(np.complex128),
    "edges": lambda rng: np.sort(rng.standard_normal(1000)),
    "labels": lambda rng: rng.integers(0, 1000, SIZE),
    "places": lambda rng: rng.permutation(SIZE)[:SHORT],
    "rows": lambda rng: rng.permutation(ROWS),
    "square": lambda rng: rng.standard_normal((1000, 1000)) + 100 * np.eye(1000),
    "symmetric": lambda rng: np.cov(rng.standard_normal((700, 1400))),
    "tall": lambda rng: rng.standard_normal((20000, 100)),
    "stack": lambda rng: rng.standard_normal((600, 100, 100)),
}


def _assigned(x: Any, index: Any, value: Any) -> Any:
    x[index] = value
    return x


def _normal(xp: Any) -> Any:
    return (
        np.random.default_rng(0).standard_normal(SIZE)
        if xp is np
        else xp.random.normal(xp.random.key(0), (SIZE,), dtype=xp.float64)
    )


EXPRESSIONS: dict[str, Callable[..., Any]] = {
    "add": lambda xp, a, b: a + b,
    "scale_float32": lambda xp, single: single * 3,
    "divide_by_row": lambda xp, a, row: a / row,
    "add_transposed": lambda xp, a, b: a.T + b.T,
    "scale_reversed": lambda xp, a: a[:, ::-1] * 2,
    "and_masks": lambda xp, mask: mask & ~mask,
    "compare": lambda xp, a, b: a < b,
    "remainder_int64": lambda xp, labels: labels % 7,
    "exp": lambda xp, a: xp.exp(a),
    "sin": lambda xp, a: xp.sin(a),
    "sin_float32": lambda xp, single: xp.sin(single),
    "tan": lambda xp, a: xp.tan(a),
    "atan2": lambda xp, a, b: xp.atan2(a, b),
    "pow": lambda xp, positive, a: positive**a,
    "log1p": lambda xp, positive: xp.log1p(positive),
    "complex_multiply": lambda xp, z, w: z * w,
    "complex_exp": lambda xp, z: xp.exp(z),
    "where": lambda xp, mask, a, b: xp.where(mask, a, b),
    "sum_all": lambda xp, a: xp.sum(a),
    "sum_axis0": lambda xp, a: xp.sum(a, axis=0),
    "sum_axis1": lambda xp, a: xp.sum(a, axis=1),
    "max_all": lambda xp, a: xp.max(a),
    "max_axis0": lambda xp, a: xp.max(a, axis=0),
    "max_axis1": lambda xp, a: xp.max(a, axis=1),
    "any_true": lambda xp, mask: xp.any(mask),
    "sum_short_rows": lambda xp, flat: xp.sum(flat.reshape(-1, 3), axis=1),
    "std_axis0": lambda xp, a: xp.std(a, axis=0),
    "argmax_all": lambda xp, a: xp.argmax(a),
    "argmax_axis0": lambda xp, a: xp.argmax(a, axis=0),
    "argmax_axis1": lambda xp, a: xp.argmax(a, axis=1),
    "nanmean": lambda xp, gappy: xp.nanmean(gappy, axis=0),
    "cumulative_sum_flat": lambda xp, flat: xp.cumulative_sum(flat),
    "cumulative_sum_axis0": lambda xp, a: xp.cumulative_sum(a, axis=0),
    # NumPy's sorts are unstable by default, and the standard's are stable. Only indices can show the difference.
    "sort_flat": lambda xp, short: xp.sort(short),
    "sort_rows": lambda xp, a: xp.sort(a, axis=1),
    "argsort_stable": lambda xp, short: xp.argsort(short, stable=True),
    "argsort_unstable": lambda xp, short: xp.argsort(short, stable=False),
    "searchsorted": lambda xp, edges, short: xp.searchsorted(edges, short),
    "unique_values": lambda xp, labels: xp.unique_values(labels),
    "isin": lambda xp, labels, rows: xp.isin(labels, rows[:50]),
    "median": lambda xp, flat: xp.median(flat),
    "quantile": lambda xp, a: xp.quantile(a, 0.9, axis=1),
    "bincount": lambda xp, labels: xp.bincount(labels),
    "bincount_weighted": lambda xp, labels, flat: xp.bincount(labels, weights=flat),
    "index_by_mask": lambda xp, a, mask: a[mask],
    "index_elements": lambda xp, flat, places: flat[places],
    "index_rows": lambda xp, a, rows: a[rows],
    "assign_by_mask": lambda xp, a, mask: _assigned(a, mask, 0.0),
    "assign_elements": lambda xp, flat, places, short: _assigned(flat, places, short),
    "assign_rows": lambda xp, a, rows, b: _assigned(a, rows, b),
    "concat": lambda xp, a, b: xp.concat([a, b], axis=1),
    "roll": lambda xp, a: xp.roll(a, 7, axis=1),
    "pad": lambda xp, a: xp.pad(a, 1),
    "tile": lambda xp, short: xp.tile(short, (3,)),
    "einsum_rows": lambda xp, a, b: xp.einsum("ij,ij->i", a, b),
    # Without this option, NumPy would not use BLAS.
    "einsum_stacked": lambda xp, stack: xp.einsum(
        "bij,bkj->bik", stack, stack, **{"optimize": True} if xp is np else {}
    ),
    "gram": lambda xp, square: square.T @ square,
    "tiny_products": lambda xp, stack: stack.reshape(-1, 2, 2) @ stack.reshape(-1, 2, 2),
    "linalg_lstsq": lambda xp, tall: xp.linalg.lstsq(tall[:, 1:], tall[:, 0])[0],
    "linalg_svd": lambda xp, tall: xp.linalg.svd(tall, full_matrices=False),
    "linalg_qr": lambda xp, tall: xp.linalg.qr(tall),
    "linalg_solve": lambda xp, square: xp.linalg.solve(square, square.T),
    "linalg_eigh": lambda xp, symmetric: xp.linalg.eigh(symmetric),
    "fft_flat": lambda xp, signal: xp.fft.fft(signal),
    "rfft_rows": lambda xp, a: xp.fft.rfft(a),
    "random_normal": _normal,
}

# Where results may differ and both be right, these give what must agree.
INVARIANTS: dict[str, Callable[..., Any]] = {
    "unique_values": np.sort,
    "linalg_svd": lambda u, s, vh: np.append(abs(u[:20]), [*abs(vh), s]),
    "linalg_qr": lambda q, r: np.append(abs(q[:20]), abs(r)),
    "linalg_eigh": lambda values, vectors: np.append(values, abs(vectors[:2])),
    "random_normal": lambda x: np.round([x.size, x.mean(), x.std(), np.mean(x**4)], 1),
}


def tolerance(name: str) -> float:
    return 1e-5 if name.endswith("float32") else 1e-7


@functools.cache
def _operand(name: str) -> Any:
    return OPERANDS[name](np.random.default_rng(list(name.encode())))


def _parts(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def eager(contender: str, name: str) -> Call:
    """Contenders allocate their result. If ours is a view that NumPy would have computed, the copy is timed too."""
    expression = EXPRESSIONS[name]
    arrays = [_operand(operand) for operand in list(inspect.signature(expression).parameters)[1:]]
    call: Any
    if contender == "NumPy":
        call = functools.partial(expression, np, *map(np.copy, arrays))
    else:
        import nkern as nk

        tensors = list(map(nk.asarray, arrays))

        def finished() -> Any:
            return tuple(part.local() for part in _parts(expression(nk, *tensors)))

        def is_view(x: Any) -> bool:
            repeats = any(extent > 1 and not stride for extent, stride in zip(x.shape, x.strides, strict=True))
            return repeats or any(np.may_share_memory(x, tensor.local()) for tensor in tensors)

        lazy = not name.startswith("assign") and any(map(is_view, finished()))
        call = (lambda: tuple(map(np.copy, finished()))) if lazy else finished
    result = np.array(INVARIANTS.get(name, np.asarray)(*_parts(call())), order="C").ravel()
    call.result = result.view(result.real.dtype) if np.iscomplexobj(result) else result.astype(float, copy=False)
    return call  # type: ignore[no-any-return]
