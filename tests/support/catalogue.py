"""A call of each public function whose result's shape is known beforehand, to be planned rather than run.

A call is the text of an expression, in which nkern's public names need no prefix.
"""

import functools
import re

import nkern as nk
from nkern.infer import TensorSpec
from nkern.infer.functions.arithmetic import ELEMENTWISE

# The shape, in terms of m and n, and the dtype of each operand that a call can name.
OPERANDS = {
    **dict.fromkeys("xy", ("mn", nk.float32)),
    "z": ("mn", nk.complex64),
    "k": ("mn", nk.int64),
    "a": ("nn", nk.float32),
    "s": ("mnn", nk.float32),
    "v": ("m", nk.float32),
    "i": ("m", nk.int64),
    "w": ("n", nk.float32),
}
# These are broadcast, whatever the layout of the others.
SMALL = "w"


def assign(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def stencil(u):
    u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def _elementwise(name):
    special = {"astype": "x, float64", "clip": "x, 0, 1", "where": "x > 0, x, y", "bitwise_invert": "k"}
    if name in special:
        return f"{name}({special[name]})"
    usual = "k, k" if name.startswith("bitwise") else "x, y" if len(ELEMENTWISE[name].operands) == 2 else "x"
    return f"{name}({usual})"


def _each(names, arguments, prefix=""):
    return [f"{prefix}{name}({arguments})" for name in names.split()]


CALLS = {
    "Elementwise": [
        *(_elementwise(name) for name in sorted({*ELEMENTWISE, "astype", "where"} - {"deg2rad", "rad2deg"})),
        *("x * 2", "x + w", "z * z", "exp(z)", "isclose(x, y)", "tril(x)", "triu(x)", "zeros_like(x)"),
        *_each("copy deg2rad rad2deg nan_to_num", "x"),
        "unravel_index(k, (m, n))",
        *_each("gelu relu sigmoid silu", "x", "nn."),
        "nn.dropout(x, 0.1, key)",
    ],
    "Reductions and scans": [
        *_each("sum mean prod max min any all count_nonzero argmax argmin var std", "x, 0"),
        *_each("nansum nanmean nanprod nanmax nanmin nanargmax nanargmin nanvar nanstd ptp", "x, 0"),
        *("average(x, 0, v)", "histogram(x, 10, (0, 1))", "cov(x, rowvar=False)", "corrcoef(x, rowvar=False)"),
        *_each("sum max argmax var", "x"),
        *_each("cumulative_sum cumulative_prod", "x, axis=0"),
        *_each("cumsum cumprod", "x"),
        *_each("softmax log_softmax logsumexp layer_norm rms_norm", "x", "nn."),
        *("nn.cross_entropy(x, i)", "linalg.vector_norm(x, axis=0)", "linalg.matrix_norm(x)", "linalg.norm(x)"),
    ],
    "Shapes and shifts": [
        *("permute_dims(x)", "matrix_transpose(x)", "swapaxes(x, 0, 1)", "moveaxis(x, 0, 1)", "expand_dims(x)"),
        *("squeeze(x[None])", "broadcast_to(x, (2, m, n))", "broadcast_arrays(x, w)", "meshgrid(v, w)"),
        *("ravel(x)", "reshape(x, (m // 2, 2 * n))", "reshape(x, (n, m))", "stack([x, y])", "unstack(x[:2])"),
        *("concat([x, y])", "vstack([x, y])", "hstack([x, y])", "repeat(x, 2, 0)", "tile(x, (2, 1))"),
        *(
            "append(x, y, 0)",
            "column_stack([x, v])",
            "split(x, 2)",
            "array_split(x, 3)",
            "atleast_1d(x)",
            "atleast_2d(x)",
        ),
        *("x[1:]", "x[::2]", "x[3]", "x[::-1]", "flip(x, 0)", "roll(x, 1, 0)", "diff(x, axis=0)", "stencil(x)"),
        *("pad(x, 1)", 'pad(x, 1, "edge")', 'pad(x, 1, "reflect")', 'pad(x, 1, "wrap")'),
        *("diagonal(a)", "trace(a)", "diag(a)", "linalg.diagonal(a)", "linalg.trace(a)"),
    ],
    "Sorting and indexing": [
        *_each("sort argsort median nanmedian", "v"),
        *_each("sort argsort median nanmedian", "x, 0"),
        *_each("quantile nanquantile percentile nanpercentile", "v, 0.1"),
        *("top_k(v, 5)", "top_k(x, 5, 0)", "searchsorted(v, w)", "searchsorted(w, x)", "searchsorted(v, v + 1)"),
        *(
            "isin(x, w)",
            "isin(w, x)",
            "interp(x, w, w)",
            "x[i]",
            "take(x, i, 0)",
            "x[[3, 1, 4]]",
            "take_along_axis(x, k, 0)",
        ),
        *("assign(x, i, y)", "assign(x, [3, 1, 4], 0)", "assign(x, x > 0, 0)", "nn.embedding(i, x)"),
        *("bincount(i, length=n)", "segment_sum(x, i, 8)", "segment_sum(x, i, m)"),
        *("random.permutation(key, x)", "random.categorical(key, x)"),
    ],
    "Matrix multiplication and linear algebra": [
        *("matmul(x, w)", "dot(x, w)", "x.T @ y", "x @ a", "tensordot(x, y, (0, 0))", 'einsum("ij,ik->jk", x, y)'),
        *(
            "vecdot(x, y)",
            "inner(x, w)",
            "kron(v, w)",
            "outer(v, w)",
            "linalg.outer(v, w)",
            "linalg.cross(x[:, :3], y[:, :3])",
        ),
        *_each("qr svdvals pinv matrix_rank", "x", "linalg."),
        *("linalg.svd(x, False)", "linalg.lstsq(x, v)", "linalg.solve(a, w)", "linalg.matrix_power(a, 3)"),
        *_each("cholesky det slogdet eig eigvals eigh eigvalsh inv qr svd", "a", "linalg."),
        *("linalg.inv(s)", "linalg.solve(s, w)", "nn.attention(s[None], s[None], s[None])"),
    ],
    "Fourier transforms": [
        *_each("fft ifft irfft hfft fft2 ifft2 irfft2 fftn ifftn irfftn", "z", "fft."),
        *_each("rfft ihfft rfft2 rfftn fftshift ifftshift", "x", "fft."),
        "fft.fft(v)",
    ],
}


def operand_names(call):
    return list(dict.fromkeys(re.findall(rf"(?<![\w.\"])[{''.join(OPERANDS)}](?![\w\"])", call)))


@functools.cache
def _namespace():
    return {name: getattr(nk, name) for name in nk.__all__} | {"assign": assign, "stencil": stencil}


def function_of(call, m, n):
    """Return a call as a function of its operands, which gives a list of tensors."""

    def function(*operands):
        given = dict(zip(operand_names(call), operands, strict=True))
        found = eval(call, _namespace() | given | {"m": m, "n": n, "key": nk.random.key(0)})
        return list(found) if isinstance(found, tuple | list) else [found]

    return function


def specs_of(call, m, n, placement, sbp):
    """Describe a call's operands. A vector is broadcast where `sbp` splits an axis that it lacks."""
    for name in operand_names(call):
        shape, dtype = OPERANDS[name]
        own = [nk.B if name in SMALL or (entry.axis or 0) >= len(shape) else entry for entry in sbp]
        yield TensorSpec.create([{"m": m, "n": n}[extent] for extent in shape], dtype, placement, own)


def planned(function, specs, rank=1):
    """Return one rank's plan, and the specs of the results."""
    found = []

    def noted(*operands):
        results = list(function(*operands))
        found.extend([x.spec for x in results])
        return results

    return nk.jit(noted).job(*specs).plan(rank=rank), found
