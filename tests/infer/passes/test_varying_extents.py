"""Python loops under `jit` whose slices grow or shrink: that they are rolled, and give NumPy's answer."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from layouts import each_seed
from programs import pick

import nkern as nk
from nkern.infer.passes import schedule
from nkern.infer.passes.rerolling import rolling, stretches

# A GPU's plans stay unrolled.
pytestmark = pytest.mark.cpu

# Each may read and write a and b of shape (n, n), x and y of shape (n,), and c of shape (n, 3, n), for 0 <= i < n.
STATEMENTS = [
    "x[i] = (y[i] - a[i, :i] @ x[:i] / n) / 2",
    "x[i] = y[i] - np.dot(a[i + 1 :, i], x[i + 1 :]) / n",
    "a[i + 1 :, i] /= 2 + b[i, i] ** 2",
    "a[i + 1 :, i + 1 :] -= np.outer(a[i + 1 :, i], b[i, i + 1 :]) / n",
    "a[i, : i + 1] += b[: i + 1, :] @ y / n",
    "b[i:, i] = b[i, i:] = a[:, i] @ a[:, i:] / n",
    "b[:i, :i] = b[:i, :i].T / 2 + a[:i, :i]",
    "b[:i, i:] = a[:i, :i] @ b[:i, i:] / n",
    "y[:i] += x[:i][::-1] / 4",
    "y[1 : i + 1] = y[:i] / 2",
    "y[:i] = y[1 : i + 1] + x[n - i :] / 4",
    "y[i] = np.mean(a[: i + 1, i:]) + np.max(x[: i + 1]) / 2",
    "x[i:] = np.sum(a[:i, i:] * y[:i, None], axis=0) / n",
    "x[: i + 1] = np.sum(c[: i + 1, :, i:], axis=(1, 2)) / (3 * n)",
    "c[i:, 1, :i] = c[:i, 2, i:].T / 2 + i / n",
    "c[:i] = c[:i] / 2 + a[:i, None, :] / 4",
    "x[:i:2] = y[:i:2] * np.arange((i + 1) // 2) / n",
    "a[i, i:] = 0.5 / (i + 1)",
    "t = t / 2 + np.sum(np.where(b[i, :i] > 0, x[:i], -y[:i])) / n",
    "w = a[: i + 1, i] - np.mean(a[: i + 1, i]); y[: i + 1] = w / (1 + np.sum(w * w))",
    "y[i] = np.sum((a[:i, : i // 2] * 2)[:, ::-1]) / n**2",
    "x[i] = np.sum(a[:i, :i].reshape(-1)) / n**2",
    "w = a[:i, :] / 2; w[:, 0] = t; b[:i] = w",
    "y[i] = np.sum(np.cumsum(x[: i + 1])) / n**2",
    "for j in range(i): a[i, j] = (b[i, j] - a[i, :j] @ a[j, :j] / n) / 2",
    "for j in range(3): c[i, j, :i] += x[:i] * c[i, j, i] / 4",
]
LOOPS = ["for i in range(n):", "for i in reversed(range(n)):", "for i in range(1, n, 2):"]


def eagerly_rolled(body_ops=4):
    """Roll loops that are too short to be worth it."""
    return mock.patch.multiple(stretches, _MANY_OPS=2, _FEW_OPS=2, _SLOW_OPS=0, _BODY_OPS=body_ops)


def varying_loops(plan):
    return [step for step, _ in plan.listed if step.kind == "loop" and step.loop.op.extents]


def program_of(loop, statements, repeats=1):
    lines = [
        "def program(np, a, b, c, x, y):",
        "    n, t = len(x), x[0] * 1",
        f"    for _ in range({repeats}):",
        f"        {loop}",
        *(f"            {statement}" for statement in statements),
        "    return t",
    ]
    source = "\n".join(lines)
    print(source)
    scope = {}
    exec(compile(source, "triangular.py", "exec"), scope)
    return scope["program"]


def is_rolled_rightly(program, rng, n, dtype="float64"):
    """Compare a program with NumPy, and return whether it has a loop whose extents vary."""
    arrays = [rng.uniform(-1, 1, shape).astype(dtype) for shape in [(n, n), (n, n), (n, 3, n), (n,), (n,)]]
    tensors = [nk.asarray(x.copy(), sbp=nk.B) for x in arrays]
    function = nk.jit(lambda *arguments: program(nk, *arguments))
    # Small updates then take the way that is meant for large ones.
    setting_aside = mock.patch.multiple(schedule, LEAST=2, _SET_ASIDE=pick(rng, [0, 1, 4]))
    with eagerly_rolled(pick(rng, [1, 4, 12])), setting_aside:
        is_rolled = bool(varying_loops(function.explain(*tensors)))
        found = [function(*tensors), *tensors]
    tolerance = 1e-10 if dtype == "float64" else 1e-3
    for x, expected in zip(found, [program(np, *arrays), *arrays], strict=True):
        np.testing.assert_allclose(x.numpy(), expected, rtol=tolerance, atol=tolerance)
    return is_rolled


def compare_random_nests(count):
    rolled = 0
    for rng in each_seed(count):
        statements = [pick(rng, STATEMENTS) for _ in range(rng.integers(1, 4))]
        is_nested = any(statement.startswith("for") for statement in statements)
        program = program_of(pick(rng, LOOPS), statements, 1 if is_nested else pick(rng, [1, 1, 7]))
        rolled += is_rolled_rightly(program, rng, int(rng.integers(17, 27)), pick(rng, ["float64", "float32"]))
    return rolled


@pytest.mark.parametrize("statement", STATEMENTS)
def test_each_statement(setting, statement):
    setting("NKERN_TARGET", "numpy")
    is_rolled = is_rolled_rightly(program_of(LOOPS[0], [statement]), np.random.default_rng(0), 23)
    is_irregular = any(text in statement for text in ("* 2)[", "reshape", "w[:, 0]", "cumsum"))
    assert is_rolled != is_irregular


@pytest.mark.ranks
def test_random_nests(setting):
    setting("NKERN_TARGET", "compiled")
    assert compare_random_nests(6)


@pytest.mark.long
@pytest.mark.parametrize("target", ["numpy", "compiled"])
def test_many_random_nests(setting, target):
    setting("NKERN_TARGET", target)
    assert compare_random_nests(40) > 10


def solve(lower, b):
    x = nk.full(len(b), np.nan)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def triangular_system(n):
    """What lies above the diagonal is NaN."""
    rng = np.random.default_rng(0)
    lower, b = np.tril(rng.random((n, n))) / n + np.eye(n), rng.random(n)
    return np.where(np.tri(n, dtype=bool), lower, np.nan), b, np.linalg.solve(lower, b)


def test_a_long_solve_reads_only_its_slices_and_has_the_unrolled_bits():
    lower, b, expected = triangular_system(600)
    arguments = nk.asarray(lower, sbp=nk.B), nk.asarray(b, sbp=nk.B)
    function = nk.jit(solve)
    plan = function.explain(*arguments)
    found = function(*arguments).numpy()
    assert varying_loops(plan)
    assert len(plan.kernels) < 200
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    with mock.patch.object(rolling, "reroll", lambda values, outputs, *_: (values, outputs)):
        assert nk.jit(solve)(*arguments).numpy().tobytes() == found.tobytes()


@pytest.mark.parametrize("is_profiled", [False, True])
def test_repeated_calls(is_profiled, tmp_path):
    lower, b, expected = triangular_system(30)
    function = nk.jit(solve)
    with eagerly_rolled():
        for scale in (1, 2, 3):
            with nk.profile(tmp_path / "profile.json") if is_profiled else contextlib.nullcontext():
                found = function(nk.asarray(lower), nk.asarray(scale * b))
            np.testing.assert_allclose(found.numpy(), scale * expected, rtol=1e-12)


def test_large_blocks_are_shared_among_threads():
    def eliminate(a):
        for k in range(0, len(a) - 1, 16):
            a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :] / len(a)

    expected = np.random.default_rng(0).random((420, 420))
    a = nk.asarray(expected.copy(), sbp=nk.B)
    function = nk.jit(eliminate)
    with eagerly_rolled(1):
        assert varying_loops(function.explain(a))
        function(a)
    eliminate(expected)
    np.testing.assert_allclose(a.numpy(), expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("column", [49, 70])
def test_a_block_is_updated_in_place_from_its_own_rows_and_columns(column):
    def update(a):
        a[50:, 50:] -= a[50:, column, None] * a[60, 50:] * a[55, 55]

    expected = np.random.default_rng(0).random((200, 200))
    a = nk.asarray(expected.copy(), sbp=nk.B)
    function = nk.jit(update)
    assert function.explain(a).arena < 150 * 150
    function(a)
    update(expected)
    np.testing.assert_allclose(a.numpy(), expected, rtol=1e-12, atol=1e-14)


def test_the_gradient_of_a_solve():
    lower, b, _ = triangular_system(20)
    lower = np.nan_to_num(lower)
    with eagerly_rolled():
        found = nk.jit(nk.grad(lambda b, lower: solve(lower, b).sum()))(nk.asarray(b), nk.asarray(lower))
    np.testing.assert_allclose(found.numpy(), np.linalg.solve(lower.T, np.ones(20)), rtol=1e-10)
