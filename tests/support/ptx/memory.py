"""Global and local memory, and the checks of bounds and alignment on each access to any space."""

import bisect
import contextlib
import enum
import threading
from typing import NamedTuple

import numpy as np

from .errors import MisalignedError, OverrunError, PtxError, RaceError

POISON = 0xFF
# Where each space lies among generic addresses: above any address of the host.
WINDOWS = {"global": 0, "const": 0, "shared": 1 << 60, "local": 2 << 60}
# The distance between shared or local arrays, which leaves a gap after even the largest.
SPACING = 1 << 20
# Shared arrays lie below this. `mapa` adds it to an address once more than the rank of the block.
RANK_SPACING = 1 << 27

_LARGEST = 1 << 31


class Access(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    # An atomic one.
    UPDATE = enum.auto()
    # A read whose bytes go to other lanes of the warp.
    WARP_READ = enum.auto()
    # One by `wgmma`, which sees only the writes that their threads have fenced for it.
    ASYNC_READ = enum.auto()
    # A write that is complete only once its thread has waited for it.
    COPY = enum.auto()


class Allocation(NamedTuple):
    address: int
    size: int
    data: np.ndarray

    def access(self, threads, offsets, width, kind):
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

    def access(self, owners, offsets, width, kind):
        """Check an access, and return the bytes and the places in them that it touches."""
        if width > self.align:
            raise MisalignedError(f"{self.name} is aligned to {self.align} bytes, and the access needs {width}")
        return self.data, owners * self.stride + offsets


@contextlib.contextmanager
def among(positions):
    """For work on some threads of a group: an error's culprit becomes a position in the whole group."""
    try:
        yield
    except PtxError as error:
        error.culprit = positions[error.culprit]
        raise


def check_alignment(addresses, width):
    if np.bitwise_or.reduce(addresses) & (width - 1):
        culprit = np.flatnonzero(addresses & (width - 1))[0]
        raise MisalignedError(f"{int(addresses[culprit]):#x} is not a multiple of {width}", culprit)


def regions(batch, ids, space, addresses, width, kind):
    """For each allocation or array that is addressed, return which threads do so, its bytes, and their places.

    One address in global memory may stand for all the threads.
    """
    found, left = [], slice(None)
    while True:
        rest, threads = addresses[left], ids[left]
        lowest = int(rest.min())
        window, region = batch.find(space, lowest)
        if region is None or lowest + width > window + region.address + region.size:
            raise overrun(lowest - window, width, region, np.argmax(addresses == lowest))
        offsets = rest - (window + region.address)
        is_last = offsets.max() + width <= region.size
        which = left
        if not is_last:
            inside, left = offsets <= region.size - width, np.arange(addresses.size)[left]
            which, left, threads, offsets = left[inside], left[~inside], threads[inside], offsets[inside]

        if type(region) is Allocation:
            _count(batch.counts, region, threads.size * width, kind)
        try:
            found.append((which, *region.access(threads, offsets, width, kind)))
        except PtxError as error:
            error.culprit = np.arange(ids.size)[which][error.culprit]
            raise
        if is_last:
            return found


def _count(counts, allocation, nbytes, kind):
    if kind is not Access.WRITE:
        counts.loaded[allocation.address] += nbytes
    if kind is not Access.READ:
        counts.stored[allocation.address] += nbytes


def rows_of(data, dtype, count):
    width = dtype.itemsize * count
    return data[: data.size // width * width].view(dtype).reshape(-1, count)


def load(group, space, addresses, dtype, count):
    """Return `count` arrays, with an element for each thread."""
    if space != "global" and addresses.size == 1:
        addresses = addresses.repeat(group.ids.size)
    width, values = dtype.itemsize * count, np.empty((count, addresses.size), dtype)
    check_alignment(addresses, width)
    for which, data, places in regions(group.batch, group.ids, space, addresses, width, Access.READ):
        values[:, which] = rows_of(data, dtype, count).take(places // width, axis=0).T
    return values


def store(group, space, addresses, values):
    if addresses.size == 1:
        addresses = addresses.repeat(group.ids.size)
    dtype, count = values[0].dtype, len(values)
    width = dtype.itemsize * count
    check_alignment(addresses, width)
    for which, data, places in regions(group.batch, group.ids, space, addresses, width, Access.WRITE):
        rows = places // width
        for column, value in zip(rows_of(data, dtype, count).T, values, strict=True):
            column[rows] = value if value.size == 1 else value[which]
            if group.batch.checks.global_stores and space == "global" and value.size > 1:
                _check_kept(column[rows], value[which])


def _check_kept(found, stored):
    """If threads store different values to one place, a GPU may keep any of them."""
    bits = f"u{found.itemsize}"
    if (is_lost := found.view(bits) != stored.view(bits)).any():
        raise RaceError("another thread stores a different value there", is_lost.argmax())
