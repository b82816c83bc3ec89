"""Every reader and writer takes `~`, refuses URLs, and replaces a link rather than what it leads to."""

from pathlib import Path

import pytest

import nkern as nk
from nkern.backends import cache
from nkern.tools import command


def profiled(path):
    with nk.profile(path):
        pass


WRITERS = {
    "save": lambda path: nk.save(path, nk.ones(2)),
    "save_npy": lambda path: nk.save_npy(path, nk.ones(2)),
    "save_safetensors": lambda path: nk.save_safetensors(path, {"w": nk.ones(2)}),
    "profile": profiled,
}
READERS = {"save": nk.load, "save_npy": nk.load_npy, "save_safetensors": lambda path: nk.load_safetensors(path)["w"]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_home_is_expanded_and_urls_are_refused(name, tmp_path):
    WRITERS[name]("~/run")
    assert name not in READERS or READERS[name](Path("~/run")).tolist() == [1, 1]
    for call in filter(None, [WRITERS[name], READERS.get(name)]):
        for url in ("s3://bucket/run", Path("gs://bucket/run"), b"simplecache::s3://bucket/run"):
            with pytest.raises(nk.ArgumentError, match="is a URL"):
                call(url)
        with pytest.raises(nk.ArgumentError, match="home folder that does not exist"):
            call("~no-such-user/run")
    assert [*tmp_path.iterdir()] == [tmp_path / "home"] and (tmp_path / "home/run").exists()
    WRITERS[name]("run:12:30")


def test_the_command_and_the_cache_read_paths_alike(tmp_path, monkeypatch, capsys):
    (tmp_path / "home/graph").write_text("[]")
    for path, message in [("~/graph", "must be an object"), ("s3://bucket/graph", "is a URL")]:
        assert command.main(["estimate", path]) == 1 and message in capsys.readouterr().err
    monkeypatch.setenv("NKERN_CACHE_DIR", "s3://bucket/cache")
    with pytest.raises(nk.SetupError, match="is a URL"):
        cache.location()


def contents(path):
    return {x: x.read_bytes() for x in (path.iterdir() if path.is_dir() else [path])}


@pytest.mark.parametrize("name", WRITERS)
def test_a_link_is_replaced(name, tmp_path):
    shared, link, dangling = tmp_path / "shared", tmp_path / "link", tmp_path / "dangling"
    nk.save(shared, 7) if name == "save" else shared.write_text("shared")
    before = contents(shared)
    link.symlink_to("shared")
    dangling.symlink_to("nothing")
    for path in (link, dangling):
        WRITERS[name](path)
        assert not path.is_symlink() and (name not in READERS or READERS[name](path).tolist() == [1, 1])
    assert contents(shared) == before and not (tmp_path / "nothing").exists()


def test_a_linked_folder_is_followed_if_the_path_goes_on(tmp_path):
    (tmp_path / "link").symlink_to("home")
    nk.save("link/run", 1)
    nk.save("link/", 2)
    assert (tmp_path / "link").is_symlink() and (nk.load("home/run"), nk.load("home")) == (1, 2)
