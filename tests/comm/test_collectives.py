"""What each collective returns, beside NumPy, on every algorithm."""

import machines
import numpy as np
import pytest
from layouts import assert_matches, quarters

import nkern as nk
from nkern import comm
from nkern.comm.transports import mpi_messages

pytestmark = pytest.mark.comm

MERGES = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
HINTS = ["auto", "direct", "ring", "mpi"]


def merged(everyone, merge="add", divisor=1):
    wide = everyone.astype(np.float64) if everyone.dtype.kind in "fV" else everyone
    total = MERGES[merge].reduce(wide, 0, wide.dtype)
    if wide.dtype.kind in "iu" and divisor > 1:
        exact = np.frompyfunc(lambda n: abs(n) // divisor * (1 if n >= 0 else -1), 1, 1)
        return np.asarray(exact(total.astype(object))).astype(everyone.dtype)
    return np.asarray(total / divisor if divisor > 1 else total).astype(everyone.dtype)


def broadcast(group, root, x, **options):
    if group.rank == root:
        return group.broadcast_send(x, **options)
    return group.broadcast_recv(x.shape, x.dtype, **options)


@pytest.mark.parametrize("hint", HINTS)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 0), (1,), (60, 3), (7, 3), (60, 2501)])
def test_every_collective(group, shape, hint, rng, monkeypatch):
    monkeypatch.setattr(mpi_messages, "SEGMENT", 2**17)
    monkeypatch.setattr(mpi_messages, "MERGED_SEGMENT", 2**17)
    everyone = np.stack([quarters(rng, shape, "float32") for _ in group.ranks])
    # The second call of each may take the fast path, and the third is strided.
    for mine in (everyone[group.rank, ...], everyone[group.rank, ...], np.array(everyone[group.rank], order="F")):
        assert_matches(group.all_reduce(mine, final="div", hint=hint), merged(everyone, divisor=group.size))
        for root in (0, group.size - 1):
            assert_matches(broadcast(group, root, mine, hint=hint), everyone[root, ...])
        if shape:
            parts = np.array_split(everyone, group.size, 1)[group.rank]
            assert_matches(group.all_gather(mine, hint=hint), np.concatenate(everyone))
            assert_matches(group.reduce_scatter(mine, "max", hint=hint), parts.max(0))
        if shape and not shape[0] % group.size:
            assert_matches(group.all_to_all(mine, hint=hint), np.concatenate(parts))


@pytest.mark.parametrize(
    "dtype, merge, final",
    [
        ("bool", "add", "id"),
        ("bool", "min", "id"),
        ("int8", "add", "div"),
        ("uint8", "mul", "id"),
        ("int16", "min", "id"),
        ("uint16", "add", "id"),
        ("int32", "mul", "div"),
        ("uint32", "max", "div"),
        ("int64", "add", "div"),
        ("uint64", "add", "div"),
        ("float16", "mul", "id"),
        ("bfloat16", "add", "div"),
        ("float64", "min", "id"),
    ],
)
def test_dtypes_and_merges(group, dtype, merge, final, rng):
    dtype = nk.bfloat16 if dtype == "bfloat16" else np.dtype(dtype)
    if dtype.kind in "iu":
        everyone = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (group.size, 40003), dtype)
    else:
        everyone = rng.integers(-3, 4, (group.size, 40003)).clip(0 if dtype.kind == "b" else None).astype(dtype)
    expected = merged(everyone, merge, group.size if final == "div" else 1)
    for hint in HINTS:
        for count in (131, 40003):
            found = group.all_reduce(everyone[group.rank, :count], merge, final, hint=hint)
            assert found.dtype == dtype and (found == expected[:count]).all()
        part = group.reduce_scatter(everyone[group.rank], merge, final, hint=hint)
        assert (part == np.array_split(expected, group.size)[group.rank]).all()


@pytest.mark.parametrize("hint", HINTS)
def test_halves_are_rounded_once_and_special_values_survive(group, hint):
    for value in (60000, 2.0**-24):
        assert group.all_reduce(np.float16(value), final="div", hint=hint) == value
    ones = np.array([256 if group.rank == 0 else 1], nk.bfloat16)
    assert group.all_reduce(ones, hint=hint) == np.array(255.0 + group.size, nk.bfloat16)
    mine = np.array([np.nan if group.rank == group.size // 2 else 1, np.inf, -0.0, 5e-324] * 20)
    for merge in ("add", "min", "max"):
        expected = [np.nan, np.inf, -0.0, 5e-324 * (group.size if merge == "add" else 1)] * 20
        assert group.all_reduce(mine, merge, hint=hint).tobytes() == np.array(expected).tobytes()


@pytest.mark.parametrize("options", [{"hint": hint} for hint in HINTS] + [{"subdiv_offsets": [0, -1]}], ids=str)
def test_every_member_and_every_rerun_gets_the_same_bits(group, options):
    everyone = np.random.default_rng(0).normal(size=(group.size, 1, 90001)).astype(np.float32)
    mine = everyone[group.rank]
    runs = [group.all_reduce(mine, **options), group.all_reduce_async(mine, **options).wait()]
    bits = group.all_gather(np.concatenate([*runs, group.all_reduce(mine, **options)]))
    assert (bits == bits[0]).all()
    np.testing.assert_allclose(runs[0], everyone.sum(0, np.float64), atol=1e-5)


def test_offsets_choose_the_order_of_a_ring(group):
    if group.size != 3:
        pytest.skip("the numbers are for three ranks")
    mine = np.array([[1e8, 1, -1e8][group.rank]], np.float32)
    sums = [group.all_reduce(mine, subdiv_offsets=[offset])[0] for offset in (0, 1, 2, -1)]
    assert sums == [0, 1, 0, 0]


@pytest.mark.parametrize("hint", HINTS)
@pytest.mark.parametrize("rows", [1, 9001])
def test_unequal_gathers(group, hint, rows):
    pieces = [np.full((rank % 3 * rows, 2), rank) for rank in range(group.size)]
    assert_matches(group.all_gather(pieces[group.rank], hint=hint), np.concatenate(pieces))


@pytest.mark.parametrize("hint", HINTS)
@pytest.mark.parametrize("count", [60, 300000])
def test_out_may_be_the_input_or_overlap_it_or_be_strided(group, hint, count):
    everyone = np.arange(group.size * count, dtype=np.float64).reshape(group.size, count)
    parts = np.split(everyone, group.size, 1)[group.rank]
    cases = [
        (group.all_reduce, everyone.sum(0)),
        (group.all_to_all, parts.ravel()),
        (group.reduce_scatter, parts.sum(0)),
        (group.all_gather, everyone.ravel()),
        (lambda x, **options: broadcast(group, 0, x, **options), everyone[0]),
    ]
    room = np.empty(2 * everyone.size + 2)
    for call, expected in cases:
        for out in (room[: expected.size], room[1 : expected.size + 1], room[::2][: expected.size]):
            room[:count] = everyone[group.rank]
            assert call(room[:count], out=out, hint=hint) is out
            assert (out == expected).all()


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_subclasses_and_swapped_bytes(group):
    for hint in HINTS:
        out = np.matrix(np.zeros((60, 600)))
        assert group.all_reduce(np.matrix(np.ones((60, 600), ">f8")), out=out, hint=hint) is out
        assert (out == group.size).all()


def test_arrays_that_bypass_the_caches_at_any_alignment(group):
    count = 2**21 + 21 * 60
    room = np.empty(8 * count + 8, np.uint8)
    for offset in (4, 3):
        out = np.ndarray(count, np.int32, room, offset)
        group.all_reduce(np.arange(count, dtype=np.int32), out=out)
        assert (out == np.arange(count) * group.size).all()
        assert (broadcast(group, 0, np.arange(count, dtype=np.int32), out=out) == np.arange(count)).all()


@pytest.mark.parametrize("count", [0, 3, 100000])
def test_keyed_sends_around_a_ring(group, count):
    ahead, behind = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    late = group.recv_async(count, int, behind, instance="b")
    sends = [group.send_async(np.full(count, group.rank + 10 * i), ahead, instance=key) for i, key in enumerate("ab")]
    assert group.recv(count, int, behind, instance="a").tolist() == [behind] * count
    assert late.wait().tolist() == [behind + 10] * count
    assert [handle.wait() for handle in sends] == [None, None]
    for _ in range(3 * (group.size > 1)):
        if group.rank == 0:
            group.send(np.arange(count), 1)
        elif group.rank == 1:
            assert (group.recv((count,), int, 0) == np.arange(count)).all()


def test_a_record_lists_calls_bytes_and_time(several):
    with comm.record() as calls:
        several.all_reduce(np.ones(1000), instance="<grads>")
        several.all_reduce_async(np.ones(10), hint="direct").wait()
        nk.ones((several.size, 8), sbp=nk.S(0)).numpy()
    several.barrier()
    assert [(call.op, call.nbytes) for call in calls] == [("all_reduce", 8000), ("all_reduce", 80), ("all_gather", 64)]
    assert calls[0].transport == "shared memory" if machines.SHARES_MEMORY else several.rank or "mpi" in str(calls[0])
    assert calls[1].transport == "mpi"
    assert 0 < calls[0].seconds < calls.seconds and calls[0].line.startswith("test_collectives.py:")
    assert '"<grads>" in the world' in str(calls) and "8,144" in str(calls)


def test_torch_learns_that_out_was_written(group):
    torch = pytest.importorskip("torch")
    for call in (group.all_reduce, lambda *x, **out: group.all_reduce_async(*x, **out).wait()):
        for _ in range(3):
            w, saved = torch.ones(3, requires_grad=True), torch.ones(3)
            loss = (w * saved).sum()
            call(saved)
            assert saved._version == 0
            call(np.ones(3, np.float32), out=saved)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
