"""Loops over rows and elements plan nothing, and give NumPy's answers whether Python or native code makes the calls."""

import itertools
import sys
import threading
import warnings

import numpy as np
import pytest
import threadpoolctl
from layouts import forget_programs

import nkern as nk
import nkern.numpy as xp
from nkern import comm
from nkern.comm.errors import Failure
from nkern.native import direct_methods, shortcuts
from nkern.runtime import dispatch
from nkern.runtime.direct import repeats

pytestmark = [pytest.mark.cpu, pytest.mark.ranks]
A = np.random.default_rng(0).random((9, 9)) + 9 * np.eye(9)


@pytest.fixture(autouse=True)
def in_python(monkeypatch):
    direct_methods.uninstall()
    forget_programs()
    monkeypatch.setattr(repeats, "calls", itertools.repeat(0))
    yield
    direct_methods.uninstall()


@pytest.fixture(params=["python", "native"][: 1 + shortcuts.READS_TENSORS])
def either_way(request):
    if request.param == "native":
        direct_methods.install()


def eliminated(np, a):
    for k in range(len(a) - 1):
        for i in range(k + 1, len(a)):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
    return a


def solved(np, a):
    x = np.zeros(len(a))
    for i in range(len(a)):
        x[i] = (a[i, -1] - a[i, :i] @ x[:i]) / np.sqrt(a[i, i] ** 2)
        x[:i] += np.flip(x[:i]) * np.linalg.norm(a.T[i][i:]) / 99
    return x


def pivoted(np, a):
    for k in range(len(a)):
        p = k + np.argmin(np.abs(a[k:, k]))
        a[[k, p]] = a[[p, k]]
        row = a[p]
        row[k : p + 1] = -row[k]
        a[None, ..., ::-2][0, 1:][k - 1] -= np.float64(0.25) + a[k, k] / 2**60
        a[p, p] = max(a[p, 0], row[p - 1], 0.5) if a[p][k] < -0.2 else 1 - int(p)
    return a


def selected(np, a):
    total = 0.0
    for i in range(len(a)):
        limit = float(a[0, i]) % 1
        total += a[a < limit].sum() + np.nonzero(a[i] > limit)[0].sum()
        a[i, a[i] > limit] *= 0.5
        np.add(a[i, i:], total, out=a[i, i:])
    return np.array([total, a.mean()])


def of_complex(np, a):
    z = a + 1j * a.T
    for i in range(1, len(a)):
        z[i, i:] *= a[i, i:]
        z[i, 0] = z[i - 1, 1] * z[i, i].real
        inside = abs(z[i]) < 1
        order = np.argsort(a[i])
        z[i][inside] = z[i][inside] ** 2 / z[0][order][inside] - a[i][inside]
        z[0][order] = z[0]
        z.imag[:i, i] += np.vdot(z[i, :i], z[:i, 0]).real
    return z


LOOPS = [eliminated, solved, pivoted, selected, of_complex]


def gathered(x):
    """Return the values by a collective, which compares the ranks' fingerprints."""
    return x.to(sbp=nk.S(0)).numpy()


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_gives_numpys_answer_and_plans_nothing(loop, either_way):
    result = loop(xp, nk.asarray(A))
    assert not dispatch.eager_cache.programs
    np.testing.assert_allclose(gathered(result), loop(np, A.copy()), rtol=1e-12)


@pytest.mark.parametrize("loop", LOOPS)
def test_going_native_on_one_rank_changes_no_bit_and_no_fingerprint(loop):
    first = loop(xp, nk.asarray(A))
    if nk.rank() == 0:
        direct_methods.install()
    second = loop(xp, nk.asarray(A))
    assert nk.world_size() == 1 or first._fingerprint == second._fingerprint
    assert np.array_equal(gathered(first), gathered(second))


def test_many_calls_go_native_by_themselves(monkeypatch):
    monkeypatch.setattr(repeats, "calls", itertools.count(repeats.NATIVE_FROM - 5))
    eliminated(xp, nk.asarray(A))
    assert bool(direct_methods._replaced) == shortcuts.READS_TENSORS


def test_one_rank_alone_may_read_and_hold_what_a_loop_uses(either_way):
    x, expected = nk.asarray(A), A.copy()
    row, held = x[2], []
    for i in range(9):
        element = row[i]
        if nk.rank() == 0:
            held += [(x.local(), expected.copy()), (row.local(), expected[2].copy())]
            assert repr(element) and element.spec.shape == ()
        row[i] = element * 2 + x[i, 0]
        row += 1
        expected[2, i] = expected[2, i] * 2 + expected[i, 0]
        expected[2] += 1
    assert all(np.array_equal(array, then) for array, then in held)
    assert np.array_equal(gathered(x), expected) and np.array_equal(gathered(row), expected[2])


def test_a_borrowed_array_is_never_written_to(either_way):
    array = A.copy()
    x = nk.asarray(array, copy=False)
    x[0, 0] += 1
    x[1][2:] *= 2
    assert np.array_equal(array, A) and float(x[0, 0]) == A[0, 0] + 1


def test_a_position_that_differs_between_ranks_is_found(either_way):
    if nk.world_size() == 1:
        pytest.skip("it needs several ranks")
    for change in [
        lambda x, i: x.__setitem__((i, 0), 1.0),
        lambda x, i: x[i:].__iadd__(1),
        lambda x, i: x.fill(x[i, 0]),
    ]:
        x = nk.asarray(A)
        change(x, nk.rank())
        with pytest.raises(comm.DivergenceError):
            gathered(x)


def test_mistakes_raise_and_change_nothing(either_way):
    x = nk.asarray(A)
    for mistake, error in [
        (lambda: x[9, 0], IndexError),
        (lambda: x[0][1, 2], IndexError),
        (lambda: x[x[0, 0]], IndexError),
        (lambda: x[0, :3] + x[0, :4], nk.ShapeError),
        (lambda: x.__setitem__(0, x[0, :3]), nk.ShapeError),
        (lambda: x.__setitem__((0, 0), 1j), TypeError),
        (lambda: x[0].__iadd__(x), nk.ShapeError),
        (lambda: x.__setitem__(0, [1.0, 2.0]), nk.ShapeError),
    ]:
        with pytest.raises(error) as raised:
            mistake()
        assert isinstance(raised.value, nk.Error)
    assert np.array_equal(x.numpy(), A)


def test_floating_point_errors_give_no_warnings(either_way):
    x = nk.asarray([0.0, 1e308])
    with warnings.catch_warnings(action="error"):
        assert np.isnan(float(x[0] / x[0])) and (x * 10)[1] == np.inf


def test_a_view_of_a_donated_base_is_spent(either_way):
    x = nk.asarray(A) + 0
    row = x[1]
    nk.jit(lambda x: x + 1, donate=0)(x)
    assert row.shape == (9,)
    with pytest.raises(nk.SpentError):
        row[0]


def test_a_gradient_passes_through_a_loop(either_way):
    found = nk.grad(lambda a: (eliminated(xp, a * 1) ** 2).sum())(nk.asarray(A[:3, :3]))
    step = 1e-6 * np.random.default_rng(1).standard_normal((3, 3))
    ahead, behind = ((eliminated(np, A[:3, :3] + x) ** 2).sum() for x in (step, -step))
    assert np.vdot(found.numpy(), step) == pytest.approx((ahead - behind) / 2, rel=1e-6)


def test_no_reference_is_lost_or_kept(either_way):
    x, number = nk.asarray(A), 1.5
    watched = [x, number, nk.Tensor, x._shard]
    eliminated(xp, x)
    watched[-1] = slice(1, x[0, 0].astype(int))
    before = list(map(sys.getrefcount, watched))
    for _ in range(50):
        x[1, watched[-1]] = x[2][watched[-1]] * number
        x[0] += number
    assert list(map(sys.getrefcount, watched)) == before


def test_threads_each_get_their_own_answer(either_way):
    results = {}

    def work(k):
        x = nk.asarray(np.full(3000, float(k)))
        for _ in range(300):
            x[1:] += x[:-1] * 0 + 1
        results[k] = float(x[-1])

    threads = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {k: k + 300.0 for k in range(3)}


def test_threads_that_write_to_different_rows_lose_nothing(either_way):
    x = nk.zeros((8, 10_000))
    row = nk.ones(10_000)

    def work(i):
        for _ in range(100):
            x[i] += row
            x[i, ::2] = x[i, 1::2]
            xp.add.at(x, (i, 0), 0.0)
            x[i, :2] = x[i, 1], float(x[i, 0]) - 1
            x[i, :2] += [0, 1]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(len(x))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (x.numpy() == 100).all()


def test_a_refused_write_lets_other_threads_write(either_way):
    x = nk.zeros(3)
    x[0] = 1
    with pytest.raises(IndexError):
        x[3] = 1
    thread = threading.Thread(target=x.fill, args=(2,), daemon=True)
    thread.start()
    thread.join(30)
    assert x.tolist() == [2, 2, 2]


def test_the_last_position_is_told_from_the_one_before(either_way):
    """Python gives -1 and -2 the same hash."""
    if nk.world_size() == 1:
        pytest.skip("it needs several ranks")
    x = nk.asarray(A) + 0
    i = -1 - nk.rank() % 2
    for made in [x[i], x[i:, 0][:1], x + x[0, i], xp.roll(x, i), xp.full(3, float(i)), xp.array([float(i)])]:
        with pytest.raises(comm.DivergenceError):
            gathered(made)


def test_ranks_with_different_blas_threads_get_the_same_bits():
    if nk.world_size() == 1:
        pytest.skip("it needs several ranks")
    array = np.random.default_rng(2).random(16_000)
    x = nk.asarray(array)
    with threadpoolctl.threadpool_limits(1):
        expected = array @ array
    with threadpoolctl.threadpool_limits(2 + nk.rank()):
        before = threadpoolctl.threadpool_info()
        found = [x @ x, xp.dot(x, x), xp.inner(x, x), xp.vdot(x, x), xp.convolve(x, x[::-1], "valid")[0]]
        assert threadpoolctl.threadpool_info() == before
    assert list(map(float, found)) == [expected] * len(found)


def test_a_fault_is_raised_by_a_function_that_gives_pythons_number():
    if nk.world_size() == 1:
        pytest.skip("a rank that is alone raises at once")
    x = nk.asarray(A)
    x._fingerprint = Failure.of(nk.IndexingError, "a stand-in for one rank's fault")
    for function in (xp.allclose, xp.array_equal):
        with pytest.raises(nk.IndexingError):
            bool(function(x[0], A[0]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32])
def test_add_at_of_narrow_integers_is_the_same_direct_and_traced(dtype):
    def counted(np, x):
        np.add.at(x, [0, 0, 2, 0], dtype(100))
        np.subtract.at(x, [1, 1], dtype(3))
        return x

    expected = counted(np, np.ones(3, dtype))
    for function in (lambda x: counted(xp, x), nk.jit(lambda x: counted(xp, x))):
        assert np.array_equal(function(nk.ones(3, dtype)).numpy(), expected)


@pytest.mark.usefixtures("either_way")
def test_a_large_selection_is_planned_since_its_kernels_are_quicker():
    table = np.random.default_rng(0).integers(0, 100, (2048, 2048), np.int8)
    x = nk.asarray(table)
    for key, is_planned in [
        (np.arange(2047), False),
        (table[0] > 50, False),
        (np.arange(2048), True),
        (table > 98, True),
    ]:
        index = nk.asarray(key)
        forget_programs()
        found = x[index]
        assert bool(dispatch.eager_cache.programs) == is_planned
        np.testing.assert_array_equal(found.numpy(), table[key])
