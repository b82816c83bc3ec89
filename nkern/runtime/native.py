"""Runs a stretch of compiled kernels in one call, with no Python between them."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu import runner
from nkern.backends.cpu.launch import prepare
from nkern.backends.cpu.launches import Launch
from nkern.backends.cpu.loader import Code, load
from nkern.backends.cpu.target import host_target
from nkern.backends.cutting import SCRATCH
from nkern.infer.dtypes import Array
from nkern.infer.ir.views import Buffer, View
from nkern.infer.passes.buffers import aligned
from nkern.infer.passes.cost import BLOCKS
from nkern.infer.passes.steps import Estimate, Kernel, Parallel
from nkern.runtime.slots import NULL_SLOT, SCRATCH_SLOT, ZERO_SLOT
from nkern.runtime.threads import team
from nkern.runtime.timing import compiling


class Stretch:
    """Consecutive kernels as the runner's records. `place` gives a view's slots and offset.

    Attributes:
        scratch: the bytes that it needs for all its threads.
        team, address: the threads that it uses, and where its records are.
        run: runs the kernels on one call's slots, for as long as this object lives.
    """

    def __init__(self, kernels: Sequence[Kernel], place: Callable[[View], tuple[int, int, int]], threads: int) -> None:
        self._place, self._target, self._code = place, host_target(), set[Code]()
        prepared = [self._prepared(kernel, threads) for kernel in kernels]
        pitch = aligned(max(launch.scratch for members in prepared for launches in members for launch in launches))
        # Each thread's scratch memory comes first, and then what they share.
        self.scratch = pitch * threads
        records: list[list[int]] = []
        self._ends: list[int] = []
        for kernel, members in zip(kernels, prepared, strict=True):
            shared = {v.buffer: None for x in members for launch in x for v in launch.views if v.buffer.kind == SCRATCH}
            *starts, end = itertools.accumulate((aligned(x.nbytes) for x in shared), initial=pitch * threads)
            homes = dict(zip(shared, starts, strict=True))
            self.scratch = max(self.scratch, end)
            for phase in range(max(map(len, members))):
                launches = {index: x[phase] for index, x in enumerate(members) if phase < len(x)}
                with compiling(kernel):
                    own = [self._record(launch, homes) for launch in launches.values()]
                if isinstance(kernel, Parallel):
                    own = [runner.shared_record(own, _tiles(launches, kernel.estimate, threads))]
                records += own
            self._ends.append(len(records))
        tiles, grain = map(runner.HEADER.index, ("tiles", "grain"))
        with compiling(kernels[0], "the runner"):
            self.team = team(threads if any(record[tiles] > record[grain] for record in records) else 1)
        self._records = np.array([len(records), pitch, *itertools.chain(*records)], np.int64)
        self.address = memory.address(self._records)
        self.run = self.team.starter(self.address)
        self._pieces: list[Array] = []

    def each(self) -> list[Callable[[bytes], None]]:
        """Return a `run` for each kernel, with the same records and threads, so that a profile can time them."""
        runs, end = [], 2
        for first, last in itertools.pairwise([0, *self._ends]):
            start = end
            for _ in range(first, last):
                end += self._records[end + runner.HEADER.index("length")]
            self._pieces.append(piece := np.concatenate([[last - first], self._records[1:2], self._records[start:end]]))
            runs.append(self.team.starter(memory.address(piece)))
        return runs

    def _prepared(self, kernel: Kernel, threads: int) -> list[list[Launch]]:
        blocks = kernel.estimate.blocks if isinstance(kernel, Parallel) else [threads]
        return [prepare(x, self._target, min(count, threads)) for x, count in zip(kernel.members, blocks, strict=True)]

    def _record(self, launch: Launch, homes: dict[Buffer, int]) -> list[int]:
        def located(view: View) -> tuple[int, int, int]:
            if view.buffer.kind == SCRATCH:
                return NULL_SLOT, SCRATCH_SLOT, homes[view.buffer] + view.offset
            return (NULL_SLOT, ZERO_SLOT, view.offset) if view.buffer.kind == "counter" else self._place(view)

        self._code.update(codes := [load(x, self._target) for x in launch.descriptions])
        return launch.record([code.address for code in codes], located)


def _tiles(launches: dict[int, Launch], estimate: Estimate, threads: int) -> list[list[tuple[int, int, int]]]:
    """Cut each kernel into its blocks, and deal those, in order, into tiles of about equal time."""
    count = 2 * BLOCKS * threads if min(threads, estimate.threads) > 1 else 1
    tiles: list[list[tuple[int, int, int]]] = [[] for _ in range(count)]
    spent, total = 0.0, sum(estimate.times[index] for index in launches) or 1
    for record, (index, launch) in enumerate(launches.items()):
        blocks = min(estimate.blocks[index], launch.tiles)
        for first, last in itertools.pairwise(launch.tiles * block // blocks for block in range(blocks + 1)):
            tiles[min(int(spent / total * count), count - 1)].append((record, first, last))
            spent += estimate.times[index] / blocks
    return [tile for tile in tiles if tile]
