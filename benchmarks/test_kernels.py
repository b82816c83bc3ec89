"""Row kernels beside torch, and products beside OpenBLAS, in float32."""

import pytest


@pytest.mark.parametrize("rows, columns", [(64, 768), (256, 1024), (1000, 1001), (8192, 4096)])
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "rms_norm", "gelu", "gelu_tanh"])
def test_rows(contest, name, rows, columns):
    peers = ["torch"] if "norm" in name else ["torch", "torch out="]
    contest.run(["row_kernel", name, rows, columns], "nkern", peers, target=1, tolerance=2e-5, rounds=7)


@pytest.mark.parametrize(
    "m, k, n, transposes",
    [
        (256, 256, 256, "NN"),
        (1000, 999, 1001, "NN"),
        (1024, 1024, 1024, "NN"),
        (1024, 1024, 1024, "NT"),
        (1024, 1024, 1024, "TN"),
        (2048, 2048, 2048, "NN"),
        (512, 768, 3072, "NN"),
        (512, 3072, 768, "NN"),
        (16, 4096, 4096, "NN"),
        (4, 4096, 4096, "NN"),
        (1, 8192, 8192, "NN"),
        (1, 768, 50257, "NT"),
    ],
)
def test_product(contest, m, k, n, transposes):
    contest.run(["product", m, k, n, transposes], "nkern", ["OpenBLAS"], target=0.95, tolerance=2e-5, rounds=11)
