"""A call of each function that is not elementwise, written so that NumPy and nkern can both make it."""

import numpy as np

import nkern as nk

F, C, I, M = np.float64, np.complex128, np.int64, np.bool_  # noqa: E741
TALL, CUBE, LINE, SQUARES = (11, 3), (4, 3, 5), (13,), (2, 3, 3)


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def descending(xp, x, axis):
    if xp is nk:
        return nk.argsort(x, axis=axis, descending=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)


def top_k(xp, x, k, axis, mode):
    if xp is nk:
        return nk.top_k(x, k, axis=axis, mode=mode)
    order = descending(np, x, axis) if mode == "largest" else np.argsort(x, axis, stable=True)
    return np.take_along_axis(x, order := np.take(order, range(k), axis), axis), order


def segment_sum(xp, x, ids, count):
    return nk.segment_sum(x, ids, count) if xp is nk else np.equal.outer(range(count), ids) @ x


def definite(xp, x):
    return x @ xp.conj(x).mT + np.eye(x.shape[-2])


def regular(x):
    return x + 7 * np.eye(*x.shape[-2:])


def rebuilt(xp, a, full=False):
    u, s, vh = xp.linalg.svd(a, full_matrices=full)
    return u * s[..., None, :] ** 2 @ vh, xp.abs(u), xp.abs(vh), s


def eigenspaces(xp, a):
    values, vectors = xp.linalg.eigh(definite(xp, a))
    return values, xp.abs(vectors), vectors * xp.sqrt(values)[..., None, :] @ xp.conj(vectors).mT


def exponential(xp, a):
    values, vectors = xp.linalg.eig(a)
    return xp.real(vectors * xp.exp(values / 4)[..., None, :] @ xp.linalg.inv(vectors))


# Each is a function of a namespace and some operands, then each operand's shape and dtype. An integer is from 0 to 2.
FIXED_SHAPES = {
    "cumulative_sum": (lambda xp, x: [xp.cumulative_sum(x, axis=a, include_initial=a == 1) for a in (0, 1)], (TALL, F)),
    "cumulative_prod": (lambda xp, x: (xp.cumulative_prod(x, axis=1), xp.cumprod(xp.round(x[:2]))), ((3, 5), F)),
    "complex scans": (lambda xp, z: (z.cumsum(0), z.cumprod(0), z.prod(), z.prod(1, keepdims=True)), ((5, 2), C)),
    "integer scans": (lambda xp, m, i: (xp.cumsum(m), xp.cumprod(i + 1, 0, xp.int8)), (TALL, M), (TALL, I)),
    "sort": (lambda xp, x: (xp.sort(x, axis=0), xp.sort(x), xp.sort(x, axis=None)), (TALL, F)),
    "sort of many lines": (lambda xp, x: xp.sort(x, axis=0), ((3, 41), F)),
    "argsort": (
        lambda xp, i: [f for a in (0, 2) for f in (xp.argsort(i, axis=a, stable=True), descending(xp, i, a))],
        (CUBE, I),
    ),
    "top_k": (
        lambda xp, x, i: (*top_k(xp, x, 2, 0, "largest"), *top_k(xp, i, 4, 1, "smallest")),
        (TALL, F),
        ((2, 37), I),
    ),
    "searchsorted": (
        lambda xp, i, x: (xp.searchsorted(xp.sort(i), x), xp.searchsorted(i, 1, side="right", sorter=xp.argsort(i))),
        *[(LINE, I), (TALL, F)],
    ),
    "isin": (lambda xp, i, j: (xp.isin(i, j), xp.isin(i, j[:0], invert=True)), (TALL, I), ((2,), I)),
    "quantile": (
        lambda xp, x: (xp.median(x), xp.median(x, axis=(0, 2), keepdims=True), xp.quantile(x, [0, 0.3, 1], axis=1)),
        (CUBE, F),
    ),
    "quantile methods": (
        lambda xp, i: [
            xp.percentile(i, [10, 55], axis=0, method=m) for m in ("lower", "higher", "nearest", "midpoint")
        ],
        (TALL, I),
    ),
    "nan reductions": (
        lambda xp, x, i: [
            getattr(xp, f"nan{name}")(xp.where((i == 0) & (np.arange(11)[:, None] > 1), np.nan, x), axis=0)
            for name in ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "median")
        ],
        *[(TALL, F), (TALL, I)],
    ),
    "count_nonzero": (lambda xp, i: xp.count_nonzero(i, axis=(0, 2), keepdims=True), (CUBE, I)),
    "segment_sum": (
        lambda xp, x, z, i: (segment_sum(xp, x, i, 4), segment_sum(xp, z, i, 9)),
        (TALL, F),
        (TALL, C),
        ((11,), I),
    ),
    "flip": (lambda xp, x: (xp.flip(x), xp.flip(x, axis=1), x[::-2, 1:, 3:0:-1]), (CUBE, F)),
    "roll": (lambda xp, x: (xp.roll(x, 1, axis=0), xp.roll(x, (-2, 7), axis=(0, 1)), xp.roll(x, 5)), (TALL, F)),
    "repeat and tile": (lambda xp, x: (xp.repeat(x, 2, axis=0), xp.repeat(x, 3), xp.tile(x, (2, 1, 3))), ((5, 2), F)),
    "pad": (
        lambda xp, x: [
            xp.pad(x, ((1, 7), (2, 0)), mode=m) for m in ("constant", "edge", "reflect", "symmetric", "wrap")
        ],
        ((5, 3), F),
    ),
    "padding constants": (lambda xp, x: xp.pad(x, (1, 2), constant_values=((1, 2), (3, 4))), (TALL, F)),
    "diff": (lambda xp, x, m: (xp.diff(x, axis=0, n=2, prepend=1.5, append=x[:2]), xp.diff(m)), (TALL, F), (LINE, M)),
    "triangles": (lambda xp, x: (xp.tril(x, k=-1), xp.triu(x, k=2)), (CUBE, F)),
    "diagonals": (
        lambda xp, x: (xp.diagonal(x, 1, 2, 0), xp.linalg.trace(x, offset=-1), xp.diag(x[0, 0], -1), xp.diag(x[0], 9)),
        (CUBE, F),
    ),
    "joining": (
        lambda xp, x, y: (xp.concat([x, y, x]), xp.hstack([x, x]), xp.vstack([y, x[0]])),
        (TALL, F),
        ((2, 3), F),
    ),
    "unstack": (lambda xp, x: xp.unstack(x, axis=1), (TALL, F)),
    "meshgrid": (lambda xp, x, y: (*xp.meshgrid(x, y), *xp.broadcast_arrays(x[:, None], y)), ((5,), F), ((3,), F)),
    "reshape": (lambda xp, x: [xp.reshape(x, s) for s in (-1, (7, 10), (5, 14), (35, 2), (2, 7, 5))], ((2, 5, 7), F)),
    "stencil": (
        lambda xp, u: assigned(u, np.s_[1:-1, 1:-1], u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] * u[1:-1, :-2]),
        ((19, 21), F),
    ),
    "periodic stencil": (lambda xp, u: xp.roll(u, 1, 0) * xp.roll(u, -1, 1) - xp.pad(u, 1)[2:, :-2].T, ((12, 12), F)),
    "integer arrays": (
        lambda xp, x, i: (x[i], x[:, i, -i], x[i[:, None], :, i], x[1, ..., i], x[None, i, ::-1, 2], x[[]]),
        *[(CUBE, F), ((6,), I)],
    ),
    "take_along_axis": (lambda xp, x, i: xp.take_along_axis(x, 3 * i - 4, axis=0), (TALL, F), ((14, 3), I)),
    "assigning by arrays": (
        lambda xp, x, i, v: (
            *(assigned(x, np.s_[i, 1], v), assigned(x, np.s_[i, :, -i], v[:, :3])),
            *(assigned(x, np.s_[::-1, i[:2], 1:], 3.0), assigned(x, np.s_[::-1, 0], v[:4])),
        ),
        *[(CUBE, F), ((6,), I), ((6, 5), F)],
    ),
    "assigning by masks": (
        lambda xp, x, m, v: (
            assigned(x, m, v),
            assigned(x, x > 0, 0),
            assigned(x, True, 1),
            assigned(x.T, np.s_[1:, m], 2),
        ),
        *[(TALL, F), ((11,), M), ((3,), F)],
    ),
    "einsum": (
        lambda xp, x, y: [
            *(xp.einsum(s, x, y) for s in ("ijk,kj->i", "ijk,lj", "...jk,kj->j...", "ijk,ml->lk", "ijk,kj->ijk")),
            *(xp.einsum("iji->j", x[:, :, :4]), xp.einsum("kj,ijk,lj,ml->im", y, x, y, y.T, optimize=True)),
        ],
        *[(CUBE, F), ((5, 3), F)],
    ),
    "products": (
        lambda xp, x, z: (xp.linalg.cross(x, z), xp.outer(x, z[0]), xp.dot(x, z.T), z.T @ z, xp.vecdot(z, z), x.T @ z),
        *[((5, 3), F), ((5, 3), C)],
    ),
    "complex arithmetic": (
        lambda xp, z, x: (
            z * z[0] / (z + 9j) - x,
            abs(z) * 2j,
            xp.sign(z),
            xp.angle(z),
            z.var(0),
            z**2,
            z**x,
            z == z[0],
        ),
        *[((5, 2), C), ((5, 1), F)],
    ),
    "complex functions": (
        lambda xp, z: [
            getattr(xp, f)(z) for f in ("exp", "log", "sqrt", "tan", "asin", "acos", "asinh", "acosh", "atanh")
        ],
        ((5,), C),
    ),
    "real functions": (
        lambda xp, x, y: [
            *(getattr(xp, f)(x / 9) for f in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh")),
            *(getattr(xp, f)(x + 9) for f in ("acosh", "log2", "log10")),
            *(getattr(xp, f)(x, y) for f in ("atan2", "hypot", "copysign", "logaddexp", "isclose")),
        ],
        *[((5, 1), F), ((3,), F)],
    ),
    "norms": (
        lambda xp, z: [
            *(xp.linalg.vector_norm(z, axis=(0, 2), ord=n) for n in (0, 1, 2, 3, -1, np.inf, -np.inf)),
            *(xp.linalg.matrix_norm(z, keepdims=True, ord=n) for n in ("fro", "nuc", 1, 2, -2, -np.inf)),
            *(xp.linalg.norm(z), xp.linalg.norm(z, 1, (2, 0))),
        ],
        (CUBE, C),
    ),
    "fft": (
        lambda xp, z: (xp.fft.fft(z, n=7, axis=0), xp.fft.ifftn(z, norm="ortho"), xp.fft.irfft(z, n=5), xp.fft.hfft(z)),
        (CUBE, C),
    ),
    "real fft": (
        lambda xp, x: (
            *(xp.fft.rfftn(x, s=(6, 4), axes=(2, 0)), xp.fft.irfft2(xp.fft.rfft2(x)), xp.fft.ihfft(x, norm="forward")),
            *(xp.fft.fftshift(x), xp.fft.ifftshift(x, axes=1)),
        ),
        (CUBE, F),
    ),
}
for dtype in (F, C):
    FIXED_SHAPES |= {
        f"{name} of {dtype.__name__}": (function, *((shape, dtype) for shape in shapes))
        for name, (function, *shapes) in {
            "solve": (
                lambda xp, a, b: (xp.linalg.solve(regular(a), b), xp.linalg.solve(regular(a), b[:, 0])),
                SQUARES,
                (3, 2),
            ),
            "inverses": (
                lambda xp, a: (xp.linalg.inv(regular(a)), xp.linalg.matrix_power(regular(a), -5) * 1e4),
                SQUARES,
            ),
            "determinants": (lambda xp, a: (xp.linalg.det(a), *xp.linalg.slogdet(a)), SQUARES),
            "cholesky": (lambda xp, a: [xp.linalg.cholesky(definite(xp, a), upper=u) for u in (False, True)], SQUARES),
            "eigh": (lambda xp, a: (*eigenspaces(xp, a), xp.linalg.eigvalsh(definite(xp, a))), SQUARES),
            "eig": (exponential, SQUARES),
            "qr": (lambda xp, a: (*xp.linalg.qr(a), *xp.linalg.qr(a.mT), xp.linalg.qr(a, mode="r")), (2, 11, 3)),
            "svd": (
                lambda xp, a: (*rebuilt(xp, a), *rebuilt(xp, a.T), *rebuilt(xp, a[:3], True), xp.linalg.svdvals(a)),
                TALL,
            ),
            "pinv": (lambda xp, a: (xp.linalg.pinv(a), xp.linalg.pinv(a.T), xp.linalg.matrix_rank(a @ a.T)), TALL),
            "lstsq": (lambda xp, a, b: (*xp.linalg.lstsq(a, b)[::3], xp.linalg.lstsq(a.T, b[:3, 0])[0]), TALL, (11, 2)),
        }.items()
    }

# These give shapes that depend on the data.
FREE_SHAPES = {
    "masks": (
        lambda xp, x, m: (
            x[m],
            x[x > 0],
            x[:, m[0], None],
            x[m[:, 0], :, 1],
            x[m, 1::2],
            x[m[:, 0], m[:, 0].sum() % 3],
            x[False],
        ),
        *[(CUBE, F), ((4, 3), M)],
    ),
    "masks beside arrays": (
        lambda xp, x, m: (x[m, [[0], [2]]], assigned(x, np.s_[m, [1]], 5.0)),
        (TALL, F),
        ((11,), M),
    ),
    "assigning a selection": (
        lambda xp, x, m: (assigned(x, m, x[m] ** 2), assigned(x, x > 0, -x[x > 0])),
        (TALL, F),
        ((11,), M),
    ),
    "nonzero": (lambda xp, i: (*xp.nonzero(i), *xp.where(i[0, 0] > 5)), (CUBE, I)),
    "unique": (
        lambda xp, i, x: (*xp.unique_all(i), *xp.unique_counts(i[:0]), xp.sort(xp.unique_values(x))),
        (TALL, I),
        (LINE, F),
    ),
    "repeat": (lambda xp, x, i: (xp.repeat(x, i, axis=0), xp.repeat(x, [2])), (TALL, F), ((11,), I)),
    "bincount": (lambda xp, i, w: (xp.bincount(i), xp.bincount(3 * i, weights=w, minlength=8)), (LINE, I), (LINE, F)),
}
CASES = FIXED_SHAPES | FREE_SHAPES


def operands(name, rng):
    """Return random arrays for a case. The floats have few enough bits that their addends sum exactly."""

    def drawn(shape, dtype):
        if dtype in (I, M):
            return rng.integers(0, 2 if dtype is M else 3, shape).astype(dtype)
        parts = np.round(rng.normal(size=(2, *shape)) * 2**24) / 2**24
        return parts[0] if dtype is F else parts[0] + 1j * parts[1]

    return [drawn(*operand) for operand in CASES[name][1:]]


def results(name, xp, *arrays):
    found = CASES[name][0](xp, *arrays)
    return list(found) if isinstance(found, tuple | list) else [found]
