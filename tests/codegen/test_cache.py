"""The disk cache, seen from fresh processes."""

import os

import pytest
from launch import script

from nkern.codegen import cache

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
    entries = sorted(folder.iterdir())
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
    assert [entry.read_bytes() for entry in sorted(folder.iterdir())] == whole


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
