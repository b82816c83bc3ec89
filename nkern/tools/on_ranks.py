"""Runs a test again under MPI's launcher."""

import ast
import functools
import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from nkern.comm import launcher
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, SetupError, located

_Function = TypeVar("_Function", bound=Callable[..., object])

# Open MPI otherwise refuses root, and more ranks than cores. The last two are for versions 5 and 4.
PERMISSIVE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}
_PYTEST = ["-m", "pytest", "-q", "-rs", "--runxfail", "--tb=short", "-p", "no:cacheprovider"]
# The characters that are shown of each end of a long output.
_SHOWN = 8000


@located
def on_ranks(*counts: int, timeout: float = 300) -> Callable[[_Function], _Function]:
    """Return a decorator that makes a test run under `mpiexec`, once on each of these numbers of ranks.

    If a rank fails, or the job takes more than `timeout` seconds, the test raises an AssertionError with the output.
    Under pytest each rank runs the same test, with fixtures of its own. Elsewhere the function must be at the top of
    its file, and its arguments literals. In a job that a launcher has already started, it is simply called.
    """
    if not counts or any(callable(count) or as_int(count, "a number of ranks") < 1 for count in counts):
        raise ArgumentError("it needs numbers of ranks, each at least 1.", "Write @on_ranks(2, 3).")

    def decorate(test: _Function) -> _Function:
        @functools.wraps(test)
        def relaunched(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            if launcher.was_launched():
                return test(*args, **kwargs)
            for count in counts:
                if failure := _launched(count, _command(test, args, kwargs), timeout):
                    raise AssertionError(f"{test.__name__} on {count} rank(s) {failure}")
            return None

        return cast(_Function, relaunched)

    return decorate


def _command(test: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> list[str]:
    """Return the arguments with which Python runs a test."""
    path = inspect.getfile(inspect.unwrap(test))
    # It reads "path::Class::name[parameters] (call)".
    node = os.environ.get("PYTEST_CURRENT_TEST", "").removesuffix(" (call)").partition("::")[2]
    running = node.partition("[")[0].split("::")[-1]
    if running == test.__name__:
        # The project's own options may ask for xdist's workers.
        no_workers = ["-n", "0"] if "xdist" in sys.modules else []
        return [*_PYTEST, *no_workers, f"{path}::{node}"]
    call = repr((path, test.__name__, args, kwargs))
    try:
        ast.literal_eval(call)
    except (ValueError, SyntaxError):
        cause = f"the arguments of {test.__name__} are not literals, so no rank can get them."
        raise ArgumentTypeError(cause) from None
    if test.__qualname__ != test.__name__ or not os.path.isfile(path):
        raise ArgumentError(f"the ranks cannot find {test.__qualname__}.", "Define it at the top of a file.")
    return ["-m", "nkern.tools.on_ranks", call]


def _launched(count: int, arguments: list[str], timeout: float) -> str:
    """Return what went wrong, if anything."""
    beside = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    mpiexec = shutil.which("mpiexec", path=beside)
    if mpiexec is None:
        raise SetupError("there is no mpiexec.", "Run `pip install mpich`, or load your cluster's MPI module.")
    # A collective gives up first, since it can say who was missing.
    environment = {**PERMISSIVE, "NKERN_TIMEOUT": str(timeout / 2), **os.environ}
    has_timed_out = False
    with subprocess.Popen(
        [mpiexec, "-n", str(count), sys.executable, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        text=True,
        errors="replace",
    ) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except BaseException as error:
            # A launcher that is asked to end takes its ranks with it.
            job.terminate()
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            has_timed_out = True
            output, _ = job.communicate()
    if job.returncode or has_timed_out:
        outcome = f"took more than {timeout} s" if has_timed_out else "failed"
        shown = output if len(output) < 2 * _SHOWN else f"{output[:_SHOWN]} [...] {output[-_SHOWN:]}"
        return f"{outcome}:\n{shown}"
    print(output, end="")
    if arguments[1] == "pytest" and (skipped := re.search(r"^SKIPPED .*", output, re.MULTILINE)):
        sys.modules["pytest"].skip(skipped[0])
    return ""


if __name__ == "__main__":
    file, name, positional, named = ast.literal_eval(sys.argv[1])
    sys.path.insert(0, os.path.dirname(file))
    runpy.run_path(file)[name](*positional, **named)
