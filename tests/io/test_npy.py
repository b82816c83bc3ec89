"""The .npy reader and writer, against NumPy's."""

import errno
import io
import os
import tracemalloc

import numpy as np
import pytest
from layouts import DEVICE, assert_matches, every_sbp, placements, quarters, scattered
from numpy.lib import format as npy

import nkern as nk
from nkern import comm
from nkern.arrays import memory
from nkern.io import reading
from nkern.io.npy import load_npy, save_npy

ranks = pytest.mark.ranks
DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64", "complex64", "complex128"]


def saved(array, version=None):
    npy.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


@ranks
def test_every_layout_is_read_and_written(folder, once, rng):
    array = quarters(rng, (5, 3), "float32")
    once(np.save, folder / "c.npy", array)
    once(np.save, folder / "f.npy", np.asfortranarray(array.astype(">f4")))
    for placement in placements()[::2]:
        for sbp in every_sbp(placement, 2):
            for name in ("c.npy", "f.npy"):
                x = load_npy(folder / name, placement=placement, sbp=sbp)
                assert x.spec is nk.infer.TensorSpec.create((5, 3), "float32", placement, sbp)
                assert_matches(x, array, 0)
            for written in (x, scattered(array, placement, sbp, rng)):
                save_npy(folder / "out.npy", written)
                assert_matches(np.load(folder / "out.npy"), array, 0)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (7,), (2, 3, 4)])
def test_dtypes_versions_and_orders(shape, tmp_path, rng):
    for dtype in DTYPES:
        array = quarters(rng, shape, dtype)
        array = np.asarray(array * (1 + 2j) if array.dtype.kind == "c" else array)
        for version, order, layout in [((1, 0), "<", "C"), ((2, 0), ">", "C"), ((3, 0), ">", "F"), ((1, 0), "<", "F")]:
            (tmp_path / "x").write_bytes(saved(array.astype(array.dtype.newbyteorder(order), layout), version))
            np.testing.assert_array_equal((x := load_npy(tmp_path / "x")).numpy(), array, strict=True)
            save_npy(tmp_path / "y", x)
            assert (tmp_path / "y").read_bytes() == saved(array.copy(layout))


def test_bfloat16_is_stored_as_numpy_stores_it(tmp_path, rng):
    np.save(tmp_path / "x.npy", array := quarters(rng, (4, 3), nk.bfloat16))
    for sbp in (nk.B, nk.P):
        assert_matches(x := load_npy(tmp_path / "x.npy", sbp=sbp), array, 0)
        save_npy(tmp_path / "y.npy", x)
        assert (tmp_path / "y.npy").read_bytes() == saved(array)


def test_a_loaded_tensor_is_an_ordinary_one(tmp_path, rng):
    np.save(tmp_path / "x.npy", array := np.asfortranarray(quarters(rng, (4, 3), "float64")))
    x = load_npy(tmp_path / "x.npy")
    x[1] += 1
    assert_matches(x @ x.T, (changed := array + (np.arange(4) == 1)[:, None]) @ changed.T)
    assert_matches(np.load(tmp_path / "x.npy"), array, 0)
    np.save(tmp_path / "x.npy", np.array([0, 2, 255], np.uint8).view(bool))
    assert load_npy(tmp_path / "x.npy").numpy().view(np.uint8).tolist() == [0, 1, 1]


@pytest.mark.parametrize("buffer, gap", [(16, 0), (64, 8), (256, 1000)])
def test_any_block_is_read_through_any_buffer(buffer, gap, tmp_path, monkeypatch, rng):
    monkeypatch.setattr(reading, "_BUFFER_BYTES", buffer)
    monkeypatch.setattr(reading, "_GAP_BYTES", gap)
    for _ in range(100):
        shape = tuple(rng.integers(1, 7, rng.integers(1, 5)).tolist())
        (array := rng.normal(size=shape)).tofile(tmp_path / "x")
        bounds = [sorted(rng.integers(0, n + 1, 2).tolist()) if rng.random() < 0.6 else [0, n] for n in shape]
        expected = array[tuple(slice(*pair) for pair in bounds)]
        stored = reading.StoredArray(reading.InputFile(str(tmp_path / "x")), 0, shape, array.dtype)
        stored.read([low for low, _ in bounds], out := np.empty_like(expected))
        assert_matches(out, expected, 0)


@ranks
@pytest.mark.cpu
def test_a_rank_needs_memory_for_its_shard_only(folder, once, monkeypatch):
    once(lambda: np.save(folder / "x.npy", np.ones((2**15, 60), np.float32)))
    monkeypatch.setattr(memory, "POOLED_FROM", 2**40)
    tracemalloc.start()
    try:
        x = load_npy(folder / "x.npy", sbp=nk.S(1))
        assert tracemalloc.get_traced_memory()[1] < x.local().nbytes + 2**20
    finally:
        tracemalloc.stop()


@ranks
def test_narrow_columns_are_written_as_rows(folder, monkeypatch, setting):
    setting("NKERN_TARGET", "numpy")
    array, writes, write = np.arange(6000).reshape(2, 1000, 3), [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: writes.append(1) or write(*arguments))
    save_npy(folder / "x.npy", nk.asarray(array, sbp=nk.S(2)))
    assert len(writes) <= 3
    assert_matches(np.load(folder / "x.npy"), array)


@ranks
def test_ranks_outside_the_placement_get_the_shape_or_the_error(folder):
    last = nk.Placement(DEVICE, [nk.world_size() - 1])
    save_npy(folder / "x.npy", nk.arange(5, placement=last))
    assert np.load(folder / "x.npy").tolist() == [0, 1, 2, 3, 4]
    x = load_npy(folder / "x.npy", placement=last, sbp=nk.S(0))
    assert (x.shape, x.placement, "elsewhere" in repr(x)) == ((5,), last, nk.rank() not in last)
    assert x.to(nk.Placement(DEVICE)).numpy().tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(FileNotFoundError, match=r"none\.npy"):
        load_npy(folder / "none.npy", placement=last)
    if nk.rank() in last:
        assert load_npy(folder / "x.npy", placement=last).shape == (5,)


WHOLE = saved(np.arange(100.0))
BAD = {
    "truncated: it has 927 bytes, and needs at least 928": (WHOLE[:-1], EOFError),
    "truncated: it has 50 bytes": (WHOLE[:50], ValueError),
    "truncated: it has 0 bytes": (b"", EOFError),
    "not a .npy file.*zip": (b"PK\3\4" + bytes(99), ValueError),
    "version .4, 0.": (WHOLE[:6] + b"\4" + WHOLE[7:], ValueError),
    "header that cannot be read": (WHOLE.replace(b"(100,)", b"(100,("), ValueError),
    "negative": (WHOLE.replace(b"(100,)", b"(-10,)"), ValueError),
    "dtype object": (saved(np.array([{}])), TypeError),
    "is not supported": (saved(np.zeros(2, "u1,u1")), TypeError),
}


@ranks
def test_a_bad_file_is_named_on_every_rank(folder, once):
    for message, (data, builtin) in BAD.items():
        once((folder / "bad.npy").write_bytes, data)
        with pytest.raises(builtin, match=f"(?s)bad.npy.*{message}") as caught:
            load_npy(folder / "bad.npy", sbp=nk.S(0))
        assert isinstance(caught.value, nk.Error)
    once(os.mkfifo, folder / "pipe")
    for path, builtin in [
        (folder, IsADirectoryError),
        (folder / "no/x", FileNotFoundError),
        (folder / "pipe", OSError),
    ]:
        for call in (load_npy, lambda path: save_npy(path, nk.ones(3))):
            with pytest.raises(builtin, match=path.name) as caught:
                call(path)
            assert isinstance(caught.value, nk.Error)
            assert caught.value.filename == str(path)


@ranks
def test_one_ranks_failure_is_everyones_and_keeps_the_old_file(folder, once, failing):
    save_npy(path := folder / "x.npy", nk.arange(9, sbp=nk.S(0)))
    for name, number, rank in [("pwrite", errno.ENOSPC, -1), ("open", errno.EACCES, -1), ("replace", errno.EIO, 0)]:
        with failing(name, number, rank), pytest.raises(OSError, match=f"x.npy: {os.strerror(number)}") as caught:
            save_npy(path, nk.zeros((300, 5), sbp=nk.S(1)))
        assert isinstance(caught.value, PermissionError) == (number == errno.EACCES)
        assert (caught.value.errno, np.load(path).tolist()) == (number, list(range(9)))
        assert os.listdir(folder) == ["x.npy"]
        once(lambda: None)
    with failing("preadv", errno.EIO), pytest.raises(nk.Error, match=r"x\.npy: Input/output"):
        load_npy(path)


@ranks
def test_ranks_that_disagree_are_told(folder, several):
    with pytest.raises(comm.CollectiveError, match=r"(?s)rank 1: the path .*part1\.npy.*same path"):
        save_npy(folder / f"part{nk.rank()}.npy", nk.ones(3))
    with pytest.raises(comm.CollectiveError, match=r"rank 1: the tensor \(2,\)"):
        save_npy(folder / "x.npy", nk.ones(nk.rank() + 1))


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 200), lambda path: np.save(path, np.ones(200))])
def test_a_file_that_changes_while_it_is_read_is_refused(change, tmp_path, monkeypatch):
    (path := tmp_path / "x.npy").write_bytes(WHOLE)
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: (arguments[2] and change(path)) or read(*arguments))
    with pytest.raises(nk.Error, match="while it was being read"):
        load_npy(path)


def test_a_save_keeps_a_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    save_npy(tmp_path / "real", [1, 2])
    assert (np.load(tmp_path / "real").tolist(), (tmp_path / "real").stat().st_mode & 0o777) == ([1, 2], 0o600)


def test_bad_calls(tmp_path):
    with pytest.raises(nk.ArgumentTypeError, match="not a path"):
        save_npy(nk.ones(2), tmp_path / "x")
    with pytest.raises(nk.TracingError):
        nk.jit(lambda x: save_npy(tmp_path / "x", x))(nk.ones(2))
    nk.jit(lambda x: x + 1, donate=0)(spent := nk.ones(2))
    with pytest.raises(nk.SpentError):
        save_npy(tmp_path / "x", spent)
    assert not os.listdir(tmp_path)
