"""Starts each contender's process, with the settings that suit it best."""

import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RELEASED = "35b452f"
# `make bench` sets up the second environment.
MPIS = {"MPICH": Path(sys.prefix, "bin"), "Open MPI": Path(f"{sys.prefix}-openmpi", "bin")}
# What a contender needs, by a word in its name.
MODULES = {
    **dict.fromkeys(["torch", "DTensor", "DDP", "FSDP2", "gloo", "transformers"], "torch"),
    "JAX": "jax",
    "numexpr": "numexpr",
    "CuPy": "cupy",
    "transformers": "transformers",
}
# Fresh pages are the peers' largest cost on big arrays. With this, malloc keeps what is freed, in huge pages.
KEEP_MEMORY = ":".join(
    f"glibc.malloc.{x}" for x in ["mmap_max=0", f"trim_threshold={2**40}", "arena_max=1", "hugetlb=1"]
)
AVX2 = {
    "NKERN_VECTOR": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    # Its cache does not tell the widths apart: code that was written for 16 lanes would be built for 8, and be wrong.
    "TORCHINDUCTOR_CACHE_DIR": str(Path(__file__).parent / "results" / "inductor-avx2"),
}


class WorkerError(Exception):
    """A contender's process has ended, and has printed why."""


def arrange(avx2: bool) -> None:
    """Set the environment that every process inherits."""
    # The first two hold OpenBLAS to an older, slower kernel. Without bytecode, every start would compile its imports.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    os.environ.update(AVX2 if avx2 else {})


def environment(contender: str) -> dict[str, str]:
    """nkern has the defaults that its users have. A name may give a number of threads, or the released commit."""
    is_ours, threads = contender.startswith("nkern"), re.search(r"(\d+) thread", contender)
    settings = {"NKERN_NUM_THREADS" if is_ours else "OMP_NUM_THREADS": threads[1]} if threads else {}
    if RELEASED in contender:
        settings["PYTHONPATH"] = os.pathsep.join([str(_released()), f"{_released()}/examples"])
    return {**os.environ, **settings, **({} if is_ours else {"GLIBC_TUNABLES": KEEP_MEMORY})}


@functools.cache
def _released() -> Path | None:
    """Return a folder that holds the released commit, or None if this is not a clone that has it."""
    archive = subprocess.run(
        ["git", "archive", RELEASED, "nkern", "infer", "comm", "examples"], cwd=HERE.parent, capture_output=True
    )
    if archive.returncode:
        return None
    (folder := HERE / "results" / RELEASED).mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    return folder


def _mpi(contender: str) -> Path:
    return MPIS["Open MPI" if "Open MPI" in contender else "MPICH"]


def is_missing(contender: str) -> bool:
    if RELEASED in contender:
        return _released() is None
    if "Open MPI" in contender and not (_mpi(contender) / "mpiexec").exists():
        return True
    return any(importlib.util.find_spec(module) is None for word, module in MODULES.items() if word in contender)


class Worker:
    """A contender's process or MPI job. Its ranks sleep on pipes between commands, and so disturb nobody."""

    def __init__(self, contender: str, ranks: int, network: Any) -> None:
        """With a `network` of two hosts, it has a rank on each. A name may give the number of ranks."""
        named, mpiexec = re.search(r"(\d+) ranks", contender), str(_mpi(contender) / "mpiexec")
        ranks, launcher = int(named[1]) if named else ranks, []
        if network:
            launcher = network.launcher(mpiexec, 1)
        elif "Open MPI" in contender:
            launcher = [mpiexec, "--allow-run-as-root", "--bind-to", "none", "-n", str(ranks)]
        elif ranks > 1:
            launcher = ["mpiexec", "-n", str(ranks)]
        self._contender, self._folder = contender, tempfile.TemporaryDirectory()
        paths = [Path(self._folder.name, str(rank)) for rank in range(ranks)]
        for path in paths:
            os.mkfifo(path)
        self._pipes = [os.open(path, os.O_RDWR) for path in paths]
        python = _mpi(contender) / "python" if "Open MPI" in contender else sys.executable
        self.process = subprocess.Popen(
            [*launcher, python, HERE / "worker.py", self._folder.name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            # torch.compile's pool of processes is only for Triton, and would still be starting while others are timed.
            env=environment(contender) | {"TORCH_WARM_POOL": "0"},
        )

    def tell(self, command: Sequence[Any] | None) -> None:
        for pipe in self._pipes:
            os.write(pipe, f"{json.dumps(command)}\n".encode())

    def ask(self, *command: Any) -> Any:
        self.tell(command)
        return self.answer()

    def answer(self) -> Any:
        assert self.process.stdout
        for line in self.process.stdout:
            if line.startswith("answer "):
                return json.loads(line.removeprefix("answer "))
        raise WorkerError(f"{self._contender} ended with status {self.process.wait()}")

    def stop(self) -> None:
        self.tell(None)
        try:
            self.process.communicate(timeout=20)
        except subprocess.TimeoutExpired:
            self.process.terminate()
            self.process.wait()
        for pipe in self._pipes:
            os.close(pipe)
        self._folder.cleanup()
