"""`nkern.numpy`'s files against NumPy's own."""

import io
import math
import threading
import warnings

import numpy
import pytest

import nkern as nk
import nkern.numpy as np
from nkern.comm import attendance

pytestmark = pytest.mark.ranks
A = numpy.arange(21.0).reshape(7, 3) / 7


@pytest.mark.parametrize("sbp", [nk.B, nk.S(0), nk.S(1)], ids=str)
def test_files_are_numpys(folder, sbp):
    x = nk.asarray(A, sbp=sbp)
    np.save(folder / "x", x)
    assert numpy.array_equal(numpy.load(folder / "x.npy"), A) and np.load(folder / "x.npy").tolist() == A.tolist()
    for save in (np.savez, np.savez_compressed):
        save(folder / "all", x, [1, 2], names=["a", "bc"], total=x.sum())
        with np.load(folder / "all.npz") as found:
            assert sorted(found.files) == ["arr_0", "arr_1", "names", "total"] and list(found["names"]) == ["a", "bc"]
            assert found["arr_0"].tolist() == A.tolist() and float(found.f.total) == pytest.approx(30)
    np.savetxt(folder / "x.csv", x, delimiter=",", header="a,b,c")
    expected = io.StringIO()
    numpy.savetxt(expected, A, delimiter=",", header="a,b,c")
    assert (folder / "x.csv").read_text() == expected.getvalue()
    a, _, c = np.loadtxt(folder / "x.csv", delimiter=",", unpack=True)
    assert isinstance(a, nk.Tensor) and c.tolist() == A[:, 2].tolist()
    assert np.genfromtxt(folder / "x.csv", delimiter=",").tolist() == A.tolist()


def test_open_files(folder):
    x = nk.asarray(A, sbp=nk.S(0))
    memory = io.BytesIO()
    np.save(memory, x)
    np.save(memory, x[0])
    memory.seek(0)
    assert [np.load(memory).tolist() for _ in range(2)] == [A.tolist(), A[0].tolist()]
    with open(folder / "log.txt", "a") as log:
        np.savetxt(log, x)
        np.savetxt(log, x)
    assert numpy.loadtxt(folder / "log.txt").shape == (14, 3)


def test_every_rank_gets_the_error(folder, once):
    x = nk.asarray(A, sbp=nk.S(0))
    for write in (np.save, np.savez, np.savetxt):
        with pytest.raises(FileNotFoundError):
            write(folder / "absent" / "x", x)
    with pytest.raises(ValueError, match="1D or 2D"):
        np.savetxt(folder / "x", x[None])
    with pytest.raises(FileNotFoundError):
        np.load(folder / "absent.npy")
    with pytest.raises(ValueError, match="never pickles"):
        np.save(folder / "x", {"a": 1})
    once(numpy.save, folder / "objects", {"a": 1})
    with pytest.raises(ValueError, match="never pickles"):
        np.load(folder / "objects.npy", allow_pickle=True)


def test_the_first_ranks_values_are_written_where_they_differ(folder):
    x = nk.asarray(A, sbp=nk.S(0))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        np.savez(folder / "run", x=x, seconds=nk.rank() + 0.5, times=np.array([nk.rank(), 7]))
    assert ["rank 0's are written" in str(each.message) for each in seen] == [True] * (nk.rank() > 0)
    with np.load(folder / "run.npz") as found:
        assert (found["x"].tolist(), found["seconds"], found["times"].tolist()) == (A.tolist(), 0.5, [0, 7])


@pytest.mark.parametrize("sbp", [nk.B, nk.S(0)], ids=str)
def test_each_path_is_written(folder, sbp):
    path = folder / f"{min(nk.rank(), 1)}.npy"
    np.save(path, nk.asarray(A, sbp=sbp))
    assert numpy.array_equal(numpy.load(path), A)


def test_one_rank_may_write_what_it_holds(folder):
    x = nk.asarray(A, sbp=nk.S(0))
    last = nk.world_size() - 1

    def save(name, array):
        np.save(folder / name, array)

    for step in range(3):
        whole = (x + step).to(nk.B)
        if nk.rank() == 0:
            save(f"first{step}", whole)
        save("all", whole)
        assert numpy.array_equal(numpy.load(folder / "all.npy"), A + step)
    if nk.rank() == last:
        save("last", A)
    nk.comm.world().barrier()
    for name, expected in {"first0": A, "first2": A + 2, "last": A}.items():
        assert numpy.array_equal(numpy.load(folder / f"{name}.npy"), expected)


def test_one_rank_may_write_while_the_others_have_threads(folder, monkeypatch):
    monkeypatch.setattr(attendance, "_BLOCKED_SECONDS", 0.2)
    monkeypatch.setattr(attendance, "_MOST_SECONDS", math.inf)
    is_done = threading.Event()
    threading.Thread(target=is_done.wait).start()
    try:
        if nk.rank() == 0:
            np.save(folder / "alone", A)
        nk.comm.world().barrier()
    finally:
        is_done.set()
    assert numpy.array_equal(numpy.load(folder / "alone.npy"), A)


@pytest.mark.cpu
def test_a_large_file_is_loaded_split(folder, once):
    whole = numpy.arange(1001 * 1000, dtype=">i2").reshape(1001, 1000)
    once(numpy.save, folder / "large", whole)
    x = np.load(folder / "large.npy")
    assert x.spec.is_split == (nk.world_size() > 1) and numpy.array_equal(x.numpy(), whole)
    with pytest.raises(ValueError, match="read-only"):
        np.load(folder / "large.npy", mmap_mode="r")[0] = 1
