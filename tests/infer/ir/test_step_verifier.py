"""The verifier of a plan's steps refuses each kind of broken step, and each misuse of memory."""

from dataclasses import replace

import pytest

import nkern as nk
from nkern.infer import TensorSpec, dtypes
from nkern.infer.ir.recipes import Subject
from nkern.infer.ir.routes import PeerBlock, Route, RouteKind
from nkern.infer.ir.row_programs import LOAD, MATMUL, STORE, SUM, Instruction
from nkern.infer.ir.step_verifier import verify_arenas, verify_steps
from nkern.infer.ir.steps import AllReduceStep, CopyStep, ExchangeStep, MatmulStep, ParallelStep, RowStep, WaitStep
from nkern.infer.ir.verifier import VerificationError
from nkern.infer.ir.views import Buffer, BufferKind, View
from nkern.infer.passes import planner
from nkern.infer.passes.buffers import allocate
from nkern.infer.primitives.scalar_ops import exp

F32, F64 = dtypes.float32, dtypes.float64
SPEC = TensorSpec.create((6, 4), F32, nk.Placement("cpu", range(2)), nk.S(0))
ROUTE = Route(RouteKind.ALL_REDUCE, (0, 1), SPEC, SPEC)
ABOUT = (("op",), "file.py:1")
LOADED = Instruction(LOAD, F32, (), 0)
STORED = Instruction(STORE, F32, (0,), 1)


def arrays():
    """Return an input and two temporaries."""
    return View(Buffer(BufferKind.INPUT, 48), F32, (3, 4), (16, 4)), *(View.fresh((3, 4), F32, "cpu") for _ in range(2))


def copy(source, result):
    return RowStep.copy(source, result, *ABOUT)


def rows(views, *program):
    return RowStep(tuple(views), *ABOUT, program)


def row(view, at):
    return view.window((at, 0), (1, 4), (1, 1))


def start(source, result):
    return AllReduceStep((source, result), *ABOUT, ROUTE, Subject(None), True)


def wait(source, result):
    return WaitStep((source, result), *ABOUT)


def parallel(*kernels):
    return ParallelStep(tuple(view for kernel in kernels for view in kernel.views), *ABOUT, kernels, None)


def exchange(source, result, block):
    return ExchangeStep((source, result), *ABOUT, ROUTE, Subject(None), 0, (), (block,), None)


BROKEN = [
    ("step 0, .* nothing has written", lambda x, a, b: [copy(a, b)]),
    ("step 1, .* nothing has written", lambda x, a, b: [copy(row(x, 0), row(a, 0)), copy(a, b)]),
    ("end reads memory that nothing has written", lambda x, a, b: [copy(x, a)]),
    ("leaves its buffer", lambda x, a, b: [copy(replace(x, offset=4), b)]),
    ("leaves its buffer", lambda x, a, b: [copy(x, replace(b, strides=(-16, 4)))]),
    ("leaves its buffer", lambda x, a, b: [copy(replace(x, strides=(32, 4)).shifted([(0, 0)]), b)]),
    ("may not write to its input", lambda x, a, b: [copy(x, b), copy(b, x)]),
    ("may not write to its constant", lambda x, a, b: [copy(x, View.constant(0, F32, (3, 4)))]),
    ("nothing waits for", lambda x, a, b: [start(x, b)]),
    ("still running", lambda x, a, b: [start(x, a), copy(a, b), wait(x, a)]),
    ("a running collective uses", lambda x, a, b: [copy(x, a), start(a, b), copy(x, a), wait(a, b)]),
    ("waits for no collective", lambda x, a, b: [start(x, b), wait(x, b), wait(x, b)]),
    ("depend on each other", lambda x, a, b: [parallel(copy(x, a), copy(a, b))]),
    ("depend on each other", lambda x, a, b: [parallel(copy(x, b), copy(row(x, 0), row(b, 1)))]),
    ("changes its operand's", lambda x, a, b: [CopyStep((row(x, 0), b), *ABOUT)]),
    ("block outside", lambda x, a, b: [exchange(x, b, PeerBlock(1, (1, 0), (3, 4)))]),
    ("cannot be multiplied", lambda x, a, b: [MatmulStep((x, x, b), *ABOUT, ())]),
    ("different shapes", lambda x, a, b: [rows([row(x, 0), b], LOADED, STORED)]),
    ("each of its views once", lambda x, a, b: [rows([x, x, b], LOADED, STORED._replace(operand=2))]),
    ("end by storing", lambda x, a, b: [rows([x, b], LOADED, STORED, Instruction(exp, F32, (0,)))]),
    ("not before it", lambda x, a, b: [rows([x, b], LOADED, Instruction(exp, F32, (1,)), STORED)]),
    ("number of arguments", lambda x, a, b: [rows([x, b], LOADED, Instruction(SUM, F32, (0, 0)), STORED)]),
    ("exp, that should give float32", lambda x, a, b: [rows([x, b], LOADED, Instruction(exp, F64, (0,)), STORED)]),
    ("load, that should give float32", lambda x, a, b: [rows([x, b], LOADED._replace(dtype=F64), STORED)]),
    ("lacks a view", lambda x, a, b: [rows([x, b], LOADED, Instruction(LOAD, F32), STORED)]),
    ("outside a matmul", lambda x, a, b: [rows([x, b], LOADED, Instruction(MATMUL, F32), STORED)]),
]


@pytest.mark.parametrize(("message", "steps"), BROKEN)
def test_broken_steps_are_refused(message, steps):
    x, a, b = arrays()
    with pytest.raises(VerificationError, match=f"after breaking, .*{message}"):
        verify_steps(steps(x, a, b), [b], "breaking")


def test_an_input_may_be_written_only_if_it_is_donated():
    x, a, b = arrays()
    steps = [parallel(*(copy(row(x, at), row(a, at)) for at in range(3))), start(a, b), wait(a, b), copy(b, x)]
    verify_steps(steps, [x, None], "nothing", donated=[0])
    with pytest.raises(VerificationError, match=r"step 3, rows of op at file\.py:1, may not write"):
        verify_steps(steps, [x, None], "nothing", donated=[1])


@pytest.mark.parametrize(("offset", "message"), [(0, "overlaps another"), (68, "not aligned"), (128, "outside")])
def test_a_misplaced_temporary_is_refused(offset, message):
    x, a, b = arrays()
    # The all-reduce keeps its source alive until its wait.
    other = View.fresh((3, 4), F32, "cpu")
    steps = [copy(x, a), start(a, a), copy(x, b), wait(a, a), copy(x, other)]
    arenas = {"cpu": allocate(steps, "cpu")}
    assert (arenas["cpu"], other.buffer.index) == (128, 0)
    verify_arenas(steps, arenas)
    b.buffer.index = offset
    with pytest.raises(VerificationError, match=f"step 2, .* {message}"):
        verify_arenas(steps, arenas)


@pytest.mark.parametrize(
    ("name", "broken", "message"),
    [
        ("merge_passes", lambda steps: steps[::-1], "after merging kernels, step 0"),
        ("allocate", lambda steps, device: 2**20, "after allocating, .* overlaps"),
    ],
)
def test_planning_catches_a_broken_pass(name, broken, message, monkeypatch):
    monkeypatch.setattr(planner, name, broken)
    with pytest.raises(VerificationError, match=message):
        nk.jit(lambda x: x @ x @ x @ x).explain(TensorSpec.create((4, 4), F32))
