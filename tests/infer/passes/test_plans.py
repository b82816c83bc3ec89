"""What plans hold, for any number of ranks, with no processes."""

import numpy as np
import pytest

import nkern as nk
from nkern import B, P, S
from nkern.infer import TensorSpec

LINE = nk.Placement("cpu", range(4))
MESH = nk.Placement("cpu", [[0, 1], [2, 3]])


def spec(shape, sbp=B, placement=LINE, dtype=nk.float32):
    return TensorSpec.create(shape, dtype, placement, sbp)


def planned(function, *specs, **options):
    """Return the plan, the kinds of its collectives, and the SBP of the result."""
    found = []

    def noted(*operands):
        result = function(*operands)
        found.append(getattr(result, "sbp", None))
        return result

    plan = nk.jit(noted, **options).explain(*specs)
    return plan, [step.kind for step in plan.collectives], found[0]


@pytest.mark.parametrize(
    "source, target, kinds, sent",
    [
        (S(0), B, ["all_gather"], 192),
        (S(0), S(1), ["all_to_all"], 48),
        (P, B, ["all_reduce"], 384),
        (P, S(1), ["reduce_scatter"], 192),
        (B, S(0), [], 0),
        (B, P, [], 0),
        (S(1), P, [], 0),
        (P("max"), P, ["all_reduce"], 384),
    ],
)
def test_boxing_takes_the_minimal_collective(source, target, kinds, sent):
    plan, found, _ = planned(lambda x: x.to(sbp=target), spec((8, 8), source))
    assert (found, sum(step.nbytes for step in plan.collectives)) == (kinds, sent)


def test_boxing_on_a_mesh_involves_only_the_axis_that_changes():
    plan, kinds, _ = planned(lambda x: x.to(sbp=(S(0), B)), spec((8, 8), (S(0), P), MESH))
    assert (kinds, plan.collectives[0].route.ranks) == (["all_reduce"], (0, 1))


@pytest.mark.parametrize(
    "function, operands, kinds, sbp",
    [
        (nk.add, [((8, 8), S(0)), ((8, 8), B)], [], S(0)),
        (nk.add, [((8, 8), P), ((8, 8), P)], [], P),
        (nk.add, [((8, 8), P), ((8,), B)], ["all_reduce"], B),
        (nk.add, [((8, 8), P), ((8, 8), S(1))], ["reduce_scatter"], S(1)),
        (nk.multiply, [((8, 8), P), ((8, 8), B)], ["all_reduce"], B),
        (lambda x: -(x + x).sum(0), [((8, 8), P)], [], P),
        (lambda x: x.sum(0) / 3, [((8, 8), P)], ["all_reduce"], B),
        (lambda x: x * np.inf, [((8,), P)], ["all_reduce"], B),
        (lambda x: x * 0, [((8,), P)], ["all_reduce"], B),
        (lambda x: x.astype(nk.int32), [((8,), P)], ["all_reduce"], B),
        (lambda x: nk.exp(x) + nk.tanh(x) + x * 2, [((8,), P)], ["all_reduce"], B),
        (nk.matmul, [((8, 16), S(1)), ((16, 8), S(0))], [], P),
        (nk.matmul, [((8, 16), B), ((16, 8), S(0))], [], P),
        # A split batch stays split, though moving it would be far cheaper than gathering the weights.
        (nk.matmul, [((4, 512), S(0)), ((512, 512), S(0))], ["all_gather"], S(0)),
        (nk.matmul, [((4, 512), S(0)), ((512, 512), S(1))], ["all_gather"], S(0)),
        (nk.multiply, [((64, 64, 8), S(1)), ((8,), S(0))], ["all_gather"], S(1)),
        (nk.nn.softmax, [((8, 64), S(1))], ["all_reduce", "all_reduce"], S(1)),
        (lambda x: x[2:, ::2].reshape(6, 16, 2).mT, [((8, 64), S(0))], [], S(0)),
        (lambda x: nk.concat([x, x]), [((8, 64), S(0))], ["edges"] * 2, S(0)),
    ],
)
def test_layouts_are_chosen_as_designed(function, operands, kinds, sbp):
    assert planned(function, *(spec(*operand) for operand in operands))[1:] == (kinds, (sbp,))


def test_a_vocabulary_split_loss_sends_only_a_few_numbers_for_each_row():
    plan, kinds, _ = planned(nk.nn.cross_entropy, spec((16, 5000), S(1)), spec((16,), dtype=nk.int64))
    assert set(kinds) == {"all_reduce"}
    assert sum(step.nbytes for step in plan.collectives) < 16 * 4 * 6


@pytest.mark.parametrize(
    "function, shapes, kinds",
    [
        (nk.nn.softmax, [(8, 64)], ["rows"]),
        (lambda x: nk.nn.softmax(x, 0), [(8, 64)], ["rows"]),
        (nk.nn.layer_norm, [(2, 8, 64), (64,), (64,)], ["rows"]),
        (lambda x: nk.argmax(nk.tanh(x.T) * 2, 1), [(8, 64)], ["rows"]),
        (lambda x: nk.var(x[1:] - x[:-1], 1), [(8, 64)], ["rows"]),
        (lambda x, w, b: x + nk.nn.gelu(x @ w.T + b), [(2, 8, 64), (64, 64), (64,)], ["matmul"]),
        (lambda x: x.reshape(4, 2, 64).transpose(1, 0, 2)[0], [(8, 64)], []),
        (lambda x: [nk.exp(x), x][1], [(8, 64)], []),
    ],
)
def test_kernels_are_fused(function, shapes, kinds):
    plan = planned(function, *map(spec, shapes))[0]
    assert [step.kind for step in plan.steps] == kinds
    assert plan.arena == 0


def test_temporaries_share_memory():
    def chain(x):
        for _ in range(20):
            x = x @ x
        return x

    assert planned(chain, spec((64, 64)))[0].arena == 2 * 64 * 64 * 4


def test_a_long_program_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = nk.tanh(x)
        return x

    assert 1 < len(planned(chain, spec((8,)))[0].kernels) < 40


def test_a_laptop_plans_for_4096_ranks():
    mesh = nk.Placement("cpu", np.arange(4096).reshape(64, 64))
    operands = [((8192, 512), (S(0), B)), ((512, 4096), (B, S(1))), ((4096, 512), (B, S(0)))]
    plan, kinds, sbp = planned(lambda x, a, b: x + nk.nn.relu(x @ a) @ b, *(spec(*x, mesh) for x in operands))
    assert (kinds, sbp, len(plan.collectives[0].route.ranks)) == (["all_reduce"], (S(0), B), 64)


def test_a_plan_prints_its_steps_and_lines():
    text = str(planned(lambda a, b: nk.exp(a @ b), spec((8, 512), S(1)), spec((512, 64), S(0)))[0])
    assert "2 kernels, 1 collective" in text
    assert text.splitlines()[2].startswith("test_plans.py:")
    assert all(part in text.partition("all_reduce")[2] for part in ("P -> B", "sends 3.0 KiB"))
