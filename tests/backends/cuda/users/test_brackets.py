"""A user's kernel that a Python function launches, as `kernel[blocks, threads](...)`.

Numba cannot compile an `assert` that pytest has rewritten: PYTEST_DONT_REWRITE.
"""

import gpu
import numpy as np
import pytest
from users_kernels import MARKS, cuda, scale, there

import nkern as nk

pytestmark = MARKS


@pytest.mark.parametrize("configured", [lambda n: scale[-(-n // 32), 32], lambda n: scale.forall(n)])
def test_a_launch_in_brackets_is_on_the_current_stream(configured, cupy):
    @nk.op("m n -> m n")
    def twice_plus_one(x):
        out = cupy.empty_like(x)
        configured(x.size)(x, out, np.float32(2))
        return out + 1

    a = np.arange(70.0).reshape(2, 35)
    with cupy.cuda.Stream(non_blocking=True):
        assert twice_plus_one(there(a) + 1).tolist() == (2 * a + 3).tolist()


def test_a_launch_in_brackets_takes_any_strides():
    @cuda.jit
    def add_into(pair, amounts):
        i, j = cuda.grid(2)
        if i < pair[0].shape[0] and j < pair[0].shape[1]:
            pair[1][i, j] = pair[0][i, j] + amounts[0] * amounts[1]

    @nk.op("m n -> n m", whole="m")
    def turned(x, out):
        add_into[(1, 1), (8, 8)]((x.T, out[:, ::-1]), (2, 0.5))

    a = np.arange(15.0).reshape(3, 5)
    assert turned(there(a)).tolist() == (a.T[:, ::-1] + 1).tolist()


def test_a_launch_that_only_numba_can_make_is_ordered_with_the_current_stream(cupy, monkeypatch):
    if not gpu.is_interpreted():
        pytest.skip("it replaces Numba's launch, which the interpreter lacks")
    from nkern.backends.cuda.users import interception

    def numbas_call(self, args, launch_config):
        x, out, factors = args
        with cupy.cuda.Stream.null:
            cupy.multiply(x, factors[0], out=out)

    kind = type(scale)
    monkeypatch.setattr(kind, "call", numbas_call)
    monkeypatch.setattr(kind, "forall", kind.forall)
    monkeypatch.setattr(interception, "_wrap_dispatcher", interception._wrap_dispatcher.__wrapped__)
    kernel = cuda.jit(lambda x, out, factors: None)

    @nk.op("n -> n")
    def tripled(x, out):
        kernel[1, 32](x, out, np.array([3.0]))

    with cupy.cuda.Stream(non_blocking=True):
        assert tripled(there(np.arange(3.0)) + 1).tolist() == [3, 6, 9]
