"""Gathers the wheels that `gpu_check.py` may need on a GPU machine with no network.

    python scripts/gpu_wheels.py

That machine must have the large packages itself: NumPy, Numba, numba-cuda, CuPy, torch and pytest.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".gpu-wheels"
# The small packages that nkern needs. numba-cuda is here because nkern takes only a narrow range of its versions.
CARRIED = [
    "highspy",
    "lazy_loader",
    "mpi4py",
    "mpich",
    "numba-cuda",
    "optree",
    "platformdirs",
    "threadpoolctl",
    "xxhash",
]
# numba-cuda needs these three to match each other, which pip does not see to.
CUDA_PYTHON = {"cuda-bindings": "==13.*", "cuda-core": "<2", "cuda-pathfinder": "<2"}
MOST_BYTES = 50_000_000
# pip matches a version of glibc exactly, so each that wheels are built for is named.
_PLATFORMS = ["manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014", "manylinux1"]


def requirements() -> dict[str, str]:
    """Return the versions that pyproject.toml allows of each carried package, as pip's specifiers."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    found = {}
    for line in [*project["dependencies"], *extras["mpich"], *extras["cuda13"]]:
        if match := re.match(r"([\w-]+)(?:\[.*\])?([^;]*)", line):
            found[match[1]] = match[2].strip()
    return {name: found[name] for name in CARRIED}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version of Python (%(default)s)")
    parser.add_argument("--processor", default="x86_64", help="its `uname -m` (%(default)s)")
    parser.add_argument("--wheels", type=Path, default=FOLDER, help="the folder whose wheels are replaced")
    options = parser.parse_args()

    for old in options.wheels.glob("*.whl"):
        old.unlink()
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--python-version", options.python, "--implementation", "cp", "--dest", str(options.wheels)]
    command += [f"--platform={name}_{options.processor}" for name in _PLATFORMS]
    command += [name + versions for name, versions in (requirements() | CUDA_PYTHON).items()]
    if subprocess.run(command).returncode:
        sys.exit("pip could not gather the wheels.")

    sizes = {path.name: path.stat().st_size for path in sorted(options.wheels.glob("*.whl"))}
    for name, size in sizes.items():
        print(f"{size / 1e6:5.1f} MB  {name}")
    print(f"{sum(sizes.values()) / 1e6:5.1f} MB  in {options.wheels}")
    if sum(sizes.values()) > MOST_BYTES:
        sys.exit(f"That is over {MOST_BYTES // 10**6} MB.")


if __name__ == "__main__":
    main()
