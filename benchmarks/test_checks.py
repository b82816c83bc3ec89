"""What views, fingerprints and `jit`'s guards cost, beside the released commit, which has none of them."""

import call_cases
import model_cases
import pytest
import step_cases
from contest import quick
from workers import RELEASED

pytestmark = [pytest.mark.group("checks"), pytest.mark.released]
RANKS = pytest.mark.parametrize("ranks", [1, 2], ids=["1 rank", "2 ranks"])


def both(ranks, plan=""):
    ours = f"nkern {plan}".strip() + (f" on {ranks} ranks" if ranks > 1 else "")
    return [ours, f"{ours} at {RELEASED}"]


@RANKS
@pytest.mark.parametrize("name", [quick(name) if name == "scale" else name for name in call_cases.SPLIT_OPS])
def test_small_op(contest, name, ranks):
    contest.run([call_cases.split_op, name], both(ranks), 0, 15)
    contest.judge(1 / 1.3)


@RANKS
@pytest.mark.parametrize("name", call_cases.UPDATES)
def test_small_view_or_update(contest, name, ranks):
    contest.run([call_cases.small_update, name], both(ranks), 0, 15)
    contest.judge(1 / 1.3)


@RANKS
@pytest.mark.parametrize("name", call_cases.JITTED)
def test_small_jit(contest, name, ranks):
    contest.run([call_cases.small_jit, name], both(ranks), 2e-6, 15)
    contest.judge(1 / 1.3)


@RANKS
@pytest.mark.parametrize("kind", ["method", "dictionary"])
def test_small_jit_of_state(contest, kind, ranks):
    contest.run([call_cases.jit_of_state, kind], both(ranks), 2e-6, 15)
    contest.judge(1 / 1.3)


@RANKS
@pytest.mark.parametrize("sbp", ["B", "S(0)"])
@pytest.mark.parametrize("kibibytes", [1, 2**10, 2**13, 2**17])
def test_asarray(contest, kibibytes, sbp, ranks):
    contest.run([call_cases.conversion, kibibytes, sbp], both(ranks), 0, 15)
    contest.judge(1 / 1.5 if ranks > 1 else 1 / 1.02)


@RANKS
def test_gpt2_decoding(contest, ranks):
    contest.run([model_cases.decoding, "gpt2"], both(ranks), 0, 15)
    contest.judge(1 / 1.02)


@pytest.mark.memory(10)
@RANKS
def test_gpt2_step(contest, workers, ranks):
    contest.run([step_cases.training_step, 4, 3], both(ranks, "data"), 1e-5, 15)
    contest.judge(1 / 1.02)
    # Each takes gigabytes.
    while workers:
        workers.popitem()[1].stop()
