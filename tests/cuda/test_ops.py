"""Runs the CPU's own tests of the ops again, with every tensor and kernel on the GPU, and the GPU's tests on ranks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from launch import ROOT, find, passes

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cupy")]

# The longest come first, so that the cores finish together.
SUITES = {
    "functions": ["codegen/test_scalar_ops", "nn/test_nn"],
    "programs": ["test_random_programs", "gradients/test_interface"],
    "kernels": ["codegen/test_kernels", "gradients/test_kernels"],
    "runtime": [f"runtime/test_{name}" for name in ("bad_input", "jit", "launching", "tensors")],
}
# Between them these call every routine. On a real GPU, or with NKERN_TEST_LONG=1, all the cases run.
ROUTINES = [
    *("complex scans", "sort", "argsort", "top_k", "isin", "assigning by arrays", "complex functions", "nonzero"),
    *("repeat", "assigning a selection", "fft", "solve of float64", "determinants of complex128", "qr of float64"),
    *("cholesky of complex128", "svd of float64", "eig of complex128"),
]
# The interpreter takes minutes over these, whose float32 forms it runs.
SLOW = "" if os.environ.get("NKERN_TEST_LONG") else "not (avx2-float64 or avx2-float16)"


def files(names):
    return [ROOT / f"tests/{name}.py" for name in names]


def test_the_op_tests_pass(cupy):
    selection = "" if hasattr(cupy, "__version__") else SLOW
    env = {"NKERN_TEST_DEVICE": "cuda", "NKERN_TEST_SEEDS": os.environ.get("NKERN_TEST_SEEDS", "0:10")}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(
            lambda names: passes(["-k", selection, *files(names)], env=env, timeout=1500), SUITES.values()
        )
    assert all(results)


def test_the_routines_pass(cupy):
    (path,) = files(["functions/test_vocabulary"])
    chosen = [*(f"{path}::test_values[{name}]" for name in ROUTINES), f"{path}::test_gradients[repeat]"]
    is_whole = hasattr(cupy, "__version__") or not SLOW
    assert passes([path] if is_whole else chosen, env={"NKERN_TEST_DEVICE": "cuda"}, timeout=1500)


@pytest.mark.parametrize(
    "ranks, marker, names",
    [
        (2, "gpu_ranks", ["cuda/test_device"]),
        (3, "ranks or gpu_ranks", ["test_random_programs", "cuda/test_device", "runtime/test_tensors"]),
    ],
    ids=["2", "3"],
)
def test_on_ranks(ranks, marker, names):
    if not find():
        pytest.skip("there is no mpiexec")
    env = {"NKERN_TIMEOUT": 300, "NKERN_TEST_SEEDS": "100:102", "NKERN_TEST_DEVICE": "cuda" if ranks == 3 else "cpu"}
    options = ["-m", marker, "-k", "not (gpt or outside or threads or beside_numpy)" if ranks == 3 else ""]
    assert passes([*options, *files(names)], ranks, env) == ranks
