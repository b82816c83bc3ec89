"""Runs the CPU's own tests of the ops again, with every tensor and kernel on the GPU, and the GPU's tests on ranks."""

import pytest
from gpu_suites import FEATURES, ON_RANKS, OPS, SEEDS, SEEDS_ON_RANKS, VOCABULARY
from launch import ROOT, find, passes
from layouts import LONG

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cupy")]

ON_GPU = {"NKERN_TEST_DEVICE": "cuda"}
# The short run takes one dtype of each sweep, and leaves out what takes the interpreter seconds.
SLOW = [
    *("float64", "float16 and not bfloat16", "int8", "int16", "int64", "bool"),
    *("test_attention and not strides", "in_every_float", "every_layout", "every_cast", "trailing_axes"),
    *("beside_their_operands", "test_closing", "integers_compare", "reductions_keep_special_values"),
    *("norms_and_losses", "beside_numpy", "boxing_between", "test_interface and not errors"),
]
# Between them, these and test_special_values.py call every routine.
ROUTINES = [
    *(
        "cumulative_prod",
        "sort",
        "argsort",
        "top_k",
        "isin",
        "assigning by arrays",
        "nonzero",
        "assigning a selection",
        "fft",
    ),
    *("solve of float64", "qr of float64"),
]


def path(name):
    return ROOT / f"tests/{name}.py"


def test_a_share_of_the_op_tests_pass():
    selection = " and ".join(f"not ({words})" for words in SLOW)
    routines = [f"{path(VOCABULARY)}::test_values[{name}]" for name in ROUTINES]
    env = ON_GPU | {"NKERN_TEST_SEEDS": "0:2", "NKERN_TEST_LONG": ""}
    assert passes(["-k", f"test_values or ({selection})", *map(path, OPS), *routines], env=env, timeout=1500)


@pytest.mark.long
@pytest.mark.parametrize("name", [VOCABULARY, *OPS, *FEATURES])
def test_all_the_op_tests_pass(name):
    assert passes([path(name)], env=ON_GPU | SEEDS, timeout=3000)


@pytest.mark.skipif(not find(), reason="there is no mpiexec")
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.long)])
def test_the_gpus_own_tests_pass_on_ranks(ranks):
    names = ["test_device", "test_examples", "users/test_ops", "users/test_grids"]
    files = [path(f"backends/cuda/{name}") for name in names]
    assert (
        passes(
            ["-m", "gpu_ranks", "-k", "" if LONG else "not memory_types", *files],
            ranks,
            {"NKERN_TIMEOUT": 300},
            timeout=3000,
        )
        == ranks
    )


@pytest.mark.long
@pytest.mark.skipif(not find(), reason="there is no mpiexec")
def test_op_tests_pass_on_ranks():
    options = ["-m", "ranks", "-k", "not (outside or threads or beside_numpy)"]
    env = ON_GPU | SEEDS_ON_RANKS | {"NKERN_TIMEOUT": 300}
    assert passes([*options, *map(path, ON_RANKS)], 3, env, timeout=3000) == 3
