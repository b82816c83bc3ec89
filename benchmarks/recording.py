"""Records a run: its host, the limits at its start and end, its time and memory, and a row for each case."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from limits import Work, highest
from llvmlite import binding
from resident import GIB, host_memory
from results import Results, Row

HERE = Path(__file__).parent
PACKAGES = ["numpy", "numba", "numexpr", "torch", "jax", "transformers", "mpich"]
BLAS_KERNEL = "import numpy, threadpoolctl; print(threadpoolctl.threadpool_info()[0].get('architecture'))"
# The seconds between two readings of the host's free memory.
SAMPLING = 0.5


def _output(*command: Any) -> str:
    with contextlib.suppress(OSError):
        return subprocess.run(command, capture_output=True, text=True, cwd=HERE).stdout.strip()
    return ""


def _description(mode: str) -> dict[str, Any]:
    versions = [f"Python {platform.python_version()}"]
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    model = models[0] if models else platform.machine()
    return {
        # A virtual machine's model may name no generation, which LLVM's name does.
        "host": f"{len(os.sched_getaffinity(0))} cores of {model} ({binding.get_host_cpu_name()})",
        "GiB of memory": round(host_memory("MemTotal") / GIB),
        "date": time.strftime("%Y-%m-%d"),
        "commit": _output("git", "describe", "--always", "--dirty"),
        "mode": mode,
        "forced": os.environ.get("NKERN_VECTOR", ""),
        "OpenBLAS kernel": _output(sys.executable, "-c", BLAS_KERNEL),
        "versions": ", ".join(versions),
    }


def _measured_limits() -> dict[str, Any]:
    return json.loads(subprocess.check_output([sys.executable, HERE / "limits.py"]))


class Run:
    """The results so far, which are saved after each case. `mode` is empty if the run has every usual case."""

    def __init__(self, folder: Path, mode: str) -> None:
        self._began, self._free_at_start = time.monotonic(), host_memory("MemAvailable")
        self._least_free = self._free_at_start
        self.key = time.strftime("run-%Y%m%d-%H%M%S")
        self.path = folder / f"{self.key}.json"
        self._described = _description(mode) | {"limits": _measured_limits()}
        self.results = Results({self.key: self._described})
        self._work: list[Work | None] = []
        self._finished = threading.Event()
        threading.Thread(target=self._watch_memory, daemon=True).start()

    def _watch_memory(self) -> None:
        while not self._finished.wait(SAMPLING):
            self._least_free = min(self._least_free, host_memory("MemAvailable"))

    def record(self, work: Work | None = None, **fields: Any) -> Row:
        """Add a row with these fields. Its `work` gives the least time that the host's limits allow."""
        row = Row(**fields, run=self.key, vector=os.environ.get("NKERN_VECTOR", ""))
        self._work.append(work)
        self.results.rows.append(_bounded(row, work, self._described["limits"]))
        self.results.save(self.path)
        return self.results.rows[-1]

    def finish(self) -> None:
        """Measure the limits again. The higher of each pair counts, since a low one would overstate every share."""
        self._described["limits at the end"] = _measured_limits()
        self._finished.set()
        limits = highest(self._described["limits"], self._described["limits at the end"])
        rows = self.results.rows
        rows[:] = [_bounded(row, work, limits) for row, work in zip(rows, self._work, strict=True)]
        self._described["minutes"] = round((time.monotonic() - self._began) / 60, 1)
        self._described["GiB used"] = round((self._free_at_start - self._least_free) / GIB, 1)
        self.results.save(self.path)


def _bounded(row: Row, work: Work | None, limits: dict[str, Any]) -> Row:
    if work is None:
        return row
    floor, bound = work.floor(limits)
    return replace(row, floor=floor, bound=bound)
