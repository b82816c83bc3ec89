"""Installs the carried wheels that this Python lacks, in a folder of their own and with no network."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpu_wheels import CUDA_PYTHON, requirements
from packaging.specifiers import SpecifierSet


def _is_installed(name: str, versions: str) -> bool:
    try:
        return SpecifierSet(versions).contains(importlib.metadata.version(name), prereleases=True)
    except importlib.metadata.PackageNotFoundError:
        return False


def _imports(module: str) -> bool:
    try:
        subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True, timeout=20, check=True)
    except subprocess.SubprocessError:
        return False
    return True


def lacking() -> list[str]:
    """Return pip's requirements for the carried packages that are missing here, or have the wrong version."""
    wanted = requirements()
    names = {name for name, versions in wanted.items() if name != "mpich" and not _is_installed(name, versions)}
    if shutil.which("mpiexec") is None:
        # Only mpi4py's own wheel is sure to work with any MPI library.
        names |= {"mpich", "mpi4py"}
    if "numba-cuda" in names or not _imports("cuda.core"):
        names |= CUDA_PYTHON.keys()
        wanted |= CUDA_PYTHON
    return [name + wanted[name] for name in sorted(names)]


def command(packages: list[str], wheels: Path, prefix: Path) -> list[str]:
    """Return what installs packages and changes no others. With `--target`, pip would drop MPICH's library."""
    options = ["--no-index", "--no-deps", "--ignore-installed", "--no-compile", "--disable-pip-version-check"]
    places = ["--find-links", str(wheels), "--prefix", str(prefix), "--no-warn-script-location"]
    return [sys.executable, "-m", "pip", "install", "--root-user-action=ignore", *options, *places, *packages]


def prepend(variable: str, *folders: Path) -> None:
    """Put folders first in a search path of this process's environment."""
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def activate(prefix: Path) -> None:
    """Let the processes that this one starts find what was installed."""
    prepend("PYTHONPATH", *prefix.glob("**/python*/*-packages"))
    for launcher in prefix.glob("**/bin/mpiexec"):
        prepend("PATH", launcher.parent)
    # mpi4py looks for the library only beside Python and where the system keeps its own.
    for library in prefix.glob("**/lib/libmpi.so.*"):
        os.environ["MPI4PY_LIBMPI"] = str(library)


def find_toolkit() -> None:
    """Name a system's CUDA toolkit, which has compute-sanitizer, and has NVVM where no wheel does."""
    compiler = shutil.which("nvcc")
    usual = Path(compiler).resolve().parents[1] if compiler else Path("/usr/local/cuda")
    home = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or usual)
    if (home / "nvvm").is_dir():
        os.environ["CUDA_HOME"] = str(home)
        os.environ["PATH"] += os.pathsep + str(home / "bin")
