"""Random operations on overlapping groups, started in each rank's own order, with delays and in both forms."""

import os
import random
import time

import numpy as np
import pytest

from nkern import comm

pytestmark = pytest.mark.comm

FIRST, LAST = map(int, os.environ.get("NKERN_TEST_STRESS", "0:12").split(":"))


def draw(rng, size):
    """Return a call that every rank draws alike: its ranks, operation, options, and each member's array."""
    ranks = sorted(rng.sample(range(size), rng.choice([size, rng.randint(1, size)])))
    op = rng.choice(["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "barrier"])
    count = rng.choice([0, 1, 5, 700, 9000, 70000]) * len(ranks)
    lengths = [rng.choice([count, count // 2]) if op == "all_gather" else count for _ in ranks]
    arrays = [np.arange(length) * rng.randint(-9, 9) + rng.randint(0, 99) for length in lengths]
    options = {} if op == "barrier" else {"hint": rng.choice(["auto"] * 5 + ["direct", "ring", "mpi"])}
    return ranks, op, options, arrays, rng.randrange(len(ranks))


def expected(op, arrays, group_rank, root):
    return {
        "all_reduce": lambda: sum(arrays),
        "reduce_scatter": lambda: np.split(sum(arrays), len(arrays))[group_rank],
        "all_gather": lambda: np.concatenate(arrays),
        "all_to_all": lambda: np.concatenate([np.split(array, len(arrays))[group_rank] for array in arrays]),
        "broadcast": lambda: arrays[root],
        "barrier": lambda: None,
    }[op]()


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_random_calls(group, seed):
    common, own = random.Random(seed), random.Random(f"{seed} {group.rank}")
    calls = [(key, *draw(common, group.size)) for key in range(24)]
    # Those of the second half start in one order everywhere, so a member may block on them.
    free, ordered = calls[:12], calls[12:]
    own.shuffle(free)
    pending = []
    for key, ranks, op, options, arrays, root in free + ordered:
        if group.rank not in ranks:
            continue
        members = comm.Group(f"stress {ranks}", ranks=ranks)
        group_rank = members.rank
        is_async = key < 12 or own.random() < 0.2
        name = f"broadcast_{'send' if group_rank == root else 'recv'}" if op == "broadcast" else op
        x = arrays[group_rank].copy()
        arguments = {"barrier": (), "broadcast_recv": (x.shape, int)}.get(name, (x,))
        wanted = expected(op, arrays, group_rank, root)
        if op != "barrier" and own.random() < 0.5:
            in_place = len(arguments) == 1 and arguments[0].shape == wanted.shape
            options = {**options, "out": arguments[0] if in_place else np.empty_like(wanted)}
        time.sleep(own.choice([0] * 40 + [0.001, 0.001, 0.04]))
        result = getattr(members, name + "_async" * is_async)(*arguments, instance=key, **options)
        pending.append((result, wanted))
    own.shuffle(pending)
    for result, wanted in pending:
        np.testing.assert_array_equal(result.wait() if isinstance(result, comm.Handle) else result, wanted)
