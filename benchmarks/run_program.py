"""Runs NumPy programs with nkern, and checks them: `python benchmarks/run_program.py adi lu --mode jit --full`."""

import argparse
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parent))
import numpy_programs
from formatting import duration

TOLERANCE = 1e-9


def called(name: str, mode: str, size: str) -> tuple[list[Any], list[float]]:
    """Return the results of a first call, and the processor time of that and of a second."""
    run, arguments = numpy_programs.prepared(name, mode, size)
    results, seconds = [], []
    for _ in range(2):
        start = time.process_time()
        result = run(*arguments)
        seconds.append(time.process_time() - start)
        parts = result if isinstance(result, tuple) else (result,)
        results.append([np.array(part.numpy() if hasattr(part, "numpy") else part) for part in parts])
    return results[0], seconds


def compared(name: str, mode: str, size: str) -> str:
    expected, (_, theirs) = called(name, "numpy", size)
    found, (first, ours) = called(name, mode, size)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=TOLERANCE * np.abs(b).max(), strict=True)
    return f"{name}: NumPy {duration(theirs)}, {mode} {duration(ours)}, its first call {duration(first)}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Check programs against NumPy, and print their processor time.")
    parser.add_argument("names", nargs="*", metavar="name", help="by default, all that the mode can run")
    parser.add_argument("--mode", choices=["numpy", "eager", "jit"], default="eager")
    parser.add_argument("--full", action="store_true", help="use the sizes for timing, and not those for tests")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(numpy_programs.NAMES)):
        parser.error(f"there is no program {unknown[0]}; choose from {', '.join(numpy_programs.NAMES)}")
    runnable = numpy_programs.TRACEABLE if options.mode == "jit" else numpy_programs.NAMES
    failed = []
    for name in options.names or runnable:
        try:
            print(compared(name, options.mode, "FULL" if options.full else "TINY"), flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
