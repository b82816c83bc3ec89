"""Row kernels on a GPU beside torch and torch.compile, and a launch beside CuPy's."""

import pytest

from nkern import infer

BANDWIDTH = 2.8e12


@pytest.fixture(autouse=True)
def gpu(contest):
    if "cuda" not in infer.current_environment().devices:
        contest.skip("missing device: a GPU")


@pytest.mark.parametrize(
    "rows, columns, dtype", [(32768, 4096, "float32"), (8192, 32768, "float32"), (32768, 8192, "bfloat16")]
)
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "rms_norm", "cross_entropy"])
def test_gpu_rows(contest, name, rows, columns, dtype):
    case, size = ["gpu_rows", name, rows, columns, dtype], 4 if dtype == "float32" else 2
    seconds = contest.run(
        case, "nkern", ["torch", "torch.compile"], target=1, tolerance=1e-4 if size == 4 else 0.13, rounds=5
    )
    speed = rows * columns * size * (1 if name == "cross_entropy" else 2) / seconds
    contest.note(f"{speed / 1e12:.2f} TB/s, against 2.8 on an H100  {'met' if speed >= BANDWIDTH else 'MISSED'}")


def test_gpu_launch(contest):
    contest.run(["gpu_launch"], "nkern", ["CuPy"], target=1, tolerance=0, rounds=11)
