"""What a user's kernel raises, and the mistakes that are refused.

Numba cannot compile an `assert` that pytest has rewritten: PYTEST_DONT_REWRITE.
"""

import math

import numpy as np
import pytest
from users_kernels import MARKS, cuda, defined, float32, scale, scaled, there

import nkern as nk
from nkern.backends.cuda.users import kernels as users_kernels

pytestmark = MARKS


class TooLargeError(Exception):
    pass


@cuda.jit(device=True)
def root(x):
    if x > 100:
        raise TooLargeError("it is over 100")
    return math.sqrt(x)


def test_what_a_kernel_raises_is_raised(calls):
    @nk.op("n -> n")
    @cuda.jit
    def roots(x, out):
        i = cuda.grid(1)
        if i < x.size:
            assert x[i] >= 0, "a root needs a positive number"
            out[i] = root(x[i])

    for function in (roots, nk.jit(roots)):
        with pytest.raises(AssertionError, match=r"needs a positive number .*roots, at .*test_errors.py:\d+"):
            function(there([1.0, -1.0]))
        with pytest.raises(TooLargeError, match="it is over 100"):
            function(there([1.0, 101.0]))
        assert function(there([4.0, 9.0])).tolist() == [2, 3]


@pytest.mark.parametrize("step", ["cuda.gridsize(1)", "cuda.blockDim.x * cuda.gridDim.x"])
def test_a_kernel_that_cannot_raise_is_not_waited_for(step, calls):
    text = f"""
        @cuda.jit
        def halved(x, out):
            for i in range(cuda.grid(1), x.size, {step}):
                out[i] = x.ravel()[i] // 2
        """
    halved = nk.op("n -> n")(defined(text)["halved"])
    x = there(np.arange(4))
    waits = calls(users_kernels, "to_host")
    result = halved(x)
    assert not waits
    assert result.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "body, message",
    [
        ("out[0] = x[0, 0]", r"cannot compile wrong for \(readonly array\(float64, 1d, C\)"),
        ("x[0] = 1", "write only to out"),
        ("return x[0]", "returns nothing"),
        ("out[0] = undefined", "undefined"),
        ("out[0] = np.zeros(3)[0]", "cannot compile wrong"),
        ("out[:] = x + 1", "one element at a time"),
    ],
)
def test_a_kernel_that_does_not_compile_says_why(body, message):
    wrong = defined(f"@cuda.jit\ndef wrong(x, out):\n    {body}")["wrong"]
    with pytest.raises(nk.ArgumentTypeError, match=message):
        nk.op("n -> n")(wrong)(there(np.ones(2)))


@pytest.mark.parametrize("body", ["cuda.atomic.add(out, 0, x[0])", "out[0] = cuda.shared.array(4, x.dtype)[0]"])
def test_what_half_types_lack_has_its_fix(body):
    wrong = defined(f"@cuda.jit\ndef wrong(x, out):\n    {body}")["wrong"]
    with pytest.raises(nk.ArgumentTypeError, match="Use float32"):
        nk.op("n -> n")(wrong)(there(np.ones(2, np.float16)))


def test_a_kernel_that_cannot_be_linked_says_why():
    external = cuda.declare_device("elsewhere", "float32(float32)")

    @cuda.jit
    def calling(x, out):
        out[0] = external(x[0])

    @cuda.jit(launch_bounds=32)
    def greedy(x, out):
        slots = cuda.shared.array(2**16, float32)
        slots[cuda.threadIdx.x] = x[0]
        cuda.syncthreads()
        out[0] = slots[int(x[1])]

    with pytest.raises(nk.UnsupportedError, match="calls elsewhere"):
        nk.op("n -> n")(calling)(there(np.float32([1, 2])))
    with pytest.raises(nk.ArgumentError, match="too much shared data"):
        nk.op("n -> n")(greedy)(there(np.float32([1, 2])))


def test_mistakes_in_making_or_calling_the_op():
    with pytest.raises(nk.PlacementError, match="cannot run on the CPU"):
        scaled(nk.ones(3))
    for function, options, message in [
        (cuda.jit(lambda x, result: None), {}, "no parameter out"),
        (cuda.jit(lambda out, x: None), {}, "operands first"),
        (cuda.jit(lambda x, out, *rest: None), {}, "Name each"),
        (root, {}, "device function"),
        (scale, {"host": True}, "Leave out host"),
        (scale, {"launch": lambda y: (1, 1)}, "'y', which is not a parameter"),
        (scale, {"launch": 256}, "Give .blocks, threads."),
        (np.negative, {"launch": (1, 1)}, "launch is for a cuda.jit kernel"),
    ]:
        with pytest.raises(nk.Error, match=message):
            nk.op("n -> n", **options)(function)


def test_check_op_finds_a_wrong_signature_and_a_wrong_gradient(rng):
    @cuda.jit
    def before(x, out):
        i = cuda.grid(1)
        if 0 < i < x.size:
            out[i] = x[i - 1]

    a = rng.normal(size=12).astype(np.float32)
    nk.testing.check_op(scaled, a, 3.0)
    nk.testing.check_op(nk.op("n -> n", halo={"n": (1, 0)})(before), a)
    with pytest.raises(AssertionError, match="n is cut at"):
        nk.testing.check_op(nk.op("n -> n")(before), a)
    with pytest.raises(AssertionError, match="finite differences"):
        nk.testing.check_op(nk.op("n -> n", gradient=lambda g, x, factor: g)(scale), a)
