"""What differs between ranks is saved for each of them, or refused."""

import json

import numpy as np
import pytest
from launch import script

import nkern as nk
from nkern import comm


def state(rank):
    order = np.arange(rank * 3)[::-1]
    return {"rng": np.random.default_rng(rank).bit_generator.state, "order": order, f"shard {rank}": np.float32(rank)}


@pytest.mark.ranks
def test_each_rank_gets_its_own_back(folder):
    # Only rank 0 holds the tensor, and one key looks like the name of a rank's array.
    w = nk.ones(4, placement=nk.Placement("cpu", [0]))
    tree = {"w": w, "own": nk.per_rank(state(nk.rank())), "own/order of rank 0": np.ones(2)}
    nk.save(folder / "c", tree)
    for like in (None, tree, {**tree, "own": None}, {**tree, "own": state(nk.rank())}):
        found = nk.load(folder / "c", like)
        assert repr(found["own"]) == repr(state(nk.rank()))
        assert found["own/order of rank 0"].tolist() == [1, 1]
    assert repr(nk.load(folder / "c", per_rank="all")["own"]) == repr({r: state(r) for r in range(nk.world_size())})


def test_another_number_of_ranks_is_refused_and_loses_nothing(tmp_path):
    path = tmp_path / "c"
    script(f"nk.save({str(path)!r}, dict(w=nk.ones(3), at=[nk.per_rank(np.arange(nk.rank() + 1))]))", 2)
    with pytest.raises(nk.ArgumentError, match=r"(?s)'at/0' was saved for each rank of a job of 2.*per_rank=\"all\""):
        nk.load(path)
    assert {rank: x.tolist() for rank, x in nk.load(path, per_rank="all")["at"][0].items()} == {0: [0], 1: [0, 1]}
    assert nk.load(path, {"w": nk.zeros(3)}, strict=False)["w"].tolist() == [1, 1, 1]
    with pytest.raises(nk.ArgumentError, match="per_rank is 'mine'"):
        nk.load(path, per_rank="mine")


def test_only_a_checkpoint_with_marked_values_has_the_second_format(tmp_path):
    for tree, form in [(1, "nkern-checkpoint/1"), (nk.per_rank(1), "nkern-checkpoint/2")]:
        nk.save(tmp_path / "c", tree)
        assert json.loads((tmp_path / "c/nkern-checkpoint.json").read_text())["format"] == form
        assert nk.load(tmp_path / "c") == 1


@pytest.mark.ranks
def test_one_ranks_bad_value_raises_on_all(folder):
    for bad in (nk.ones(2), object(), np.array(["text"])):
        with pytest.raises(nk.ArgumentTypeError, match="'own"):
            nk.save(folder / "c", {"own": nk.per_rank(bad if nk.rank() == 0 else 1)})
    with pytest.raises(nk.ArgumentTypeError, match=r"Use nk\.save"):
        nk.save_npy(folder / "c", nk.per_rank(np.ones(2)))
    assert not list(folder.iterdir())


@pytest.mark.ranks
def test_values_that_differ_are_refused_before_anything_is_stored(folder, several):
    own, w = np.arange(100.0), nk.ones(4, sbp=nk.S(0))
    own[57] += nk.rank() == several.size - 1
    for save, key in [
        (lambda path: nk.save(path, {"w": w, "data": {"order": own}}), "data/order"),
        (lambda path: nk.save(path, {"w": w, "loss": own[57]}), "loss"),
        (lambda path: nk.save(path, {"w": w, "step": nk.rank()}), "step"),
        (lambda path: nk.save(path, {"at": nk.per_rank(1) if nk.rank() else 1}), "at"),
        (lambda path: nk.save_npy(path, own), "the array"),
        (lambda path: nk.save_safetensors(path, {"w": w, "bias": own}), "bias"),
        (lambda path: nk.save_safetensors(path, {"w": w}, {"host": str(nk.rank())}), "the metadata host"),
    ]:
        with pytest.raises(comm.CollectiveError, match=rf"(?s): {key} .*nk\.from_rank.*nk\.per_rank"):
            save(folder / "c")
    assert not list(folder.iterdir())
