"""A user's kernel is compiled again when anything that it reaches has changed, and only then.

Numba cannot compile an `assert` that pytest has rewritten: PYTEST_DONT_REWRITE.
"""

import math
import types

import gpu
import numpy as np
import pytest
from launch import run
from users_kernels import MARKS, cuda, defined, float32, there

import nkern as nk
from nkern.backends import cache
from nkern.backends.cuda import compiler, driver

pytestmark = MARKS


REACHING = """
    @cuda.jit(device=True)
    def inner(x, by={default}):
        return x * GAIN + by + {literal}

    def made(captured):
        @cuda.jit
        def reach(x, out):
            out[0] = inner(x[0]) + captured + TABLE[1] + PAIR[0] + settings.SHIFT + FUNCTION(x[0])
        return reach
    """


def reaching(default=0, literal=0, captured=0, gain=1, table=0, pair=0, shift=0, function=math.floor):
    settings = types.ModuleType("settings")
    settings.SHIFT = shift
    given = {"GAIN": gain, "TABLE": np.array([0, table]), "PAIR": (pair, 0), "settings": settings, "FUNCTION": function}
    names = defined(REACHING.format(default=default, literal=literal), **given)
    return nk.op("n -> n", whole="n")(names["made"](captured)), names


@pytest.mark.parametrize(
    "change",
    [{name: 1} for name in ("default", "literal", "captured", "table", "pair", "shift")]
    + [{"gain": 3}, {"function": math.ceil}],
    ids=lambda change: next(iter(change)),
)
def test_whatever_a_kernel_reaches_is_in_its_key(change):
    x = there([0.5])
    assert reaching()[0](x).tolist() == [0.5]
    assert reaching(**change)[0](x).tolist() == [1.5]


def test_device_functions_of_njit_and_with_declared_types():
    add_one = pytest.importorskip("numba").njit(lambda x: x + 1)
    # Numba compiles this at once, for the GPU that it finds.
    with compiler._numba_cuda(driver.own_architecture()):
        second = cuda.jit("float32(float32[:])", device=True)(lambda x: x[1])

    @cuda.jit
    def calling(x, out):
        out[0] = add_one(second(x))

    assert nk.op("n -> ", whole="n")(calling)(there(np.float32([1, 5]))).tolist() == 6


def test_a_change_after_the_first_call_is_seen(calls):
    (reach, names), x = reaching(), there([0.5])
    assert reach(x).tolist() == [0.5]
    compiles = calls(compiler, "build")
    assert reaching()[0](x).tolist() == [0.5] and not compiles
    names["GAIN"] = 5
    assert reach(x).tolist() == [2.5]
    names["TABLE"][1] = 10
    assert reach(x).tolist() == [12.5]
    names["inner"] = cuda.jit(device=True)(lambda x: -x)
    assert reach(x).tolist() == [9.5]


def test_jit_options_are_in_the_key(calls):
    def divide(x, out):
        out[0] = x[0] / x[1]

    loads = calls(driver, "load")
    for options in ({}, {"fastmath": True}, {"max_registers": 24}, {"launch_bounds": (64, 2)}):
        assert nk.op("n -> n", whole="n")(cuda.jit(**options)(divide))(there(np.float32([1, 4]))).tolist() == [0.25, 0]
    assert len({image for image, _, _ in loads}) == 4


def test_an_extension_of_numba_is_never_stored(calls):
    from numba.cuda.extending import overload

    def kernel_with(value):
        def plain():
            pass

        overload(plain, target="cuda")(lambda: lambda: value)

        @cuda.jit
        def extended(x, out):
            out[0] = plain()

        return nk.op("n -> n", whole="n")(extended)

    x = there([0.0])
    assert kernel_with(1)(x).tolist() == [1]
    looks = calls(cache, "built")
    assert kernel_with(2)(x).tolist() == [2] and not looks


def test_a_users_instruction_is_in_the_key(calls):
    from nkern.backends.cuda.intrinsics import instruction

    def kernel_with(name):
        operation = instruction(f"{name}.f32 $0, $1;", [float32], [float32], is_pure=True)

        @cuda.jit
        def unary(x, out):
            out[0] = operation(x[0])

        return nk.op("n -> n", whole="n")(unary)

    x = there(np.float32([2]))
    assert kernel_with("abs")(x).tolist() == [2]
    looks = calls(cache, "built")
    assert kernel_with("neg")(x).tolist() == [-2] and len(looks) == 1


WARM = """
import sys
import nkern as nk
from numba import cuda

@cuda.jit(device=True)
def tripled(x):
    return 3 * x

@cuda.jit
def triple(x, out):
    i = cuda.grid(1)
    if i < x.size:
        assert x[i] >= 0, "it is negative"
        out[i] = tripled(x[i])

imported = set(sys.modules)
x = nk.asarray([1.0, 2.0], placement="cuda")
op = nk.op("n -> n")(triple)
assert op(x).tolist() == [3, 6]
try:
    op(nk.asarray([-1.0], placement="cuda"))
except AssertionError as error:
    print(error)
print([name for name in set(sys.modules) - imported if name.startswith("numba") or name.endswith("intrinsics")])
"""


def test_a_warm_start_imports_no_more_of_numba(tmp_path):
    (path := tmp_path / "warm.py").write_text(WARM)
    cold, warm = (run([gpu.__file__, path]).stdout.splitlines() for _ in range(2))
    assert cold[0] == warm[0] == f"it is negative (in the kernel triple, at {path}:14)"
    assert (cold[1] == "[]", warm[1]) == (False, "[]")
