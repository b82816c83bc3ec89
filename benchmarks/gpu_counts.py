"""Counts what some plans ask of an H100, beside the floor. It needs a CUDA extra, and no GPU.

python benchmarks/gpu_counts.py            # the table of docs/cuda.md, which explains its columns
python benchmarks/gpu_counts.py Softmax    # only the plans whose names have this, each with its commands
"""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
import gpu_idle
import ptx
from formatting import duration, table
from gpu_plans import CALLS, Call

import nkern as nk
from nkern.backends.cuda import loader
from nkern.backends.cuda.code import Clear, Launch, Target, is_number
from nkern.backends.cuda.commands import Command, commands, fitted, rewritten
from nkern.backends.cuda.generator.bodies import Body, Role, Schedule
from nkern.backends.passes import pass_needs, passes, steady, varying
from nkern.infer import dtypes
from nkern.infer.ir.steps import Kernel, RowStep
from nkern.infer.ir.views import BufferKind, View
from nkern.infer.passes.plan import Plan

H100 = (9, 0)
# An H100's threads can start about this many instructions in the time that its memory moves a byte.
INSTRUCTIONS_PER_BYTE = 10
# The blocks of a launch that the interpreter runs.
_SAMPLE = 21
_GOLDEN = (math.sqrt(5) - 1) / 2


def distinct_bytes(view: View) -> int:
    extents = (extent for extent, stride in zip(view.shape, view.strides, strict=True) if stride)
    return 0 if is_number(view) else math.prod(extents) * view.dtype.itemsize


def floor_bytes(plan: Plan) -> int:
    """Return the bytes of the inputs that a plan reads, and of the inputs and outputs that it writes, each once."""
    moved: dict[tuple[object, bool], int] = {}
    for step in plan.kernels:
        for is_written, views in enumerate((step.operands, step.results)):
            for view in views:
                kind = view.buffer.kind
                if kind is BufferKind.INPUT or (is_written and kind is BufferKind.OUTPUT):
                    key = view.buffer, bool(is_written)
                    moved[key] = min(moved.get(key, 0) + distinct_bytes(view), view.buffer.nbytes)
    return sum(moved.values())


def moved_bytes(step: Kernel, target: Target) -> int:
    """Return the bytes that a step's commands read and write. A command's second use of an element is from a cache."""
    total = 0
    for part in (part for member in step.members for part in rewritten(member, target)):
        if isinstance(part, RowStep):
            total += _row_bytes(part, *fitted(part, target))
        else:
            total += sum(map(distinct_bytes, set(_views_of(part))))
    return total


def _views_of(command: Command) -> Sequence[View]:
    if isinstance(command, Launch):
        return command.arguments
    # The bytes among a matmul's views are cuBLAS's workspace.
    return [command.view] if isinstance(command, Clear) else [x for x in command.views if x.dtype != dtypes.uint8]


def _row_bytes(kernel: RowStep, body: Body, launch: Launch) -> int:
    """A row that does not stay in registers counts once for each pass, and a table for what is gathered."""
    arrays = body.in_order(Role.ARRAY, Role.TABLE, Role.RESULT)
    total = 0
    for (at, operand), view in zip(arrays, launch.arguments, strict=False):
        if operand.role is Role.TABLE:
            total += min(kernel.views[0].size * view.dtype.itemsize, distinct_bytes(view))
        else:
            total += distinct_bytes(view) * (1 if operand.role is Role.RESULT else _readings(body, at))
    return total


def _readings(body: Body, operand: int) -> int:
    reduced = body.axes - (2 if body.schedule is Schedule.COLUMNS else 1)
    if body.is_resident or operand not in body.along(reduced):
        return 1
    fixed = steady(body.program, varying(body.program, body.along(reduced)))
    needed = [pass_needs(body.program, lines, fixed) for lines in passes(body.program)]
    return sum(
        any(body.program[line].operand == operand for line in lines) for lines in needed[body.has_running_maximum :]
    )


def instructions(launch: Launch) -> float:
    """Return those that all of a launch's threads run, from some of its blocks on the interpreter, on zeros.

    Moves and the loads of parameters are left out, since the assembler makes them operands of other instructions.
    """
    memory = ptx.Memory()
    words = list(_words(launch, memory))
    if launch.code.is_tabled:
        address = memory.allocate(8 * len(words))
        memory.bytes(address, 8 * len(words)).view("int64")[:] = words
        words = [address]
    clusters = launch.blocks // launch.code.cluster
    # Under a causal mask a block's work goes in cycles, with which steps of the golden ratio never fall in.
    sample = sorted({int(at * _GOLDEN % 1 * clusters) for at in range(_SAMPLE)})
    kernel = ptx.Kernel(loader.compiled(launch.code, H100).ptx, ptx.Checks(shared_memory=False))
    counts = kernel.launch(memory, launch.blocks, launch.code.threads, words, shared=launch.shared_bytes, sample=sample)
    return float(counts.instructions - counts.of("mov") - counts.of("ld.param")) * clusters / len(sample)


def _words(launch: Launch, memory: ptx.Memory) -> Iterator[int]:
    for view in launch.arguments:
        if is_number(view):
            data = view.buffer.data
            yield 0 if data is None else int.from_bytes(data.tobytes(), "little", signed=True)
            continue
        low, high = view.bounds
        address = memory.allocate(high)
        memory.bytes(address + low, high - low).fill(0)
        yield from (address + view.offset, *view.shape, *view.strides)


def _size(nbytes: float) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if nbytes >= pair[0])
    return f"{nbytes / unit:.3g} {name}"


HEADER = ["Plan", "Moved", "Floor", "Commands", "Launches", "Waits", "Instructions", "Budget", "Python"]


def counted(name: str, call: Call, target: Target) -> list[str]:
    """Return a plan's line of the table."""
    plan = call.plan
    floor = floor_bytes(plan)
    queued = [command for step in plan.kernels for command in commands(step, target)]
    calls = gpu_idle.counted(call.run)
    line = [name, _size(sum(moved_bytes(step, target) for step in plan.kernels)), _size(floor), str(len(queued))]
    line += str(calls.launches + calls.graph_launches), str(calls.waits)
    if call.elements:
        launches = [command for command in queued if isinstance(command, Launch)]
        line.append(f"{sum(map(instructions, launches)) / call.elements:.1f}")
        is_bound_by_memory = not any(step.kind.startswith("attention") for step in plan.kernels)
        line.append(f"{INSTRUCTIONS_PER_BYTE * floor / call.elements:.0f}" if is_bound_by_memory else "")
    else:
        line += "", ""
    return [*line, duration(gpu_idle.seconds(call.run))]


def listed(plan: Plan, target: Target) -> str:
    """Return a table of a plan's steps."""
    lines = []
    for step in plan.kernels:
        names = [x.code.name if isinstance(x, Launch) else type(x).__name__ for x in commands(step, target)]
        lines.append([", ".join(step.ops)[:60], ", ".join(names), _size(max(moved_bytes(step, target), 1))])
    return table(["Step", "Commands", "Moved"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", default="", help="count only the plans whose names have this")
    text = parser.parse_args().text
    names = [name for name in CALLS if text in name]
    if not names:
        parser.error(f"no plan's name has {text!r}. The names are:\n" + "\n".join(CALLS))
    gpu_idle.start(compiles=True)
    target = loader.target(H100)
    lines = []
    with nk.scope(nk.Placement("cuda")):
        for name in names:
            call = CALLS[name]()
            lines.append(counted(name, call, target))
            if text:
                print(f"{name}\n\n{listed(call.plan, target)}\n")
    print(table(HEADER, lines))


if __name__ == "__main__":
    main()
