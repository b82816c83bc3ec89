"""The disk cache, seen from fresh processes."""

import os
import time

import pytest
from launch import script

from nkern import SetupError
from nkern.backends import cache, eviction, notice
from nkern.tools import command

PROGRAM = """
    import sys
    x = np.arange({size}.0).reshape(-1, {columns})
    plus = lambda c: nk.kernels.fuse(lambda x: nk.max(x + c, axis=1))
    times = lambda c: nk.kernels.fuse(lambda x: nk.max(x * c, axis=1))
    assert plus({scalar})(x)[0] == {columns} - 1 + {scalar} and times({scalar})(x)[0] == ({columns} - 1) * {scalar}
    assert np.allclose(nk.kernels.matmul(x[:{rows}], x.T), x[:{rows}] @ x.T)
    assert np.allclose(nk.kernels.layer_norm(x, eps={scalar} * 1e-12).std(1), 1)
    print("compiled" if "numba" in sys.modules else "cached")
"""


def outcome(folder, ranks=None, size=60000, columns=300, scalar=2, rows=100):
    source = PROGRAM.format(size=size, columns=columns, scalar=scalar, rows=rows)
    return script(source, ranks, env={"NKERN_CACHE_DIR": folder}).stdout.split()


def test_a_warm_cache_needs_no_compiler_and_a_damaged_one_is_rebuilt(tmp_path):
    assert outcome(tmp_path) == ["compiled"]
    assert outcome(tmp_path, size=77777, columns=41, scalar=3, rows=2) == ["cached"]
    (folder,) = tmp_path.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    entries = sorted(folder.glob("*.bin"))
    whole = [entry.read_bytes() for entry in entries]
    damaged = [
        b"",
        whole[1][:-9],
        whole[2][:200] + b"\xff" * 8 + whole[2][208:],
        whole[0],
        b"nkern-kernel/2" + whole[4][14:],
    ]
    for entry, contents in zip(entries, damaged, strict=False):
        entry.write_bytes(contents)
    assert outcome(tmp_path) == ["compiled"]
    assert [entry.read_bytes() for entry in sorted(folder.glob("*.bin"))] == whole


@pytest.mark.long
def test_eight_ranks_fill_one_cache(tmp_path):
    assert "compiled" in "".join(outcome(tmp_path, 8))
    assert "".join(outcome(tmp_path, 8)) == "cached" * 8
    assert not list(tmp_path.glob("*/*.partial"))


def test_the_cache_is_optional(tmp_path):
    (tmp_path / "file").touch()
    assert outcome(tmp_path / "file" / "cache") == ["compiled"]


def test_a_read_only_cache_is_still_read(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    monkeypatch.setenv("NKERN_CACHE_DIR", str(tmp_path))
    cache.write("old", b"code")
    monkeypatch.setattr(os, "mkdir", refuse)
    monkeypatch.setattr(os, "open", refuse)
    cache.write("new", b"code")
    assert (cache.read("old"), cache.read("new")) == (b"code", None)


@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_a_folder_that_others_can_write_is_not_trusted(mode, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NKERN_CACHE_DIR", str(tmp_path))
    cache.write("key", b"code")
    cache.folder().chmod(mode)
    assert cache.read("key") is None
    assert "Other users can write" in caplog.text


@pytest.fixture
def bounded(tmp_path, monkeypatch):
    """A cache of 1 MiB, with an old profile and old files that nkern did not write."""
    monkeypatch.setenv("NKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NKERN_CACHE_SIZE", "1")
    folder = cache.folder()
    kept = [folder / name for name in ("profile-0123456789ab.json", "weights.bin", "notes.partial")]
    for path in kept:
        path.write_text("mine")
        os.utime(path, (0, 0))
    (folder / f"{'f' * 40}.bin").symlink_to(kept[1])
    yield folder
    assert all(path.read_text() == "mine" for path in [*kept, folder / f"{'f' * 40}.bin"])


def stored(folder):
    return sum(path.stat().st_size for path in folder.glob("0*.bin"))


def test_the_least_recently_used_go_first_and_the_folder_is_seldom_listed(bounded, monkeypatch):
    listings, scandir = [], os.scandir
    dead, live = bounded / "tmpabcd_123.partial", bounded / "tmpabcd_456.partial"
    dead.touch(), live.touch(), os.utime(dead, (0, 0))
    for number in range(400):
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
            cache.write(f"{number:040x}", bytes(4000))
            os.utime(bounded / f"{number:040x}.bin", (number, number))
            assert cache.read("0" * 40)
        assert number % 10 or stored(bounded) <= 2**20
    first, *rest = sorted(int(path.stem, 16) for path in bounded.glob("0*.bin"))
    assert first == 0 and rest == list(range(400 - len(rest), 400)) and 200 < len(rest) < 256
    assert len(listings) < 20 and live.exists() and not dead.exists()


def test_racing_ranks_keep_the_bound_and_only_the_first_speaks_of_compiling(bounded):
    source = """
        import time
        from nkern.backends import cache
        from nkern.backends import notice
        notice.LONG, rank = 0.05, nk.rank()
        for number in range(300):
            cache.write(key := f"{number * 2 + rank % 2:040x}", code := key.encode() * 200)
            assert cache.read(key) in (code, None)
        for number in range(20):
            cache.built(f"{rank} {number}", lambda: time.sleep(0.01) or b"")
    """
    assert script(source, 3).stderr == "nkern is compiling kernels. Later runs will find them in the cache.\n"
    assert 2**18 < stored(bounded) <= 2**20 + 3 * 2**13


def test_compiles_far_apart_are_silent_and_a_long_one_speaks_while_it_runs(bounded, monkeypatch, caplog):
    def slow():
        deadline = time.monotonic() + 20
        while not caplog.records and time.monotonic() < deadline:
            time.sleep(0.01)
        return caplog.text.encode()

    monkeypatch.setenv("NKERN_CACHE_SIZE", "0")
    monkeypatch.setattr(notice, "is_due", True)
    monkeypatch.setattr(notice, "PAUSE", 0)
    monkeypatch.setattr(notice, "LONG", 0.5)
    for _ in range(12):
        cache.built("short", lambda: time.sleep(0.05) or b"")
    assert not caplog.records
    assert b"cannot cache them" in cache.built("long", slow)
    assert [file.kind for file in eviction.files(bounded)] == ["profile"]


def test_the_command_shows_and_clears_only_what_nkern_wrote(bounded, monkeypatch, capsys):
    for number in range(3):
        cache.write(f"{number:040x}", bytes(2**17 - 100))
    assert command.main(["cache"]) == command.main(["cache", "clear"]) == 0
    shown = capsys.readouterr().out
    assert all(x in shown for x in (str(bounded), "3 kernels, 1 device profile", "0.4 MiB", "1 MiB", "Removed 3"))
    assert len(list(bounded.iterdir())) == 4
    cache.write("0" * 40, b"code")
    bounded.chmod(0o777)
    assert command.main(["cache", "clear"]) == 1 and stored(bounded)
    assert "other users can write" in capsys.readouterr().err
    monkeypatch.setenv("NKERN_CACHE_SIZE", "1G")
    with pytest.raises(SetupError, match="NKERN_CACHE_SIZE is '1G'"):
        cache.built("any", bytes)


def test_a_kernel_loads_beside_a_large_array():
    """One free page is left above the array, so a linker that maps sections apart puts the next 3 GiB below it."""
    source = """
        import mmap
        from nkern.backends.cpu import loader
        x, kernels = np.linspace(0, 1, 9), []
        def call():
            kernels.append(nk.kernels.fuse(lambda x: nk.exp(x) + nk.log1p(x)))
            return kernels[-1](x)
        call()
        large, above = np.zeros(3 * 2**30, np.uint8), []
        for size in (2**26, 2**22, 2**18, 2**15, 2**12):
            while np.frombuffer(gap := mmap.mmap(-1, size), np.uint8).ctypes.data > large.ctypes.data:
                above.append(gap)
        for _ in range(4):
            above.pop().close()
            loader.load.cache_clear()
            assert np.allclose(call(), np.exp(x) + np.log1p(x))
        print("loaded")
    """
    assert script(source).stdout == "loaded\n"
