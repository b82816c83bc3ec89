"""The `nkern` command."""

import argparse
import contextlib
import json
import logging
import signal
import sys
from collections.abc import Callable, Sequence

from nkern import __version__
from nkern.infer.errors import ArgumentError, Error, SetupError
from nkern.infer.mindspore.estimate import estimate
from nkern.infer.mindspore.graphs import read_graph, read_set
from nkern.infer.mindspore.json_fields import MAX_BYTES, parse
from nkern.infer.paths import local_path
from nkern.tools.doctor.findings import CACHE_FIX, counted

_PATH_SHOWN = 200
_DESCRIPTIONS = {
    "doctor": "Check MPI, its launcher, cores, shared memory, the cache and GPUs, and run a self-test. Alone, it also "
    "tries a launch of 2 ranks. Under a launcher, it checks that job. The status is 1 if something is broken.",
    "cache": "Show the cache's folder, entries, size and bound.",
    "estimate": "Print the blocks, gain, fusion type and bottleneck of MindSpore composite graphs as JSON.",
    "calibrate": "Measure this machine, keep the profile in the cache folder, and print it. Run it as jobs are run.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    options = _parser().parse_args(arguments)
    prefix = f"nkern {options.command}:"
    logging.basicConfig(format=f"{prefix} %(message)s")
    try:
        return int(options.run(options))
    except Error as error:
        print(f"{prefix} {error.cause} {error.fix}".rstrip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nkern", description="The parts of nkern that run from a shell.")
    parser.add_argument("--version", action="version", version=f"nkern {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=_DESCRIPTIONS[name])
        command.set_defaults(run=run)
        return command

    doctor = add("doctor", _doctor, "check the installation, and give the fix for each problem")
    limit = "how long one check may take (default: %(default)s)"
    doctor.add_argument("--timeout", type=_seconds, default=60, metavar="SECONDS", help=limit)
    cache = add("cache", _cache, "show or clear the cache of compiled kernels")
    cache.add_argument("action", nargs="?", choices=["clear"], help="remove the kernels; device profiles stay")
    estimate = add("estimate", _estimate, "give MindSpore's parallel-fusion estimate for composite graphs")
    estimate.add_argument("file", metavar="FILE", help='one graph, or {"graph_desc": [...]}; - reads standard input')
    add("calibrate", _calibrate, "measure this machine for the cost model")
    return parser


def _seconds(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds from 1 to 86400")
    return int(text)


def _doctor(options: argparse.Namespace) -> int:
    from nkern.tools.doctor.report import examine

    return examine(options.timeout, _write)


def _cache(options: argparse.Namespace) -> int:
    from nkern.backends import cache, eviction

    path = cache.location()
    limit = eviction.bound()
    obstacle = cache.obstacle()
    shown = _label(str(path.absolute()))
    # A full or read-only folder can still be listed, and a full one cleared.
    if obstacle and not cache.is_trusted():
        raise SetupError(f"{shown} cannot be used: {obstacle}.", CACHE_FIX)
    try:
        files = eviction.clear(path) if options.action else eviction.files(path)
    except OSError as error:
        raise SetupError(f"{shown}: {error.strerror}.", CACHE_FIX) from None
    sizes = [file.nbytes for file in files if file.kind == "kernel"]
    kernels = counted(len(sizes), "kernel")
    size = f"{sum(sizes) / 2**20:.1f} MiB"
    if options.action:
        _write(f"Removed {kernels}, {size}, from {shown}")
        return 0
    profiles = counted(sum(file.kind == "profile" for file in files), "device profile")
    _write(f"folder   {shown} (cannot be written: {obstacle})" if obstacle else f"folder   {shown}")
    _write(f"entries  {kernels}, {profiles}")
    _write(f"size     {size}")
    _write(f"bound    {limit >> 20} MiB (NKERN_CACHE_SIZE)")
    return 0


def _calibrate(_: argparse.Namespace) -> int:
    from nkern import calibrate, rank

    profile = calibrate()
    if rank() == 0:
        _write(profile.to_json())
    return 0


def _estimate(options: argparse.Namespace) -> int:
    try:
        top = parse(_read(options.file))
        result = estimate(read_set(top) if top.has("graph_desc") else [read_graph(top)])
    except Error as error:
        raise ArgumentError(f"{_label(options.file)}: {error.cause}", error.fix) from None
    _write(json.dumps(result._asdict()))
    return 0


def _write(line: str) -> None:
    try:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Otherwise Python tries the same write again as it exits.
        with contextlib.suppress(OSError):
            sys.stdout.close()
        raise Error(f"standard output: {error.strerror}.") from None


def _read(path: str) -> bytes:
    try:
        with open(0 if path == "-" else local_path(path), "rb", closefd=path != "-") as file:
            # One byte over is enough for a refusal, and a pipe may never end.
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"{error.strerror}.") from None


def _label(path: str) -> str:
    if path == "-":
        return "standard input"
    shown = path if len(path) <= _PATH_SHOWN else f"...{path[-_PATH_SHOWN:]}"
    return shown if shown and shown.isprintable() else repr(shown)
