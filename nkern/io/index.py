"""A checkpoint's index, which says what the tree is and which file has each piece of each tensor."""

import errno
import json
import os
import re
from typing import Any

from nkern.infer.errors import FormatError
from nkern.infer.stored import read_json
from nkern.io.errors import about, file_error
from nkern.io.reading import Source, checksum, damaged

# The second adds values for each rank. It is written only where there are some, so that more readers know the rest.
FORMAT, PER_RANK_FORMAT = "nkern-checkpoint/1", "nkern-checkpoint/2"
INDEX = "nkern-checkpoint.json"
# What a save writes before it replaces the index. Nothing else in a folder is ever deleted.
OWN_FILE = re.compile(r"nkern-[0-9a-f]{12}(-rank[0-9]+\.safetensors|\.json)")

Index = dict[str, Any]


def new_token() -> str:
    """Return what the names of one save's files begin with."""
    return f"nkern-{os.urandom(6).hex()}"


def file_name(token: str, rank: int) -> str:
    """Return the name of the file that a rank writes."""
    return f"{token}-rank{rank}.safetensors"


def index_bytes(form: str, tree: Any, tensors: dict[str, Any], files: dict[str, str]) -> bytes:
    """Return the text of an index."""
    index = {"format": form, "tree": tree, "tensors": tensors, "files": files}
    return json.dumps({**index, "checksum": _checksum(index)}).encode() + b"\n"


def read_index(folder: str) -> Index:
    """Return the index of the checkpoint in a folder."""
    path = os.path.join(folder, INDEX)
    try:
        source = Source(path)
    except FileNotFoundError:
        raise file_error(errno.ENOENT, folder, f"the folder has no {INDEX}" if os.path.isdir(folder) else "") from None
    except NotADirectoryError:
        fix = "Pass the folder that nk.save wrote, or use nk.load_npy or nk.load_safetensors."
        raise file_error(errno.ENOTDIR, folder, "it is not a folder", fix) from None
    text = source.read(0, source.size)
    with about(path):
        try:
            index = read_json(text, FORMAT)
        except FormatError:
            index = read_json(text, PER_RANK_FORMAT)
    if index.get("checksum") != _checksum({key: value for key, value in index.items() if key != "checksum"}):
        raise damaged(path, "its text")
    if not isinstance(index.get("files"), dict) or not all(map(OWN_FILE.fullmatch, index["files"])):
        raise FormatError(f"{path} names files that are not a checkpoint's.")
    return index


def _checksum(index: Index) -> str:
    # It covers the meaning, so that a tool may indent the text or change its line endings.
    return checksum(json.dumps(index, sort_keys=True, separators=(",", ":")).encode())
