"""The `nkern` command."""

import argparse
import contextlib
import dataclasses
import json
import logging
import signal
import sys
from collections.abc import Sequence

from nkern import __version__
from nkern.infer.errors import ArgumentError, Error
from nkern.infer.mindspore.document import MAX_BYTES, parse
from nkern.infer.mindspore.estimate import estimate
from nkern.infer.mindspore.graphs import read_graph, read_set

_PATH_SHOWN = 200


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    options = _parser().parse_args(arguments)
    prefix = f"nkern {options.command}:"
    logging.basicConfig(format=f"{prefix} %(message)s")
    try:
        status: int = options.run(options)
    except Error as error:
        print(f"{prefix} {error.cause} {error.fix}".rstrip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nkern", description="The parts of nkern that run from a shell.")
    parser.add_argument("--version", action="version", version=f"nkern {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    command = commands.add_parser(
        "estimate",
        help="give MindSpore's parallel-fusion estimate for composite graphs",
        description="Print the blocks, gain, fusion type and bottleneck of MindSpore composite graphs as JSON.",
    )
    command.add_argument("file", metavar="FILE", help='one graph, or {"graph_desc": [...]}; - reads standard input')
    command.set_defaults(run=_estimate)

    command = commands.add_parser(
        "calibrate",
        help="measure this machine for the cost model",
        description="Measure this machine, keep the profile in the cache folder, and print it. Run it as jobs are run.",
    )
    command.set_defaults(run=_calibrate)
    return parser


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
    _write(json.dumps(dataclasses.asdict(result)))
    return 0


def _write(line: str) -> None:
    try:
        print(line, flush=True)
    except OSError as error:
        # Otherwise Python tries the same write again as it exits.
        with contextlib.suppress(OSError):
            sys.stdout.close()
        raise Error(f"standard output: {error.strerror}.") from None


def _read(path: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            # One byte over is enough for a refusal, and a pipe may never end.
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"{error.strerror}.") from None


def _label(path: str) -> str:
    if path == "-":
        return "standard input"
    shown = path if len(path) <= _PATH_SHOWN else f"...{path[-_PATH_SHOWN:]}"
    return shown if shown and shown.isprintable() else repr(shown)
