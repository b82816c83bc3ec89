"""`fori_loop`, `while_loop` and `cond` beside Python's own statements on NumPy's arrays."""

import types

import numpy as np
import pytest
from layouts import DEVICE, assert_matches
from plain_loops import PLAIN

import nkern as nk
from nkern import B, S
from nkern.comm.errors import DivergenceError
from nkern.infer import errors


def sweep(xp, a, b):
    def body(i, a):
        a[i] = xp.tanh(a[i - 1] * b[i] + 0.1 * i) + b[-i]
        return a

    return xp.fori_loop(1, 7, body, a)


def windows(xp, a, b):
    def body(i, carry):
        total, out = carry["total"], carry["out"]
        out[:, i : i + 2] += a[:, i + 1 : i + 3] * 0.5**i
        return {"total": total + (b[2 * i : 2 * i + 3] ** 2).sum() / (i + 1), "out": out}

    carry = xp.fori_loop(0, 3, body, {"total": 0.0, "out": b})
    return carry["out"] * carry["total"]


def waves(xp, a, b):
    def body(i, carry):
        old, now = carry
        old[1:-1] = 2 * now[1:-1] - old[1:-1] + 0.1 * (now[2:] - 2 * now[1:-1] + now[:-2])
        return now, old

    old, now = xp.fori_loop(0, 5, body, (a, b))
    return old + 2 * now


def rotation(xp, a, b):
    x, y, z = xp.fori_loop(0, 4, lambda i, c: (c[1], c[2], c[0] * 0.5 + i), (a, b, a * b))
    return x + 2 * y + 3 * z


def skipping(xp, a, b):
    """The branch that is not taken would leave the array, and divide by zero."""

    def update(i, a):
        a[i] += b[i + 4] / (3 - i)
        return a

    return xp.fori_loop(0, 7, lambda i, a: xp.cond(i < 3, update, lambda i, a: a, i, a), a)


def choices(xp, a, b):
    def body(i, carry):
        x, y = carry
        return xp.cond(x.sum() > y.sum(), lambda: (y * 1.5, xp.tanh(x)), lambda: (x + b**2, y))

    x, y = xp.fori_loop(0, 5, body, (a, b))
    return x - y


def nested(xp, a, b):
    def row(i, a):
        def column(j, a):
            a[i, j] += a[i - 1, j - 1] * b[(i + j) % 7, j // 2]
            return a

        return xp.fori_loop(1, 5, column, a)

    return xp.fori_loop(1, 7, row, a)


def triangle(xp, a, b):
    def row(i, x):
        x[i] -= xp.fori_loop(0, i, lambda j, total: total + b[i, j % 5] * x[j], 0 * x[0])
        return x

    return xp.fori_loop(0, 7, row, a)


def relaxation(xp, a, b):
    def body(carry):
        u, _, steps = carry
        new = u.copy()
        new[1:-1] = (u[2:] + u[:-2]) / 2 + b[1:-1] / 10
        return new, abs(new - u).max(), steps + 1

    u, _, steps = xp.while_loop(lambda carry: carry[1] > 0.05, body, (a, 1.0, 0))
    return u + steps


def searching(xp, a, b):
    def shrunk(i, a):
        a[i] = xp.while_loop(lambda row: (row**2).sum() > 0.5, lambda row: row * 0.7, a[i])
        return a

    return xp.fori_loop(0, (b[:, 0] > 0).sum(), shrunk, a)


def counting(xp, a, b):
    def body(carry):
        i, a = carry
        a[i] = a[i + 1] * b[i]
        return i + 1, a

    return xp.while_loop(lambda carry: carry[0] < 6, body, (0, a))[1]


COUNTED = [sweep, windows, waves, rotation, skipping, choices, nested]
STEERED = [triangle, relaxation, searching, counting]


def arrays(seed):
    return np.random.default_rng(seed).normal(size=(2, 7, 5))


def layouts():
    return [(B, B)] if nk.world_size() == 1 else [(S(0), S(0)), (S(1), B), (nk.P, S(1))]


def placed(array, sbp):
    return nk.asarray(array).to(sbp=sbp)


@pytest.mark.ranks(3, 1)
@pytest.mark.parametrize("program", COUNTED + STEERED)
def test_programs_give_what_plain_python_does(program):
    jitted = nk.jit(lambda a, b: program(nk, a, b))
    for first, second in layouts():
        for seed in range(3):
            a, b = arrays(seed)
            x, y = placed(a, first), placed(b, second)
            assert_matches(jitted(x, y), program(PLAIN, a, b))
            assert_matches(x, a)


@pytest.mark.parametrize("program", COUNTED + STEERED)
def test_programs_run_eagerly(program):
    a, b = arrays(3)
    assert_matches(program(nk, nk.asarray(a), nk.asarray(b)), program(PLAIN, a, b))


def assert_gradients(gradient, program, first, second):
    a, b = arrays(4)
    da, db = arrays(5)
    step = 1e-6
    ahead = (program(PLAIN, a + step * da, b + step * db) ** 2).sum()
    behind = (program(PLAIN, a - step * da, b - step * db) ** 2).sum()
    ga, gb = gradient((placed(a, first), placed(b, second)))
    found = (ga.numpy() * da).sum() + (gb.numpy() * db).sum()
    assert found == pytest.approx((ahead - behind) / (2 * step), rel=1e-5)


@pytest.mark.ranks(2, 1)
@pytest.mark.parametrize("program", COUNTED)
def test_gradients_match_finite_differences(program):
    gradient = nk.jit(nk.grad(lambda pair: (program(nk, *pair) ** 2).sum()))
    assert_gradients(gradient, program, *layouts()[0])


@pytest.mark.parametrize("program", [sweep, choices, relaxation, counting])
def test_eager_gradients_match_finite_differences(program):
    assert_gradients(nk.grad(lambda pair: (program(nk, *pair) ** 2).sum()), program, B, B)


def test_a_branchs_second_derivative():
    def f(x):
        return nk.cond(x > 0, lambda x: nk.sqrt(x) * x**2, lambda x: x**3, x)

    second = nk.jit(nk.grad(nk.grad(f)))
    assert float(second(nk.asarray(4.0))) == pytest.approx(2.5 * 1.5 * 2)
    assert float(second(nk.asarray(-2.0))) == pytest.approx(-12)


def test_a_branch_may_have_a_gradient_of_its_own():
    def scaled(x):
        factor = 3 * nk.stop_gradient(x)

        @nk.custom_gradient
        def f(x):
            return x, lambda g: g * factor

        return f(x)

    gradient = nk.jit(nk.grad(lambda x: nk.cond(x > 0, scaled, lambda x: x, x)))
    assert [float(gradient(nk.asarray(x))) for x in (2.0, -2.0)] == [6, 1]


@pytest.mark.ranks(2, 1)
def test_a_loop_trains_with_micro_batches():
    a, b = arrays(0)
    x, w = nk.asarray(a[:6], sbp=S(0)), nk.asarray(b[:5])
    optimizer = nk.optim.AdamW(0.01)

    def loss(w, x):
        return (nk.fori_loop(0, 3, lambda i, h: nk.cond(i == 1, lambda: h * h, lambda: nk.tanh(h @ w)), x) ** 2).mean()

    def step(loss, w, state):
        return optimizer.update(nk.grad(loss)(w, x), state, w)

    @nk.jit
    def train(w):
        return nk.fori_loop(0, 3, lambda i, pair: step(nk.micro_batched(loss, 2), *pair), (w, optimizer.init(w)))[0]

    expected = (w.copy(), optimizer.init(w))
    for _ in range(3):
        expected = step(loss, *expected)
    assert_matches(train(w), expected[0].numpy())


@pytest.mark.ranks(3)
def test_a_work_array_takes_the_layout_of_what_a_body_assigns(several):
    a, _ = arrays(0)

    def doubled(i, u, out):
        out[:, i] = 2 * u[:, i]
        return out

    def looped(u, out):
        return nk.fori_loop(0, 5, lambda i, out: doubled(i, u, out), out)

    def chosen(u, out):
        return nk.fori_loop(0, 5, lambda i, out: nk.cond(i < 9, doubled, lambda i, u, out: out, i, u, out), out)

    u = nk.asarray(a, sbp=S(0))
    for f in (looped, nk.jit(looped), nk.jit(chosen)):
        found = f(u, nk.zeros(a.shape, "float64"))
        assert found.sbp == (S(0),)
        assert_matches(found, 2 * a)
        assert f(u, nk.zeros(a.shape, "float64", sbp=B)).sbp == (B,)


def test_a_stored_job_keeps_its_branches_and_loops():
    def f(x, n):
        def grown():
            return nk.while_loop(lambda y: y.sum() < 50, lambda y: 2 * y, x)

        return nk.cond(x.sum() > 0, grown, lambda: nk.fori_loop(0, n, lambda i, y: y - 1, x))

    job = nk.infer.Job.from_json(nk.jit(f).job(nk.ones(4), nk.asarray(2)).to_json())
    for x, expected in ((1, 16), (-1, -4)):
        (found,) = job.launch({"x": x * nk.ones(4), "n": nk.asarray(3)}).result().values()
        assert found.tolist() == [expected] * 4
    job.discard()


def test_a_body_may_index_a_captured_array():
    a, _ = arrays(0)
    assert_matches(nk.fori_loop(0, 7, lambda i, total: total + nk.asarray(a)[i], np.zeros(5)), a.sum(axis=0))


def test_run_time_bounds_share_one_plan():
    traces = []

    @nk.jit
    def total(a, lower, upper):
        traces.append(1)
        return nk.fori_loop(lower, upper, lambda i, total: total + i * a[i], 0.0)

    a = np.arange(10.0)
    x = nk.asarray(a)
    for lower, upper in [(20, 20), (0, 10), (3, 5), (6, 2), (-3, 0)]:
        assert float(total(x, lower, upper)) == sum(i * a[i] for i in range(lower, upper))
    assert float(total(x, nk.asarray(2, "int32"), nk.asarray(4))) == 13
    with pytest.raises(IndexError, match=r"fori_loop at test_control_flow.py:\d+: index 10 is out of range"):
        total(x, 8, 12)


def test_a_run_time_start_with_a_fixed_length_has_a_gradient():
    gradient = nk.jit(nk.grad(lambda a, k: nk.fori_loop(k, k + 2, lambda i, total: total + i * a[i], 0.0)))
    assert gradient(nk.ones(5), 1).tolist() == [0, 1, 2, 0, 0]
    assert gradient(nk.ones(5), 3).tolist() == [0, 0, 0, 3, 4]


def test_a_gradient_is_traced_for_each_value_of_a_bound():
    gradient = nk.jit(nk.grad(lambda x, n: nk.fori_loop(0, n, lambda i, y: y * x, x)))
    assert [float(gradient(nk.asarray(2.0), n)) for n in (1, 3, 0)] == [4, 32, 1]


def test_a_captured_bound_may_change():
    steps = 2

    @nk.jit
    def f(x):
        return nk.grad(lambda x: nk.fori_loop(0, steps, lambda i, y: y * x + (i + steps), x))(x)

    for steps in (2, 3, 4):
        plain = [PLAIN.fori_loop(0, steps, lambda i, y: y * x + (i + steps), x) for x in (1.5 + 1e-6, 1.5 - 1e-6)]  # noqa: B023
        assert float(f(nk.asarray(1.5))) == pytest.approx((plain[0] - plain[1]) / 2e-6, rel=1e-5)


def test_what_does_not_run_cannot_fail():
    x = nk.arange(4.0)
    pick = nk.jit(lambda x, k: nk.cond(k < 4, lambda: x[k] * (1 / (9 - k)), lambda: -1))
    assert [float(pick(x, k)) for k in (9, 1, 100)] == [-1, 0.125, -1]
    gather = nk.jit(lambda x, at, n: nk.fori_loop(0, n, lambda i, total: total + x[at].sum(), 0.0))
    assert float(gather(x, nk.asarray([9]), 0)) == 0
    with pytest.raises(IndexError):
        gather(x, nk.asarray([9]), 1)
    assert nk.fori_loop(4, 4, lambda i, a: a + x[i], x).tolist() == [0, 1, 2, 3]


FORMULAS = [
    lambda i: (i - 3) // 2 + (i - 4) % 3 - 7 // (2 * i - 5) + 5 % (2 * i - 7),
    lambda i: (-1) ** i + 2**i + i**2 + abs(i - 3) + (i << 2) + (-i >> 1) + (i & 5 | 8) + (i ^ 3) + ~i,
    lambda i: i / 3 + 0.9**i - i**0.5 + -(i * 0.5) + abs(2.5 - i),
    lambda i: (i > 2) + 2 * (i <= 3.5) + 4 * (i == 1) + 8 * (i != 2) + 16 * (0.5 * i >= 1),
    lambda i: (i + 2**62) * 4 % 1001 + (i + 2**55) / 3 % 2,
    lambda i: (i * 1.5) // 2 + np.float32(0.1) * i,
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_counters_arithmetic_is_pythons(formula):
    def body(i, out):
        out[i] = formula(i)
        return out

    assert nk.fori_loop(0, 6, body, nk.zeros(6, "float64")).tolist() == [float(formula(i)) for i in range(6)]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "float16", "float32", "complex64", "complex128", "bool"])
def test_the_counter_meets_each_dtype(dtype):
    def body(i, out):
        out[i] = 3 * i
        return out

    assert_matches(nk.fori_loop(0, 5, body, nk.ones(5, dtype)), (3 * np.arange(5)).astype(dtype))


def test_bad_arithmetic_raises_as_in_python():
    with pytest.raises(ZeroDivisionError):
        nk.fori_loop(0, 5, lambda i, x: x + 1 / (i - 3), nk.zeros(2))
    with pytest.raises(OverflowError):
        nk.fori_loop(120, 130, lambda i, x: x + i, nk.zeros(2, "int8"))
    with pytest.raises(IndexError, match="the slice 3:6 takes 2 of its 3"):
        nk.fori_loop(0, 5, lambda i, x: x + nk.arange(5.0)[i : i + 3], nk.zeros(3))


def test_the_counter_makes_random_keys():
    key = nk.random.key(3)
    found = nk.fori_loop(
        0, 3, lambda i, x: x + nk.random.normal(nk.random.fold_in(key, i), (4,)), nk.zeros(4, "float32")
    )
    assert_matches(found, sum(nk.random.normal(nk.random.fold_in(key, i), (4,)).numpy() for i in range(3)))


@pytest.mark.parametrize("program", [sweep, skipping, nested, triangle])
def test_an_update_of_a_row_does_not_copy_the_carry(program):
    spec = nk.infer.TensorSpec.create((700, 5), "float64", nk.Placement(DEVICE, [0]), B)
    plan = nk.jit(lambda a, b: program(nk, a, b)).job(spec, spec).plan(rank=0)
    (loop,) = [step for step in plan.steps if step.kind == "loop"]
    inner = [step for body, _ in loop.loop.plans for step in body.kernels]
    assert inner and all(view.size <= 5 for step in inner for view in step.results)


def branching(x):
    return x if x.sum() > 0 else -x


def spinning(x):
    while x.sum() < 9:
        x = x * 2
    return x


def leaking(x):
    rows = []
    nk.fori_loop(0, 2, lambda i, total: rows.append(x[i]) or total, x)
    return rows[-1]


def assigning(x):
    def body(i, total):
        x[i] = 0
        return total

    return nk.fori_loop(0, 2, body, 0.0)


def leaking_from_a_branch(x):
    def double():
        nonlocal x
        x = 2 * x

    nk.cond(x[0] > 5, double, lambda: None)
    return x


STATE = types.SimpleNamespace(is_reset=False, best=None, count=0, history=[])


def flagging(x):
    def reset():
        STATE.is_reset = True
        return 0 * x

    return nk.cond(x[0] > 5, reset, lambda: x)


def keeping(x):
    def keep(x):
        STATE.best = x
        return x

    return nk.cond(x[0] > 5, keep, lambda x: x, x)


def tallying(x):
    def count():
        STATE.count += 1
        return x

    return nk.cond(x[0] > 5, count, lambda: x) * STATE.count


def appending(x):
    return nk.while_loop(lambda y: y[0] > 5, lambda y: STATE.history.append(x) or y, x)


def drawing(x):
    rng = np.random.default_rng(0)
    return nk.while_loop(lambda x: x.sum() < rng.normal(), lambda x: x + 1, x)


@pytest.mark.parametrize(
    "f, kind, text",
    [
        (branching, errors.TracingError, r"(?s)at test_control_flow.py:\d+.*nk.cond"),
        (spinning, errors.TracingError, r"(?s)at test_control_flow.py:\d+.*nk.while_loop"),
        (lambda x: nk.fori_loop(0, 2, lambda i, x: x if i else -x, x), errors.TracingError, "(?s)counter.*nk.cond"),
        (leaking, errors.TracingError, "used outside"),
        (leaking_from_a_branch, errors.SpentError, "made in a branch of cond"),
        *[(f, errors.TracingError, "whether or not it runs") for f in (flagging, keeping, tallying, appending)],
        (lambda x: nk.fori_loop(0, 2, lambda i, y: y + x[:i].sum(), x), errors.TracingError, "use a mask"),
        (lambda x: nk.fori_loop(0, 2, lambda i, x: x + [1, 2][i], x), errors.TracingError, "nk.asarray"),
        (assigning, errors.UnsupportedError, "Put that tensor in the carry"),
        (drawing, errors.TracingError, "something else each time"),
        (lambda x: nk.fori_loop(0, 2.5, lambda i, x: x, x), TypeError, "upper"),
        (lambda x: nk.fori_loop(0, x.sum(), lambda i, x: x, x), errors.DTypeError, "not an integer"),
        (lambda x: nk.fori_loop(0, 2, lambda i, x: x[1:], x), errors.ShapeError, "comes back with shape"),
        (lambda x: nk.fori_loop(0, 2, lambda i, x: None, x), errors.ArgumentError, "tree of init"),
        (lambda x: nk.while_loop(lambda x: x > 0, lambda x: x, x), errors.ShapeError, "nk.any"),
        (lambda x: nk.while_loop(lambda x: True, lambda x: x, x), errors.TracingError, "never end"),
        (lambda x: nk.cond(x > 0, lambda: x, lambda: x), errors.ShapeError, "nk.where"),
        (lambda x: nk.cond(x[0] > 0, lambda: x, lambda: x[1:]), errors.ShapeError, "the branches return"),
        (lambda x: nk.cond(x[0] > 0, lambda: x, lambda: x > 0), errors.DTypeError, "the branches return"),
        (lambda x: nk.cond(x[0] > 0, lambda: x, lambda: (x, x)), errors.ArgumentError, "different trees"),
        (lambda x: nk.cond(x[0] > 0, x, x), errors.ArgumentTypeError, "not a function"),
        (nk.grad(lambda x: nk.while_loop(lambda y: y < 9, lambda y: 2 * y, x[0])), errors.UnsupportedError, "bounds"),
    ],
)
def test_mistakes_are_named(f, kind, text):
    with pytest.raises(kind, match=text):
        nk.jit(f)(nk.ones(3))


@pytest.mark.ranks(2)
def test_ranks_that_take_different_ways_are_told(several):
    x = nk.ones(6, sbp=S(0))
    repeated = nk.jit(lambda x, n: nk.fori_loop(0, n, lambda i, x: x / x.sum(), x))
    with pytest.raises(DivergenceError):
        repeated(x, 2 + nk.rank()).numpy()
    chosen = nk.jit(lambda x, k: nk.cond(k > 0, lambda: x + 1, lambda: x - 1))
    with pytest.raises(DivergenceError):
        chosen(x, nk.rank()).numpy()
    assert_matches(repeated(x, 2), np.full(6, 1 / 6))


@pytest.mark.ranks(3)
def test_one_ranks_bad_index_ends_the_loop_on_all():
    @nk.jit
    def walk(at, table):
        return nk.while_loop(lambda at: at.min() < 100, lambda at: table[at], at)

    table = nk.arange(1, 11)
    with pytest.raises(IndexError, match="index 10 is out of range"):
        walk(nk.asarray([0, 0, 5], sbp=S(0)), table).numpy()
    assert walk(nk.asarray([9, 9, 9], sbp=S(0)), table * 10).numpy().tolist() == [100] * 3


@pytest.mark.ranks(3)
def test_a_loop_on_some_of_the_ranks(several):
    a, b = arrays(0)
    some = nk.Placement(DEVICE, range(1, nk.world_size()))
    x, y = (nk.asarray(each, placement=some, sbp=S(0)) for each in (a, b))
    for program in (relaxation, choices):
        found = program(nk, x, y)
        assert_matches(found.to(placement=nk.Placement(DEVICE)), program(PLAIN, a, b))
    far = nk.jit(lambda x, flag: nk.cond(flag > 0, lambda: x * 2, lambda: x))
    found = far(x, nk.asarray(1, placement=nk.Placement(DEVICE, [0])))
    assert_matches(found.to(placement=nk.Placement(DEVICE)), 2 * a)


def test_a_branch_updates_each_operand_in_place_whatever_their_shapes():
    def mark(a, b):
        a[0] = 1
        b[0] = 2
        return a, b

    function = nk.jit(lambda p, a, b: nk.cond(p > 0, mark, lambda a, b: (a, b), a, b))
    for p in (0, 1):
        a, b = function(p, nk.zeros(300), nk.zeros(400))
        assert_matches(a, p * (np.arange(300) == 0) * 1.0)
        assert_matches(b, p * (np.arange(400) == 0) * 2.0)
    plan = function.explain(1, nk.zeros(300), nk.zeros(400))
    (choice,) = [step for step in plan.steps if step.kind == "loop"]
    assert all(view.size == 1 for body, _ in choice.loop.plans for step in body.kernels for view in step.results)
