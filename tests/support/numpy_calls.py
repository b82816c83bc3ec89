"""Calls of NumPy's functions, each to be made with NumPy and with `nkern.numpy`.

A line holds calls that ` | ` parts. Each may be several statements, and its value is that of the last. What it leaves
in its arrays is compared too. A leading `!` says that a shape or a dtype depends on the data, so it cannot be traced.
"""

import numpy as np

_rng = np.random.default_rng(7)
ARRAYS = {
    "v": _rng.normal(size=7),
    "w": _rng.normal(size=7),
    "long": _rng.normal(size=61),
    "p": _rng.uniform(0.5, 3, size=7),
    "t": np.cumsum(_rng.uniform(0.5, 1.5, size=7)),
    "a": _rng.normal(size=(5, 4)),
    "b": _rng.normal(size=(5, 4)),
    "s": _rng.normal(size=(4, 4)) + 4 * np.eye(4),
    "c": _rng.normal(size=(4, 3, 5)),
    "f": _rng.normal(size=(5, 4)).astype(np.float32),
    "z": _rng.normal(size=7) + 1j * _rng.normal(size=7),
    "n": np.where(np.arange(20).reshape(5, 4) % 7 == 1, np.nan, _rng.normal(size=(5, 4))),
    "e": np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 5e-324, -3e-310, 1.7e308, 8, -27, 0.49999999999999994]),
    "i": np.array([3, 0, 6, 3, 1, 5, 3]),
    "j": np.array([-12, 18, 0, 7, -5, 9, 4]),
    "k": _rng.integers(0, 3, size=(5, 4)),
    "u": _rng.integers(0, 256, size=(5, 4)).astype(np.uint8),
    "m": _rng.random((5, 4)) < 0.5,
}

TABLES = {
    "ufuncs": """
        np.cbrt(e) | np.fabs(j) | np.rint(a * 3) | np.rint(u) | np.exp2(a) | np.exp2(j) == 2.0**j | np.reciprocal(i + 1)
        np.degrees(a) | np.radians(j) | np.conj(z) | np.conjugate(m) | np.square(u) | np.sign(j) | np.floor(j)
        np.float_power(i, 2) | np.float_power(2, f) | np.power(a, 2) | np.power(2, i) | np.pow(p, v)
        np.power(f, 0.5 + 0) | np.fmax(n, b) | np.fmin(0.2, n) | np.fmod(j, 5) | np.fmod(j, -4) | np.fmod(e, 2.5)
        np.fmod(v, w) | np.divmod(j, 5) | np.modf(e) | np.frexp(e) | np.frexp(f) | np.ldexp(v, j)
        np.ldexp(e, -1060) == e * 2.0**-60 * 2.0**-1000 | np.ldexp(f, 3) | np.ldexp(e, 1100) | np.heaviside(e, 0.5)
        np.logaddexp2(a, b) | np.logaddexp2(e, e) | np.spacing(e[:9]) / np.abs(np.spacing(e[:9])) | np.spacing(v) * 1e16
        np.spacing(f) * 1e7 | np.gcd(j, 6) | np.lcm(i, j) | np.bitwise_count(j) | np.bitwise_count(u)
        np.bitwise_not(m) | np.left_shift(i, 2) | np.arctan2(v, [1.0]) | np.matvec(a, s[0]) | np.vecmat(z[:5], a)
        np.vecdot(a, b) | np.vecdot(a, b, axis=0) | np.matmul(a, s) | np.add(a, b, out=a) | np.add(a, 1, b) is b
        np.multiply(a[1:], a[:-1], out=a[1:]) | np.sqrt(a, out=b, where=a > 0) | np.add(i, j, dtype=np.float32)
        np.divide(1, j, out=v, where=j != 0) | np.exp(f, dtype=float) | np.sin(1, out=v)
        np.add(v, 0.5, out=j, casting="unsafe") | np.less(a, b, out=m) | np.matmul(a, s, out=b) | np.add(v[0], 1, out=a)
        np.divmod(v, 0.3, out=(w, p)) | np.modf(v, None, w) | np.negative(a, out=(b,))
        np.add(v, [1], out=w, where=[True]) | np.maximum(a, 0, out=a) | np.multiply(u, 2, dtype=np.int16)
        np.add([v[0], 1], 2) | np.sum([v[0], v[1]])
    """,
    "folds": """
        np.add.at(v, i, v) | np.add.at(i, i, i[::-1]) | np.add.at(a.T, k[0], 1) | np.multiply(2, a, out=a)
        np.add.reduce(a) | np.add.reduce(u, axis=None) | np.multiply.reduce(a, 1, keepdims=True)
        np.maximum.reduce([a, b]) | np.minimum.reduce(a, (0, 1), initial=-9) | np.logical_and.reduce(m)
        np.logical_or.reduce(k, 1, where=m) | np.logical_xor.reduce(k) | np.bitwise_or.reduce(u)
        np.bitwise_and.reduce(u, None, where=m) | np.gcd.reduce(j * 3) | np.hypot.reduce(v) | np.logaddexp.reduce(a, 1)
        np.fmax.reduce(n) | np.bitwise_xor.reduce(j[:0]) | np.lcm.reduce(i + 1) | np.add.accumulate(a)
        np.multiply.accumulate(u, 1) | np.maximum.accumulate(long) | np.logical_or.accumulate(m, 1)
        np.minimum.accumulate(a, out=b) | np.add.outer(v, a) | np.subtract.outer(i, [1, 2]) | np.less.outer(v, w)
        np.add.reduceat(long, [0, 4, 4, 50, 7, 60]) | np.maximum.reduceat(a, [0, 3], axis=1) | np.add.reduceat(u, i[:2])
        np.add.at(v, i, w) | np.add.at(j, i, 1) | np.subtract.at(v, [-1, 6], 2.0)
        np.add.at(a, (k[:, 0], k[:, 1]), v[:5]) | np.add.at(a, k[:, 0], b) | np.maximum.at(v, i, w)
        np.multiply.at(j, i, 2) | np.add.at(a, (slice(1, 3), [0, 0]), 1) | np.add.at(a[1:], [0, 0, 2], 1.5)
        np.minimum.at(a, (k, k[0]), b) | np.add.at(f, k, 1) | np.add.at(z, i, z)
    """,
    "reductions": """
        np.sum(a) | np.sum(u, 0, np.uint8) | np.sum(a, 1, None, v[:5]) | np.sum(a, where=m, initial=3)
        np.sum(u, out=v[0, ...]) | np.sum(a=a, axis=0, keepdims=True, where=m[0]) | np.prod(a, 0, where=m)
        np.prod(i + 1, initial=2) | np.ptp(a, 1) | np.max(a, 0) | np.amax(a, initial=9)
        np.min(a, 1, where=m, initial=0) | np.amin(a[:0], 0, initial=1) | np.nanmax(n, 0)
        np.nanmin(n, 1, where=m, initial=0.5) | np.argmax(a) | np.argmin(a, 0, out=j[:4]) | np.nanargmax(n, 1)
        np.nanargmin(n) | np.any(m, 0) | np.any(k, where=m) | np.all(k, 1, where=m) | np.count_nonzero(k, axis=1)
        np.mean(k) | np.mean(f, 0) | np.mean(a, where=m) | np.mean(f, 1, np.float64) | np.var(a, ddof=1) | np.std(k, 0)
        np.var(z) | np.std(a, where=m, ddof=1) | np.var(a, 1, mean=np.mean(a, 1, keepdims=True))
        np.std(f, dtype=float) | np.nanmean(n, 0) | np.nanmean(n, where=m) | np.nanvar(n, 1, ddof=1)
        np.nanstd(n, where=m) | np.nansum(n, 0) | np.nansum(n, where=m) | np.nanprod(n, 1) | np.cumsum(a)
        np.cumsum(m, 1) | np.cumprod(a, 0, out=b) | np.nancumsum(n, 0) | np.nancumprod(n)
        np.cumulative_sum(v, include_initial=True) | np.cumulative_prod(a, axis=1) | np.trace(a, 1) | np.median(a, 0)
        a.sum(0, where=m) | a.max(axis=1, initial=0) | a.mean(0, out=v[:4]) | a.std(where=m) | a.cumsum(0, None, b)
        m.any(where=m)
    """,
    "statistics": """
        np.average(a, 0, v[:5] ** 2) | np.average(a, 1, b * b, True) | np.average(v, returned=True) | np.nanmedian(n, 1)
        np.average(a, 0, p[:5], True) | np.quantile(v, [0.1, 0.5]) | np.percentile(a, 30, 0, method="lower")
        np.nanquantile(n, 0.3) | np.nanpercentile(n, [10, 90], axis=1) | np.cov(a) | np.cov(v, w, bias=True)
        np.corrcoef(a.T) | np.cov(v, w, fweights=i + 1) | np.cov(a, rowvar=False, fweights=i[:5], aweights=p[:5])
        np.corrcoef(v, w, dtype="f4") | np.histogram(long) | np.histogram(long, 4, (-1, 1), True)
        np.histogram(v, t - 4, weights=w) | np.histogram(k, 3) | np.histogram(f, 5) | np.histogram(v, [-1, 0, 2])
        np.histogram_bin_edges(long, 6) | np.histogram(v * 0, 2) | np.histogram2d(v, w, 3)
        np.histogram2d(v, w, [2, 3], [[-1, 1], [-2, 2]], True, p) | np.histogram2d(v, w, t - 4)
        np.histogramdd(a[:, :3], (2, 1, 3)) | np.histogramdd([v, w], [[-2, 0, 2], 2]) | np.bincount(i, v, minlength=9)
        !np.bincount(i) | np.digitize(v, [-1, 0, 1]) | np.digitize(i, [5, 3, 1], right=True) | np.digitize(i, [5, 3, 1])
        np.digitize(i, [1, 3, 5], True)
    """,
    "creation": """
        np.array(a, ndmin=3) | np.array([v, w], dtype="f4") | np.array([[v[0], 1], [2, v[1]]]) | np.asarray(a) is a
        np.asanyarray([1, 2]) | np.array(range(3)) | np.ascontiguousarray(a.T).flags.c_contiguous | np.copy(a)
        np.astype(a, "f4") | np.asfortranarray(a).strides | np.zeros((2, 3), order="F").strides | np.ones(3, np.int8)
        np.empty((2, 0)) | np.full((2, 2), 1.5, np.float32) | np.full((2, 7), v) | np.full(2, v[0])
        np.full_like(k, 2.7) | np.zeros_like(a, bool) | np.ones_like(f, shape=(2, 3)) | np.empty_like(a).shape
        np.zeros_like([1, 2]) | np.eye(3, 4, 1, int) | np.identity(2) | np.tri(3, 4, -1)
        np.ndarray((2, 3), np.float32).dtype | np.require(a.T, "f4", "C").strides | !np.asarray_chkfinite(a)
        np.arange(5) | np.arange(1, 2, 0.25) | np.arange(3, dtype=np.float32) | np.arange(stop=3)
        np.arange(5, 0, -2.0) | np.linspace(0, 1, 5) | np.linspace(0, 1, 4, False, True) | np.linspace(v, w, 3, axis=1)
        np.linspace(v[0], 2, 4) | np.linspace(0, 10, 4, dtype=int) | np.linspace([0, 1], 3, 3) | np.linspace(f[0], 1, 3)
        np.logspace(0, 2, 5) | np.logspace(0, v, 3, base=2) | np.geomspace(1, 1000, 4) | np.geomspace(-p, -9, 3, False)
        np.meshgrid(v, i[:3]) | np.meshgrid(v, w, i, sparse=True, indexing="ij") | np.meshgrid(v, [1, 2], copy=False)
        np.indices((2, 3)) | np.indices((2, 3), float, True)
        np.fromfunction(lambda x, y: x * 10 + y, (2, 3), dtype=int) | a[np.ix_([0, 2], k[0])] | np.mgrid[0:3, 1:3]
        np.mgrid[-1:1:5j] | np.mgrid[0:1:3j, 0:2] | np.ogrid[:2, 0:1:0.5] | np.r_[v, 0, 1:4, [5, 6]] | np.r_[f[0], 1.5]
        np.r_["0,2", v, w] | np.r_["1,2,0", v, w] | np.r_[0:1:3j, 2] | np.c_[v, w] | np.c_[a, v[:5]] | a[np.s_[1:, ::2]]
        np.float32(a) | np.int64(v[0] * 9) | np.float64([1, 2]) | np.bool_(k) | np.complex128(v) | a.astype(np.intc)
        np.hamming(5) | np.triu_indices(4, 1) | np.diag_indices_from(s) | np.tril_indices_from(a, -1)
        np.triu_indices_from(a) | np.mask_indices(3, np.triu, 1) | np.fromiter((x * x for x in range(3)), float)
        !np.from_dlpack(np.ones(2))
    """,
    "shapes": """
        np.reshape(a, (2, 10)) | np.reshape(a, (2, 10), order="F") | a.reshape(10, 2, order="F") | np.ravel(a, "F")
        a.T.ravel("K") | a.flatten("F") | np.transpose(c, (1, 0, 2)) | np.permute_dims(a) | np.matrix_transpose(c)
        np.swapaxes(c, 0, 2) | np.moveaxis(c, 0, -1) | np.rollaxis(c, 2) | np.rollaxis(c, 0, 3)
        np.expand_dims(a, (0, 2)) | np.squeeze(a[None]) | np.atleast_1d(v[0], a) | np.atleast_2d(v)
        np.atleast_3d(v, a) | np.broadcast_to(v, (2, 7)) | np.broadcast_arrays(a, s[0]) | np.flip(c, (0, 1))
        np.flipud(a) | np.fliplr(a) | np.rot90(a) | np.rot90(c, -1, (1, 2)) | np.roll(a, 2) | np.roll(a, -1, 0)
        np.roll(a, (1, 2), (0, 1)) | np.roll(a, j[0], 1) | np.roll(a, i[:2], (1, 0)) | np.roll(a, i[0])
        np.tile(v, (2, 2)) | np.repeat(a, 2, 0) | np.repeat(v[:3], [1, 0, 2]) | !np.repeat(v, i) | np.resize(v, (3, 4))
        np.resize(a, 3) | np.split(a, 2, 1) | np.array_split(v, 3) | np.hsplit(a, [1]) | np.vsplit(a, [2, 3])
        np.dsplit(c, 5) | np.unstack(a, axis=1) | np.concatenate([a, b], 1) | np.concat((v, [1]), dtype="f4")
        np.concatenate(c) | np.concatenate([v[:3], w[3:]], out=p) | np.stack([v, w], -1) | np.hstack([v, 1])
        np.vstack([a, s]) | np.dstack([a, b]) | np.column_stack([v, i]) | np.append(a, 1)
        np.block([[s, a.T], [np.ones((1, 9))]]) | np.block([v, 1]) | np.pad(a, 1) | np.pad(a, ((1, 0), (2, 3)), "wrap")
        np.pad(v, 2, constant_values=(1, 2)) | np.pad(a, 1, "maximum") | np.pad(j, (1, 2), "mean")
        np.pad(v, 3, mode="reflect") | np.delete(a, 1, 0) | np.delete(a, -1) | np.delete(v, [0, 3])
        np.delete(a, np.s_[::2], 1) | np.delete(v, i[0]) | !np.delete(v, i) | !np.delete(v, v > 0) | np.insert(v, 2, 9)
        np.insert(a, 1, v[:5], axis=1) | np.insert(v, [1, 1, 7], w[:3]) | np.insert(a, [1], b[:, :2], 1)
        np.insert(v, -1, [1, 2]) | np.insert(a, slice(0, 4, 2), 0, 0) | np.insert(j, 0, 1.7)
        !np.trim_zeros(np.r_[0, 0, v, 0]) | !np.trim_zeros(np.pad(a, 1), "f") | !np.trim_zeros(v * 0)
    """,
    "views": """
        np.flipud(a)[0] = 1 | np.rot90(a)[0] = 1 | np.hsplit(a, 2)[1][...] = 0 | np.atleast_3d(a)[0] = 1
        a.view()[0] = 1 | np.reshape(a.T, (2, 10), order="F")[0] = 1 | np.reshape(a, (2, 10), order="F")[0] = 1
        np.array(a)[0] = 1 | np.asarray(a)[0] = 1 | np.ascontiguousarray(a)[0] = 1 | np.ascontiguousarray(a.T)[0] = 1
        np.real(z)[1] = 5 | a.flatten("F")[0] = 1 | np.meshgrid(v, w, sparse=True)[0][0] = 1 | np.resize(v, 7)[0] = 1
        np.block(v)[0] = 1 | np.copy(a, "F").strides
        x = np.lib.stride_tricks.sliding_window_view(a, (2, 3)); a[1] = 0; x.sum((2, 3))
        np.lib.stride_tricks.sliding_window_view(long, 20).mean(-1)
        np.lib.stride_tricks.sliding_window_view(a, 2, 0).strides
        x = np.lib.stride_tricks.as_strided(a, (3, 2, 2), a.strides[:1] + a.strides); a[1] = 0; x
        np.lib.stride_tricks.as_strided(v, (3,), (16,))[1:] = 0
        !np.lib.stride_tricks.as_strided(v[2:], (2, 3), (-8, 8)) | a[1:].base is a | a.base is None | a[::2].strides
        z.real.strides | (a.T.flags.f_contiguous, a.T.flags["C"], a.flags.owndata)
        x = a + 1; y = x[1:, ::2]; x.shape = (2, -1); x[1] = 0; y[0] = 5; x, y | x = a[1:]; x.shape = 16; x[3] = 0; x
        x = a.T + 1; y = x.T; x[0] = 1; x.shape = (2, 2, 5); y[1] += 1; x, y | !a.shape = 20
        !y = a[1]; a[0] = 0; a.shape = (4, 5); a += 1; y | x = v + 0; x.resize((2, 5), refcheck=False); x
        x = a * 2; x.resize(3, refcheck=False); x | x = a.flat; next(x), list(x)[0], x.copy()
        np.shares_memory(a, a[1:]) | np.may_share_memory(a, b) | np.isfortran(a.T) | z.view(float)
    """,
    "indexing": """
        np.where(m, a, 0) | !np.where(m) | !np.nonzero(k) | !np.flatnonzero(k) | !np.argwhere(m) | np.take(a, i)
        np.take(v, j, mode="wrap") | np.take(a, j, 1, mode="clip") | v.take(i, out=w) | np.take_along_axis(a, k, 1)
        np.choose(k, [a, b, 0]) | k.choose([1, 2, 3]) | np.choose(j, [v, w], mode="wrap")
        np.select([m, a > 0], [f, 2], -1) | !np.compress(m[:, 0], a, 0) | np.compress([0, 1, 1], v) | !np.extract(m, a)
        np.unravel_index(i, (2, 4), "F") | np.ravel_multi_index((i, j), (7, 5), ("raise", "wrap"), "F") | np.diag(v, 1)
        np.diag(a) | np.diagflat(a[:2, :2]) | np.diagonal(c, 1, 0, 2) | np.tril(a) | np.triu(a, 1)
        np.copyto(a, b, where=m) | np.copyto(f, 2) | np.copyto(a[1:], s) | np.put(a, [0, 7, 19], [1, 2])
        np.put(v, j, 0, "clip") | v.put([1], 5) | np.put_along_axis(a, k[:, :1], 9, 1)
        np.put_along_axis(a, i, 0, None) | np.putmask(a, m, b) | np.putmask(a, m, v) | np.place(a, m, [1, 2, 3])
        np.fill_diagonal(a, 0) | np.fill_diagonal(s, [1, 2, 3]) | np.fill_diagonal(c.reshape(20, 3), 1, True)
        np.sort(a, 0) | np.argsort(v) | np.sort(a, None, "stable") | np.sort_complex(j) | np.partition(v, 3)[3]
        np.sort(a, 0, descending=True) | np.argsort(i, stable=True, descending=True) | np.sort(z, descending=True)
        v[np.argpartition(v, 2)[2]] | x = v.copy(); x.partition(2); x[2] | np.lexsort((v, i))
        np.lexsort(np.stack([a, k]), 0) | np.searchsorted(t, v + 3, "right") | !np.unique(i, True, True, True)
        !np.unique(k[:, :2] // 2, True, True, True, 0) | !np.unique(k, axis=1) | !np.unique(n, equal_nan=False)
        !tuple(np.unique_all(i)) | !tuple(np.unique_counts(k)) | !tuple(np.unique_inverse(k))
        !np.sort(np.unique_values(k)) | np.isin(k, [0, 2]) | !np.union1d(i, k) | !np.intersect1d(i, k)
        !np.intersect1d(i, j, return_indices=True) | !np.setdiff1d(i, k) | !np.setxor1d(i, j) | np.packbits(m)
        np.packbits(k, 0, "little") | np.unpackbits(u, 1) | np.unpackbits(u, count=-3, bitorder="little")
    """,
    "mathematics": """
        np.real(z) | np.imag(z) | np.angle(z, True) | np.round(a, 1) | np.around(j, -1) | np.fix(a * 3)
        np.clip(a, 0, 1) | np.clip(a, None, b, out=a) | np.clip(j, min=0) | a.clip(0, 1, b) | np.nan_to_num(e)
        np.nan_to_num(n, copy=False, nan=2) | np.isposinf(e) | np.isneginf(e) | np.isreal(z) | np.iscomplex(v)
        !np.real_if_close(v + 0j) | np.sinc(j / 4) | np.sinc(i) | np.i0(j * 3) | np.i0(f) | np.isclose(a, f)
        !np.allclose(a, a) | !np.array_equal(n, n, True) | np.array_equal(a, v) | !np.array_equiv(a * 0, 0)
        np.dot(a, s) | np.dot(a, s, b) | np.vdot(z, z) | np.inner(a, b) | np.outer(v, i) | np.tensordot(c, a, (2, 0))
        np.kron(s, [1, 2]) | np.cross(c[:, :, 0], [1, 2, 3]) | np.cross(c, c[::-1], axis=1)
        np.cross(a[:, :2], b[:, :2]) | np.cross(a[:, :2], b[:, :3], axisc=0) | np.einsum("ij,kj", a, b)
        np.einsum(a, [0, 1], s, [1, 2], [2, 0]) | np.einsum("ij->j", f, dtype=float)
        np.einsum("ij,jk->ik", a, s, out=b, optimize=True) | np.convolve(v, w[:3]) | np.convolve(w[:4], v, "same")
        np.convolve(long, long[:20], "valid") | np.convolve(i, [1, 2], "same") | np.correlate(z, z[:4], "same")
        np.correlate(z[:4], z, "same") | np.correlate(z[:3], z, "full") | np.correlate(long, long, "full")
        np.convolve(v, e[3:6]) | np.convolve(long, np.r_[np.inf, long[:20]]) | np.correlate(long[:18], long, "same")
        np.diff(a, 2, 0) | np.diff(v, prepend=0) | np.ediff1d(a, 1.0, [2.0, 3.0]) | np.gradient(a) | np.gradient(j, 0.5)
        np.gradient(v, t) | np.gradient(a, t[:5], 2, edge_order=2) | np.gradient(f, 0.1, axis=1, edge_order=2)
        np.trapezoid(a) | np.trapezoid(a, t[:5], axis=0) | np.trapezoid(a, b) | np.trapezoid(j, dx=2)
        np.unwrap(long * 4) | np.unwrap(j, period=4) | np.unwrap(a * 9, 4, 0) | np.interp(v, t - 4, w)
        np.interp(v * 5, t, w, period=3) | np.interp(0.3, t, w, left=-1)
    """,
    "polynomials": """
        np.polyval(v, a) | np.polyval([1, 2], i) | np.polyadd(v, [1, 2]) | np.polysub([1], j) | np.polymul(v, w)
        np.polyder(j, 2) | np.polyint(v, 2, [1, 2]) | np.polyint(j) | !np.polydiv(v, w[:3]) | np.poly(v) | !np.poly(s)
        !np.sort_complex(np.roots(np.r_[0, v, 0])) | !np.sort(np.roots(np.poly(t[:3]))) | np.vander(v, 3)
        np.vander(i, increasing=True) | np.polyfit(t, v, 2) | np.polyfit(t, v, 1, w=p, cov=True)
        !np.polyfit(t[:5], a, 2, full=True) | np.polyfit(t[:5], a, 1, cov="unscaled")
    """,
    "linalg": """
        np.linalg.norm(a, axis=1) | np.linalg.solve(s, v[:4]) | np.linalg.inv(a=s) | np.linalg.det(s)
        tuple(np.linalg.slogdet(s)) | np.linalg.cholesky(a.T @ a) | np.linalg.eigvalsh(s)
        np.linalg.eigh(s).eigenvalues | !np.sort(np.linalg.eigvals(s + s.T))
        !abs(np.linalg.eig(np.triu(s)).eigenvectors) | !np.sort(np.linalg.eig(s - s.T).eigenvalues.imag)
        tuple(np.linalg.qr(a)) | np.linalg.svd(a, compute_uv=False) | np.linalg.svd(s, hermitian=True).S
        np.linalg.svdvals(a) | np.linalg.lstsq(a, v[:5]) | np.linalg.lstsq(s, v[:4]) | np.linalg.matrix_rank(a)
        np.linalg.matrix_rank(a, 1.5) | np.linalg.matrix_rank(v) | np.linalg.pinv(a) | np.linalg.cond(a)
        np.linalg.cond(s, 1) | np.linalg.cond(s * 0, "fro") | np.linalg.multi_dot([v[:5], a, s, b.T])
        np.linalg.matrix_power(s, 3) | np.linalg.tensorinv(s.reshape(2, 2, 4))
        np.linalg.tensorsolve(s.reshape(4, 2, 2), v[:4]) | np.linalg.vector_norm(a, ord=1) | np.linalg.matrix_norm(a)
        np.linalg.outer(v, w) | np.linalg.trace(s) | np.linalg.diagonal(c) | np.linalg.vecdot(a, b)
        np.linalg.matmul(a, s) | np.linalg.matrix_transpose(a) | np.linalg.tensordot(a, b)
        np.linalg.cross(v[:3], w[:3]) | np.fft.fft(v) | np.fft.ifft(z, out=z) | np.fft.rfft(a, 6, 0)
        np.fft.irfft(z, norm="ortho") | np.fft.hfft(z) | np.fft.ihfft(v) | np.fft.fft2(a) | np.fft.ifft2(a)
        np.fft.rfft2(a) | np.fft.irfft2(a) | np.fft.fftn(c) | np.fft.ifftn(c, axes=(0, 2)) | np.fft.rfftn(c)
        np.fft.irfftn(c) | np.fft.fftfreq(5, 0.1) | np.fft.rfftfreq(4) | np.fft.fftshift(a) | np.fft.ifftshift(a, 1)
    """,
    "functions": """
        np.vectorize(lambda x, y: np.sin(x) * y)(f, 2) | np.vectorize(lambda x: (x + 1, x > 0), otypes="fb")(a)
        np.apply_along_axis(lambda x: x[0] * x[1:], 0, a) | np.apply_along_axis(np.sum, 1, c)
        np.apply_along_axis(np.outer, 1, c, [1, 2]) | np.apply_over_axes(np.sum, c, [0, 2])
        np.piecewise(v, [v < 0, v > 0.3], [lambda x: -x, 1, np.exp]) | np.piecewise(a, [m], [2]) | np.shape(a)
        np.ndim([v, w]) | np.size(a, 1) | np.isscalar(v[0]) | np.isscalar(v) | np.iterable(v[0]) | np.iscomplexobj(z)
        np.isrealobj(z) | np.result_type(f, 1.0, u) | np.can_cast(f, float) | np.issubdtype(f.dtype, np.floating)
        np.issubdtype(np.int8, np.inexact) | np.isdtype(np.float32, "real floating") | np.common_type(f) == np.float32
        np.einsum_path("ij,jk", a, s)[0] == ["einsum_path", (0, 1)]
    """,
}


VERSION = tuple(map(int, np.__version__.split(".")[:2]))
# A part of each call that only some releases of NumPy can make, and whether this one can.
_DEPENDENT = {"matvec": VERSION >= (2, 2), "vecmat": VERSION >= (2, 2), "trim_zeros(np.pad": VERSION >= (2, 2)}
_DEPENDENT |= {"cross(a[:, :2]": VERSION < (2, 5), "descending=": VERSION >= (2, 5)}


def calls(table):
    """Return the calls of one table that the installed NumPy can make."""
    written = [call for line in TABLES[table].strip().splitlines() for call in line.strip().split(" | ")]
    return [call for call in written if all(can for part, can in _DEPENDENT.items() if part in call)]
