"""Shared memory that has no name, so that nothing is left of it however the job ends.

One process makes a memfd. The others open it through /proc, which only the same user may do.
"""

import ctypes
import mmap
import os
import secrets
import weakref

from nkern.comm import launcher
from nkern.comm.transports.mpi_messages import Messages
from nkern.comm.transports.transfer import Transfer

_CLOSE_ON_EXEC = 1

_mapped: "weakref.WeakKeyDictionary[mmap.mmap, int]" = weakref.WeakKeyDictionary()


def share_memory(messages: Messages, nbytes: int, transfer: Transfer) -> mmap.mmap | None:
    """Return zeroed memory that all the members of one machine see, or None on all if any cannot have it."""
    has_room = sum(_mapped.values()) + nbytes <= launcher.shared_memory_limit()
    nonce = secrets.randbits(63)
    descriptor = _create(nonce, nbytes) if has_room and messages.group_rank == 0 else -1
    try:
        offer = messages.share([os.getpid(), descriptor, nonce], transfer)[0]
        mapping = _attach(*offer, nbytes=nbytes) if has_room else None
        if not all(answer for (answer,) in messages.share([mapping is not None], transfer)):
            return None
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    assert mapping is not None
    _mapped[mapping] = nbytes
    return mapping


def can_pull(messages: Messages, transfer: Transfer) -> bool:
    """Return whether every member may read the others' memory. A hardened kernel or container forbids it."""
    nonce, found = ctypes.c_int64(secrets.randbits(63)), ctypes.c_int64()
    pull, ranges = getattr(ctypes.CDLL(None), "process_vm_readv", None), ctypes.c_size_t * 2
    one, works = ctypes.c_ulong(1), pull is not None
    for process, address, expected in messages.share([os.getpid(), ctypes.addressof(nonce), nonce.value], transfer):
        if works and pull:
            pull(process, ranges(ctypes.addressof(found), 8), one, ranges(address, 8), one, ctypes.c_ulong(0))
            works = found.value == expected
    return all(answer for (answer,) in messages.share([works], transfer))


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
