"""Runs the threads of many blocks in lockstep, parting them at branches and holding them at barriers."""

import dataclasses
from typing import NamedTuple

import numpy as np

from .decoding import decode
from .errors import DivergenceError, PtxError
from .memory import SPACING, WINDOWS, LocalArray, SharedArray
from .parsing import SPECIAL, Module, constant

# Enough threads to hide Python's overhead, and few enough for their registers to stay in the cache.
_BATCH = 16384


class Checks(NamedTuple):
    """The checks that not every correct kernel passes."""

    # For races there, and for reads of what was never written.
    shared_memory: bool = True
    # For one store that puts different values in one place of global memory. Threads that report a bad index do that.
    global_stores: bool = False


_USUAL = Checks()


class Kernel:
    def __init__(self, text, checks=_USUAL):
        self._module, self._checks = Module(text), checks
        self._code, lasting = decode(self._module.code)
        self._unwritten = {register: constant(-1, register.dtype) for register in lasting}
        self.parameter_sizes = [variable.size for variable in self._module.parameters]
        self.parameter_count = len(self.parameter_sizes)

    def launch(self, memory, blocks, threads, parameters, budget=2_000_000, shared=0):
        """Run the kernel, with so many bytes of dynamic `shared` memory.

        A loop counts as endless once the blocks that run together have had `budget` instructions.
        """
        module, blocks, threads = self._module, int(blocks), int(threads)
        if not 0 < blocks < 1 << 31 or not 0 < threads <= module.most_threads:
            raise PtxError(f"cannot launch {blocks} blocks of {threads} threads: the limit is {module.most_threads}")
        if module.required_threads not in (None, threads):
            raise PtxError(f"cannot launch blocks of {threads} threads: the kernel needs {module.required_threads}")
        if len(parameters) != self.parameter_count:
            raise PtxError(f"the kernel takes {self.parameter_count} parameters, and was given {len(parameters)}")
        arguments = {
            variable: np.frombuffer(int(value).to_bytes(variable.size, "little", signed=int(value) < 0), np.uint8)
            for variable, value in zip(module.parameters, parameters, strict=True)
        }
        with np.errstate(all="ignore"):
            for first in range(0, blocks, _BATCH // threads):
                count = min(_BATCH // threads, blocks - first)
                batch = Batch(module, memory, arguments, first, count, threads, shared, self._checks)
                _run(self._code, Group(batch, batch.ids, None, self._unwritten | batch.special(blocks)), budget)


class Batch:
    """Consecutive blocks that run together, and their memory. A thread's id is its position among them all."""

    def __init__(self, module, memory, arguments, first, blocks, threads, shared, checks):
        self._module, self._memory, self.arguments = module, memory, arguments
        self._shared, self.checks = shared, checks
        self._first, self._blocks, self._threads = first, blocks, threads
        self.size = blocks * threads
        self.ids, within = np.arange(self.size), np.arange(threads)
        self.block_of, self.thread_of = np.arange(blocks).repeat(threads), np.tile(within, blocks)
        self.warp_of = self.block_of << 5 | self.thread_of >> 5
        # The last warp of a block may be short of lanes.
        self.lanes_of = np.tile(((1 << np.minimum(threads - (within & ~31), 32)) - 1).astype(np.uint32), blocks)
        self._alive, self._arrays = np.full(blocks, threads), {}

    def special(self, grid):
        values = {"%tid.x": self.thread_of, "%laneid": self.thread_of & 31, "%ctaid.x": self._first + self.block_of}
        values |= {"%ntid.x": [self._threads], "%nctaid.x": [grid]}
        return {SPECIAL[name]: np.array(value, np.uint32) for name, value in values.items()}

    def find(self, space, address):
        """Return where the addresses of the space start, and the only allocation or array that could hold this one."""
        window = 0
        if space is None:
            space = next((name for name, start in WINDOWS.items() if start >> 60 == address >> 60), "global")
            window = WINDOWS[space]
        if space == "global":
            found = filter(None, [self._memory.below(address), self._module.tables.below(address)])
            return window, max(found, key=lambda allocation: allocation.address, default=None)
        variable = self._module.arrays.get((address - window) // SPACING * SPACING)
        if variable is None or variable.space != space:
            return window, None
        if variable not in self._arrays and space == "shared":
            sized = variable if variable.size else dataclasses.replace(variable, size=self._shared)
            is_checked = self.checks.shared_memory
            self._arrays[variable] = SharedArray(sized, self._blocks, self.block_of, self.thread_of, is_checked)
        elif variable not in self._arrays:
            self._arrays[variable] = LocalArray(variable, self.size)
        return window, self._arrays[variable]

    def _count(self, ids):
        return np.diff(np.searchsorted(ids, np.arange(self._blocks + 1) * self._threads))

    def all_here(self, ids):
        """For each of these threads, whether they include all of its block that have not exited."""
        return np.True_ if ids.size == self.size else (self._count(ids) == self._alive)[self.block_of[ids]]

    def barrier(self, ids):
        blocks = self._count(ids) > 0
        for variable, array in self._arrays.items():
            if variable.space == "shared":
                array.barrier(blocks)

    def exit(self, ids):
        self._alive -= self._count(ids)

    def blame(self, error, text, ids):
        block, thread = divmod(int(ids[error.culprit]), self._threads)
        return type(error)(f"`{text}` in block {self._first + block}, thread {thread}: {error}")


class Group(dict):
    """The registers of threads that are at the same instruction, fetched from the whole batch's when first read."""

    __slots__ = ("batch", "changed", "ids", "parent")

    def __init__(self, batch, ids, parent, values=()):
        super().__init__(values)
        self.batch, self.ids, self.parent, self.changed = batch, ids, parent, set()

    def __missing__(self, register):
        value = self.parent[register]
        self[register] = value = value if value.size == 1 else value.take(self.ids)
        return value

    def switch(self, ids):
        """Write back what changed, and return the group of these other threads."""
        if ids is self.ids:
            return self
        whole = self if self.parent is None else self.parent
        for register in () if whole is self else self.changed:
            # A copy, because several registers may share one array.
            merged = np.empty(self.batch.size, self[register].dtype)
            merged[:] = whole[register].view(merged.dtype)
            merged[self.ids] = self[register]
            whole[register] = merged
        return whole if ids.size == self.batch.size else Group(self.batch, ids, whole)


def _join(queue, at, ids):
    queue[at] = np.sort(np.concatenate([queue[at], ids]), kind="stable") if at in queue else ids


def _run(code, group, budget):
    """Take the earliest basic block that has threads. That tends to reunite them, but only waiting guarantees it."""
    batch = group.batch
    pending, waiting, stuck, text = {0: group.ids}, {}, False, "entry"
    try:
        while pending or waiting:
            if not pending:
                if stuck:
                    text, group = code[min(waiting)].steps[0][1], group.switch(waiting[min(waiting)])
                    raise DivergenceError("it waits for threads that never come")
                # An exit may have completed a barrier.
                pending, waiting, stuck = waiting, {}, True
            at = min(pending)
            if at in waiting:
                _join(pending, at, waiting.pop(at))
            block, group = code[at], group.switch(pending.pop(at))
            if block.ready:
                text = block.steps[0][1]
                if not (ready := block.ready(group)).all():
                    waiting[at] = group.ids[~ready]
                    if not ready.any():
                        continue
                    group = group.switch(group.ids[ready])

            for step, text, dead in block.steps:  # noqa: B007 (the handler reads it)
                step(group)
                for register in dead:
                    del group[register]
            group.changed |= block.outputs
            stuck, budget = False, budget - len(block.steps) - 1
            if budget < 0:
                raise PtxError("the loop seems endless")

            taken = block.condition(group) if block.condition else np.False_
            if not taken.any():
                _join(pending, at + 1, group.ids)
            elif block.target is None:
                batch.exit(group.ids)
                group.changed.clear()
            elif taken.all():
                _join(pending, block.target, group.ids)
            else:
                _join(pending, block.target, group.ids[taken])
                _join(pending, at + 1, group.ids[~taken])
    except PtxError as error:
        raise batch.blame(error, text, group.ids) from None
