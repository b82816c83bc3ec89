"""Every differentiable function at zeros, ties, knots, plateaus and equal singular values.

A case's name begins with the public function that it tries. It has a function of a namespace and some arrays, and then
those arrays. This file needs only NumPy, since the script that records PyTorch's derivatives reads it too.
"""

import itertools

import numpy as np

inf, nan = np.inf, np.nan

ZEROS = np.zeros((3, 2))
TIES = np.array([[0.0, 1.5], [1.5, 0.0], [1.5, 0.0]])
LINE = np.array([2.0, 0.0, 0.5, 0.0, 2.0])
DISTINCT = np.array([[0.0, -1.0], [2.0, 0.5], [-0.75, 3.0]])
HOLES = np.array([[0.0, nan], [2.0, nan], [nan, 1.0]])
COMPLEX = np.array([0, 1j, 1 - 1j])
EYE = np.eye(3)
# Rounding leaves the equal singular values of its multiples slightly apart.
TURN = np.linalg.qr(np.array([[2.0, -1, 1], [1, 3, -2], [1, 1, 4]]))[0]
UNITARY = np.linalg.qr(TURN + 1j * np.array([[0.0, 1, 2], [1, 0, -1], [3, 1, 1]]))[0]
PAIRED = TURN * [2.0, 2.0, 0.5] @ TURN.T
RANK_TWO = np.arange(1.0, 10).reshape(3, 3) / 4
RANK_ONE = np.outer([1.0, 2, 0], [1.0, -1, 0.5])
GRADED = np.diag([3.0, 2.0, 1.0])
KNOTS = np.array([0.0, 1.0, 2.0])
IDS = np.array([1, 1, 0])


def named(xp, name):
    for part in name.split("."):
        xp = getattr(xp, part)
    return xp


def each(names, *arrays, note="", **options):
    """Return a case for each of some functions, with these arguments."""

    def case(name):
        return lambda xp, *xs: named(xp, name)(*xs, **options), *arrays

    return {f"{name} {note}".strip(): case(name) for name in names.split()}


def is_numpy(xp):
    return xp is np


def is_torch(xp):
    return xp.__name__ == "torch"


def constant(xp, array):
    return xp.tensor(array) if is_torch(xp) else array


def hermitian(xp, a):
    return (a + xp.conj(a).T) / 2


def spectral(xp, values):
    """A symmetric function with a curvature of its own for each value, and terms that join them."""
    return xp.sum(xp.cos(values)) + xp.sum(values * values) ** 2 / 20


def top_vector(xp, a):
    vector = xp.linalg.eigh(hermitian(xp, a))[1][:, -1]
    return vector[:, None] * vector


def squared_factors(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return u * s * s @ vh


def assigned(x, key, value):
    x = x * 1
    x[key] = value
    return x


def stepped(xp, name, p, g):
    """Return the parameter after a first step with the rate 0.1."""
    if is_numpy(xp):
        return p - 0.1 * g if name == "SGD" else p * (1 - 0.1 * 0.01) - 0.1 * g / (abs(g) + 1)
    optimizer = xp.optim.SGD(0.1) if name == "SGD" else xp.optim.AdamW(0.1, eps=1)
    return optimizer.update(g, optimizer.init(p), p)[0]


def clipped(xp, g):
    return g * min(1, 2 / (np.linalg.norm(g) + 1e-6)) if is_numpy(xp) else xp.optim.clip_by_global_norm(g, 2)[0]


def rotated(xp, x, places, frequencies):
    if not is_numpy(xp):
        return xp.nn.rotary(x, places, frequencies=frequencies)
    turned = (x[:, :1] + 1j * x[:, 1:]) * np.exp(1j * places[:, None] * frequencies)
    return np.hstack([turned.real, turned.imag])


def drawn(name, *arguments):
    """Return the function that NumPy makes of what nkern's draw does to the positions, or to ones."""

    def function(xp, x):
        import nkern as nk

        key = nk.random.key(3)
        if name == "dropout":
            return x * nk.nn.dropout(np.ones(x.shape), 0.5, key).numpy() if is_numpy(xp) else nk.nn.dropout(x, 0.5, key)
        return x[nk.random.permutation(key, len(x)).numpy()] if is_numpy(xp) else nk.random.permutation(key, x)

    return function, *arguments


def wrapped(name, *options):
    """Return a case in which one of nkern's wrappers is given a function."""

    def function(xp, x):
        def product(x):
            return xp.cumprod(x, axis=0)

        return (product if is_numpy(xp) else getattr(xp, name)(product, *options))(x)

    return function, TIES


# These are smooth at their points, where finite differences of NumPy's function give the derivatives.
SMOOTH = {
    **each("prod cumprod cumulative_prod", LINE),
    **each("prod cumprod", np.array([0.0, 0.0, 0.0, 2.0]), note="of three zeros"),
    **each("prod cumprod", np.array([1e-20, 2.0, -1e-20, 0.5]), note="of tiny numbers"),
    **each("prod cumprod", COMPLEX, note="of complex numbers"),
    **each("prod", TIES, note="of two axes"),
    **each("cumprod", TIES, note="of columns", axis=0),
    **each("nanprod nansum nanmean nanvar nanmax nanmin nanmedian", HOLES, axis=0),
    **each("var mean", ZEROS),
    **each("pow", np.array([4.0, 1.0, 0.5]), np.array([0.0, 0.0, 1.0]), note="to 0 and 1"),
    **each("logaddexp", TIES, TIES[::-1]),
    **each("hypot atan2", np.array([0.0, 2.0]), np.array([1.0, 0.0]), note="on an axis"),
    **each("cov", TIES.T),
    **each("corrcoef", np.array([[0.0, 1, 2], [0, 2, 4]])),
    "average": (lambda xp, x, w: xp.average(x, 0, w), TIES, np.array([0.0, 1.0, 1.0])),
    "pow of 0": (lambda xp, x: [x**2, x**3, xp.pow(x, 0.0), xp.pow(x, 1.0), xp.pow(x, 2.0)], np.zeros(2)),
    **each("interp", np.array([0.25, 1.5, -1, 3]), KNOTS, np.zeros(3), note="on a plateau"),
    **each("interp", np.array([0.25, 1.5]), KNOTS, COMPLEX * [1, 0, 1], note="of complex values"),
    **each("interp", np.array([0.5, 1.0, 1.0]), np.array([0.25]), np.ones(1), note="of one point"),
    "interp at knots": (lambda xp, y: xp.interp([0.0, 1.0, 2.0], KNOTS, y), np.ones(3)),
    "interp at a knot of a line": (lambda xp, x: xp.interp(x, KNOTS, 3 * KNOTS), np.ones(1)),
    "interp with repeated knots": (lambda xp, y: xp.interp([0, 0.5, 1, 1.5, 2], [0, 0, 1, 1, 2, 2], y), np.ones(6)),
    "interp beyond its ends": (lambda xp, x, y: xp.interp(x, KNOTS, y, y[1], y[0]), np.array([-1.0, 3]), KNOTS),
    "quantile at an element": (lambda xp, q: xp.quantile(np.arange(5.0), q), np.array([0.25, 0.5])),
    "nanquantile": (lambda xp, x, q: xp.nanquantile(x, q), HOLES, np.array([0.25])),
    "nanpercentile": (lambda xp, x: xp.nanpercentile(x, 50, 0), HOLES),
    "percentile": (lambda xp, x: xp.percentile(x, [0, 40, 100]), DISTINCT),
    "histogram": (lambda xp, x, w: xp.histogram(x, 2, None, True, w), DISTINCT, TIES),
    **each("linalg.det", EYE, note="of the identity"),
    **each("linalg.det", np.stack([RANK_TWO, RANK_ONE, 0 * EYE]), note="of singular matrices"),
    **each("linalg.det", np.stack([UNITARY, UNITARY * [1, 1, 0]]), note="of complex matrices"),
    **each("linalg.det", np.zeros((2, 2)), note="of order 2"),
    **each("linalg.det", np.zeros((1, 1)), note="of order 1"),
    **each("linalg.slogdet linalg.inv linalg.pinv linalg.qr", PAIRED),
    **each("linalg.pinv", TURN[:2], note="of a wide matrix"),
    **each("linalg.solve", EYE, ZEROS),
    "linalg.lstsq": (lambda xp, a, b: xp.linalg.lstsq(a, b)[:2], TURN[:, :2], ZEROS),
    "linalg.lstsq for its values": (lambda xp, a: spectral(xp, xp.linalg.lstsq(a, TIES)[3]), TURN[:, :2]),
    "linalg.cholesky": (lambda xp, a: xp.linalg.cholesky(hermitian(xp, a)), EYE),
    "linalg.matrix_power": (lambda xp, a: [xp.linalg.matrix_power(a, n) for n in (-2, 0, 3)], EYE),
    "linalg.eig": (lambda xp, a: abs(xp.linalg.eig(a)[1][0, 0]), GRADED + 0.25),
    "linalg.eigvals": (lambda xp, a: spectral(xp, xp.linalg.eigvals(a)).real, GRADED - 1),
    "linalg.eigh": (lambda xp, a: spectral(xp, xp.linalg.eigh(hermitian(xp, a))[0]), PAIRED),
    "linalg.eigh for its vectors": (top_vector, GRADED),
    "linalg.svd": (lambda xp, a: spectral(xp, xp.linalg.svd(a)[1]), TURN),
    "linalg.svd for its vectors": (squared_factors, GRADED[:, :2]),
    **{
        f"linalg.eigvalsh of {note}": (lambda xp, a: spectral(xp, xp.linalg.eigvalsh(hermitian(xp, a))), a)
        for note, a in {
            "equal values": EYE,
            "zeros": 0 * EYE,
            "a complex matrix": UNITARY * [1, 1, 3] @ UNITARY.conj().T,
        }.items()
    },
    "linalg.eigvalsh at a minimum": (
        lambda xp, a: xp.sum((w := xp.linalg.eigvalsh(hermitian(xp, a))) - xp.log(w)),
        TURN @ TURN.T,
    ),
    **{
        f"linalg.svdvals of {note}": (lambda xp, a: spectral(xp, xp.linalg.svdvals(a)), a)
        for note, a in {
            "a stack": np.stack([EYE, PAIRED, RANK_ONE, RANK_TWO, 0 * EYE]),
            "tall matrices": np.stack([TURN[:, :2], RANK_ONE[:, :2], ZEROS]),
            "wide complex matrices": np.stack([UNITARY[:2], UNITARY[:2] * [[1], [0]]]),
        }.items()
    },
    **each("linalg.matrix_norm", np.stack([EYE, PAIRED, TURN]), note="nuclear", ord="nuc"),
    **each("linalg.matrix_norm", np.stack([RANK_ONE, np.diag([1.0, 3, 1])]), note="of order 2", ord=2),
    **each("linalg.vector_norm", LINE, note="of order 2"),
    **each("linalg.vector_norm", LINE, note="of order 4", ord=4),
    **each("linalg.vector_norm", COMPLEX, note="of complex numbers", ord=4),
    "optim.clip_by_global_norm of zeros": (clipped, ZEROS),
    "optim.clip_by_global_norm": (clipped, TIES),
    "optim.SGD": (lambda xp, p, g: stepped(xp, "SGD", p, g), TIES, ZEROS),
    "optim.AdamW": (lambda xp, p, g: stepped(xp, "AdamW", p, g), ZEROS, TIES + 1),
    "nn.rotary": (rotated, TIES, KNOTS, np.zeros(1)),
}

# These are smooth too, and have no case of their own for any value.
PLAIN = {
    **each(
        "sum cumsum ravel flip transpose permute_dims matrix_transpose squeeze copy array asarray from_dlpack", TIES
    ),
    **each("tril triu diag diagonal trace linalg.diagonal linalg.trace atleast_1d atleast_2d diff unstack", TIES),
    **each("deg2rad rad2deg cumulative_sum", LINE),
    **each("real imag conj", COMPLEX),
    **each("sort median ptp unique unique_values", DISTINCT[:, 0]),
    **each("nan_to_num", np.array([0, nan, inf]), posinf=1.0),
    **each("matmul dot", TIES, ZEROS.T),
    **each("inner vecdot tensordot kron append broadcast_arrays", TIES, ZEROS),
    **each("outer linalg.outer linalg.cross meshgrid", KNOTS, np.zeros(3)),
    **each("fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft fft.fftshift fft.ifftshift", TIES),
    **each("fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn", TIES),
    **{
        name: (lambda xp, x, y, name=name: getattr(xp, name)([x, y]), TIES, ZEROS)
        for name in ("concat", "stack", "hstack", "vstack", "column_stack")
    },
    **{
        name: (lambda xp, x, name=name, options=options: getattr(xp, name)(x, *options), TIES)
        for name, options in {
            "reshape": [-1],
            "expand_dims": [1],
            "moveaxis": [0, 1],
            "swapaxes": [0, 1],
            "broadcast_to": [(2, 3, 2)],
            "roll": [1],
            "repeat": [2],
            "tile": [2],
            "split": [3],
            "array_split": [2],
            "take": [IDS],
            "take_along_axis": [IDS[:, None], 1],
            "astype": [np.complex128],
        }.items()
    },
    **{
        name: (lambda xp, x, name=name: getattr(xp, name)(x).values, np.sort(DISTINCT[:, 0]))
        for name in ("unique_all", "unique_counts", "unique_inverse")
    },
    "top_k": (lambda xp, x: np.sort(x)[:, 1:] if is_numpy(xp) else xp.top_k(x, 1).values, DISTINCT),
    "pad": (lambda xp, x, c: [xp.pad(x, 1, constant_values=c), xp.pad(x, 1, "edge")], TIES, np.zeros(())),
    "full": (lambda xp, c: xp.full((2, 3), c), np.zeros(())),
    "full_like": (lambda xp, x, c: xp.full_like(x, c), TIES, np.zeros(())),
    "fft.fftfreq": (lambda xp, d: xp.fft.fftfreq(4, d), np.ones(())),
    "fft.rfftfreq": (lambda xp, d: xp.fft.rfftfreq(4, d), np.ones(())),
    "where": (lambda xp, x, y: xp.where(TIES > 0, x, y), TIES, ZEROS),
    "einsum": (lambda xp, x, y: xp.einsum("ij,kj,ij->k", x, y, x), TIES, ZEROS),
    "bincount": (lambda xp, w: xp.bincount(IDS, w), KNOTS),
    "segment_sum": (lambda xp, x: np.eye(2)[IDS].T @ x if is_numpy(xp) else xp.segment_sum(x, IDS), TIES),
    "Tensor": (lambda xp, x, y: [x[IDS, ::-1], x[TIES > 0], assigned(x, IDS, y)], TIES, ZEROS),
    "disable_boxing": (lambda xp, x: x if is_numpy(xp) else xp.disable_boxing(xp.disable_boxing(x), False), TIES),
    "nn.embedding": (lambda xp, table: table[IDS] if is_numpy(xp) else xp.nn.embedding(IDS, table), TIES),
    "nn.dropout": drawn("dropout", TIES),
    "random.permutation": drawn("permutation", TIES),
    "recompute": wrapped("recompute"),
    "jit": wrapped("jit"),
}

SPECIAL = np.array([0.0, 1.0, -1.0, inf, -inf, nan])
SPECIAL_PAIRS = np.array(list(itertools.product([0.0, 1.0, -2.0, inf, -inf], repeat=2))).T
MASKED = np.array([[0.0, -inf, 0.0], [1.0, 1.0, 1.0], [-inf, -inf, 2.0], [-inf, -inf, -inf]])
ROWS = np.array([[0.0, 0.0, 0.0], [0.0, 2.0, -2.0], [1.0, 1.0, 1.0]])


def layer(name, *arrays, theirs=None):
    """Return a case of `nn`, where PyTorch has the function under `nn.functional`, or as `theirs` spells it."""

    def function(xp, *xs):
        if not is_torch(xp):
            return getattr(xp.nn, name)(*xs)
        return theirs(xp.nn.functional, *xs) if theirs else getattr(xp.nn.functional, name)(*xs)

    return {f"nn.{name}": (function, *arrays)}


def reduced(name, x, theirs, note=""):
    def function(xp, x):
        return theirs(xp, x) if is_torch(xp) else getattr(xp, name)(x, axis=1)

    return {f"{name} {note}".strip(): (function, x)}


def cross_entropy(xp, logits):
    targets = np.array([0, 1, 2, -100])
    if is_torch(xp):
        return xp.nn.functional.cross_entropy(logits, xp.tensor(targets))
    return xp.nn.cross_entropy(logits, targets)


def attention(xp, q, k, v):
    mask = np.array([[1, 1, 0], [0, 0, 0], [1, 1, 1]], bool)
    if not is_torch(xp):
        return xp.nn.attention(q, k, v, mask=mask)
    # PyTorch's fused kernel has no second derivative.
    with xp.nn.attention.sdpa_kernel(xp.nn.attention.SDPBackend.MATH):
        return xp.nn.functional.scaled_dot_product_attention(q, k, v, xp.tensor(mask))


def clip(xp, x, low, high):
    """PyTorch's `clamp` does not share a tie."""
    return xp.minimum(xp.maximum(x, low), high) if is_torch(xp) else xp.clip(x, low, high)


def sign(xp, x):
    return xp.sgn(x) if is_torch(xp) else xp.sign(x)


# These have no derivative at their points, or NumPy has no such function. PyTorch's derivatives are recorded.
RECORDED = {
    **each("abs sign negative positive square reciprocal sqrt exp expm1 log log1p log2 log10 erf", SPECIAL),
    **each("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh floor ceil trunc round angle", SPECIAL),
    **each("add subtract multiply divide atan2 hypot logaddexp maximum minimum", *SPECIAL_PAIRS),
    **each("copysign remainder nextafter", np.array([0.0, 2.0, -2.0, 3.0]), np.array([1.0, 0.5, 1.0, -2.0])),
    "floor_divide": (lambda xp, a, b: xp.floor(a / b) if is_torch(xp) else a // b, LINE, LINE + 1),
    **each("abs angle", COMPLEX, note="of complex numbers"),
    "sign of complex numbers": (sign, COMPLEX),
    # Where the exponent is 0, PyTorch's mixed derivative is wrong, so the two operands vary apart.
    "pow for its base": (lambda xp, a: xp.pow(a, constant(xp, SPECIAL_PAIRS[1])), SPECIAL_PAIRS[0]),
    "pow for its exponent": (lambda xp, b: xp.pow(constant(xp, SPECIAL_PAIRS[0]), b), SPECIAL_PAIRS[1]),
    "pow of complex numbers": (lambda xp, z: xp.pow(z, constant(xp, np.array([0j, 0, 2]))), COMPLEX),
    **{f"pow to {n}": (lambda xp, x, n=n: x**n, np.array([0.0, 1.0, inf])) for n in (-2, -1, -0.5, 0, 0.5, 1.5, 2, 3)},
    **reduced("max", MASKED, lambda xp, x: xp.amax(x, 1)),
    **reduced("min", ROWS, lambda xp, x: xp.amin(x, 1)),
    **each("max min", np.array([1.0, nan, nan]), note="of NaN"),
    **reduced("ptp", ROWS, lambda xp, x: xp.amax(x, 1) - xp.amin(x, 1), "of ties"),
    **reduced("std", ROWS, lambda xp, x: xp.std(x, 1, correction=0)),
    **reduced("nanstd", ROWS, lambda xp, x: xp.std(x, 1, correction=0)),
    **reduced("sort", ROWS, lambda xp, x: xp.sort(x, dim=1, stable=True).values, "of ties"),
    **reduced("median", ROWS, lambda xp, x: xp.quantile(x, 0.5, 1), "of ties"),
    **reduced("nanmean", np.array([[nan, nan], [nan, 0]]), lambda xp, x: xp.nanmean(x, 1), "of only NaN"),
    "quantile of ties": (lambda xp, x: xp.quantile(x, 0.3), LINE),
    "clip": (clip, LINE, np.zeros(()), np.full((), 2.0)),
    **each("linalg.pinv", np.stack([RANK_ONE, RANK_TWO, 0 * EYE]), note="of singular matrices", rtol=1e-9),
    **each("linalg.matrix_norm", GRADED * [1, 1, 0], note="nuclear, of a singular matrix", ord="nuc"),
    **{
        f"linalg.vector_norm of order {n} at 0": (lambda xp, x, n=n: xp.linalg.vector_norm(x, axis=1, ord=n), ROWS)
        for n in (0, 0.5, 1, 1.5, 2, 3, -1, -2.5, inf, -inf)
    },
    **each("linalg.norm", np.zeros(3, complex), note="of complex zeros", ord=3),
    **{f"linalg.norm of order {n}": (lambda xp, a, n=n: xp.linalg.norm(a, n), ZEROS) for n in ("fro", 1, -1, inf)},
    **layer("relu", SPECIAL),
    **layer("sigmoid", np.array([0, 800, -800, inf, -inf])),
    **layer("silu", np.array([0.0, 800, -800])),
    **layer("gelu", np.array([0.0, 800, -800])),
    "nn.gelu by tanh": (
        lambda xp, x: xp.nn.functional.gelu(x, approximate="tanh") if is_torch(xp) else xp.nn.gelu(x, "tanh"),
        np.array([0.0, 1, 800, -800]),
    ),
    **layer("softmax", MASKED, theirs=lambda functional, x: x.softmax(1)),
    **layer("log_softmax", MASKED, theirs=lambda functional, x: x.log_softmax(1)),
    **layer("logsumexp", np.vstack([MASKED, [inf, 1, 800]]), theirs=lambda functional, x: x.logsumexp(1)),
    **layer("layer_norm", ROWS, KNOTS, KNOTS, theirs=lambda functional, x, w, b: functional.layer_norm(x, [3], w, b)),
    **layer("rms_norm", ROWS, KNOTS, theirs=lambda functional, x, w: functional.rms_norm(x, [3], w, 1e-6)),
    "nn.cross_entropy": (cross_entropy, np.vstack([MASKED[:3], np.zeros(3)])),
    "nn.attention": (attention, *np.stack([TIES, ZEROS, DISTINCT])[:, None, None]),
}


def pattern(shape, is_complex, phase):
    """Return fixed numbers that are not 0 and have no symmetry, to weigh results with or to move arguments along."""
    steps = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    real = np.cos(steps * steps * 0.7 + phase)
    return np.asarray(real + 1j * np.sin(steps * 1.3 + phase) if is_complex else real)


def directions(arrays, phase=1.0):
    return [pattern(x.shape, np.iscomplexobj(x), phase + at) for at, x in enumerate(arrays)]


def weighted_sum(xp, results, weights=None):
    """Return the real inner product of some results with `weights`, by default a fixed pattern."""
    results = list(results) if isinstance(results, tuple | list) else [results]
    if weights is None:
        weights = [pattern(tuple(y.shape), "complex" in str(y.dtype), 0.5 + at) for at, y in enumerate(results)]
    return sum(xp.sum(xp.real(y * constant(xp, np.asarray(np.conj(w))))) for y, w in zip(results, weights, strict=True))
