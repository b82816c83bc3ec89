"""Checks a group of cases against torch, and then times them. `gpu_check.py` runs all the groups at once."""

import argparse
import faulthandler
import json
import math
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpu_cases import GROUPS, Maker, Work
from runner import machine

import nkern as nk
from nkern.backends.cuda import driver

# The contenders take turns of about so many seconds, and each one's median counts.
ROUNDS, TURN = 5, 0.02
# By so many calls, a plan has become a graph.
WARM_UP = 8


def contenders(work: Work) -> dict[str, Callable[[], Any]]:
    return {"nkern": work.ours, **work.peers}


def relative_error(work: Work) -> float:
    """Return the largest norm of the difference from a peer's result, as a share of the norm of that."""
    ours = torch.from_numpy(work.ours().numpy().astype(np.float32))
    errors = []
    for name, call in work.peers.items():
        theirs = call().detach()
        if ours.shape != theirs.shape:
            raise ValueError(f"our shape is {tuple(ours.shape)}, and {name} gives {tuple(theirs.shape)}")
        ours = ours.to(theirs.device)
        errors.append(float((ours - theirs).double().norm() / theirs.double().norm()))
    return float(np.max(errors))


def seconds_each(call: Callable[[], Any], repeats: int) -> float:
    """Return the time of a call on the host's clock, so that what Python takes counts if the GPU must wait for it."""
    driver.synchronise_device()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    driver.synchronise_device()
    return (time.perf_counter() - start) / repeats


def race(work: Work) -> dict[str, list[float]]:
    """Return the seconds of each contender's call in each round."""
    calls = contenders(work)
    repeats = {name: max(math.ceil(TURN / seconds_each(call, 3)), 3) for name, call in calls.items()}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            seconds[name].append(seconds_each(call, repeats[name]))
    return seconds


def kernels_of(call: Callable[[], Any]) -> list[dict[str, Any]]:
    """Return the kernels and copies of one call, in order. torch's profiler sees every library's."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds_each(call, 1)
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_bytes())["traceEvents"]
    on_gpu = sorted((x for x in events if x.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")), key=_start)
    return [
        {
            "name": x["name"][:100],
            "start": (_start(x) - _start(on_gpu[0])) / 1e6,
            "seconds": x["dur"] / 1e6,
            **{fact: x["args"].get(fact) for fact in ("grid", "block", "registers per thread")},
        }
        for x in on_gpu
    ]


def _start(event: dict[str, Any]) -> float:
    return float(event["ts"])


def timed(name: str, work: Work, error: float) -> dict[str, Any]:
    """Return a line of timings.jsonl."""
    seconds = race(work)
    medians = {contender: statistics.median(rounds) for contender, rounds in seconds.items()}
    ours, best = medians["nkern"], min(work.peers, key=medians.__getitem__)
    summary = f"{name:52} {ours * 1e6:8.1f} us, {medians[best] / ours:.2f} times as fast as {best}"
    if work.moved:
        summary += f", {work.moved / ours / 1e12:.2f} TB/s"
    if work.operations:
        summary += f", {work.operations / ours / 1e12:.0f} TFLOP/s"
    if not error <= work.tolerance:
        summary += f", WRONG by {error:.1e}"
    facts = {"bytes": work.moved, "operations": work.operations, "error": error if math.isfinite(error) else None}
    return {"case": name, "seconds": seconds, **facts, "summary": summary}


def prepared(group: str, is_tiny: bool) -> dict[str, tuple[Work, float]]:
    """Return each case that runs, with its error, compiled and warm."""
    make, found = Maker(is_tiny), {}
    for function, dtype, sizes in GROUPS[group]:
        name = f"{'tiny ' if is_tiny else ''}{function.__name__} {dtype} {'x'.join(map(str, sizes))}"
        try:
            start = time.monotonic()
            work = function(make, dtype, *sizes)
            error = relative_error(work)
            for call in contenders(work).values():
                seconds_each(call, WARM_UP)
        except Exception:
            print(f"{name} failed:")
            traceback.print_exc()
        else:
            took = time.monotonic() - start
            print(f"{name}: took {took:.0f} s, differs from torch by {error:.1e}, and may by {work.tolerance:.0e}")
            found[name] = work, error
    return found


def append(path: Path, line: dict[str, Any]) -> None:
    with path.open("a") as file:
        print(json.dumps(line), file=file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("folder", type=Path, help="where timings.jsonl and kernels.jsonl get a line for each case")
    parser.add_argument("--within", type=float, default=3600, help="the seconds that compiling and checking may take")
    parser.add_argument("--tiny", action="store_true", help="use tiny sizes, and torch on the CPU")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    # The cases share their lambdas, which torch would stop compiling after 8 shapes.
    torch._dynamo.config.recompile_limit = 64
    with nk.scope(nk.Placement("cuda")):
        with machine(options.folder, is_alone=False):
            # A group that hung here would keep all the others from being timed.
            faulthandler.dump_traceback_later(options.within, exit=True)
            cases = prepared(options.group, options.tiny)
            faulthandler.cancel_dump_traceback_later()
        with machine(options.folder, is_alone=True):
            for name, (work, error) in cases.items():
                append(options.folder / "timings.jsonl", timed(name, work, error))
            # Once the profiler has started, every launch is slower.
            for name, (work, _) in () if options.tiny else cases.items():
                kernels = {contender: kernels_of(call) for contender, call in contenders(work).items()}
                append(options.folder / "kernels.jsonl", {"case": name, "kernels": kernels})
    agreeing = sum(error <= work.tolerance for work, error in cases.values())
    print(f"{agreeing} of {len(GROUPS[options.group])} agree with torch")
    return int(agreeing < len(GROUPS[options.group]))


if __name__ == "__main__":
    sys.exit(main())
