"""A checkpoint's index, which says what the tree is and which file has each piece of each tensor."""

import errno
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import TypedDict, cast

from nkern.infer.errors import FormatError
from nkern.infer.stored import read_json
from nkern.io.errors import about, file_error
from nkern.io.reading import InputFile, checksum, damaged

# The second adds values for each rank. It is written only where there are some, so that more readers know the rest.
FORMAT = "nkern-checkpoint/1"
PER_RANK_FORMAT = "nkern-checkpoint/2"
INDEX = "nkern-checkpoint.json"
# What a save writes before it replaces the index. Nothing else in a folder is ever deleted.
OWN_FILE = re.compile(r"nkern-[0-9a-f]{12}(-rank[0-9]+\.safetensors|\.json)")


class Piece(TypedDict):
    """One file's part of a tensor. `region` has its start and stop on each axis."""

    file: str
    region: Sequence[tuple[int, int]]


class TensorEntry(TypedDict):
    """What the index says of a tensor or an array."""

    shape: Sequence[int]
    dtype: str
    pieces: list[Piece]


class Index(TypedDict):
    """A checkpoint's index. `files` has the checksum of each file's header, and `checksum` covers all the rest."""

    format: str
    tree: object
    tensors: dict[str, TensorEntry]
    files: dict[str, str]
    checksum: str


def new_token() -> str:
    """Return what the names of one save's files begin with."""
    return f"nkern-{os.urandom(6).hex()}"


def file_name(token: str, rank: int) -> str:
    """Return the name of the file that a rank writes."""
    return f"{token}-rank{rank}.safetensors"


def index_bytes(form: str, tree: object, tensors: dict[str, TensorEntry], files: dict[str, str]) -> bytes:
    """Return the text of an index."""
    index = {"format": form, "tree": tree, "tensors": tensors, "files": files}
    return json.dumps({**index, "checksum": _checksum(index)}).encode() + b"\n"


def read_index(folder: str) -> Index:
    """Return the index of the checkpoint in a folder."""
    path = os.path.join(folder, INDEX)
    try:
        file = InputFile(path)
    except FileNotFoundError:
        cause = f"the folder has no {INDEX}" if os.path.isdir(folder) else ""
        raise file_error(errno.ENOENT, folder, cause) from None
    except NotADirectoryError:
        fix = "Pass the folder that nk.save wrote, or use nk.load_npy or nk.load_safetensors."
        raise file_error(errno.ENOTDIR, folder, "it is not a folder", fix) from None
    text = file.read(0, file.size)
    with about(path):
        try:
            index = read_json(text, FORMAT)
        except FormatError:
            index = read_json(text, PER_RANK_FORMAT)
    if index.get("checksum") != _checksum({key: value for key, value in index.items() if key != "checksum"}):
        raise damaged(path, "its text")
    if not isinstance(index.get("files"), dict) or not all(map(OWN_FILE.fullmatch, index["files"])):
        raise FormatError(f"{path} names files that are not a checkpoint's.")
    return cast(Index, index)


def _checksum(index: Mapping[str, object]) -> str:
    # It covers the meaning, so that a tool may indent the text or change its line endings.
    return checksum(json.dumps(index, sort_keys=True, separators=(",", ":")).encode())
