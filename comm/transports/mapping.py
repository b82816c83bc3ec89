"""Shared memory that has no name, so that nothing is left of it however the job ends.

One process makes a memfd. The others open it through /proc, which only the same user may do.
"""

import ctypes
import mmap
import os
import secrets
import weakref

from nkern.comm import launcher
from nkern.comm.transports.mpi_messages import MpiMessages
from nkern.comm.transports.transfer import Transfer

_CLOSE_ON_EXEC = 1

_mapped: "weakref.WeakKeyDictionary[mmap.mmap, int]" = weakref.WeakKeyDictionary()


def share_memory(messages: MpiMessages, nbytes: int, transfer: Transfer) -> mmap.mmap | None:
    """Return zeroed memory that all the members of one machine see, or None on all if any cannot have it."""
    has_room = sum(_mapped.values()) + nbytes <= launcher.shared_memory_limit()
    nonce = secrets.randbits(63)
    is_maker = has_room and messages.group_rank == 0
    descriptor = _create(nonce, nbytes) if is_maker else -1
    try:
        offers = messages.all_gather_numbers([os.getpid(), descriptor, nonce], transfer)
        mapping = _attach(*offers[0], nbytes=nbytes) if has_room else None
        if not messages.all_agree(mapping is not None, transfer):
            return None
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    assert mapping is not None
    _mapped[mapping] = nbytes
    return mapping


def can_pull(messages: MpiMessages, transfer: Transfer) -> bool:
    """Return whether every member may read the others' memory. A hardened kernel or container forbids it."""
    nonce = ctypes.c_int64(secrets.randbits(63))
    offers = messages.all_gather_numbers([os.getpid(), ctypes.addressof(nonce), nonce.value], transfer)
    works = all(_pulled_word(process, address) == expected for process, address, expected in offers)
    return messages.all_agree(works, transfer)


def _pulled_word(process: int, address: int) -> int | None:
    """Return the int64 at an address in another process, or None if it cannot be read."""
    pull = getattr(ctypes.CDLL(None), "process_vm_readv", None)
    if pull is None:
        return None
    word = ctypes.c_int64()
    nbytes = ctypes.sizeof(word)
    iovec = ctypes.c_size_t * 2
    one = ctypes.c_ulong(1)
    pulled = pull(process, iovec(ctypes.addressof(word), nbytes), one, iovec(address, nbytes), one, ctypes.c_ulong(0))
    return word.value if pulled == nbytes else None


def _create(nonce: int, nbytes: int) -> int:
    # A Python that was built against an old C library, as conda-forge's is, has no `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor: int = create(f"nkern-{nonce:x}".encode(), _CLOSE_ON_EXEC) if create else -1
    if descriptor < 0:
        return -1
    try:
        # A shortage shows here as an error. With pages taken on first touch it would be a SIGBUS.
        os.posix_fallocate(descriptor, 0, nbytes)
    except OSError:
        os.close(descriptor)
        return -1
    return descriptor


def _attach(process: int, descriptor: int, nonce: int, *, nbytes: int) -> mmap.mmap | None:
    path = f"/proc/{process}/fd/{descriptor}"
    try:
        # In another container with the same host name, that number is some other process.
        if f"nkern-{nonce:x}" not in os.readlink(path):
            return None
        with open(path, "r+b", buffering=0) as file:
            return mmap.mmap(file.fileno(), nbytes)
    except OSError:
        return None
