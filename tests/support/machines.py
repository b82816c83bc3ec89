"""Makes this rank believe that it is on the kind of machine that NKERN_TEST_MACHINE describes, in words."""

import os
import socket

WORDS = os.environ.get("NKERN_TEST_MACHINE", "").split()
# With "hosts=aab", rank 2 is on a machine of its own.
HOSTS = next((word.removeprefix("hosts=") for word in WORDS if word.startswith("hosts=")), "")
SHARES_MEMORY = not HOSTS and not {"no-shared-memory", "networked"} & set(WORDS)


def arrange():
    if HOSTS:
        rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
        socket.gethostname = lambda: HOSTS[rank]
    if "no-shared-memory" in WORDS:
        os.environ["NKERN_SHARED_MEMORY"] = "0"
    if "no-pull" in WORDS:
        from nkern.comm.transports import shared_memory

        shared_memory.can_pull = lambda *_: False
    if "single-threaded" in WORDS:
        import mpi4py

        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI

        assert MPI.Query_thread() == MPI.THREAD_SINGLE
