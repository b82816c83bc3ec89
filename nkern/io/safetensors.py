"""Safetensors files, alone or in the sharded sets that Hugging Face publishes."""

import errno
import functools
import json
import os
from collections.abc import Iterable, Mapping
from typing import TypeVar

from nkern.infer import dtypes
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, FormatError, located
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.paths import PathLike
from nkern.io import safetensors_header
from nkern.io.checkpoint_index import INDEX
from nkern.io.errors import about, file_error
from nkern.io.file_group import FileGroup
from nkern.io.loading import Layouts, PlannedLoad, load_all, matching, placement_or_default, sbp_for
from nkern.io.reading import InputFile
from nkern.io.safetensors_header import METADATA, Header
from nkern.io.writing import SAME_TENSORS, all_savable, write_file
from nkern.runtime.tensor import Tensor

_MAX_INDEX_BYTES = 2**26

_Value = TypeVar("_Value")


@located
def load_safetensors(
    path: PathLike,
    names: str | Iterable[str] | None = None,
    *,
    dtype: DTypeLike | None = None,
    placement: Placement | None = None,
    sbp: Layouts = None,
) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, a sharded set's index, or a folder that has one of those.

    Each rank of the placement reads its own part.

    Args:
        names: those to read, in which `*` stands for any text. By default, all.
        dtype: a float type to which the floats are converted as they are read.
        sbp: one for all tensors, or a dict from names or such patterns. The scope's serves for the rest.

    >>> nk.save_safetensors("model.safetensors", {"layer.w": nk.ones((2, 2)), "head.w": nk.ones(2)})
    >>> list(nk.load_safetensors("model.safetensors", ["layer.*"]))
    ['layer.w']
    """
    where = placement_or_default(placement)

    def choose(path: str) -> dict[str, PlannedLoad]:
        floats = None if dtype is None else dtypes.as_dtype(dtype)
        if floats is not None and not dtypes.is_float(floats):
            raise DTypeError(f"dtype= converts only floats to floats, not to {floats}.", "Use nk.astype afterwards.")
        if not isinstance(names, Iterable | None):
            raise ArgumentTypeError(f"names is {names!r:.60}.", "Pass a list of names.")
        path = _in_folder(path) if os.path.isdir(path) else path
        header_of = functools.cache(_header)
        files = _read_index(path) if path.endswith(".json") else dict.fromkeys(header_of(path).entries, path)
        if isinstance(sbp, Mapping):
            matching(path, sbp, files)
        patterns = [names] if isinstance(names, str) else names
        chosen = {}
        for name in files if patterns is None else matching(path, patterns, files):
            header = header_of(files[name])
            if name not in header.entries:
                raise FormatError(f"{path} puts {name!r} in {files[name]}, which does not have it.")
            stored = header.stored(name)
            kept = floats if floats is not None and dtypes.is_float(stored.dtype) else stored.dtype
            with about(f"{path}: {name!r}"):
                spec = TensorSpec.create(stored.shape, kept, where, sbp_for(sbp, name, len(stored.shape), where))
            chosen[name] = PlannedLoad(stored, spec)
        return chosen

    return load_all("load_safetensors", path, where, choose)


@located
def save_safetensors(path: PathLike, mapping: Mapping[str, object], metadata: Mapping[str, str] | None = None) -> None:
    """Write named tensors as one safetensors file. Each rank writes its own part; a failure leaves any old file whole.

    Unless `metadata` has a "format", that is "pt", which transformers looks for.
    """
    values = mapping.values() if isinstance(mapping, Mapping) else ()
    group = FileGroup("save_safetensors", [x.placement for x in values if isinstance(x, Tensor)])
    if not group.is_member:
        group.outcome()
        return
    with group.working_on(path):
        with group.step(SAME_TENSORS) as step:
            notes = {"format": "pt", **_with_text_keys({} if metadata is None else metadata, "metadata")}
            for value in notes.values():
                _check_text(value, "a value of metadata")
            tensors = all_savable(_with_text_keys(mapping, "mapping"), group, step.facts)
            if METADATA in tensors:
                raise ArgumentError(f"the format keeps the name {METADATA!r} for itself.", "Choose another.")
            types = {name: (x.shape, x.dtype) for name, x in tensors.items()}
            header = safetensors_header.encoded(types, notes)
            step.facts += [f"the metadata {key} = {value!r}" for key, value in notes.items()]
        write_file(group, header, [tensors[name] for name in safetensors_header.in_file_order(types)])


def _with_text_keys(mapping: Mapping[str, _Value], what: str) -> Mapping[str, _Value]:
    if not isinstance(mapping, Mapping):
        raise ArgumentTypeError(f"{what} is a {type(mapping).__name__}.", "Pass a dict.")
    for key in mapping:
        _check_text(key, f"a key of {what}")
    return mapping


def _check_text(text: object, what: str) -> None:
    if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
        raise ArgumentTypeError(f"{what} is {text!r:.60}, and the format holds only Unicode text.", "Pass a str.")


def _header(path: str) -> Header:
    file = InputFile(path)
    return safetensors_header.parsed(file, safetensors_header.header_bytes(file))


def _in_folder(folder: str) -> str:
    """Return the one index or file that a folder holds."""
    listed = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    if INDEX in listed:
        raise FormatError(f"{folder} is a checkpoint.", "Read it with nk.load.")
    indexes = [name for name in listed if name.endswith(".safetensors.index.json")]
    files = [name for name in listed if name.endswith(".safetensors")]
    # A file beside the index of the same name is another version of the model.
    found = indexes + [name for name in files if not indexes or f"{name}.index.json" in indexes]
    if not found:
        raise file_error(errno.ENOENT, folder, "the folder has no safetensors file")
    if len(found) > 1:
        raise ArgumentError(f"{folder} has {', '.join(found):.300}.", "Name one file, or the index of a set.")
    return os.path.join(folder, found[0])


def _read_index(path: str) -> dict[str, str]:
    """Return the path of each tensor's file."""
    file = InputFile(path)
    if file.size > _MAX_INDEX_BYTES:
        raise FormatError(f"{path} has {file.size} bytes, and the limit for an index is {_MAX_INDEX_BYTES >> 20} MiB.")
    try:
        index = json.loads(file.read(0, file.size))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict):
        raise FormatError(f'{path} has no "weight_map", so it is not the index of a set of safetensors files.')
    for name, inner in files.items():
        if not isinstance(inner, str) or os.path.isabs(inner) or os.pardir in inner.split(os.sep) or "\0" in inner:
            raise FormatError(f"{path} puts {name!r} in {inner!r}, which is not a file of its folder.")
    return {name: os.path.join(os.path.dirname(path), inner) for name, inner in files.items()}
