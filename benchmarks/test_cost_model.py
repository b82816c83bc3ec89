"""Predicted beside measured time, for kernels that calibration does not run."""

import statistics
import timeit

import numpy as np
import pytest

import nkern as nk
from nkern import kernels, nn

F16, F32, F64, I64 = np.float16, np.float32, np.float64, np.int64


def attention_gradients(q, k, v):
    return nk.grad(lambda *xs: nk.sum(nn.attention(*xs, causal=True) * q), (0, 1, 2))(q, k, v)


# A name, a function, a dtype and the operands' shapes.
CASES = [
    ("add, small", nk.add, F32, [(20000,)] * 2),
    ("add, in cache", nk.add, F32, [(400, 500)] * 2),
    ("add, large", nk.add, F32, [(3000, 5000)] * 2),
    ("axpy, float64", lambda a, b: a * 2 + b, F64, [(1000, 1001)] * 2),
    ("where, int64", lambda a, b: nk.where(a > b, a, b * 3), I64, [(700, 300)] * 2),
    ("cast", lambda a: a.astype(F32), F16, [(2000, 2000)]),
    ("transposed add", lambda a: a + a.T, F32, [(1000, 1000)]),
    ("exp", nk.exp, F32, [(500, 600)]),
    ("log, float64", nk.log, F64, [(300, 1000)]),
    ("tanh", nk.tanh, F32, [(1500, 1000)]),
    ("sin", nk.sin, F32, [(100000,)]),
    ("gelu", nn.gelu, F32, [(512, 3072)]),
    ("silu gate", lambda a, b: nn.silu(a) * b, F32, [(256, 2048)] * 2),
    ("sum of all", nk.sum, F32, [(3000, 1000)]),
    ("sum of rows", lambda a: a.sum(1), F32, [(5000, 4000)]),
    ("max of columns", lambda a: a.max(0), F32, [(2000, 700)]),
    ("argmax", lambda a: a.argmax(1), F32, [(300, 5000)]),
    ("softmax, short rows", nn.softmax, F32, [(20000, 40)]),
    ("softmax, long rows", nn.softmax, F32, [(128, 50257)]),
    ("layer norm", nn.layer_norm, F32, [(512, 768), (768,), (768,)]),
    ("RMS norm, float16", nn.rms_norm, F16, [(2048, 1024), (1024,)]),
    ("product, small", nk.matmul, F32, [(96, 96)] * 2),
    ("product", nk.matmul, F32, [(1000, 900), (900, 1100)]),
    ("product, float64", nk.matmul, F64, [(600, 600)] * 2),
    ("product, thin", nk.matmul, F32, [(2, 6000), (6000, 6000)]),
    ("product with GELU", lambda a, b: nn.gelu(a @ b), F32, [(512, 256), (256, 2048)]),
    ("products, stacked", nk.matmul, F32, [(48, 128, 64), (48, 64, 128)]),
    ("attention, causal", lambda *xs: nn.attention(*xs, causal=True), F32, [(2, 8, 512, 64)] * 3),
    ("attention's gradients", attention_gradients, F32, [(2, 8, 256, 64)] * 3),
    ("40 kernels in a launch", lambda *xs: [nk.exp(x) * x for x in xs], F32, [(9000,)] * 40),
]


@pytest.mark.group("model")
def test_predictions(contest):
    contest.once(nk.calibrate, False)
    rng, errors = np.random.default_rng(0), []
    for name, function, dtype, shapes in CASES:
        fused = kernels.fuse(function)
        arrays = [nk.asarray(rng.uniform(1, 2, shape), dtype).numpy() for shape in shapes]
        timer = timeit.Timer(lambda fused=fused, arrays=arrays: fused(*arrays))
        repeats = max(int(0.02 / min(timer.repeat(3, 1))), 1)
        predicted, measured = fused.explain(*arrays).seconds, statistics.median(timer.repeat(9, repeats)) / repeats
        errors.append(abs(predicted / measured - 1))
        contest.figure(f"of {name}", predicted / measured, "times the measured time")
    contest.figure("median error", 100 * statistics.median(errors), "%", 25)
    contest.figure("worst error", 100 * max(errors), "%")
