"""Runs the threads of many blocks in lockstep, parting them at branches and holding them at barriers."""

import dataclasses
import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from .copies import Copies
from .counts import Counts, record
from .decoding import decode
from .errors import DivergenceError, PtxError
from .memory import RANK_SPACING, SPACING, WINDOWS, LocalArray
from .ordering import Clocks
from .parsing import SPECIAL, Module, constant
from .shared import RemoteArray, SharedArray

# Enough threads to hide Python's overhead, and few enough for their registers to stay in the cache.
_BATCH = 16384
# The limits of sm_90.
_LARGEST_GRID, _LARGEST_BLOCK, _LARGEST_CLUSTER = ((1 << 31) - 1, 65535, 65535), (1024, 1024, 64), 8
_MOST_SHARED = 227 * 1024


class Checks(NamedTuple):
    """The checks that not every correct kernel passes."""

    # For races there, and for reads of what was never written.
    shared_memory: bool = True
    # For one store that puts different values in one place of global memory. Threads that report a bad index do that.
    global_stores: bool = False


_USUAL = Checks()


class Launch(NamedTuple):
    """What all the batches of a launch have in common."""

    module: Module
    memory: object
    arguments: dict
    grid: tuple
    block: tuple
    shared: int
    checks: Checks
    counts: Counts


def _shape(extents):
    extents = extents if isinstance(extents, tuple | list) else [extents]
    if not 1 <= len(extents) <= 3:
        raise PtxError(f"a grid or a block has one to three dimensions, and {extents} has {len(extents)}")
    return (*map(int, extents), 1, 1)[:3]


def _static_shared_bytes(module):
    return sum(variable.size for variable in module.arrays.values() if variable.space == "shared")


def _check_launch(module, grid, block, shared):
    if not all(0 < extent <= most for extent, most in zip(grid + block, _LARGEST_GRID + _LARGEST_BLOCK, strict=True)):
        raise PtxError(f"cannot launch {grid} blocks of {block} threads")
    if math.prod(block) > module.most_threads:
        raise PtxError(f"cannot launch blocks of {block} threads: the limit is {module.most_threads}")
    if module.required_threads not in (None, block):
        raise PtxError(f"cannot launch blocks of {block} threads: the kernel needs {module.required_threads}")
    if module.needs_clusters and module.cluster_size is None:
        raise PtxError("the kernel needs clusters, and has no .reqnctapercluster to give their size")
    cluster = module.cluster_size or 1
    if cluster > _LARGEST_CLUSTER or grid[0] % cluster:
        raise PtxError(f"cannot launch {grid} blocks in clusters of {cluster}")
    shared += _static_shared_bytes(module)
    if shared > _MOST_SHARED:
        raise PtxError(f"cannot launch blocks with {shared} bytes of shared memory: the limit is {_MOST_SHARED}")


class Kernel:
    def __init__(self, text, checks=_USUAL):
        self._module, self._checks = Module(text), checks
        self._code, lasting = decode(self._module.code)
        self._unwritten = {register: constant(-1, register.dtype) for register in lasting}
        self._special = lasting.intersection(SPECIAL.values()) | {SPECIAL["%laneid"]}
        self.parameter_sizes = [variable.size for variable in self._module.parameters]
        self.parameter_count = len(self.parameter_sizes)
        self.static_shared_bytes = _static_shared_bytes(self._module)

    def launch(self, memory, blocks, threads, parameters, budget=2_000_000, shared=0, sample=None):
        """Run the kernel, with so many bytes of dynamic `shared` memory, and return its `Counts`.

        `blocks` and `threads` are each a number, or a tuple of up to three: x, y and z.
        A loop counts as endless once the blocks that run together have had `budget` instructions.
        With a `sample`, only the clusters of those numbers run. Without clusters, each block is one.
        """
        module, grid, block = self._module, _shape(blocks), _shape(threads)
        _check_launch(module, grid, block, shared)
        if len(parameters) != self.parameter_count:
            raise PtxError(f"the kernel takes {self.parameter_count} parameters, and was given {len(parameters)}")
        arguments = {
            variable: np.frombuffer(int(value).to_bytes(variable.size, "little", signed=int(value) < 0), np.uint8)
            for variable, value in zip(module.parameters, parameters, strict=True)
        }
        launch = Launch(module, memory, arguments, grid, block, shared, self._checks, Counts())
        blocks, cluster = math.prod(grid), module.cluster_size or 1
        together = _BATCH // (math.prod(block) * cluster) * cluster
        visits = Counter()
        firsts = range(0, blocks, together)
        if sample is not None:
            firsts, together = [number * cluster for number in sample], cluster
        with np.errstate(all="ignore"):
            for first in firsts:
                batch = Batch(launch, first, min(together, blocks - first))
                special = {register: batch.special(register.name) for register in self._special}
                _run(self._code, Group(batch, batch.ids, None, self._unwritten | special), budget, visits)
        for basic_block, visitors in visits.items():
            for opcode, count in basic_block.opcodes.items():
                launch.counts.opcodes[opcode] += count * visitors
        record(launch.counts)
        return launch.counts


class Batch:
    """Consecutive blocks that run together, and their memory. A thread's id is its position among them all."""

    def __init__(self, launch, first, blocks):
        self._launch, self._module, self._first = launch, launch.module, first
        self.arguments, self.checks, self.counts = launch.arguments, launch.checks, launch.counts
        threads = math.prod(launch.block)
        self.blocks, self.threads, self.cluster_size = blocks, threads, launch.module.cluster_size or 1
        self.size = blocks * threads
        self.ids, within = np.arange(self.size), np.arange(threads)
        self.block_of, self.thread_of = np.arange(blocks).repeat(threads), np.tile(within, blocks)
        self.warp_of = self.block_of << 5 | self.thread_of >> 5
        # The last warp of a block may be short of lanes.
        self.lanes_of = np.tile(((1 << np.minimum(threads - (within & ~31), 32)) - 1).astype(np.uint32), blocks)
        self._alive, self._arrays = np.full(blocks, threads), {}

    # Most kernels need none of these three.
    @functools.cached_property
    def clocks(self):
        return Clocks(self)

    @functools.cached_property
    def copies(self):
        return Copies(self.size)

    @functools.cached_property
    def alive_in_warp(self):
        return np.bincount(self.warp_of)

    def special(self, name):
        """The value of a special register: one for each thread, or one for all."""
        name, _, axis = name.removeprefix("%").partition(".")
        value = self._vector(name, "xyz".index(axis)) if axis else self._scalar(name)
        return np.array(value, np.uint32, ndmin=1)

    def _vector(self, name, axis):
        grid, block, cluster = self._launch.grid, self._launch.block, (self.cluster_size, 1, 1)
        clusters = (grid[0] // self.cluster_size, *grid[1:])
        shapes = {"ntid": block, "nctaid": grid, "nclusterid": clusters, "cluster_nctaid": cluster}
        if name in shapes:
            return shapes[name][axis]
        if name == "tid":
            return _coordinate(self.thread_of, block, axis)
        blocks = self._first + self.block_of
        if name == "clusterid":
            return _coordinate(blocks // self.cluster_size, clusters, axis)
        return _coordinate(blocks, grid if name == "ctaid" else cluster, axis)

    def _scalar(self, name):
        if name == "laneid":
            return self.thread_of & 31
        if name == "cluster_ctarank":
            return self.block_of % self.cluster_size
        if name == "cluster_nctarank":
            return self.cluster_size
        if name == "dynamic_smem_size":
            return self._launch.shared
        own = np.uint32(1) << (self.thread_of & 31).astype(np.uint32)
        below = own - 1
        masks = {"eq": own, "lt": below, "le": below | own, "gt": ~(below | own), "ge": ~below}
        return masks[name.removeprefix("lanemask_")]

    def find(self, space, address):
        """Return where the addresses of the space start, and the only allocation or array that could hold this one."""
        window, may_be_remote = 0, space in (None, "shared::cluster")
        if space is None:
            space = next((name for name, start in WINDOWS.items() if start >> 60 == address >> 60), "global")
            window = WINDOWS[space]
        if space == "global":
            found = filter(None, [self._launch.memory.below(address), self._module.tables.below(address)])
            return window, max(found, key=lambda allocation: allocation.address, default=None)
        space = space.removesuffix("::cluster")
        rank = (address - window) // RANK_SPACING - 1
        if space == "shared" and may_be_remote and 0 <= rank < self.cluster_size:
            window += (rank + 1) * RANK_SPACING
            array = self._array(space, address - window)
            return window, array and RemoteArray(array, rank)
        return window, self._array(space, address - window)

    def dynamic_address(self):
        """Where the dynamic shared memory is. A swizzle goes by the address, so that must be aligned."""
        if self._module.dynamic is None or self._module.dynamic.align < 1024:
            raise PtxError("a swizzled tile needs dynamic shared memory that is aligned to 1,024 bytes")
        return self._module.dynamic.address

    def _array(self, space, address):
        variable = self._module.arrays.get(address // SPACING * SPACING)
        if variable is None or variable.space != space:
            return None
        if variable not in self._arrays and space == "shared":
            size = self._launch.shared if variable is self._module.dynamic else variable.size
            self._arrays[variable] = SharedArray(dataclasses.replace(variable, size=size), self)
        elif variable not in self._arrays:
            self._arrays[variable] = LocalArray(variable, self.size)
        return self._arrays[variable]

    def _count(self, ids):
        return np.diff(np.searchsorted(ids, np.arange(self.blocks + 1) * self.threads))

    def all_here(self, ids):
        """For each of these threads, whether they include all of its block that have not exited."""
        return np.True_ if ids.size == self.size else (self._count(ids) == self._alive)[self.block_of[ids]]

    def exit(self, ids):
        self._alive -= self._count(ids)
        if self.cluster_size > 1 or self._alive.any():
            self.alive_in_warp -= np.bincount(self.warp_of[ids], minlength=self.alive_in_warp.size)
            self.clocks.exit(ids)

    def blame(self, error, text, ids):
        block, thread = divmod(int(ids[error.culprit]), self.threads)
        return type(error)(f"`{text}` in block {self._first + block}, thread {thread}: {error}")


def _coordinate(index, shape, axis):
    """x varies fastest."""
    if shape[axis] == 1:
        return 0
    if shape[axis] == math.prod(shape) and index[-1] < shape[axis]:
        return index
    return index // math.prod(shape[:axis]) % shape[axis]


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


def _run(code, group, budget, visits):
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
            visits[block] += group.ids.size
            stuck, budget = False, budget - len(block.steps) - 1
            if budget < 0:
                raise PtxError("the loop seems endless")

            taken = block.condition(group) if block.condition else np.False_
            if not taken.any():
                _join(pending, at + 1, group.ids)
            elif block.target is None:
                text = "ret"
                batch.exit(group.ids)
                group.changed.clear()
            elif taken.all():
                _join(pending, block.target, group.ids)
            else:
                _join(pending, block.target, group.ids[taken])
                _join(pending, at + 1, group.ids[~taken])
    except PtxError as error:
        raise batch.blame(error, text, group.ids) from None
