"""The text of a generated kernel, made an op.

Numba cannot compile an `assert` that pytest has rewritten: PYTEST_DONT_REWRITE.
"""

import difflib
import re
import runpy

import numpy as np
import pytest
import reference
from launch import ROOT
from layouts import assert_matches
from users_kernels import MARKS, cuda, defined, there

import nkern as nk
from nkern import kernels
from nkern.backends.cuda import driver
from nkern.backends.cuda.users.snapshots import Snapshot

pytestmark = MARKS


def pasted(function, *arrays):
    text = function.source(*arrays, form="numba")
    (name,) = re.findall(r"^def (\w+)", text, re.MULTILINE)
    return defined(text)[name]


def test_a_generated_kernel_that_gets_other_axes_says_where_to_look():
    rows = np.ones((2, 8), np.float32)
    merged = nk.op("m n -> m n")(pasted(kernels.relu, rows))
    with pytest.raises(nk.ArgumentTypeError, match="listed above its source"):
        merged(there(rows))


def normalized(x):
    largest = x.max(1, keepdims=True)
    return largest, x / largest


GENERATED = {
    "softmax": (kernels.softmax, "m n -> m n", [(9, 200)], reference.softmax),
    "short rows": (kernels.softmax, "m n -> m n", [(70, 3)], reference.softmax),
    "a block for each row": (kernels.softmax, "m n -> m n", [(2, 4099)], reference.softmax),
    "layer_norm": (kernels.layer_norm, "m n, n, n -> m n", [(5, 96), (96,), (96,)], reference.layer_norm),
    "elementwise": (kernels.fuse(lambda x, b: nk.tanh(2 * x + b)), "m n, n -> m n", [(7, 64), (64,)], None),
    "columns": (kernels.fuse(lambda x: x.sum(0)), "m n -> n", [(40, 256)], None),
    "no axes": (kernels.fuse(lambda scale, x: scale * x), ", n -> n", [(), (64,)], None),
    "two results": (kernels.fuse(normalized), "m n -> m, m n", [(6, 128)], None),
}


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(x, marks=pytest.mark.long) for x in ("float16", "bfloat16"))]
)
@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.long) if "row" in x else x for x in GENERATED])
def test_the_text_of_a_generated_kernel_is_an_op(name, dtype, rng):
    function, signature, shapes, independent = GENERATED[name]
    arrays = [rng.normal(size=shape).astype(getattr(nk, dtype)) for shape in shapes]
    found = nk.op(signature, whole="n")(pasted(function, *arrays))(*map(there, arrays))
    expected = (independent or function)(*(x.astype(np.float64) for x in arrays))
    for result, wanted in zip(*(x if isinstance(x, tuple) else (x,) for x in (found, expected)), strict=True):
        assert_matches(result.numpy(), wanted.astype(result.dtype).reshape(result.shape))


def test_a_generated_kernel_is_kept_on_disk():
    assert Snapshot(pasted(kernels.layer_norm, *(np.empty(x, np.float16) for x in [(5, 96), 96, 96]))).is_complete


def test_a_generated_kernel_refuses_what_it_was_not_made_for():
    softmax = nk.op("m n -> m n", whole="n")(pasted(kernels.softmax, np.empty((9, 256), nk.bfloat16)))
    assert softmax(there(np.zeros((2, 256), nk.bfloat16))).tolist() == [[1 / 256] * 256] * 2
    for length, message in [(264, "rows of .*256"), (250, "aligned vectors")]:
        with pytest.raises(AssertionError, match=message):
            softmax(there(np.zeros((2, length), nk.bfloat16)))


def test_a_kernel_for_other_axes_says_so():
    negative = nk.op("... -> ...")(pasted(kernels.fuse(lambda x: -x), np.empty((8, 64), np.float32)))
    with pytest.raises(nk.ArgumentTypeError, match="needs 2 indices"):
        negative(there(np.ones((8, 64), np.float32)))


PAGE = re.findall(r"```py\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)


def test_the_manuals_kernels_run(tmp_path, capsys, monkeypatch):
    # The page shows the text that is generated without a GPU.
    monkeypatch.setattr(driver, "device_count", lambda: 0)
    (path := tmp_path / "page.py").write_text("\n".join(PAGE))
    runpy.run_path(path)
    printed = capsys.readouterr().out
    (edited,) = [block for block in PAGE if "# edited" in block]
    generated = printed[printed.index("import") :].strip()
    differences = [line for line in difflib.ndiff(generated.split("\n"), edited.strip().split("\n")) if line[0] in "+-"]
    assert len(differences) == 2 and differences[1].endswith("# edited"), "\n".join(["Paste it again:", *differences])


def test_a_grid_is_whole_clusters(calls):
    from nkern.backends.cuda.intrinsics import add, in_clusters_of, reduce_cluster

    if driver.own_architecture() < (9, 0):
        pytest.skip("clusters need sm_90")

    @in_clusters_of(4)
    @cuda.jit(launch_bounds=32)
    def total(x, out):
        i = cuda.grid(1)
        summed = reduce_cluster(x[i] if i < x.size else 0.0, add, 1, 4)
        if i % 128 == 0:
            cuda.atomic.add(out, 0, summed)

    x = there(np.arange(130.0))
    assert float(nk.op("n -> ", reduction="sum")(total)(x)) == 130 * 129 / 2
    with pytest.raises(nk.ArgumentError, match="clusters of 4"):
        nk.op("n -> ", reduction="sum", launch=(5, 32))(total)(x)
