"""Runs consecutive compiled kernels in one call, with no Python between them."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from nkern.arrays import memory
from nkern.backends.buffer_map import Location
from nkern.backends.cpu import (
    attention,
    attention_gradient,
    fourier_fitting,
    matmul,
    row_fitting,
    runner,
    scan,
    scatter,
    sweep,
)
from nkern.backends.cpu.argument_table import NULL_SLOT, SCRATCH_SLOT, ZERO_SLOT, ArgumentTable
from nkern.backends.cpu.launch import Launch
from nkern.backends.cpu.loader import Code, load
from nkern.backends.cpu.target import Target, host_target
from nkern.backends.cpu.thread_pool import thread_pool
from nkern.backends.interface import Action, BoundStep, Frame, Settings
from nkern.infer.dtypes import Array
from nkern.infer.ir import steps
from nkern.infer.ir.launch_cost import BLOCKS, Estimate
from nkern.infer.ir.routines import SpecialRoutine
from nkern.infer.ir.steps import Kernel, ParallelStep
from nkern.infer.ir.sweeps import SweepStep
from nkern.infer.ir.views import Buffer, BufferKind, View, aligned

Record = list[int]
# For each kernel that shares a step, its launches in order.
Members = Sequence[Sequence[Launch]]

_TILES = runner.HEADER.index("tiles")
_GRAIN = runner.HEADER.index("grain")


def _routine_launches(kernel: steps.RoutineStep, target: Target, threads: int) -> list[Launch]:
    fitter = scan if kernel.call.routine == SpecialRoutine.SCAN else fourier_fitting
    launches: list[Launch] = fitter.launches(kernel, target, threads)
    return launches


# Each chooses the code for a kind of kernel, cuts it into tiles, and lays out its scratch memory.
_FITTERS: dict[type[Kernel], Callable[..., list[Launch]]] = {
    steps.RowStep: row_fitting.launches,
    steps.MatmulStep: matmul.launches,
    steps.AttentionStep: attention.launches,
    steps.AttentionGradientStep: attention_gradient.launches,
    steps.ScatterStep: scatter.launches,
    steps.RoutineStep: _routine_launches,
    SweepStep: sweep.launches,
}


def prepare(kernel: Kernel, target: Target, threads: int) -> list[Launch]:
    """Return the launches that carry out a kernel, in order."""
    return _FITTERS[type(kernel)](kernel, target, threads)


class KernelBatch(BoundStep):
    """Consecutive kernels as the runner's records. Their code and records stay valid while this object lives.

    Attributes:
        scratch: the bytes that it needs: each thread's own, and then those that the threads share.
        table: the slots of its plan's arguments.
        pool: the threads that it uses.
        address: where its records are.
    """

    def __init__(self, kernels: Sequence[Kernel], table: ArgumentTable, settings: Settings) -> None:
        self.table = table
        self._threads = settings.threads
        self._target = host_target()
        self._code: set[Code] = set()
        self._kept: list[Array] = []

        prepared = [self._prepared(kernel) for kernel in kernels]
        launches = [launch for members in prepared for member in members for launch in member]
        self._tables = [launch.tables for launch in launches if launch.tables]
        self._pitch = aligned(max(launch.scratch for launch in launches))
        self.scratch = self._pitch * self._threads

        # Where each kernel's records begin and end, and how many it has.
        self._extents: list[tuple[int, int, int]] = []
        records: list[Record] = []
        words: list[int] = []
        for kernel, members in zip(kernels, prepared, strict=True):
            with settings.compiling(kernel, ""):
                own = self._records(kernel, members)
            start = len(words)
            words += itertools.chain(*own)
            records += own
            self._extents.append((start, len(words), len(own)))

        is_shared_out = any(record[_TILES] > record[_GRAIN] for record in records)
        with settings.compiling(kernels[0], "the runner"):
            self.pool = thread_pool(self._threads if is_shared_out else 1)
        self.address = self._keep(len(records), words)
        self._start = self.pool.starter(self.address)

    def run(self, frame: Frame) -> None:
        self._start(frame.host_table)

    def parts(self) -> list[Action]:
        words = self._kept[0][2:].tolist()
        addresses = [self._keep(count, words[start:stop]) for start, stop, count in self._extents]
        return [functools.partial(_run_part, self.pool.starter(address)) for address in addresses]

    def _keep(self, count: int, words: Sequence[int]) -> int:
        """Lay out so many records as the runner takes them, and return their address."""
        array = np.array([count, self._pitch, *words], np.int64)
        self._kept.append(array)
        return memory.address(array)

    def _prepared(self, kernel: Kernel) -> Members:
        blocks = kernel.estimate.blocks if isinstance(kernel, ParallelStep) else [self._threads]
        pairs = zip(kernel.members, blocks, strict=True)
        return [prepare(member, self._target, min(count, self._threads)) for member, count in pairs]

    def _records(self, kernel: Kernel, members: Members) -> list[Record]:
        """The members' first launches run together, then their second ones, and so on."""
        locate = functools.partial(self._locate, self._shared_scratch(members))
        records = []
        for phase in range(max(map(len, members))):
            launches = {index: member[phase] for index, member in enumerate(members) if phase < len(member)}
            own = [self._record(launch, locate) for launch in launches.values()]
            if isinstance(kernel, ParallelStep):
                own = [runner.shared_record(own, _tiles(launches, kernel.estimate, self._threads))]
            records += own
        return records

    def _shared_scratch(self, members: Members) -> dict[Buffer, int]:
        """Return the offset of each buffer that lasts for one step, having made room for them."""
        offsets = {}
        end = self._pitch * self._threads
        for launch in itertools.chain(*members):
            for view in launch.views:
                if view.buffer.kind is BufferKind.SCRATCH and view.buffer not in offsets:
                    offsets[view.buffer] = end
                    end += aligned(view.buffer.nbytes)
        self.scratch = max(self.scratch, end)
        return offsets

    def _locate(self, scratch: dict[Buffer, int], view: View) -> Location:
        if view.buffer.kind is BufferKind.SCRATCH:
            return NULL_SLOT, SCRATCH_SLOT, scratch[view.buffer] + view.offset
        if view.buffer.kind is BufferKind.COUNTER:
            return NULL_SLOT, ZERO_SLOT, view.offset
        return self.table.locate(view)

    def _record(self, launch: Launch, locate: Callable[[View], Location]) -> Record:
        codes = [load(description, self._target) for description in launch.descriptions]
        self._code.update(codes)
        return launch.record([code.address for code in codes], locate)


def _run_part(start: Callable[[bytes], None], frame: Frame) -> None:
    start(frame.host_table)


def _tiles(launches: dict[int, Launch], estimate: Estimate, threads: int) -> list[list[tuple[int, int, int]]]:
    """Cut each kernel into its blocks, and deal those, in order, into tiles of about equal time."""
    count = 2 * BLOCKS * threads if min(threads, estimate.threads) > 1 else 1
    tiles: list[list[tuple[int, int, int]]] = [[] for _ in range(count)]
    total = sum(estimate.times[index] for index in launches) or 1
    spent = 0.0
    for record, (index, launch) in enumerate(launches.items()):
        blocks = min(estimate.blocks[index], launch.tiles)
        bounds = [launch.tiles * block // blocks for block in range(blocks + 1)]
        for first, last in itertools.pairwise(bounds):
            tile = min(int(spent / total * count), count - 1)
            tiles[tile].append((record, first, last))
            spent += estimate.times[index] / blocks
    return [tile for tile in tiles if tile]
