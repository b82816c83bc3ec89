"""Random steps of a program, written so that NumPy and nkern can both take them.

Each family takes a generator, the array so far and a maker of fresh arrays. It lists pairs: a function of a namespace,
that array and further operands, and what makes those operands.
"""

import numpy as np
from vocabulary import assigned, descending, segment_sum, top_k

import nkern as nk

EXTENTS = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 8, 12, 37]
PADDINGS = ["constant", "constant", "edge", "reflect", "symmetric", "wrap"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def number(rng, low, high):
    return int(rng.integers(low, high + 1))


def random_axes(rng, x):
    """Return one axis, and an argument for a reduction."""
    axis = int(rng.integers(x.ndim)) if x.ndim else None
    return axis, pick(rng, [None, axis, axis, tuple(a for a in range(x.ndim) if rng.random() < 0.5)])


def random_slice(rng, n):
    bounds = [pick(rng, [None, number(rng, -n - 1, n + 1)]) for _ in "ab"]
    return pick(rng, [slice(None), slice(*bounds), slice(*bounds, pick(rng, [-2, -1, 2, 3]))])


def random_key(rng, shape):
    key = []
    for n in shape[: rng.integers(len(shape) + 1)]:
        key += [number(rng, -n, n - 1) if n and rng.random() < 0.25 else random_slice(rng, n)]
        key += [None] * (rng.random() < 0.1)
    return tuple(key)


def random_reshape(rng, size):
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(pick(rng, [n for n in range(1, 13) if size % n == 0]))
        size //= shape[-1]
    return (*shape, size)


def beside(rng, shape):
    """Return a shape that broadcasts to this one."""
    return tuple(pick(rng, [n, n, 1]) for n in shape[rng.integers(len(shape) + 1) :])


def but(shape, axis, extent):
    return tuple(extent if a == axis else n for a, n in enumerate(shape))


def arithmetic(rng, x, fresh):
    like, factor = beside(rng, x.shape), pick(rng, [2, -1, 3, 0])
    name = pick(
        rng, ["add", "subtract", "multiply", *["maximum", "minimum"] * (np.isrealobj(x) and np.isrealobj(fresh(())))]
    )
    dtype, complex_dtype = pick(rng, [np.float32, np.float64, np.int64]), np.result_type(x.dtype, np.complex64)
    return [
        (lambda xp, x, y: getattr(xp, name)(x, y), lambda: [fresh(like)]),
        (lambda xp, x, y: getattr(xp, name)(y, x), lambda: [fresh((2, *like) if len(like) == x.ndim < 4 else like)]),
        (lambda xp, x, y: xp.where(xp.real(x) > xp.real(y), x, -y), lambda: [fresh(like)]),
        (lambda xp, x: x * factor - x, list),
        (lambda xp, x: -x + 1, list),
        (lambda xp, x: xp.astype(xp.floor(xp.real(x)), dtype), list),
        (lambda xp, x: xp.reshape(xp.arange(x.size), x.shape) + x, list),
        (lambda xp, x, z: xp.conj(x) * z, lambda: [fresh(like, complex_dtype)]),
        (lambda xp, x: xp.real(x) - 2 * xp.imag(x), list),
    ]


def reductions(rng, x, fresh):
    (axis, axes), keep = random_axes(rng, x), bool(rng.integers(2))
    steps = [
        lambda xp, x: xp.sum(x, axis=axes, keepdims=keep),
        lambda xp, x: x - xp.sum(x, axis=axes, keepdims=True),
        lambda xp, x: x + xp.any(xp.real(x) > 1, axis=axes, keepdims=True),
        lambda xp, x: xp.count_nonzero(xp.floor(xp.real(x)), axis=axes, keepdims=True) * x,
        lambda xp, x: xp.cumulative_sum(x, axis=axis, include_initial=keep),
        lambda xp, x: xp.cumulative_sum(x, axis=axis) - x,
    ]
    # A zero makes a product exact, but the product of the rest must not overflow first.
    steps += [
        lambda xp, x: xp.cumulative_prod(x, axis=axis, include_initial=keep),
        lambda xp, x: xp.prod(x, axis=axis, keepdims=keep),
    ] * bool(np.all(np.prod(np.maximum(np.abs(x).astype(float), 1), axis) < 1e4))
    steps += [
        lambda xp, x: xp.max(x, axis=axes, keepdims=keep),
        lambda xp, x: (x - xp.min(x, axis=axes, keepdims=True)) * xp.max(x, axis=axis, keepdims=True),
        lambda xp, x: xp.argmax(x, axis=axis, keepdims=keep),
        lambda xp, x: xp.nanmin(xp.where(x > 1, np.nan, x), axis=axes, keepdims=keep),
    ] * np.isrealobj(x)
    return [(step, list) for step in steps]


def orders(rng, x, fresh):
    if not x.ndim or np.iscomplexobj(x):
        return []
    (axis, axes), mode = random_axes(rng, x), pick(rng, ["largest", "smallest"])
    k, which, side = number(rng, 0, x.shape[axis]), number(rng, 0, 1), pick(rng, ["left", "right"])
    k, method = pick(rng, [k, min(k, 1)]), pick(rng, ["linear", "lower", "higher", "midpoint"])

    def backwards(xp, x):
        return (
            nk.sort(x, axis=axis, descending=True) if xp is nk else np.take_along_axis(x, descending(np, x, axis), axis)
        )

    return [
        (lambda xp, x: xp.sort(x, axis=axis, stable=True), list),
        (lambda xp, x: xp.sort(x, axis=None, stable=True), list),
        (backwards, list),
        (lambda xp, x: xp.argsort(x, axis=axis, stable=True), list),
        (lambda xp, x, y: xp.take_along_axis(y, descending(xp, x, axis), axis=axis), lambda: [fresh(x.shape)]),
        (lambda xp, x: top_k(xp, x, k, axis, mode)[0], list),
        (lambda xp, x: top_k(xp, x, k, axis, mode)[which], list),
        (lambda xp, x, y: xp.searchsorted(xp.sort(x, axis=None), xp.real(y), side=side), lambda: [fresh((3, 2))]),
        (lambda xp, x, y: xp.isin(x, xp.real(y)) * x, lambda: [fresh((pick(rng, EXTENTS),))]),
        (lambda xp, x: xp.median(x, axis=axes), list),
        (lambda xp, x: xp.quantile(x.astype(float), [0.25, 1], axis=axis, method=method), list),
    ]


def moves(rng, x, fresh):
    key, shape, order = random_key(rng, x.shape), random_reshape(rng, x.size), tuple(rng.permutation(x.ndim).tolist())
    (axis, axes), shift, k = random_axes(rng, x), number(rng, -9, 9), number(rng, -2, 2)
    widths, mode = [(number(rng, 0, 2), pick(rng, [0, 1, 1, 5])) for _ in x.shape], pick(rng, PADDINGS)
    counts, layout = tuple(number(rng, 1, 2) for _ in range(rng.integers(4))), rng.integers(0, x.ndim + 2, 3)
    entries = [[nk.B, nk.P, *map(nk.S, range(x.ndim))][at] for at in layout]
    steps = [
        lambda xp, x: x[key],
        lambda xp, x: assigned(x, key, x[key] * 2),
        lambda xp, x: xp.reshape(x, shape),
        lambda xp, x: xp.reshape(xp.permute_dims(x, order), shape),
        lambda xp, x: xp.permute_dims(x, order),
        lambda xp, x: xp.broadcast_to(x, (2, *x.shape))[..., None],
        lambda xp, x: xp.flip(x, axis=axes),
        lambda xp, x: xp.roll(x, shift, axis=axis if k else None),
        lambda xp, x: xp.pad(x, widths, mode=mode),
        lambda xp, x: xp.repeat(x, abs(k) + 1, axis=axis if shift else None),
        lambda xp, x: xp.tile(x, counts),
        lambda xp, x: xp.diff(x, n=abs(k), axis=axis) if x.ndim else x,
        lambda xp, x: x.to(sbp=entries[: x.placement.ndim]) if xp is nk else x,
    ]
    steps += [
        lambda xp, x: xp.tril(x, k=k) - xp.triu(x, k=shift),
        lambda xp, x: xp.diagonal(x, k, *order[:2]),
    ] * (x.ndim > 1)
    steps += [lambda xp, x: xp.diag(x, k)] * (x.ndim in (1, 2))
    return [
        *((step, list) for step in steps),
        (lambda xp, x, y: assigned(x, key, y), lambda: [fresh(x[key].shape[rng.integers(2) :], x.dtype)]),
        (lambda xp, x, y: xp.concat([x, y, x], axis=axis), lambda: [fresh(but(x.shape, axis, pick(rng, EXTENTS)))]),
        (lambda xp, x, y: xp.stack([y, x], axis=axis or 0), lambda: [fresh(x.shape)]),
    ]


def stencils(rng, x, fresh):
    reach = [pick(rng, [0, 1, 1, 2]) for _ in x.shape]
    offsets = [[number(rng, -r, r) for r in reach] for _ in range(3)]
    inner, mode, axes = tuple(slice(r, -r or None) for r in reach), pick(rng, PADDINGS), tuple(range(x.ndim))

    def weighed(x):
        a, b, c = (
            x[tuple(slice(r + at, max(n - r, 0) + at) for r, at, n in zip(reach, each, x.shape, strict=True))]
            for each in offsets
        )
        return a + 2 * b - c

    def rolled(xp, x):
        return xp.roll(x, offsets[0], axes) * x - xp.roll(x, offsets[1], axes)

    return [
        (lambda xp, x: weighed(x), list),
        (lambda xp, x: assigned(x, inner, weighed(x)), list),
        (lambda xp, x, y: assigned(y, inner, weighed(x)) - x, lambda: [fresh(x.shape, x.dtype)]),
        (lambda xp, x: assigned(xp.zeros_like(x), inner, x[inner] - weighed(x)), list),
        (lambda xp, x: x + weighed(xp.pad(x, [(r, r) for r in reach], mode=mode)), list),
        (rolled, list),
    ]


def indexing(rng, x, fresh):
    if not x.ndim:
        return []
    axis, shape = random_axes(rng, x)[0], pick(rng, [(), (0,), (1,), (3,), (9,), (2, 3)])
    chosen = sorted({axis, *(a for a in range(x.ndim) if rng.random() < 0.3)})
    others = [number(rng, -n, n - 1) if n and rng.random() < 0.2 else random_slice(rng, n) for n in x.shape]
    arrays = [rng.integers(-x.shape[a], max(x.shape[a], 1), shape if a == axis else shape[1:]) for a in chosen]
    arrays = [i.astype(pick(rng, [np.int64, np.int32])) for i in map(np.asarray, arrays)]
    n, count = x.shape[axis], number(rng, 1, 7)

    def key(given):
        return tuple(given[chosen.index(a)] if a in chosen else others[a] for a in range(x.ndim))

    def summed(xp, x, ids):
        return segment_sum(xp, xp.reshape(x, (len(ids), x.size // len(ids))), ids, count)

    steps = [
        (lambda xp, x, *given: x[key(given)], lambda: arrays),
        (lambda xp, x: x[key(arrays)], list),
        (
            lambda xp, x, y, *given: assigned(x, key(given), y),
            lambda: [fresh(beside(rng, x[key(arrays)].shape), x.dtype), *arrays],
        ),
        (lambda xp, x, y, *given: assigned(x, key(given), y), lambda: [fresh(x[key(arrays)].shape, x.dtype), *arrays]),
        (lambda xp, x, i: xp.take(x, i, axis=axis), lambda: [rng.integers(-n, n, shape)]),
        (
            lambda xp, x, i: xp.take_along_axis(x, i, axis=axis),
            lambda: [rng.integers(-n, n, but(x.shape, axis, pick(rng, EXTENTS)))],
        ),
    ] * (n > 0 and all(x.shape[a] for a in chosen))
    return steps + [(summed, lambda: [rng.integers(0, count, len(x))])] * (x.dtype.kind in "fc")


def masks(rng, x, fresh):
    if not x.ndim:
        return []
    axis = random_axes(rng, x)[0]
    before = (slice(None),) * axis
    mask = rng.random(x.shape[axis : axis + number(rng, 1, 2)]) < pick(rng, [0.2, 0.5, 0.9])
    return [
        (lambda xp, x, m, y: assigned(x, (*before, m), y), lambda: [mask, fresh((), x.dtype)]),
        (lambda xp, x, m, y: assigned(x, (*before, m), y), lambda: [mask, fresh(x[(*before, mask)].shape, x.dtype)]),
        (lambda xp, x: x[(*before, mask)], list),
    ]


def products(rng, x, fresh):
    if not x.ndim:
        return []
    right = pick(rng, [(x.shape[-1],), (x.shape[-1], pick(rng, EXTENTS)), (*x.shape[:-2], x.shape[-1], 7)])
    own, axis = "abcde"[: x.ndim], random_axes(rng, x)[0]
    extents = dict(zip(own, x.shape, strict=True)) | {"y": pick(rng, EXTENTS), "z": 3}
    terms = ["".join(rng.choice(list(extents), rng.integers(4))) for _ in range(number(rng, 0, 2))]
    kept = "".join(letter for letter in rng.permutation(sorted(set("".join([own, *terms])))) if rng.random() < 0.6)
    subscripts = f"{','.join([own, *terms])}->{kept}"
    contraction = (
        lambda xp, *xs: xp.einsum(subscripts, *xs),
        lambda: [fresh(tuple(extents[letter] for letter in term)) for term in terms],
    )
    return [
        (lambda xp, x, y: x @ y, lambda: [fresh(right)]),
        (lambda xp, x, y: xp.maximum(xp.real(x @ y) + 1, 0), lambda: [fresh(right)]),
        (lambda xp, x, y: xp.tensordot(x, y, ([axis], [1])), lambda: [fresh((2, x.shape[axis]))]),
        (lambda xp, x, y: xp.vecdot(x, y, axis=axis - x.ndim), lambda: [fresh(x.shape[axis:])]),
        *[contraction] * 3,
    ]


def selections(rng, x, fresh):
    """These give shapes that depend on the data."""
    if not x.ndim:
        return []
    axis, field = random_axes(rng, x)[0], number(rng, 1, 3)
    before, mask = (slice(None),) * axis, rng.random(x.shape[axis : axis + number(rng, 1, 2)]) < 0.6
    return [
        (lambda xp, x: x[xp.real(x) > 0], list),
        (lambda xp, x, m: x[(*before, m)], lambda: [mask]),
        (lambda xp, x, m: assigned(x, (*before, m), x[(*before, m)] * 2), lambda: [mask]),
        (lambda xp, x: xp.stack(xp.nonzero(x)), list),
        (lambda xp, x, i: xp.repeat(x, i, axis=axis), lambda: [rng.integers(0, 3, x.shape[axis])]),
        (lambda xp, x: xp.unique_all(xp.real(x))[field], list),
        (lambda xp, x: xp.unique(xp.real(x)), list),
        (lambda xp, x, i: xp.bincount(i, xp.reshape(xp.real(x), -1)), lambda: [rng.integers(0, 9, x.size or 1)]),
    ]


def endings(rng, x, fresh):
    """These round, so nothing that compares can follow them."""
    if x.dtype.kind not in "fc" or x.dtype.itemsize < 4 or np.abs(x).max(initial=0) > 30:
        return []
    (axis, axes), n = random_axes(rng, x), pick(rng, [None, None, 3, 8])

    def definite(xp, x):
        return xp.conj(x).mT @ x / (x.shape[-2] + 1) + 9 * xp.eye(x.shape[-1], dtype=x.dtype)

    steps = [
        lambda xp, x: xp.mean(x, axis=axes),
        lambda xp, x: xp.var(x, axis=axes, keepdims=True),
        lambda xp, x: xp.linalg.vector_norm(x + 31, axis=axes),
        lambda xp, x: xp.exp(x / 16) / (x + 40),
        lambda xp, x: xp.fft.fft(x, n, axis),
        lambda xp, x: xp.fft.irfftn(xp.fft.rfftn(xp.real(x))),
    ]
    steps += [
        lambda xp, x: xp.matmul(*xp.linalg.qr(x + 99 * xp.eye(*x.shape[-2:], dtype=x.dtype))),
        lambda xp, x: xp.linalg.qr(x + 99 * xp.eye(*x.shape[-2:], dtype=x.dtype))[1],
        lambda xp, x: (
            xp.linalg.svdvals(x + 99 * xp.eye(*x.shape[-2:], dtype=x.dtype)) ** 2 @ xp.ones(min(x.shape[-2:]))
        ),
        lambda xp, x: xp.linalg.pinv(x + 99 * xp.eye(*x.shape[-2:], dtype=x.dtype)) * 99,
        lambda xp, x: xp.linalg.cholesky(definite(xp, x)),
        lambda xp, x: xp.linalg.solve(definite(xp, x), x.mT),
        lambda xp, x: xp.linalg.slogdet(definite(xp, x))[1],
        lambda xp, x: xp.sum(xp.linalg.eigvalsh(definite(xp, x)) ** 2, axis=-1),
    ] * (x.ndim > 1)
    return [(step, list) for step in steps]


FAMILIES = [arithmetic, reductions, orders, moves, moves, stencils, indexing, products]
