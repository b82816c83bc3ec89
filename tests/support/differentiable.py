"""A call of each differentiable function that the vocabulary lacks, written for nkern alone."""

import numpy as np

import nkern as nk

IDS = np.array([[1, 4, 1], [0, 4, 2]])
MASK = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0]], bool)


def assigned(x, y):
    x = x * 2
    x[1:, ::2] = y
    x[0] *= x[1]
    return x


def each(names, *shapes, module=nk):
    return {name: (getattr(module, name), *shapes) for name in names.split()}


# A function, and the shapes of its arguments, whose elements are from 0.25 to 2 in size. A list marks positive ones.
CASES = {
    **each("negative abs exp expm1 tanh erf sin cos square reciprocal floor sign", (5,)),
    **each("sqrt log log1p", [5]),
    **each("add subtract multiply divide remainder maximum minimum", (3, 1, 2), (4, 2)),
    **each("sum prod mean var std max min", (3, 4)),
    **each("softmax log_softmax logsumexp gelu relu silu sigmoid", (3, 4), module=nk.nn),
    "pow": (nk.pow, [3, 2], (2,)),
    "scalars": (lambda x: (2 - x / 3) ** 3 * 0.5 + 2.0**x + x**0, (5,)),
    "where": (lambda x, y: nk.where(x > 0, x * x, y) + nk.clip(x, -1, 1), (3, 2), (2,)),
    "reduce an axis": (lambda x: nk.max(x, axis=0) * nk.prod(x, axis=0) + nk.var(x, axis=(0, 2))[:, None], (2, 3, 2)),
    "matmul": (nk.matmul, (2, 3, 4), (4, 2)),
    "stacked matmul": (nk.matmul, (2, 1, 3, 2), (3, 2, 2)),
    "vectors": (lambda a, b: a @ b @ a + nk.vecdot(a, a) + nk.tensordot(b, b), (3,), (3, 3)),
    "movement": (lambda x: nk.broadcast_to(nk.permute_dims(x, (2, 0, 1)).reshape(4, 3), (2, 4, 3)), (3, 2, 2)),
    "slices": (lambda x: x[::-2, 1:] * x[1, None, :2], (5, 3)),
    "concat": (lambda x, y: nk.concat([x, y, x[:0], x]), (2, 3), (1, 3)),
    "assignment": (assigned, (3, 4), (2,)),
    "take": (lambda x: x[:, IDS - 2], (2, 5)),
    "take_along_axis": (
        lambda x: nk.take_along_axis(x, IDS, axis=1) * nk.take_along_axis(x, IDS[:, :1], axis=1),
        (2, 5),
    ),
    "boxing": (
        lambda x: (
            x.to(sbp=nk.P).to(sbp=[nk.S(1)] * x.placement.ndim).to(placement=nk.Placement("cpu", [0])).to(x.placement)
            * x
        ),
        (3, 2),
    ),
    "embedding": (lambda table: nk.nn.embedding(IDS, table), (5, 2)),
    "tanh gelu": (lambda x: nk.nn.gelu(x, "tanh"), (5,)),
    "layer_norm": (nk.nn.layer_norm, (2, 2, 3), (3,), (3,), []),
    "rms_norm": (nk.nn.rms_norm, (3, 4), (4,)),
    "cross_entropy": (lambda x: nk.nn.cross_entropy(x, IDS, ignore_index=2), (2, 3, 5)),
    "attention": (lambda q, k, v: nk.nn.attention(q, k, v, True), (1, 4, 2, 2), (1, 2, 3, 2), (1, 2, 3, 1)),
    "rotary": (lambda x: nk.nn.rotary(x, 2, 9), (2, 3, 4)),
    "masked attention": (lambda q, k: nk.nn.attention(q, k, k, mask=MASK), (2, 1, 3, 1), (1, 1, 4, 1)),
    "biased attention": (lambda q, b, s: nk.nn.attention(q, q, q, False, b, s), (1, 2, 2, 2), (2, 2), ()),
}
