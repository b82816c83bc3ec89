"""Random calls of the whole namespace: any dtype, empty and 0-d shapes, special values, and Python's scalars."""

import functools
import operator

import numpy as np

DTYPES = [np.dtype(code) for code in "?bhilBHILeffdddFD"]
UNARY = """abs acos acosh angle asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor imag isfinite
isinf isnan log log1p log2 log10 logical_not negative positive real reciprocal round sign signbit sin sinh sqrt square
tan tanh trunc zeros_like ones_like ravel nonzero unique_all unique_counts unique_inverse matrix_transpose
atleast_1d atleast_2d argwhere flatnonzero nan_to_num deg2rad rad2deg"""
BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide equal
floor_divide greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor maximum minimum
multiply nextafter not_equal pow remainder subtract isclose isin"""
OPERATORS = "add sub mul truediv floordiv mod pow and_ xor lshift lt ge eq iadd imul itruediv ifloordiv ipow ior"
REDUCTIONS = """sum prod max min any all mean var std count_nonzero median nansum nanprod nanmax nanmin nanmean nanvar
nanstd nanmedian ptp"""


class Draw:
    """Draws arguments. An array that is wrapped in `Operand` is given to nkern as a tensor."""

    def __init__(self, rng):
        self.rng = rng

    def of(self, *options):
        return options[self.rng.integers(len(options))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, low=0, high=3):
        return tuple(self.of(0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 7) for _ in range(self.number(low, high)))

    def array(self, shape=None, kinds="biufc", is_special=None):
        shape, dtype = self.shape() if shape is None else shape, self.of(*(d for d in DTYPES if d.kind in kinds))
        is_special = self.rng.random() < 0.3 if is_special is None else is_special
        parts = self.rng.integers(0 if dtype.kind in "bu" else -6, 2 if dtype.kind == "b" else 7, (2, *shape))
        parts = (parts / 2 if dtype.kind in "fc" else parts).astype(dtype.type(0).real.dtype)
        if is_special and dtype.kind != "b":
            limits = np.iinfo(dtype) if dtype.kind in "iu" else None
            special = np.array(
                [limits.min, limits.max] if limits else [np.nan, np.inf, -np.inf, -0.0, 0.0], parts.dtype
            )
            parts = np.where(self.rng.random(parts.shape) < 0.3, self.rng.choice(special, parts.shape), parts)
        result = parts[0, ...].astype(dtype)
        if dtype.kind == "c":
            result.imag = parts[1]
        return result.view(Operand)

    def plain(self, shape=None, kinds="biufc"):
        return self.array(shape, kinds, False)

    def scalar(self):
        return self.of(True, 0, 1, 2, -1, 3, 300, 0.5, -0.5, 2.0, -0.0, -2.5, np.inf, np.nan, 1j, np.float32(2))

    def beside(self, shape, **options):
        """Return a scalar, or an array that broadcasts to a shape."""
        if self.rng.random() < 0.25:
            return self.scalar()
        return self.array([self.of(n, n, 1) for n in shape[self.of(0, 0, 1) :]], **options)

    def axis(self, x):
        return self.number(-max(x.ndim, 1), max(x.ndim - 1, 0))

    def axes(self, x):
        return self.of(None, self.axis(x), tuple(self.rng.permutation(x.ndim)[: self.number(0, 3)].tolist()))

    def indices(self, shape, extent):
        return self.rng.integers(-extent, max(extent, 1), shape).astype(self.of("i1", "i4", "i8")).view(Operand)

    def key(self, shape):
        bounds, line, items = [None, None, *range(-6, 7)], self.shape(0, 2), []
        for axis, n in enumerate(shape[: self.number(0, 4)]):
            cut = slice(self.of(*bounds), self.of(*bounds), self.of(None, 1, 2, -1, -3))
            mask, index = self.array(shape[axis : axis + self.of(1, 1, 2)], "b"), self.indices(line, n)
            items += [self.of(cut, cut, slice(None), self.number(-n, n), index, index.tolist(), mask)]
        for _ in range(self.of(0, 0, 1, 2)):
            items.insert(self.number(0, len(items)), self.of(None, None, ..., ..., True, False))
        return items[0] if len(items) == 1 and self.flag() else tuple(items)

    def flag(self):
        return self.of(False, True)

    def squares(self):
        n = self.of(0, 1, 2, 3)
        x = self.plain((*self.shape(0, 1), n, n), "iufc")
        return x + (25 * np.eye(n)).astype(x.dtype)

    def matrices(self):
        return self.plain((*self.shape(0, 1), self.of(0, 1, 2, 3, 9), self.of(0, 1, 2, 3, 9)), "biufc")


class Operand(np.ndarray):
    pass


def converted(x, convert):
    if isinstance(x, list | tuple):
        return type(x)(converted(item, convert) for item in x)
    if isinstance(x, dict):
        return {name: converted(item, convert) for name, item in x.items()}
    return convert(np.array(x)) if isinstance(x, Operand) else x


def _assigned(xp, x, key, value):
    x[key] = value
    return x


def _assignment(d, x):
    key = d.key(x.shape)
    try:
        shape = np.shape(x[key])
    except IndexError:
        shape = ()
    return x, key, d.of(1, d.array([d.of(n, n, 1) for n in shape[d.of(0, 0, 1) :]], x.dtype.kind, False))


def _rebuilt(xp, a, full):
    u, s, vh = xp.linalg.svd(a, full_matrices=full)
    return u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :], s, xp.zeros_like(u), xp.zeros_like(vh)


def _product(xp, a, mode):
    q, r = xp.linalg.qr(a, mode=mode)
    return q @ r, xp.zeros_like(q), xp.zeros_like(r)


def _each(names, arguments):
    return dict.fromkeys(names.split(), arguments)


def _over(d, x, **options):
    return x, {"axis": d.axes(x), "keepdims": d.flag(), **options}


def _transform(d, x):
    return d.plain(x.shape), {"n": d.of(None, 1, 4, 5), "axis": d.axis(x), "norm": d.of("backward", "ortho", "forward")}


def _transforms(d, x):
    axes = tuple(d.rng.permutation(x.ndim)[: d.number(1, 3)].tolist())
    return d.plain(x.shape), d.of({}, {"axes": axes}, {"axes": axes, "s": [d.of(-1, 1, 4, 5) for _ in axes]})


# From a `Draw` and an array that it drew, each gives the arguments. A dict at their end holds the keywords.
ARGUMENTS = {
    **_each(UNARY, lambda d, x: (x,)),
    **_each(BINARY, lambda d, x: (x, d.beside(x.shape))[:: d.of(1, 1, -1)]),
    **{f"operator.{name}": lambda d, x: (x, d.beside(x.shape)) for name in OPERATORS.split()},
    **_each(REDUCTIONS, lambda d, x: _over(d, d.plain(x.shape) if x.dtype.kind == "c" else x)),
    **_each("argmax argmin nanargmax nanargmin", lambda d, x: _over(d, x, axis=d.of(None, d.axis(x)))),
    **_each("sort argsort", lambda d, x: (x, {"axis": d.of(None, d.axis(x)), "stable": True})),
    **_each("cumsum cumprod", lambda d, x: (d.plain(x.shape), d.of(None, d.axis(x)), d.of(None, None, "c16"))),
    **_each(
        "cumulative_sum cumulative_prod",
        lambda d, x: (d.array(x.shape, "biuf"), {"axis": d.axis(x), "include_initial": d.flag()}),
    ),
    **_each(
        "quantile nanquantile",
        lambda d, x: (
            *(d.plain(x.shape, "iuf"), d.of(0, 1, 0.3, [0.5, 1], np.array([[0.25]]))),
            _over(d, x, method=d.of("linear", "lower", "higher", "nearest", "midpoint"))[1],
        ),
    ),
    **_each("flip squeeze fft.fftshift fft.ifftshift", lambda d, x: (x, d.axes(x))),
    **_each("tril triu diag diagonal trace", lambda d, x: (x, d.number(-4, 4))),
    **_each("concat stack", lambda d, x: ([x, d.array(x.shape)], {"axis": d.axis(x)})),
    **_each("hstack vstack column_stack", lambda d, x: ([x, d.array(x.shape)],)),
    **_each("matmul dot", lambda d, x: (d.plain(x.shape), d.plain((*x.shape[-1:], *d.shape(0, 1))))),
    **_each("fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft", _transform),
    **_each("fft.fftn fft.ifftn fft.rfftn fft.irfftn", _transforms),
    **_each("linalg.det linalg.slogdet linalg.inv linalg.cholesky linalg.eigvalsh", lambda d, x: (d.squares(),)),
    **_each("linalg.svdvals linalg.pinv linalg.matrix_rank linalg.trace", lambda d, x: (d.matrices(),)),
    "linalg.solve": lambda d, x: (a := d.squares(), d.plain((a.shape[-1], *d.shape(0, 1)))),
    "linalg.matrix_power": lambda d, x: (d.squares(), d.number(-2, 2)),
    "linalg.matrix_norm": lambda d, x: (d.matrices(), {"ord": d.of("fro", "nuc", 1, -1, 2, np.inf)}),
    "linalg.vector_norm": lambda d, x: _over(d, x, ord=d.of(2, 2, 1, 0, -1, 0.5, 3, np.inf, -np.inf)),
    "linalg.cross": lambda d, x: (d.plain((*x.shape, 3)), d.plain((*x.shape[1:], 3))),
    "svd": lambda d, x: (d.matrices(), d.flag()),
    "qr": lambda d, x: (d.matrices(), d.of("reduced", "complete")),
    "vecdot": lambda d, x: (d.plain(x.shape), d.plain(x.shape[d.of(0, 1) :]), {"axis": d.of(-1, -1, -2)}),
    "tensordot": lambda d, x: (d.plain(x.shape), d.plain(x.shape), d.of(0, x.ndim, ([0], [0]), [[-1, 0], [-1, 0]])),
    "einsum": lambda d, x: (d.of("...i,...i", "i...,j...", "ij,ij->", "...,..."), d.plain(x.shape), d.plain(x.shape)),
    "outer": lambda d, x: (d.plain(x.shape), d.plain()),
    "where": lambda d, x: (d.array(x.shape, "b"), x, d.beside(x.shape)),
    "clip": lambda d, x: (x, *(d.of(None, 2, 1.5, d.array(x.shape[1:]).real.astype(x.dtype)) for _ in "ab")),
    "astype": lambda d, x: (abs(d.plain(x.shape)), d.of(*DTYPES)),
    "full_like": lambda d, x: (x, d.of(1, True, 2.5)),
    "roll": lambda d, x: (x, d.of(1, -9, (1, 2)), d.axes(x)),
    "repeat": lambda d, x: (x, d.of(0, 2, abs(d.indices(x.shape[:1], 3))), d.of(None, 0)),
    "tile": lambda d, x: (x, d.shape()),
    "pad": lambda d, x: (x, d.of(0, 2, (1, 9)), d.of("constant", "edge", "reflect", "symmetric", "wrap")),
    "diff": lambda d, x: (x, d.number(0, 3), d.axis(x), d.of({}, {"prepend": d.array(x.shape)}, {"append": x})),
    "take": lambda d, x: (x, d.indices(d.shape(0, 2), min(x.shape, default=1)), {"axis": d.of(None, d.axis(x))}),
    "take_along_axis": lambda d, x: (x, d.indices(x.shape, min(x.shape, default=1)), d.of(d.axis(x), d.axis(x), None)),
    "searchsorted": lambda d, x: (np.sort(x, None), d.beside(d.shape()), d.of("left", "right")),
    "unique": lambda d, x: (x, d.flag(), d.flag(), d.flag()),
    "bincount": lambda d, x: (abs(d.plain((x.size,), "biu")), d.of(None, x.ravel()), d.of(0, 9)),
    "unstack": lambda d, x: (x, {"axis": d.axis(x)}),
    "meshgrid": lambda d, x: (x.ravel(), d.array(d.shape(1, 1)), {"indexing": d.of("xy", "ij")}),
    "reshape": lambda d, x: (x, d.of(-1, x.shape[::-1], (1, *x.shape[1:], -1))),
    "operator.getitem": lambda d, x: (x, d.key(x.shape)),
    **_each("split array_split", lambda d, x: (x, d.of(1, 2, 3, [1, -1], np.array([3, 9, 1])), d.axis(x))),
    **_each("inner kron append", lambda d, x: (d.plain(x.shape), d.plain((*d.shape(0, 1), *x.shape[-1:])))),
    **_each("cov corrcoef", lambda d, x: (d.plain(s := d.of((5,), (2, 5), (7, 3))), d.of(None, d.plain(s)), d.flag())),
    "average": lambda d, x: (
        *(d.plain(x.shape), a := d.of(None, d.axis(x))),
        d.of(None, abs(d.plain(x.shape, "iuf")) + 1, abs(d.plain(x.shape[a:][:1], "iuf")) + 1),
    ),
    "histogram": lambda d, x: (
        *(d.plain(x.shape, "iuf"), d.of(1, 4, 7, [-1, 0, 0.5, 3]), d.of(None, (-1, 2)), d.flag()),
        d.of(None, d.plain(x.shape, "f")),
    ),
    "interp": lambda d, x: (x.real, np.arange(n := d.number(1, 4)).view(Operand), d.plain((n,)), d.of(None, 9)),
    "unravel_index": lambda d, x: (d.indices(d.shape(1), x.size) % np.int64(max(x.size, 1)), x.shape),
    "assigned": _assignment,
}
_OWN = {"assigned": _assigned, "svd": _rebuilt, "qr": _product}


def draw(name, rng):
    """Return a call's arguments and keywords."""
    d = Draw(rng)
    with np.errstate(all="ignore"):
        *arguments, last = ARGUMENTS[name](d, d.array())
    return (arguments, last) if isinstance(last, dict) else ([*arguments, last], {})


def function(xp, name):
    if name.startswith("operator."):
        return getattr(operator, name.removeprefix("operator."))
    return functools.partial(_OWN[name], xp) if name in _OWN else operator.attrgetter(name)(xp)
