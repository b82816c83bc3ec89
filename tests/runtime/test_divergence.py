"""Ranks that differ by mistake are stopped at the right line, and those that differ on purpose are left alone."""

import inspect
import threading

import numpy as np
import pytest
from layouts import assert_matches, each_seed, every_sbp, placements, scattered
from programs import number, pick
from view_programs import random_program, run

import nkern as nk
from nkern import B, P, S, comm
from nkern.runtime import fingerprints

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("several")]
A = np.arange(21.0).reshape(7, 3)


def split(array=A):
    return nk.asarray(array, sbp=S(0))


def last():
    """A number that the last rank alone has."""
    return int(nk.rank() == nk.world_size() - 1)


def diverged(slip, cause):
    """Expect the error that names the line of `slip` which is marked."""
    lines, first = inspect.getsourcelines(slip)
    line = first + next(at for at, text in enumerate(lines) if text.endswith("# here\n"))
    return pytest.raises(comm.MismatchError, match=rf"diverged [^\n]*at [^\n]*test_divergence.py:{line}\b[^\n]*{cause}")


def unseeded_data():
    x = nk.asarray(A[np.roll(np.arange(7), last())], sbp=S(0))  # here
    return x.sum()


def unseeded_weights():
    w = nk.asarray(np.ones(3) + last())  # here
    for _ in range(3):
        w = w * 2
    return (split() @ w).numpy()


def own_number():
    x = split()
    for step in range(300):
        x = x + 1.0
        x = x * (1.0 if step < 290 else -1.0 - last())  # here
    return nk.sort(x, axis=0)


def own_number_under_jit():
    x, step = split(), nk.jit(lambda x, dt: x + dt / 2)
    for count in range(300):
        x = step(x, 0.5 + last() * (count == 290))  # here
    return x.max()


def own_batch():
    w, step = nk.ones(3), nk.jit(lambda w, batch: w - batch.mean(0))
    for count in range(100):
        w = step(w, A + last() * (count > 90))  # here
    return (split() * w).sum()


def own_position_under_jit():
    row = nk.jit(lambda x, at: x[at])(nk.asarray(A), last())  # here
    return (split() * row).sum()


def own_index():
    row = nk.asarray(A)[last()]  # here
    return (split() * row).sum()


def own_key():
    x = nk.random.normal(nk.random.key(last()), (7, 3), sbp=S(0))  # here
    return x.sum()


def own_row():
    row = split()[6 * last()]  # here
    return row.numpy()


def own_operand_of_map_shards():
    w = nk.asarray(np.ones(3) - last())  # here
    return nk.map_shards(np.matmul, split(), w).sum()


def another_order():
    columns = [nk.from_local(np.ones(2), sbp=S(0)), nk.from_local(np.zeros(2), sbp=S(0))]
    return columns[last()].mean()  # here


def one_call_too_many():
    x = split()
    if last():
        x += 0.375  # here
    return x.sum()


def one_call_too_many_that_all_made_before():
    x = split()
    x * 3
    if last():
        x = x * 3  # here
    return x.sum()


def read_on_one_rank():
    x = split()
    if last():
        return float(x.sum())  # here
    return float((x * x).sum())


def smaller_batch():
    w = nk.ones(3) - A[: 7 - last()].mean(0)  # here
    return (split() @ w).sum()


@pytest.mark.parametrize(
    "slip, cause",
    [
        (unseeded_data, "numbers or arrays"),
        (unseeded_weights, "numbers or arrays"),
        (own_number, "numbers or arrays"),
        (own_number_under_jit, "numbers or arrays"),
        (own_batch, "numbers or arrays"),
        (own_position_under_jit, "numbers or arrays"),
        (own_index, "indices"),
        (own_key, "numbers or arrays"),
        (own_row, "indices"),
        (own_operand_of_map_shards, "numbers or arrays"),
        (another_order, "different tensors"),
        (one_call_too_many, "different calls"),
        (one_call_too_many_that_all_made_before, ""),
        (read_on_one_rank, "different calls"),
        (smaller_batch, "numbers or arrays"),
    ],
)
def test_a_slip_is_named_on_every_rank(slip, cause):
    with diverged(slip, cause):
        slip()
    assert float(split().sum()) == 210


def test_a_slip_is_named_long_after():
    def slip():
        w = nk.asarray(np.ones(3) + last())  # here
        for _ in range(2 * fingerprints.history.maxlen):
            w = -w
        return (split() * w).sum()

    with diverged(slip, "numbers or arrays"):
        slip()


@pytest.mark.parametrize("other", [lambda x: x.numpy(), lambda x: x[1:] + x[:-1], lambda x: x.to(S(1))])
def test_ranks_in_different_kinds_of_collective(other):
    x = split()
    with pytest.raises(comm.DivergenceError, match=r"(?s)made different calls.*the collective of tensors.*printing"):
        if nk.rank() == 0:
            x.sum()
        other(x * 2)


def test_weights_outlast_the_step_that_is_refused():
    step = nk.jit(lambda w, x: w - nk.grad(lambda w: nk.sum((x @ w) ** 2))(w), donate=0)
    w = nk.ones(3)
    with pytest.raises(comm.MismatchError, match="diverged"):
        step(w, split(A + last()))
    assert_matches(w, np.ones(3))


def test_pieces_that_should_be_copies():
    with pytest.raises(comm.MismatchError, match="equal pieces"):
        nk.from_local(A + last(), sbp=B)
    with pytest.raises(comm.MismatchError, match="equal pieces"):
        nk.map_shards(lambda x: x.sum(0), split(), sbp=B)


def test_senders_are_compared_and_receivers_follow_them():
    size = nk.world_size()
    if size < 3:
        pytest.skip("it takes three ranks")
    senders, receivers = nk.Placement("cpu", range(size - 1)), nk.Placement("cpu", range(1, size))
    with pytest.raises(comm.MismatchError, match="diverged"):
        nk.asarray(A + nk.rank(), placement=senders).to(receivers).to(nk.Placement("cpu"))
    moved = [nk.asarray(A * k + last(), placement=senders).to(nk.Placement("cpu"), S(0)) for k in (1, 2)]
    assert_matches(moved[0] + moved[1], 3 * A)
    with pytest.raises(comm.MismatchError, match="different tensors"):
        moved[last()].sum()


def test_ranks_may_differ_on_purpose(soon_native, planned_or_direct):
    everyone, own = nk.Placement("cpu"), nk.Placement("cpu", [nk.rank()])
    w, log = nk.asarray(np.asfortranarray(A) if last() else A), nk.zeros(9)

    @nk.jit(static="is_logged")
    def step(w, x, count, rank, is_logged):
        if is_logged:
            log[count] = nk.sum(w * w) * (rank + 2)
        return w + nk.sum(x) / 2**count, rank

    expected = A.copy()
    for count in range(9):
        x = nk.from_local(np.ones((nk.rank(), 3)), sbp=S(0))
        w, _ = step(w, x, count, nk.rank(), is_logged=nk.rank() == 0)
        expected += x.size / 2**count
        assert float((nk.asarray(A * nk.rank(), placement=own) + nk.rank()).sum()) == 231 * nk.rank()
        for _ in range(4 * last()):
            # These make the calls below native on one rank alone.
            assert (w * 2.0 + A - 1).max() > w.max() > float(nk.asarray(-count))
        assert_matches((w * 2.0 + A - 1).to(sbp=S(0)), expected * 2 + A - 1)
    first = nk.asarray(A if nk.rank() == 0 else np.empty_like(A), placement=nk.Placement("cpu", [0]))
    assert float((first.to(everyone, S(0)) + nk.from_local(A * last(), sbp=P)).sum()) == 420


@pytest.mark.parametrize("columns", [3, 2**17])
def test_memory_maps(columns, tmp_path):
    np.save(path := tmp_path / f"{nk.rank()}.npy", array := np.arange(8.0 * columns).reshape(8, -1) + 0.5)
    mapped = np.load(path, mmap_mode="c")
    assert float(split(mapped[1:]).sum()) == array[1:].sum()
    with pytest.raises(comm.MismatchError, match="diverged"):
        split(mapped[last() :][:7]).sum()
    with pytest.raises(comm.MismatchError, match="diverged"):
        (split(array[:7]) * mapped[last()]).sum()
    mapped[::-1] = array if last() else array[::-1]
    with pytest.raises(comm.MismatchError, match="diverged"):
        split(mapped).sum()


def test_a_tensor_that_is_wholly_overwritten_starts_anew():
    for overwrite in (lambda x: x.fill(10), lambda x: np.copyto(x, split()), lambda x: np.add(A, 0, out=x)):
        overwrite(x := split(A + last()))
        assert float(x.sum()) == 210


def test_equal_numbers_of_other_types_are_alike():
    assert float((split() * (np.float64(2) if last() else 2.0)).sum()) == 420


def test_threads_that_take_tasks_in_another_order():
    columns, errors = [split(A), split(A + 1)], []

    def work():
        with pytest.raises(comm.MismatchError, match="different tensors") as caught:
            columns[last()].mean()
        errors.append(caught)

    thread = threading.Thread(target=work, name="worker")
    thread.start()
    thread.join()
    assert errors


def make_slip(rng, pool, expected):
    """Change one array on one rank, in one of the ways that people do, and make NumPy's unlike any rank's."""
    at, is_mine = number(rng, 0, len(pool) - 1), nk.rank() == number(rng, 0, nk.world_size() - 1)
    slips = [
        lambda x: x * (1.0 + is_mine),
        lambda x: x + np.full(x.shape, float(is_mine)),
        lambda x: x + nk.asarray(float(is_mine)),
        lambda x: -x if is_mine else x,
        lambda x: nk.sin(x) if is_mine else nk.cos(x),
    ]
    slip, x = pick(rng, slips), pool[at]
    # A slip that adds a collective is caught by that collective's other terms.
    pool[at] = nk.asarray(slip(x.to(sbp=x.spec.resolved().sbp))).copy()
    expected[at] = np.array(expected[at] + rng.integers(1, 99, x.shape) / 1024, order="C")


@pytest.mark.cpu
def test_a_random_slip_gives_an_error_or_the_right_answer():
    """What the slip does not reach must be right. What it does reach must be refused as soon as it is mixed."""
    for rng in each_seed(24):
        first, steps = random_program(rng, 8)
        place, placement = number(rng, 0, len(steps)), pick(rng, placements())
        with nk.scope(placement):
            pool = [scattered(x, placement, pick(rng, every_sbp(placement, x.ndim)), rng) for x in first]
            pool, expected = run(nk, steps[:place], *pool), run(np, steps[:place], *first)
            make_slip(rng, pool, expected)
            other = [np.copy(x) for x in run(np, steps[place:], *expected)]
            try:
                pool = pick(rng, [lambda f: f, nk.jit])(lambda *xs, steps=steps[place:]: run(nk, steps, *xs))(*pool)
            except (comm.MismatchError, nk.UnsupportedError):
                continue
            for x, right in zip(pool, other, strict=True):
                try:
                    mixed = nk.stack([x] * 2).to(sbp=[S(0)] * placement.ndim).numpy()
                except comm.MismatchError as error:
                    assert "diverged" in str(error) and "test_divergence.py" in str(error)
                else:
                    assert_matches(mixed[0], right, 0)


def faulty_rows(placement=None):
    ids = np.array([0, 1, 2, 3, 4, 5, 99])
    with nk.scope(placement or nk.Placement("cpu")):
        return nk.asarray(A)[nk.asarray(ids, sbp=[S(0)] * (placement.ndim if placement else 1))]


def test_a_fault_stays_with_its_tensor(soon_native):
    rows, sound = faulty_rows(), split()
    assert float(sound.sum()) == 210
    for _ in range(4):
        for use in (lambda x: x.numpy(), lambda x: float((x + sound).sum()), lambda x: nk.map_shards(abs, x)):
            with pytest.raises(IndexError, match=r"(?s)99.*test_divergence.py"):
                use(rows)
        assert_matches(sound + sound, 2 * A)
    if last():
        assert "IndexingError" in repr(rows)
        with pytest.raises(IndexError):
            rows.local()


@pytest.mark.ranks(4)
def test_a_fault_that_reaches_part_of_a_mesh_waits_for_the_rest():
    if nk.world_size() != 4:
        pytest.skip("it takes four ranks")
    half = faulty_rows(nk.Placement("cpu", [[0, 1], [2, 3]])).to(sbp=(S(0), B))
    with pytest.raises(IndexError, match="99"):
        half.numpy()
    assert float(split().sum()) == 210


@pytest.mark.parametrize("save", [nk.save, nk.save_safetensors, lambda path, tree: nk.save_npy(path, tree["w"])])
def test_nothing_is_stored_of_weights_that_differ_or_have_a_fault(save, tmp_path):
    def slip():
        w, step = nk.ones(3), nk.jit(lambda w, batch: w - batch.mean(0))
        for _ in range(3):
            w = step(w, A / 7 + last())  # here
        save(path, {"x": split(), "first": first, "w": w})

    path, first = nk.from_rank(str(tmp_path / "saved")), nk.ones(2, placement=nk.Placement("cpu", [0])) * nk.rank()
    with diverged(slip, "numbers or arrays"):
        slip()
    rows = faulty_rows()
    with pytest.raises(IndexError, match="99"):
        save(path, {"w": rows})
    assert not list(tmp_path.iterdir())
    save(path, {"first": first, "w": split()})
    with pytest.raises(IndexError, match="99"):
        rows.numpy()
