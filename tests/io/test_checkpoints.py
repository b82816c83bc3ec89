"""Checkpoints: their layouts, their format, and what happens when a save or a file goes wrong."""

import collections
import errno
import fcntl
import json
import os
import shutil
import zlib

import numpy as np
import optree
import pytest
from launch import ROOT, script
from layouts import DEVICE, assert_matches, every_sbp, placements, quarters, scattered
from safetensors import safe_open

import nkern as nk
from nkern import comm
from nkern.io.checkpoints import load, save

ranks = pytest.mark.ranks
INDEX = "nkern-checkpoint.json"
Pair = collections.namedtuple("Pair", "first second")


def assembled(path, name):
    """Read a tensor as the docs describe the format, with the safetensors library."""
    entry = json.loads((path / INDEX).read_text())["tensors"][name]
    whole, count = np.zeros(entry["shape"], entry["dtype"]), 0
    for piece in entry["pieces"]:
        with safe_open(path / piece["file"], "numpy") as file:
            part, sums = file.get_tensor(name), file.metadata()[name]
        data = part.tobytes()
        assert sums == "".join(f"{zlib.crc32(data[at : at + 2**20]):08x}" for at in range(0, len(data), 2**20))
        whole[tuple(slice(*bounds) for bounds in piece["region"])], count = part, count + part.size
    assert count == whole.size
    return whole


@ranks
def test_any_layout_loads_as_any_other(folder, rng):
    array = quarters(rng, (5, 3), "float16")
    layouts = [(placement, sbp) for placement in placements()[::2] for sbp in every_sbp(placement, 2)]
    layouts += [(nk.Placement(DEVICE, [nk.world_size() - 1]), (nk.S(1),))]
    tensors = [scattered(array, *layout, rng) for layout in layouts]
    save(folder / "c", tensors)
    for number in range(len(tensors)):
        assert_matches(assembled(folder / "c", str(number)), array, 0)
    for shift in (1, 2, 7):
        like = [tensors[(at + shift) % len(tensors)] for at in range(len(tensors))]
        for x, model in zip(load(folder / "c", like), like, strict=True):
            assert x.spec is model.spec
            if nk.rank() in x.placement:
                assert_matches(x, array, 0)


@ranks
def test_a_checkpoint_moves_between_numbers_of_ranks(folder):
    size, array = nk.world_size(), np.arange(15.0).reshape(5, 3)
    save(folder / "c", {"x": nk.asarray(array, placement=nk.Placement(DEVICE, [0])), "note": np.arange(2)})
    save(folder / "c", load(folder / "c", placement=placements()[-1], sbp=(nk.S(0), nk.S(0))))
    tree = load(folder / "c", placement=nk.Placement(DEVICE, range(size)[-3:]), sbp={"x": nk.S(1)})
    assert (tree["x"].sbp, tree["note"].tolist()) == ((nk.S(1),), [0, 1])
    assert_matches(tree["x"].to(nk.Placement(DEVICE)), array, 0)
    assert len(os.listdir(folder / "c")) == 1 + size


@ranks
def test_a_rank_reads_and_writes_only_its_part(folder, monkeypatch, setting):
    setting("NKERN_TARGET", "numpy")
    array, counts, read = np.arange(1500 * 1000, dtype=np.int32).reshape(1500, 1000), [], os.preadv
    save(folder / "c", nk.asarray(array))
    assert_matches(assembled(folder / "c", "tree"), array)
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    for axis in (0, 1):
        counts.clear()
        x = load(folder / "c", sbp=nk.S(axis))
        assert np.array_equal(x.local(), np.array_split(array, nk.world_size(), axis)[nk.rank()])
        assert sum(counts) < (array.nbytes + 2**14 if axis else x.local().nbytes + 2**21)
    save(folder / "c", [nk.ones(1000) for _ in range(nk.world_size())])
    assert [file.stat().st_size // 8000 for file in (folder / "c").glob("*.safetensors")] == [1] * nk.world_size()


def test_training_resumes_bit_for_bit(folder, rng):
    optimizer = nk.optim.AdamW(0.1)
    params = {"w": nk.asarray(rng.normal(size=(5, 3)), nk.bfloat16, sbp=nk.S(0)), "b": [nk.asarray(rng.normal(size=3))]}
    fresh = (params, optimizer.init(params))
    trained = optimizer.update(params, fresh[1], params)
    save(folder / "c", trained)
    ends = [optimizer.update(p, state, p) for p, state in (trained, load(folder / "c", fresh))]
    assert ends[0][1]["step"] == ends[1][1]["step"] == 2
    for pair in zip(*map(optree.tree_leaves, ends), strict=True):
        assert len({np.asarray(x).tobytes() for x in pair}) == 1


def test_plain_values_and_keys_come_back_as_they_were(tmp_path):
    tree = {
        "z": [None, True, 2**100, 0.1, -0.0, float("-inf"), float("nan"), 1 - 2j, "é\ud800", b"\0\xff", (), [], {}],
        1: {"1": np.float32(0.1), 1: np.arange(3, dtype=np.uint8), "": (np.True_, np.array(1j), nk.bfloat16.type(2))},
        "../a/b": np.ones((0, 2)),
        "__metadata__": np.ones(1),
        "tensor": {"dict": "tuple"},
        "random": np.random.default_rng(1).bit_generator.state,
    }
    save(tmp_path / "a/b/c", tree)
    assert repr(load(tmp_path / "a/b/c")) == repr(tree)
    assert len(list(tmp_path.rglob("*"))) == 5


def test_like_gives_the_containers_and_is_checked(tmp_path):
    x = nk.ones((2, 3))
    save(tmp_path, {"pair": Pair(x, [x, x]), "losses": [3.0, 2.0], "step": 2})
    like = {"step": 0, "losses": [], "pair": Pair(x.spec, [x, x])}
    tree = load(tmp_path, like, sbp=nk.S(1))
    assert (list(tree), tree["losses"], tree["step"]) == (list(like), [3.0, 2.0], 2)
    assert (type(tree["pair"]), tree["pair"].first.sbp) == (Pair, (nk.S(1),))
    assert load(tmp_path, {"step": 0}, strict=False) == {"step": 2}
    assert len(load(tmp_path, {"pair": (x, [x])}, strict=False)["pair"][1]) == 1
    for change, builtin, message in [
        ({"pair": (x.T, [x, x])}, ValueError, r"'pair/0' was saved with shape \(2, 3\)"),
        ({"pair": (x > 0, [x, x])}, TypeError, "saved as float64, but `like` has bool"),
        ({"pair": (x, [x])}, ValueError, "'pair/1/1' was saved, but `like` lacks it"),
        ({"pair": (x, None)}, ValueError, "'pair/1/0' was saved as a tensor"),
        ({"pair": ([x], [x, x])}, ValueError, "`like` has a list there"),
        ({"more": x}, KeyError, "'more', which was not saved"),
        ({"step": x}, ValueError, "'step' was saved as"),
    ]:
        with pytest.raises(builtin, match=message):
            load(tmp_path, like | change)


@ranks
def test_what_cannot_be_saved_is_named_on_every_rank(folder):
    loop, is_last = [], nk.rank() == nk.world_size() - 1
    loop.append(loop)
    for bad, message in [({1}, "'a/0' is a set"), ({0.5: 1}, "key 0.5"), (np.array(["x"]), "dtype"), (loop, "itself")]:
        with pytest.raises(nk.Error, match=message):
            save(folder / "c", {"x": nk.ones(2), "a": [bad if is_last else 0]})
    if nk.world_size() > 1:
        with pytest.raises(comm.CollectiveError, match="rank 1: step = 1"):
            save(folder / "c", {"step": nk.rank()})
    assert not os.listdir(folder)


@ranks
def test_a_failed_save_keeps_the_checkpoint_and_leaves_nothing(folder, failing, once):
    for path in (folder / "new", folder / "old"):
        if path.name == "old":
            save(path, nk.arange(9, sbp=nk.S(0)))
            once((path / "notes.txt").touch)
        before = sorted(folder.rglob("*"))
        for name, rank in [("pwrite", -1), ("fsync", -1), ("replace", 0)]:
            with failing(name, errno.ENOSPC, rank), pytest.raises(OSError, match=f"{path.name}: No space"):
                save(path, nk.zeros(9, sbp=nk.S(0)))
            once(lambda: None)
            assert sorted(folder.rglob("*")) == before
    assert load(path).numpy().tolist() == list(range(9))
    save(path, 0)
    assert sorted(os.listdir(path)) == [INDEX, "notes.txt"]


def test_two_saves_do_not_share_a_folder(tmp_path):
    fcntl.flock(descriptor := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.raises(OSError, match="another save"):
        save(tmp_path, 1)
    os.close(descriptor)


# A child for each call that a save makes to the system, killed just before that call.
KILLED = """
    import itertools, os, shutil, signal
    from nkern.io.checkpoints import load, save
    def tree(n):
        return {{"n": n, "x": np.full(300_000, n, np.float32), "y": np.full(3, n)}}
    def dying(function, counter, limit):
        def call(*arguments):
            if next(counter) == limit:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)
        return call
    os.chdir({folder!r})
    for has_old in (False, True):
        seen = []
        for limit in itertools.count():
            save("c", tree(1))
            assert os.listdir() == ["c"] and len(os.listdir("c")) == 2
            if not has_old:
                shutil.rmtree("c")
            if not (child := os.fork()):
                counter = itertools.count()
                for name in ("open", "pwrite", "fsync", "replace", "rename", "unlink", "rmdir"):
                    setattr(os, name, dying(getattr(os, name), counter, limit))
                save("c", tree(2))
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            found = load("c") if os.path.exists("c") else tree(0)
            assert (found["x"] == found["n"]).all() and (found["y"] == found["n"]).all()
            seen.append(found["n"])
            if status != -signal.SIGKILL:
                break
        print(status, seen == sorted(seen), sorted(set(seen)), len(seen) > 12)
"""


def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path):
    assert script(KILLED.format(folder=str(tmp_path))).stdout == "0 True [0, 2] True\n0 True [1, 2] True\n"


def test_a_rank_that_is_killed_while_it_writes_leaves_the_old_checkpoint(tmp_path):
    save(tmp_path, nk.arange(4))
    source = f"""
        import os, signal
        from nkern.io.checkpoints import save
        if nk.rank() == 1:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        save({str(tmp_path)!r}, nk.zeros(4, sbp=nk.S(0)))
    """
    assert script(source, 2, check=False, timeout=60).returncode != 0
    assert len(os.listdir(tmp_path)) > 2
    assert load(tmp_path).numpy().tolist() == [0, 1, 2, 3]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@ranks
def test_damage_is_named_on_every_rank(folder, once):
    def edit(old, new):
        return lambda _: (path / INDEX).write_text((path / INDEX).read_text().replace(old, new))

    tree, path = {"w": nk.ones((10, 2), sbp=nk.S(0)), "step": 100}, folder / "c"
    for damage, builtin, message in [
        (lambda file: flip(file, -1), ValueError, r"rank0.safetensors is damaged: 'w', in bytes \d+ to"),
        (lambda file: flip(file, 30), ValueError, "rank0.safetensors is damaged: its header"),
        (lambda file: os.truncate(file, file.stat().st_size - 1), ValueError, "rank0.safetensors is truncated"),
        (os.unlink, FileNotFoundError, "rank0.safetensors"),
        (edit('"step", 100', '"step", 700'), ValueError, f"{INDEX} is damaged"),
        (edit("checkpoint/1", "checkpoint/3"), ValueError, "A later nkern"),
        (edit("}", ""), ValueError, f"{INDEX}: this is not JSON"),
        (lambda _: (path / INDEX).unlink(), FileNotFoundError, f"has no {INDEX}"),
        (lambda _: shutil.rmtree(path), FileNotFoundError, "c: No such file"),
    ]:
        save(path, tree)
        once(damage, next(path.glob("*rank0.safetensors")))
        with pytest.raises(builtin, match=message) as caught:
            load(path, tree)
        assert isinstance(caught.value, nk.Error)


def test_format_1_stays_readable():
    """It was saved on a 2 x 2 mesh."""
    tree = load(ROOT / "tests/data/checkpoint_format_1")
    assert_matches(tree["params"]["w"], np.arange(15, dtype=np.float32).reshape(5, 3), 0)
    assert_matches(tree["params"]["b"], np.array([0.5, -2, 3], nk.bfloat16), 0)
    assert tree["phases"].numpy().tolist() == [1j, 2 - 1j]
    assert repr(tree["plain"]) == repr(
        {1: (None, True, "é", b"\0"), "1": [float("inf"), 0.1, 1j, np.int8(3), np.eye(2)]}
    )
