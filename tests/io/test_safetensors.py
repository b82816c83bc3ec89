"""The safetensors reader and writer, against the safetensors library."""

import json

import numpy as np
import pytest
from layouts import DEVICE, assert_matches, placements, quarters, scattered
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save, save_file

import nkern as nk
from nkern.io.safetensors import load_safetensors, save_safetensors

ranks = pytest.mark.ranks


@pytest.fixture
def arrays(rng):
    kinds = {"h.0.w": ((5, 3), "float16"), "h.1.w": ((3, 7), "float64"), "h.0.b": ((3,), "int8"), "é/[0]": ((), "bool")}
    return {name: quarters(rng, *kind) for name, kind in (kinds | {"none": ((0, 2), "uint32")}).items()}


def assert_all_match(found, arrays):
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_matches(found[name], array, 0, name)


@ranks
def test_a_file_is_read_with_a_layout_for_all_or_for_each(arrays, folder, once):
    once(save_file, arrays, path := folder / "m.safetensors")
    mesh = placements()[-1]
    assert_all_match(found := load_safetensors(folder, placement=mesh, sbp=(nk.S(0), nk.S(1))), arrays)
    assert [found[name].sbp for name in ("h.0.w", "h.0.b")] == [(nk.S(0), nk.S(1)), (nk.S(0), nk.B)]
    found = load_safetensors(path, ["é/[0]", "h.*"], sbp={"h.*.w": nk.S(1), "h.1.w": nk.S(0)}, dtype=nk.float32)
    assert {name: (x.sbp[0], x.dtype) for name, x in found.items()} == {
        "é/[0]": (nk.B, nk.bool),
        "h.0.w": (nk.S(1), nk.float32),
        "h.1.w": (nk.S(0), nk.float32),
        "h.0.b": (nk.B, nk.int8),
    }
    assert_matches(found["h.0.w"], arrays["h.0.w"].astype(np.float32), 0)


@ranks
def test_the_library_reads_what_the_ranks_write(arrays, folder, rng):
    mesh, last = placements()[-1], nk.Placement(DEVICE, [nk.world_size() - 1])
    tensors = arrays | {
        "h.0.w": scattered(arrays["h.0.w"], mesh, (nk.P, nk.S(1)), rng),
        "h.1.w": scattered(arrays["h.1.w"].T, mesh, (nk.S(0), nk.S(0)), rng).T,
        "h.0.b": nk.asarray(arrays["h.0.b"], placement=last),
    }
    save_safetensors(path := folder / "m.safetensors", tensors, {"note": "naïve"})
    assert_all_match(load_file(path), arrays)
    with safe_open(path, "numpy") as file:
        assert file.metadata() == {"format": "pt", "note": "naïve"}
    assert list(load_safetensors(path)) == list(arrays)


@pytest.mark.parametrize("dtype, code", [("bfloat16", "BF16"), ("complex64", "C64"), ("uint64", "U64")])
def test_rarer_dtypes(dtype, code, tmp_path, rng):
    array = quarters(rng, (2, 3), getattr(nk, dtype))
    save_file({"x": array}, path := tmp_path / "m")
    save_safetensors(path, found := load_safetensors(path))
    np.testing.assert_array_equal(found["x"].numpy(), array, strict=True)
    assert dict(deserialize(path.read_bytes())) == {"x": {"dtype": code, "shape": [2, 3], "data": array.tobytes()}}


def test_a_sharded_set(arrays, tmp_path):
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(arrays)}
    for file in set(files.values()):
        save_file({name: arrays[name] for name in files if files[name] == file}, tmp_path / file)
    with pytest.raises(nk.ArgumentError, match="Name one file"):
        load_safetensors(tmp_path)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), "utf-8-sig")
    assert_all_match(load_safetensors(index), arrays)
    assert_all_match(load_safetensors(tmp_path), arrays)
    (tmp_path / "model-1.safetensors").unlink()
    assert list(load_safetensors(tmp_path, "h.0.w")) == ["h.0.w"]
    for text, builtin, message in [
        (json.dumps({"weight_map": files}), FileNotFoundError, "model-1"),
        (json.dumps({"weight_map": {"x": "model-0.safetensors"}}), ValueError, "does not have it"),
        (json.dumps({"weight_map": {"x": "../m"}}), ValueError, "not a file of its folder"),
        ("[]", ValueError, "weight_map"),
        ("{", ValueError, "not JSON"),
    ]:
        index.write_text(text)
        with pytest.raises(builtin, match=message):
            load_safetensors(tmp_path)


WHOLE = save({"a": np.ones(4, np.float32), "b": np.ones(4, np.uint8)})
BAD = {
    "is truncated": WHOLE[:-1],
    "truncated: it has 20 bytes": WHOLE[:20],
    "truncated: it has 0 bytes": b"",
    "1 bytes more": WHOLE + b"\0",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "header that cannot be read": WHOLE.replace(b"}}", b"}]"),
    "name is repeated": WHOLE.replace(b'"b"', b'"a"'),
    "does not lie next": WHOLE.replace(b"[16,20]", b"[12,16]"),
    "does not have a dtype": WHOLE.replace(b"shape", b"shope"),
    "'a' has 16 bytes, but .* takes 32": WHOLE.replace(b"F32", b"F64"),
    "'b' has dtype F4": WHOLE.replace(b"U8", b"F4"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named(message, tmp_path):
    (tmp_path / "bad").write_bytes(BAD[message])
    with pytest.raises(nk.Error, match=f"(?s)bad.*{message}"):
        load_safetensors(tmp_path / "bad")


def test_bad_calls(tmp_path):
    (path := tmp_path / "m").write_bytes(WHOLE)
    for options, builtin, message in [
        ({"names": ["aa"]}, KeyError, "(?s)nothing named 'aa'.*nearest names are 'a'"),
        ({"sbp": {"c*": nk.S(0)}}, KeyError, "nothing named 'c"),
        ({"sbp": {"a": nk.S(1)}}, ValueError, "'a': S.1. splits an axis"),
        ({"dtype": nk.int8}, TypeError, "only floats"),
    ]:
        with pytest.raises(builtin, match=message):
            load_safetensors(path, **options)
    for arguments, message in [
        (([1],), "Pass a dict"),
        (({1: 1.0},), "a key of mapping is 1"),
        (({"a": {"b": 1.0}},), "'a': a dict is not an array"),
        (({"a": np.ones(1, complex)},), "safetensors does not have"),
        (({"__metadata__": 1.0},), "keeps the name"),
        (({}, {"step": 1}), "a value of metadata is 1"),
    ]:
        with pytest.raises(nk.Error, match=message):
            save_safetensors(path, *arguments)
    assert path.read_bytes() == WHOLE


def test_a_huge_header_or_index_is_refused_unread(tmp_path):
    for name, start, limit in [("a.safetensors", (99 * 10**6).to_bytes(8, "little"), 16), ("a.json", b"", 64)]:
        with open(tmp_path / name, "wb") as file:
            file.write(start + b"{")
            file.truncate(10**8)
        with pytest.raises(nk.FormatError, match=f"the limit .*{limit} MiB"):
            load_safetensors(tmp_path / name)
    with pytest.raises(nk.FormatError, match="16 MiB"):
        save_safetensors(tmp_path / "b", {}, {"note": " " * 2**24})
