"""One contender, alone in its process or its MPI job. Each rank has a pipe of commands, and rank 0 answers."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import cases
import collective_cases
import eager_cases
import gpu_cases
import numpy as np
import scientific_cases
import step_cases
import training_cases

MODULES = (cases, collective_cases, eager_cases, gpu_cases, scientific_cases, step_cases, training_cases)
SAMPLES = 4096


def main(folder: str) -> None:
    launched = os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
    barrier: Callable[[], None] = lambda: None  # noqa: E731
    if launched:
        from mpi4py import MPI

        barrier = MPI.COMM_WORLD.Barrier
    call: Any = None
    with open(os.path.join(folder, launched or "0")) as pipe:
        contender = json.loads(pipe.readline())
        while (command := json.loads(pipe.readline() or "null")) is not None:
            if isinstance(command, list):
                module = next(x for x in MODULES if hasattr(x, command[0]))
                call = getattr(module, command[0])(contender, *command[1:])
                flat = np.asarray(getattr(call, "result", call())).ravel()
                getattr(call, "finish", int)()
                answer: Any = flat[np.linspace(0, flat.size - 1, min(SAMPLES, flat.size)).astype(int)].tolist()
                del flat
            else:
                barrier()
                start = time.perf_counter()
                for _ in range(command):
                    call()
                getattr(call, "finish", int)()
                barrier()
                answer = (time.perf_counter() - start) / command
            if launched in (None, "0"):
                print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
