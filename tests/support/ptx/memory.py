"""Global, shared and local memory, and the checks on each access."""

import bisect
import threading
from typing import NamedTuple

import numpy as np

from .errors import MisalignedError, OverrunError, RaceError, UninitialisedError

POISON = 0xFF
# Where each space lies among generic addresses: above any address of the host.
WINDOWS = {"global": 0, "const": 0, "shared": 1 << 60, "local": 2 << 60}
# The distance between shared or local arrays, which leaves a gap after even the largest.
SPACING = 1 << 20

_LARGEST = 1 << 31
_NOBODY, _SEVERAL = -1, -2


class Allocation(NamedTuple):
    address: int
    size: int
    data: np.ndarray

    def access(self, threads, offsets, width, writing):
        return self.data, offsets


class Memory:
    """Global memory, at real addresses of the host."""

    def __init__(self):
        self._live = {}
        # A finaliser may call `free` while its own thread holds the lock, so `free` leaves its entry in this list.
        self._addresses = []
        self._lock = threading.Lock()

    def allocate(self, nbytes):
        nbytes = int(nbytes)
        if nbytes > _LARGEST:
            raise MemoryError(f"cannot allocate {nbytes} bytes")
        gap = min(max(nbytes, 1 << 14), 1 << 20)
        whole = np.empty(nbytes + 2 * gap + 256, np.uint8)
        skip = gap + -(whole.ctypes.data + gap) % 256
        address, data = whole.ctypes.data + skip, whole[skip : skip + nbytes]
        data.fill(POISON)
        with self._lock:
            first, last = (bisect.bisect_left(self._addresses, at) for at in (address - gap, address + nbytes + gap))
            self._addresses[first:last] = [address]
        self._live[address] = Allocation(address, nbytes, data)
        return address

    def free(self, address):
        if self._live.pop(address, None) is None:
            raise OverrunError(f"no live allocation starts at {address:#x}")

    def bytes(self, address, nbytes):
        if nbytes == 0:
            return np.empty(0, np.uint8)
        found = self.below(address)
        if found is None or not address < address + nbytes <= found.address + found.size:
            raise overrun(address, nbytes, found)
        return found.data[address - found.address :][:nbytes]

    def below(self, address):
        """Return the only allocation that could hold the address, or None."""
        with self._lock:
            at = bisect.bisect_right(self._addresses, address)
            return self._live.get(self._addresses[at - 1]) if at else None


def overrun(address, nbytes, near, culprit=0):
    if near is None or address - near.address > near.size + SPACING:
        return OverrunError(f"{nbytes} bytes at {address:#x} are in no live allocation or array", culprit)
    return OverrunError(f"{nbytes} bytes at offset {address - near.address} overrun {near.size} bytes", culprit)


class LocalArray:
    """A copy of a variable for each of `count` owners."""

    def __init__(self, variable, count):
        self.name, self.address, self.size, self.align = variable.name, variable.address, variable.size, variable.align
        self.stride = -(-self.size // 32) * 32
        self.data = np.full(count * self.stride, POISON, np.uint8)

    def access(self, owners, offsets, width, writing):
        """Check an access, and return the bytes and the places in them that it touches."""
        if width > self.align:
            raise MisalignedError(f"{self.name} is aligned to {self.align} bytes, and the access needs {width}")
        return self.data, owners * self.stride + offsets


class SharedArray(LocalArray):
    """A copy for each block, which remembers who has touched each cell since the last barrier."""

    def __init__(self, variable, blocks, block_of, thread_of, is_checked):
        super().__init__(variable, blocks)
        self._is_checked = is_checked
        self._blocks, self._block_of, self._thread_of = blocks, block_of, thread_of.astype(np.int16)
        # A cell is as wide as the narrowest access so far, because a record for each byte is slow.
        self._cell = 32
        self._written = np.zeros(self.data.size // self._cell, bool)
        self._writer, self._reader = np.full((2, self._written.size), _NOBODY, np.int16)

    def access(self, threads, offsets, width, writing):
        if not self._is_checked:
            return self.data, self._block_of[threads] * self.stride + offsets
        data, places = super().access(self._block_of[threads], offsets, width, writing)
        if width < self._cell:
            records = self._written, self._writer, self._reader
            self._written, self._writer, self._reader = (np.repeat(each, self._cell // width) for each in records)
            self._cell = width
        first, me = places // self._cell, self._thread_of[threads]
        for part in range(width // self._cell):
            (self._write if writing else self._read)(first + part, me)
        return data, places

    def barrier(self, blocks):
        self._writer.reshape(self._blocks, -1)[blocks] = self._reader.reshape(self._blocks, -1)[blocks] = _NOBODY

    def _write(self, cells, me):
        self._alone(self._writer, cells, me, "written")
        self._alone(self._reader, cells, me, "read")
        self._writer[cells], self._written[cells] = me, True
        self._alone(self._writer, cells, me, "written")

    def _read(self, cells, me):
        self._alone(self._writer, cells, me, "written")
        if not (written := self._written[cells]).all():
            culprit = written.argmin()
            raise UninitialisedError(f"{self._describe(cells[culprit])} was never written", culprit)
        before = self._reader[cells]
        self._reader[cells] = me
        self._reader[cells[(self._reader[cells] != me) | ((before != me) & (before != _NOBODY))]] = _SEVERAL

    def _alone(self, record, cells, me, verb):
        others = record[cells]
        if (clash := (others != me) & (others != _NOBODY)).any():
            culprit = clash.argmax()
            who = "several threads" if others[culprit] == _SEVERAL else f"thread {others[culprit]}"
            raise RaceError(f"{self._describe(cells[culprit])} was {verb} by {who} with no barrier since", culprit)

    def _describe(self, cell):
        return f"byte {cell * self._cell % self.stride} of {self.name}"


def _regions(group, space, addresses, width, writing):
    """For each allocation or array that is addressed, yield which threads do so, its bytes, and their places."""
    if np.bitwise_or.reduce(addresses) & (width - 1):
        culprit = np.flatnonzero(addresses & (width - 1))[0]
        raise MisalignedError(f"{int(addresses[culprit]):#x} is not a multiple of {width}", culprit)
    left = slice(None)
    while True:
        rest, threads = addresses[left], group.ids[left]
        lowest = int(rest.min())
        window, region = group.batch.find(space, lowest)
        if region is None or lowest + width > window + region.address + region.size:
            raise overrun(lowest - window, width, region, np.argmax(addresses == lowest))
        offsets = rest - (window + region.address)
        if offsets.max() + width <= region.size:
            yield left, *region.access(threads, offsets, width, writing)
            return
        inside, left = offsets <= region.size - width, np.arange(addresses.size)[left]
        yield left[inside], *region.access(threads[inside], offsets[inside], width, writing)
        left = left[~inside]


def _rows(data, dtype, count):
    width = dtype.itemsize * count
    return data[: data.size // width * width].view(dtype).reshape(-1, count)


def load(group, space, addresses, dtype, count):
    """Return `count` arrays, with an element for each thread."""
    if space != "global" and addresses.size == 1:
        addresses = addresses.repeat(group.ids.size)
    width, values = dtype.itemsize * count, np.empty((count, addresses.size), dtype)
    for which, data, places in _regions(group, space, addresses, width, False):
        values[:, which] = _rows(data, dtype, count).take(places // width, axis=0).T
    return values


def store(group, space, addresses, values):
    if addresses.size == 1:
        addresses = addresses.repeat(group.ids.size)
    dtype, count = values[0].dtype, len(values)
    width = dtype.itemsize * count
    for which, data, places in _regions(group, space, addresses, width, True):
        rows = places // width
        for column, value in zip(_rows(data, dtype, count).T, values, strict=True):
            column[rows] = value if value.size == 1 else value[which]
            if group.batch.checks.global_stores and space == "global" and value.size > 1:
                _check_kept(column[rows], value[which])


def _check_kept(found, stored):
    """If threads store different values to one place, a GPU may keep any of them."""
    bits = f"u{found.itemsize}"
    if (is_lost := found.view(bits) != stored.view(bits)).any():
        raise RaceError("another thread stores a different value there", is_lost.argmax())
