"""Which accesses to shared memory the barriers of a warp, a block or a cluster have put in order."""

import numpy as np

from .errors import DivergenceError, RaceError

# The times of an access that never took place, and of an asynchronous copy that nobody has waited for.
NEVER, IN_FLIGHT = -1, np.iinfo(np.int32).max
_LANES = np.arange(32, dtype=np.uint32)


class Clocks:
    """When the threads of a batch last passed each kind of barrier.

    An access is stamped with a time, which every barrier advances, and with a phase: how often its thread has arrived
    at the cluster's barrier. The two halves of that barrier lie apart, so that a time alone would not do.
    """

    def __init__(self, batch):
        self._block_of, self._thread_of, self._warp_of = batch.block_of, batch.thread_of, batch.warp_of
        self._blocks, self._cluster_size = batch.blocks, batch.cluster_size
        # Whether phases matter. In a cluster of one block, they do from its first arrival.
        self.is_clustered = batch.cluster_size > 1
        self.now = 0
        self._block_synced = np.zeros(batch.size, np.int32)
        # When each thread last fenced its writes for `wgmma`.
        self.fenced = np.zeros(batch.size, np.int32)
        # For each thread and each lane of its warp, when the two last met. Few kernels need it.
        self._warp_synced = None

        self._cluster_of = batch.block_of // batch.cluster_size
        self.arrivals, self._waits, self._acquired = np.zeros((3, batch.size), np.int32)
        self._has_exited = np.zeros(batch.size, bool)
        # Whether a thread of the cluster arrived `.relaxed`, in the last even phase and in the last odd one.
        self._relaxed_phase = np.full((2, batch.blocks), NEVER)
        # For each block, the last phase in which another block used its memory.
        self._visited = np.full(batch.blocks, NEVER)

    def sync_block(self, ids):
        self.now += 1
        self._block_synced[ids] = self.now

    def fence(self, ids):
        self.now += 1
        self.fenced[ids] = self.now

    def sync_warp(self, ids, members):
        if self._warp_synced is None:
            self._warp_synced = np.zeros((self._block_of.size, 32), np.int32)
        self.now += 1
        is_member = members[:, None] >> _LANES & 1
        self._warp_synced[ids] = np.where(is_member, self.now, self._warp_synced[ids])

    def unordered(self, accesses, cells, threads, as_warp=False):
        """The positions at which a thread may overtake what the record holds for its cell.

        With `as_warp`, the thread acts for other lanes too, so that even its own accesses need a barrier.
        """
        is_open = accesses.time[cells] >= self._block_synced[threads]
        if self.is_clustered:
            is_open = self._open_in_cluster(accesses, cells, threads, is_open)
        if not is_open.any():
            return np.empty(0, np.intp)

        positions = np.flatnonzero(is_open)
        cells, threads = cells[positions], threads[positions]
        first, last, time = accesses.first[cells], accesses.last[cells], accesses.time[cells]
        is_open = (first != threads) | (last != threads) | (time == IN_FLIGHT) | as_warp
        if self._warp_synced is not None and is_open.any():
            is_open &= ~self._met_since(first, last, time, threads, as_warp)
        return positions[is_open]

    def _open_in_cluster(self, accesses, cells, threads, is_recent):
        time, block = accesses.time[cells], self._block_of[threads]
        is_foreign = (self._block_of[accesses.first[cells]] != block) | (self._block_of[accesses.last[cells]] != block)
        is_acquired = (accesses.phase[cells] < self._acquired[threads]) & (time != IN_FLIGHT)
        return (time != NEVER) & (is_recent | is_foreign) & ~is_acquired

    def _met_since(self, first, last, time, threads, as_warp):
        """Whether each thread has met the threads from `first` to `last` at a warp's barrier since `time`."""
        warp = self._warp_of[threads]
        in_warp = (self._warp_of[first] == warp) & (self._warp_of[last] == warp)
        met = in_warp & (self._warp_synced[threads, self._thread_of[first] & 31] > time)
        several = np.flatnonzero(in_warp & (first != last))
        if several.size:
            low, high, own = (self._thread_of[each[several], None] & 31 for each in (first, last, threads))
            is_needed = (low <= _LANES) & (high >= _LANES) & ((own != _LANES) | as_warp)
            is_missed = self._warp_synced[threads[several]] <= time[several, None]
            met[several] = ~(is_needed & is_missed).any(axis=1)
        return met

    def arrive(self, ids, releases):
        if (is_early := self.arrivals[ids] > self._waits[ids]).any():
            raise DivergenceError("it arrives a second time without having waited", is_early.argmax())
        self.is_clustered = True
        self.arrivals[ids] += 1
        if not releases:
            phase = self.arrivals[ids]
            self._relaxed_phase[phase % 2, self._cluster_of[ids]] = phase

    def have_arrived(self, ids):
        """For each of these threads, whether the wait at its cluster's barrier is over."""
        arrivals = np.where(self._has_exited, np.iinfo(np.int32).max, self.arrivals)
        completed = arrivals.reshape(self._blocks // self._cluster_size, -1).min(axis=1)
        return completed[self._cluster_of[ids]] > self._waits[ids]

    def wait(self, ids):
        self._waits[ids] += 1
        phase = self._waits[ids]
        is_released = self._relaxed_phase[phase % 2, self._cluster_of[ids]] != phase
        self._acquired[ids[is_released]] = phase[is_released]

    def visit(self, threads, blocks):
        """Check that these blocks are running, as the threads are about to use their shared memory."""
        is_remote = self._block_of[threads] != blocks
        if (is_early := is_remote & (self._waits[threads] == 0)).any():
            raise RaceError("the other block may not have started: no cluster barrier was passed", is_early.argmax())
        if (is_late := self._ended()[blocks]).any():
            raise RaceError("the other block has exited", is_late.argmax())
        np.maximum.at(self._visited, blocks[is_remote], self.arrivals[threads[is_remote]])

    def exit(self, ids):
        self._has_exited[ids] = True
        if not self.is_clustered:
            return
        waits = self._waits.reshape(self._blocks, -1).max(axis=1)
        is_early = (self._ended() & (self._visited >= waits))[self._block_of[ids]]
        if is_early.any():
            raise RaceError("the block exits while another may still use its shared memory", is_early.argmax())

    def _ended(self):
        return self._has_exited.reshape(self._blocks, -1).all(axis=1)
