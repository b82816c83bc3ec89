"""Runs Python in other processes, alone or under this environment's MPI launcher."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from nkern.tools.on_ranks import PERMISSIVE

ROOT = Path(__file__).parents[2]


def find(launcher="mpiexec"):
    return shutil.which(launcher, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def environment(env=None):
    return {**os.environ, **PERMISSIVE, **{name: str(value) for name, value in (env or {}).items()}}


def run(arguments, ranks=None, env=None, timeout=600, launcher="mpiexec", check=True, prefix=()):
    prefix = [find(launcher), "-n", str(ranks)] if ranks else prefix
    result = subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        env=environment(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result


def script(source, ranks=None, **options):
    return run(["-c", "import numpy as np, nkern as nk\n" + textwrap.dedent(source)], ranks, **options)


def passes(arguments, ranks=None, env=None, **options):
    """Run pytest, and return how many of its processes passed some tests. It loads no plugin, to start sooner."""
    command = ["-m", "pytest", "-q", "-x", "--tb=short", "-p", "no:cacheprovider", *arguments]
    return run(command, ranks, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, **(env or {})}, **options).stdout.count(" passed")
