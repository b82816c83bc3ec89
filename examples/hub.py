"""Finds a model's files, in a folder or on the Hugging Face Hub, and says what is wrong with them."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import extras

import nkern as nk
from nkern.infer.paths import local_path

Tree = dict[str, Any]

_INDEX = "model.safetensors.index.json"


def find_model(name: str) -> Path:
    """Return a local folder, or the downloaded copy of a model on the Hub."""
    folder = Path(local_path(name))
    if not folder.is_dir():
        extras.require("huggingface_hub")
        try:
            folder = _fetch(name, "config.json").parent
            for file in ("tokenizer.json", *_weight_files(name)):
                _fetch(name, file)
        except (OSError, ValueError) as error:
            raise OSError(f"{name} is not a folder, and could not be fetched from the Hub. {error}") from None
    files = ["config.json", "tokenizer.json", weights_of(folder).name]
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise FileNotFoundError(f"{name} has no {' or '.join(missing)}")
    return folder


def _fetch(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file)
    return Path(cached if isinstance(cached, str) else hf_hub_download(name, file))


def _weight_files(name: str) -> list[str]:
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return [_fetch(name, "model.safetensors").name]
    except EntryNotFoundError:
        return sorted(set(json.loads(_fetch(name, _INDEX).read_bytes())["weight_map"].values()))


def weights_of(folder: Path) -> Path:
    """Return the one file of weights, or else the index of several."""
    single = folder / "model.safetensors"
    return folder / _INDEX if (folder / _INDEX).is_file() and not single.is_file() else single


def read_config(folder: Path) -> Tree:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise ValueError(f"{folder / 'config.json'} is damaged: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{folder / 'config.json'} is damaged: it is not a JSON object")
    return config


def check_config(folder: Path, config: Tree, family: str, usual: Mapping[str, Any], counts: Sequence[str]) -> None:
    """A family's relatives that compute something else say so in one of the `usual` settings."""
    if "model_type" not in config or any(config.get(key, value) != value for key, value in usual.items()):
        raise ValueError(f"{folder} does not hold a {family} model with {usual}")
    for key in counts:
        if type(config.get(key)) is not int:
            raise ValueError(f"{folder / 'config.json'} needs a whole number as {key}, not {config.get(key)!r}")


def read_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # It raises no narrower kind.
        raise ValueError(f"{folder / 'tokenizer.json'} is damaged: {error}") from None
    # From version 1.0, `tokenizers` has a step between loading and use.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def check_device(device: str) -> None:
    """Refuse a device that this machine lacks, before a model is downloaded for it."""
    try:
        nk.empty(0, placement=nk.Placement(device))
    except nk.SetupError as error:
        raise OSError(error.cause) from None


def fail(program: str, error: object) -> NoReturn:
    """Every rank fails alike, unless its machine lacks the files, so on one machine only rank 0 says why."""
    if nk.rank() == 0 or nk.Placement("cpu").machine_devices().keys() != {0}:
        print(f"{program}: {error}", file=sys.stderr, flush=True)
    sys.exit(1)
