"""An error that the user's input caused shows the user's frames, and hardly any of nkern's."""

import traceback

import numpy as np
import pytest
from launch import script

import nkern as nk
from nkern import infer
from nkern.infer.tracebacks import is_own


def mismatch(x):
    return x @ x


def in_job(function):
    with infer.Job("job") as job:
        function(job.add_op("input", name="x", shape=(2, 3)).output)


def donated(x):
    nk.jit(lambda x: x + 1, donate=0)(x)
    return x


MISTAKES = [
    "x @ x",
    "x + x.T",
    "x < x.T",
    "x ** x.T",
    "divmod(x, x.T)",
    "x.__iadd__(x.T)",
    "~x",
    "x[5]",
    "x.__setitem__(0, x)",
    "x.reshape(5)",
    "x.transpose(0, 0)",
    "x[0].mT",
    "x.sum(4)",
    "x.std(4)",
    "x.astype('text')",
    "x.to(nk.S(5))",
    "x.sort(7)",
    "x.item()",
    "float(x)",
    "bool(x)",
    "np.add(x, x.T)",
    "np.concatenate([x, x.T])",
    "nk.matmul(x, x)",
    "nk.add(x, x.T)",
    "nk.reshape(x, 5)",
    "nk.zeros(-1)",
    "nk.asarray(x, sbp=0)",
    "nk.from_local(a, nk.S(0))",
    "nk.nn.softmax(x, 3)",
    "nk.linalg.inv(x)",
    "nk.random.normal(nk.random.key(0), -1)",
    "nk.Placement('gpu')",
    "nk.S('a')",
    "nk.scope(nk.S(0)).__enter__()",
    "infer.TensorSpec.create((2,), 'float32', sbp=nk.S(3))",
    "donated(x).numpy()",
    "donated(x) + 1",
    "nk.jit(mismatch)(x)",
    "nk.jit(mismatch).explain(x)",
    "nk.jit(mismatch, static='y')",
    "nk.jit(lambda x: bool(x.sum()))(x)",
    "nk.jit(mismatch)(object())",
    "nk.grad(mismatch)(x)",
    "nk.jit(nk.grad(nk.recompute(mismatch)))(x)",
    "nk.recompute(mismatch)(x)",
    "nk.mixed_precision(mismatch)(x)",
    "nk.micro_batched(mismatch, 2)(x)",
    "nk.scan(lambda c, _: (mismatch(c), None), x, None, length=2)",
    "nk.optim.SGD(0.1).update(x.T, {'step': 0}, x)",
    "nk.load('no such checkpoint')",
    "nk.kernels.matmul(a, a)",
    "nk.kernels.softmax(a, out=a.T)",
    "nk.kernels.fuse(mismatch)(a)",
    "nk.comm.world().all_reduce(a, 'nothing')",
    "nk.comm.world().all_reduce_async(a, 'nothing')",
    "nk.comm.world().all_gather(a, out=a[0])",
    "nk.comm.world().send(a, 99)",
    "nk.comm.Group('group', 0)",
    "in_job(mismatch)",
    "in_job(lambda x: x.reshape(5))",
    "in_job(lambda x: x.sum(4))",
    "in_job(lambda x: x.to(nk.S(5)))",
    "in_job(lambda x: nk.matmul(x, x))",
]


def frames_of(source, kind=nk.Error):
    with pytest.raises(kind) as caught:
        eval(source, globals() | {"x": nk.ones((2, 3)), "a": np.ones((2, 3))})
    return [frame for frame, _ in traceback.walk_tb(caught.value.__traceback__)]


@pytest.fixture(autouse=True)
def _by_default(monkeypatch):
    monkeypatch.delenv("NKERN_FULL_TRACEBACK", raising=False)


@pytest.mark.parametrize("source", MISTAKES)
def test_a_mistake_shows_the_users_frames(source):
    frames = frames_of(source)
    own = [frame.f_code.co_qualname for frame in frames if is_own(frame)]
    assert len(own) <= 2, own
    if "mismatch)(x" in source or "mismatch(" in source:
        assert "mismatch" in [frame.f_code.co_name for frame in frames]


def test_a_setting_restores_the_frames(monkeypatch):
    monkeypatch.setenv("NKERN_FULL_TRACEBACK", "1")
    assert sum(map(is_own, frames_of("nk.jit(mismatch)(x)"))) > 8


def test_a_bug_keeps_its_frames(monkeypatch):
    monkeypatch.setattr("nkern.runtime.compiling.jit_program", None)
    assert sum(map(is_own, frames_of("nk.jit(nk.exp)(x)", TypeError))) > 3


def test_the_report_of_a_job_is_short():
    source = "def layer(x):\n    return x @ x\nnk.jit(layer)(nk.ones((2, 3), sbp=nk.S(0)))"
    printed = script(source, 2, timeout=60, check=False).stderr
    assert "in layer" in printed and "ShapeError" in printed and "/nkern/" not in printed
