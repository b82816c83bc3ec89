"""A loop's function is traced and not called at each step, so one that would differ from step to step is refused."""

import functools

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern import S, infer

pytestmark = pytest.mark.ranks(3)


def generator():
    rng = np.random.default_rng(0)
    return lambda x: x + rng.normal(size=4)


def split_draw():
    rng = np.random.default_rng(0)
    # Only the first rank's element changes.
    return lambda x: x + nk.asarray(np.array([rng.normal(), 0, 0, 0]), sbp=S(0))


def rebound_key():
    key = nk.random.key(0)

    def noisy(x):
        nonlocal key
        key, own = nk.random.split(key)
        return x + nk.random.normal(own, (4,))

    return noisy


def clock():
    time = 0.0

    def forced(x):
        nonlocal time
        time += 0.5
        return x + time

    return forced


def position():
    table, rows = nk.asarray(np.arange(400.0).reshape(100, 4)), iter(range(100))
    return lambda x: x + table[next(rows)]


def layers():
    weights = iter([nk.full(4, float(at), nk.float64) for at in range(20)])
    return lambda x: x * next(weights)


def toggle():
    signs = [nk.sin, nk.cos]

    def alternating(x):
        signs.reverse()
        return signs[0](x)

    return alternating


def first_flag():
    is_first = True

    def started(x):
        nonlocal is_first
        y = 2 * x if is_first else x
        is_first = False
        return y

    return started


def first_flag_beside_a_pending_weight():
    started, weighted = first_flag(), pending_weight()
    return lambda x: weighted(started(x))


def overwritten_array():
    offset = np.ones(4)

    def kicked(x):
        y = x + offset
        offset[:] = 0
        return y

    return kicked


def scanned(f, xs):
    return nk.scan(lambda total, x: (total + f(x), None), nk.zeros_like(xs[0]), xs)[0].sum()


def from_a_number(f, xs):
    return nk.scan(lambda total, x: (total + f(x).sum(), None), 0.0, xs)[0]


def nested(f, xs):
    return nk.scan(lambda total, rows: (total + scanned(f, rows), None), 0.0, xs.reshape(2, 3, 4))[0]


def batched(f, xs):
    return nk.micro_batched(lambda x: nk.mean(f(x)), 3, batch=0)(xs) * xs.size


def in_a_job(f, xs, loop=scanned):
    with infer.Job("repeating") as job:
        total = loop(f, job.add_op("input", name="xs", shape=xs.shape, dtype=xs.dtype).output)
    try:
        return job.launch({"xs": xs}, fetch=[total.name]).result()[total.name]
    finally:
        job.discard()


WAYS = {
    "eager": lambda make, xs: scanned(make(), xs),
    "jit": lambda make, xs: nk.jit(lambda xs: scanned(make(), xs))(xs),
    "eager gradient": lambda make, xs: nk.value_and_grad(functools.partial(scanned, make()))(xs)[0],
    "nested": lambda make, xs: nk.jit(lambda xs: nested(make(), xs))(xs),
    "micro-batches": lambda make, xs: nk.jit(lambda xs: batched(make(), xs))(xs),
    "job": lambda make, xs: in_a_job(make(), xs),
    "nested in a job": lambda make, xs: in_a_job(make(), xs, nested),
    "from a number": lambda make, xs: from_a_number(make(), xs),
    "from a number in a job": lambda make, xs: in_a_job(make(), xs, from_a_number),
}
ROWS = np.arange(24.0).reshape(6, 4) / 10


@pytest.mark.parametrize("way", WAYS)
def test_a_function_that_changes_from_call_to_call_is_refused(way):
    for make in (generator, split_draw, rebound_key, clock, position, layers, toggle):
        with pytest.raises(nk.TracingError, match=r"something else each time|generator|iterator"):
            WAYS[way](make, nk.asarray(ROWS))


@pytest.mark.parametrize("way", WAYS)
def test_a_function_whose_first_call_differs_is_refused(way):
    for make in (first_flag, first_flag_beside_a_pending_weight, overwritten_array):
        with pytest.raises(nk.TracingError, match=r"something else each time|captured array"):
            WAYS[way](make, nk.asarray(ROWS))


@pytest.mark.parametrize("start", [float, nk.asarray])
def test_a_function_that_alternates_between_its_carries_is_refused(start):
    order = [0, 1]

    def step(carry, x):
        order.reverse()
        return (carry[order[0]] + x.sum(), carry[order[1]] * 2), None

    with pytest.raises(nk.TracingError, match="something else each time"):
        nk.scan(step, (start(1.0), start(2.0)), nk.asarray(ROWS, dtype=nk.asarray(1.0).dtype))


def test_a_number_that_a_jobs_step_returns_is_checked_too():
    rng = np.random.default_rng(0)
    xs = infer.Job("drawn").add_op("input", name="xs", shape=3).output
    with pytest.raises(nk.TracingError, match="something else each time"):
        nk.scan(lambda total, x: (total + x, rng.normal()), 0.0, xs)


@pytest.mark.parametrize("way", WAYS)
def test_a_constant_nan_is_the_same_each_time(way):
    found = WAYS[way](lambda: lambda x: nk.where(x < 0, float("nan"), x), nk.asarray(ROWS))
    assert_matches(found, ROWS.sum())


def cached_table():
    table = functools.cache(lambda: nk.cos(nk.arange(4.0, dtype=nk.float64)))
    return lambda x: x * table()


def counted_calls():
    calls = []

    def logged(x):
        calls.append(x.shape)
        return x * np.cos(np.arange(4.0))

    return logged


def pending_weight():
    half = nk.asarray(np.cos(np.arange(4.0)) / 2).to(sbp=nk.P)
    return lambda x: x * (half + half) + 0 * nk.tanh(half)


def cache_of_a_pending_weight():
    half = nk.asarray(np.cos(np.arange(4.0)) / 2).to(sbp=nk.P)
    zeros = functools.cache(lambda: 0 * nk.tanh(half))
    return lambda x: (x + zeros()) * (half + half)


def new_op():
    def apply(x):
        @nk.op("... -> ...")
        def same(y):
            return y

        return x * same(nk.cos(nk.arange(4.0, dtype=nk.float64)))

    return apply


@pytest.mark.parametrize("way", WAYS)
def test_caches_logs_and_settling_layouts_are_no_fault(way):
    expected = np.sum(ROWS * np.cos(np.arange(4.0)))
    for make in (cached_table, counted_calls, pending_weight, cache_of_a_pending_weight, new_op):
        assert_matches(WAYS[way](make, nk.asarray(ROWS)), expected)


class Lazy:
    """Each method makes its table at the first call."""

    def __init__(self, make):
        self.make, self.table, self.tables, self.rows = make, None, {}, []
        self.cached = functools.cache(make)

    @functools.cached_property
    def kept(self):
        return self.make()

    def by_attribute(self, x):
        if self.table is None:
            self.table = self.make()
        return x * self.table

    def by_key(self, x):
        return x * self.tables.setdefault("cos", self.make())

    def by_list(self, x):
        if not self.rows:
            self.rows.append(self.make())
        return x * self.rows[0]

    def by_function(self, x):
        return x * self.cached()

    def by_property(self, x):
        return x * self.kept


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", ["by_attribute", "by_key", "by_list", "by_function", "by_property"])
@pytest.mark.filterwarnings("ignore::nkern.RetraceWarning")
def test_setting_up_at_the_first_call_is_no_fault(way, method):
    for make in (lambda: 0.5, lambda: np.full(4, 0.5), lambda: nk.full(4, 0.5, nk.float64)):
        f = getattr(Lazy(make), method)
        assert_matches(WAYS[way](lambda f=f: f, nk.asarray(ROWS)), ROWS.sum() / 2)


def test_finding_a_pipelines_stages_is_no_fault():
    early, late = (nk.Placement("cpu", [rank]) for rank in (0, nk.world_size() - 1))
    a, b = nk.asarray(ROWS[1], placement=early), nk.asarray(ROWS[2], placement=late)

    def loss(x):
        # The first trace meets this before it knows which stage is the later.
        penalty = nk.sum(a * b)
        return nk.mean(x * a * b) + penalty

    found = nk.micro_batched(loss, 3, batch=0)(nk.asarray(ROWS, placement=early))
    assert_matches(found.to(nk.Placement("cpu")), np.mean(ROWS * ROWS[1] * ROWS[2]) + ROWS[1] @ ROWS[2])


class WarmUp:
    """Each method is the identity for its first five calls, and doubles from then on."""

    shared_calls = 0

    def __init__(self):
        self.calls, self.stats, self.log, self.left = 0, {}, [], [0] * 5

    def attribute(self, x):
        self.calls += 1
        return 2 * x if self.calls > 5 else x

    def cycle(self, x):
        self.calls = (self.calls + 1) % 1000
        return 2 * x if self.calls > 5 else x

    def item(self, x):
        self.stats["calls"] = self.stats.get("calls", 0) + 1
        return x * (1, 2)[self.stats["calls"] // 6]

    def class_attribute(self, x):
        WarmUp.shared_calls += 1
        return 2 * x if self.shared_calls > 5 else x

    def length(self, x):
        self.log.append("called")
        return 2 * x if len(self.log) > 5 else x

    def stack(self, x):
        if not self.left:
            return 2 * x
        self.left.pop()
        return x


def six_parts(f, xs):
    return nk.micro_batched(lambda x: nk.mean(f(x)), 6, batch=0)(xs)


@pytest.mark.parametrize("loop", [scanned, six_parts, nk.jit(scanned, static=(0,))])
@pytest.mark.parametrize("method", ["attribute", "cycle", "item", "class_attribute", "length", "stack"])
def test_a_counter_that_only_a_late_step_would_notice_is_refused(loop, method):
    model = WarmUp()
    with pytest.raises(nk.TracingError, match="which a loop's function changes"):
        loop(getattr(model, method), nk.asarray(ROWS))
    assert vars(model) == vars(WarmUp()) and WarmUp.shared_calls == 0


def test_a_loops_counter_may_not_be_read_after_the_loop_either():
    model = WarmUp()

    def counted(x):
        model.calls += 1
        return x

    with pytest.raises(nk.TracingError, match=r"reads model\.calls"):
        nk.jit(lambda xs: scanned(counted, xs) / model.calls)(nk.asarray(ROWS))


def test_a_counter_that_has_become_a_run_time_number_is_refused_too():
    model = WarmUp()
    model.loops = False
    run = nk.jit(lambda xs: scanned(model.attribute, xs) if model.loops else model.attribute(xs))
    for _ in range(2):
        assert_matches(run(nk.asarray(ROWS)), ROWS)
    model.loops = True
    with pytest.raises(nk.TracingError, match="which a loop's function changes"):
        run(nk.asarray(ROWS))


@pytest.mark.parametrize("loop", [scanned, batched])
def test_a_loop_may_read_a_counter_that_advances_outside_it_and_count_its_own_calls(loop):
    model = WarmUp()

    def scaled(x):
        model.stats["calls"] = model.stats.get("calls", 0) + 1
        model.log.append("called")
        model.left.append(0)
        model.left.pop()
        return x * model.calls if model.calls > 2 else x

    @nk.jit
    def step(xs):
        model.calls += 1
        return loop(scaled, xs)

    for factor in (1, 1, 3, 4, 5):
        assert_matches(step(nk.asarray(ROWS)), factor * ROWS.sum())
