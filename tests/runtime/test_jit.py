import numpy as np
import pytest
from layouts import address, assert_matches

import nkern as nk
from nkern import S
from nkern.arrays import memory
from nkern.runtime import dispatch

pytestmark = pytest.mark.ranks


def counted(function, **options):
    traces = []

    def traced(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return nk.jit(traced, **options), traces


def test_trees_keywords_and_run_time_numbers(target):
    def step(tree, rate, flip=False, name="z"):
        result = tree["w"] - rate**2 * tree["g"][0]
        return {name: -result if flip else result, "more": (rate + 1, None, "text")}

    step, traces = counted(step)
    tree = {"w": nk.ones(5, nk.float32, sbp=S(0)), "g": [np.arange(5, dtype=np.float32)]}
    for rate in (0.5, 0.0, 2.0):
        result = step(tree, rate)
        assert_matches(result["z"], 1 - rate**2 * tree["g"][0])
        assert list(result) == ["z", "more"] and result["more"] == (rate + 1, None, "text")
    assert len(traces) == 1
    assert_matches(step(tree, name="y", rate=1.0, flip=True)["y"], tree["g"][0] - 1)


def test_static_arguments_by_position_or_name():
    repeat = nk.jit(lambda x, n: nk.concat([x] * n), static=(1,))
    assert (repeat(nk.ones(2), 2).shape, repeat(nk.ones(2), n=3).shape) == ((4,), (6,))
    scale = nk.jit(static="c")(lambda x, c: x * c)
    assert [scale(nk.ones(1, int), c).dtype for c in (1, 1.0)] == [nk.int64, nk.float64]


@pytest.mark.parametrize("sbp", [nk.B, S(0), S(1)])
def test_a_new_position_plans_nothing(sbp, target):
    def write(cache, rows, at):
        cache[at : at + 2] = rows
        cache[at - 1, 0] += at
        return cache[2 * at - at + 1 : at - 1 : -1] + (at + np.arange(3))

    jitted, traces = counted(write)
    cache, expected = nk.zeros((8, 3), sbp=sbp), np.zeros((8, 3))
    home = address(cache)
    for at in (1, 6, 3):
        rows = np.full((2, 3), 10.0 * at)
        assert_matches(jitted(cache, rows, at), write(expected, rows, at))
    assert (len(traces), cache.sbp) == (1, (sbp,))
    assert sbp is S(0) or not cache.local().size or address(cache) == home
    for at in (7, -1, 20):
        with pytest.raises(IndexError, match="wholly inside"):
            jitted(cache, rows, at)
    assert_matches(cache, expected)


def test_one_kernel_reads_at_a_run_time_position(target):
    doubled, a = nk.jit(lambda x, at: x[at] * 2), np.arange(12.0).reshape(3, 4)
    assert [doubled(nk.asarray(a), at).tolist() for at in range(3)] == (a * 2).tolist()


@pytest.mark.cpu
def test_donation(target):
    x = nk.ones(50000, sbp=S(0))
    home, step = memory.address(x.local()), nk.jit(lambda x: nk.tanh(x * 0) + x * 2, donate=0)
    y = step(x)
    assert memory.address(y.local()) == home
    for use in (x.numpy, x.local, lambda: x + 1, lambda: step(x)):
        with pytest.raises(nk.SpentError, match=r"donated to a jit call at test_jit\.py"):
            use()
    exported, array = y.local(), np.ones(50000)
    results = [step(y), step(nk.asarray(array, copy=False)), step(array)]
    assert (exported == 2).all() and (array == 1).all()
    assert [float(result[-1]) for result in results] == [4, 2, 2]


def test_one_tensor_under_two_names():
    def bump(a, b):
        a += 1
        return b * 1

    x = nk.zeros(3, sbp=S(0))
    assert_matches(nk.jit(bump)(x, x), np.ones(3))
    assert_matches(x, np.ones(3))


def test_captured_tensors_are_read_and_assigned_at_each_call():
    total, weight = nk.zeros(3, sbp=S(0)), nk.ones(3)

    @nk.jit
    def accumulate(x):
        fresh = nk.asarray([1.0, 1.0, 1.0])
        fresh += 1
        total[...] = total + nk.jit(nk.multiply)(x, weight) + fresh

    accumulate(nk.ones(3))
    weight *= 10
    accumulate(nk.ones(3))
    assert_matches(total, np.full(3, 15.0))
    accumulate(total)
    assert_matches(total, np.full(3, 167.0))


def test_arrays_join_tensors_on_any_placement():
    first, last = (nk.Placement("cpu", [rank]) for rank in (0, nk.world_size() - 1))
    stages = nk.jit(lambda a, b, array: ((a + array).to(last) * b + nk.abs(array * -1)).to(nk.Placement("cpu")))
    assert_matches(stages(nk.ones(2, placement=first), nk.full(2, 3.0, placement=last), np.ones(2)), np.full(2, 7.0))


@pytest.mark.parametrize(
    "function, fix",
    [
        (lambda x, n: x if x[0] > 0 else -x, "nk.where"),
        (lambda x, n: x.numpy(), "read it outside"),
        (lambda x, n: nk.from_local(np.ones(2)), "outside jit"),
        (lambda x, n: object(), "dicts, lists, tuples and dataclasses"),
    ],
)
def test_what_cannot_be_traced_names_the_fix(function, fix):
    with pytest.raises(nk.TracingError, match=fix):
        nk.jit(function)(nk.ones(4), 2)


def test_a_captured_tensors_value_is_never_frozen():
    position = nk.asarray(1)
    for function in (lambda x: x * float(position), lambda x: x[position:]):
        with pytest.raises(nk.TracingError, match="read it outside"):
            nk.jit(function)(nk.ones(3))


def test_dicts_in_another_order_are_another_signature():
    join = nk.jit(lambda parts: nk.concat(list(parts.values())))
    assert [join({key: nk.full(1, ord(key)) for key in keys}).numpy()[0] for keys in ("ab", "ba")] == [97, 98]


def test_numbers_have_pythons_arithmetic():
    def arithmetic(n):
        return [1 << n, n >> 1, n ^ 1, ~n, -n, *divmod(n, 2), 2.0**-n, abs(3 - n) / 4, -(n * 0.0)]

    jitted = nk.jit(arithmetic)
    assert [repr(jitted(n)) for n in (2, 7)] == [repr(arithmetic(n)) for n in (2, 7)]


def test_leaks_are_refused():
    closures = []
    nk.jit(lambda x, n: closures.append(lambda y=x + 1: [y, n]))(nk.ones(2), 3)
    leaked = closures[0]()
    for use in (lambda: leaked[0] + 1, leaked[0].numpy, lambda: leaked[1] + 1, lambda: nk.ones(2) * leaked[1]):
        with pytest.raises(nk.TracingError, match="leaked"):
            use()


def test_the_plan_cache_stays_bounded(monkeypatch):
    monkeypatch.setattr(dispatch.eager_cache, "capacity", 8)
    for size in range(30):
        assert nk.ones(size, sbp=nk.S(0)).shape == (size,)
    assert len(dispatch.eager_cache.programs) == 8
