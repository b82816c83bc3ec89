"""Shared memory, which remembers who has used it, in order to report races and reads of what was never written."""

import numpy as np

from .errors import RaceError, UninitialisedError
from .memory import Access, LocalArray
from .ordering import IN_FLIGHT, NEVER


class Record:
    """For each cell, the range of threads that last used it in one way, and the latest time and phase of that."""

    def __init__(self, cells, verb):
        self.verb = verb
        self.time = np.full(cells, NEVER, np.int32)
        self.first, self.last, self.phase = np.zeros((3, cells), np.int32)

    def split(self, parts):
        fields = self.time, self.first, self.last, self.phase
        self.time, self.first, self.last, self.phase = (field.repeat(parts) for field in fields)


class SharedArray(LocalArray):
    """A copy of a variable for each block of a batch."""

    def __init__(self, variable, batch):
        super().__init__(variable, batch.blocks)
        self._is_checked, self._clocks, self._copies = batch.checks.shared_memory, batch.clocks, batch.copies
        self._block_of, self._thread_of = batch.block_of, batch.thread_of
        self._cluster_size = batch.cluster_size
        # A cell is as wide as the narrowest access so far, because a record for each byte is slow.
        self._cell = 32
        self._writes = Record(self.data.size // self._cell, "written")
        self._records = {Access.WRITE: self._writes}

    def access(self, threads, offsets, width, kind, rank=None):
        """Use the copy of each thread's block, or that of the block with this `rank` in its cluster."""
        blocks = self._block_of[threads]
        if rank is not None:
            blocks = blocks - blocks % self._cluster_size + rank
            self._clocks.visit(threads, blocks)
        if not self._is_checked:
            return self.data, blocks * self.stride + offsets

        data, places = super().access(blocks, offsets, width, kind)
        if width < self._cell:
            for record in self._records.values():
                record.split(self._cell // width)
            self._cell = width
        cells, users = self._cells(places, threads, width)
        try:
            if kind in (Access.WRITE, Access.COPY):
                self._write(cells, users, IN_FLIGHT if kind is Access.COPY else self._clocks.now)
            else:
                self._read(cells, users, kind)
        except (RaceError, UninitialisedError) as error:
            error.culprit //= width // self._cell
            raise
        if kind is Access.COPY:
            self._copies.start(self, places, threads, width)
        return data, places

    def complete(self, places, threads, width):
        """An asynchronous copy counts as a store that its thread makes on waiting for it."""
        cells, users = self._cells(places, threads, width)
        self._writes.time[cells] = self._clocks.now
        self._writes.phase[cells] = self._clocks.arrivals[users]

    def _cells(self, places, threads, width):
        parts, cells = width // self._cell, places // self._cell
        threads = threads.astype(np.int32)
        if parts == 1:
            return cells, threads
        return (cells[:, None] + np.arange(parts)).ravel(), threads.repeat(parts)

    def _write(self, cells, threads, time):
        for record in self._records.values():
            self._check_order(record, cells, threads)
        writes = self._writes
        writes.first[cells] = writes.last[cells] = threads
        writes.time[cells] = time
        if self._clocks.is_clustered:
            writes.phase[cells] = self._clocks.arrivals[threads]
        if (is_lost := writes.first[cells] != threads).any():
            raise self._race(writes, cells, threads, is_lost.argmax())

    def _read(self, cells, threads, kind):
        """Reads do not race with one another, and neither do atomic updates."""
        is_async, as_warp = kind is Access.ASYNC_READ, kind in (Access.WARP_READ, Access.ASYNC_READ)
        kind = Access.READ if as_warp else kind
        for other, record in self._records.items():
            if other is not kind:
                self._check_order(record, cells, threads, as_warp)
        if (is_unwritten := self._writes.time[cells] == NEVER).any():
            culprit = is_unwritten.argmax()
            raise UninitialisedError(f"{self._describe(cells[culprit])} was never written", culprit)
        if (
            is_async
            and (is_unfenced := self._writes.time[cells] >= self._clocks.fenced[self._writes.first[cells]]).any()
        ):
            culprit = is_unfenced.argmax()
            raise RaceError(f"{self._describe(cells[culprit])} was written with no fence.proxy.async since", culprit)

        if kind not in self._records:
            self._records[kind] = Record(self._writes.time.size, "read" if kind is Access.READ else "updated")
        first = last = threads
        if as_warp:
            first = threads - (self._thread_of[threads] & 31).astype(np.int32)
            last = first + 31
        self._add(self._records[kind], cells, threads, first, last)

    def _add(self, record, cells, threads, first, last):
        # An earlier access that is in order before this one can be forgotten: what follows this one follows it too.
        kept = cells[self._clocks.unordered(record, cells, threads)]
        fields = [(record.first, first, np.minimum), (record.last, last, np.maximum)]
        if self._clocks.is_clustered:
            fields.append((record.phase, self._clocks.arrivals[threads], np.maximum))
        for field, values, combine in fields:
            earlier = field[kept]
            field[cells] = values
            field[kept] = earlier
            combine.at(field, cells, values)
        record.time[cells] = self._clocks.now

    def _check_order(self, record, cells, threads, as_warp=False):
        positions = self._clocks.unordered(record, cells, threads, as_warp)
        if positions.size:
            raise self._race(record, cells, threads, positions[0])

    def _race(self, record, cells, threads, culprit):
        cell = cells[culprit]
        other = record.first[cell]
        who = f"thread {self._thread_of[other]}"
        if other != record.last[cell]:
            who = "several threads"
        elif self._block_of[other] != self._block_of[threads[culprit]]:
            who += f" of the cluster's block {self._block_of[other] % self._cluster_size}"
        if record.time[cell] == IN_FLIGHT:
            return RaceError(f"{self._describe(cell)} awaits a cp.async that {who} has not waited for", culprit)
        return RaceError(f"{self._describe(cell)} was {record.verb} by {who} with no barrier since", culprit)

    def _describe(self, cell):
        return f"byte {cell * self._cell % self.stride} of {self.name}"


class RemoteArray:
    """A shared array as it is seen through an address that `mapa` made."""

    def __init__(self, array, rank):
        self._array, self._rank = array, rank
        self.address, self.size = array.address, array.size

    def access(self, threads, offsets, width, kind):
        return self._array.access(threads, offsets, width, kind, self._rank)
