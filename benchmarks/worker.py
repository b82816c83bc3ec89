"""One contender, alone in its process or its MPI job. It reads a command on each line, and answers on one."""

import json
import sys
import time
from typing import Any

import cases
import numpy as np

SAMPLES = 4096


def main(contender: str) -> None:
    group: Any = None
    if contender.endswith("ranks"):
        from nkern import comm

        group = comm.world()
    call: Any = None
    while True:
        line = sys.stdin.readline() if group is None or group.rank == 0 else ""
        if group is not None:
            line = group.all_gather(np.frombuffer(line.encode(), np.uint8)).tobytes().decode()
        command = json.loads(line or "null")
        if command is None:
            return
        if isinstance(command, list):
            call = getattr(cases, command[0])(contender, *command[1:])
            flat = np.asarray(call()).ravel()
            answer: Any = flat[np.linspace(0, flat.size - 1, min(SAMPLES, flat.size)).astype(int)].tolist()
            del flat
        else:
            if group is not None:
                group.barrier()
            start = time.perf_counter()
            for _ in range(command):
                call()
            if group is not None:
                group.barrier()
            answer = (time.perf_counter() - start) / command
        if group is None or group.rank == 0:
            print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
