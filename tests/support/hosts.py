"""Two hosts with a network between them, made of network namespaces. It takes root."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ADDRESSES = ["10.77.0.1", "10.77.0.2"]

# What a launcher calls in place of ssh. Each host has its own name and its own /dev/shm.
_REMOTE_SHELL = """#!/bin/sh
host={prefix}${{1##*.}}
shift
exec ip netns exec $host unshare --uts sh -c "hostname $host; mount -t tmpfs none /dev/shm; $*"
"""


class UnavailableError(Exception):
    pass


class Hosts:
    def __init__(self, prefix, shell):
        self._prefix, self._shell = prefix, shell

    def launcher(self, mpiexec, each):
        """Return the command that starts `each` ranks on each host. What follows it passes through a shell."""
        listed, size = ",".join(f"{address}:{each}" for address in ADDRESSES), str(2 * each)
        if "HYDRA" in subprocess.run([mpiexec, "--version"], capture_output=True, text=True).stdout:
            # Unless it is told, UCX finds its way round the network.
            options = ["-launcher", "rsh", "-launcher-exec", self._shell, "-iface", "v0", "-hosts", listed]
            options += ["-genv", "UCX_TLS", "tcp,self"]
        else:
            options = ["--allow-run-as-root", "--mca", "plm_rsh_agent", self._shell, "--host", listed]
            options += ["--bind-to", "none", *(f"-x={name}" for name in os.environ if name.startswith("NKERN_"))]
        return [self._shell, ADDRESSES[0], mpiexec, *options, "-n", size]

    def bytes_sent(self):
        command = ["ip", "netns", "exec", f"{self._prefix}1", "cat", "/sys/class/net/v0/statistics/tx_bytes"]
        return int(subprocess.check_output(command))


@contextlib.contextmanager
def two_hosts():
    if sys.platform != "linux" or not all(map(shutil.which, ["ip", "unshare", "hostname"])):
        raise UnavailableError("network namespaces need Linux, and the commands ip, unshare and hostname")
    prefix = f"nkern{os.getpid()}h"
    first, second = f"{prefix}1", f"{prefix}2"
    commands = [f"netns add {first}", f"netns add {second}"]
    commands.append(f"link add v0 netns {first} type veth peer name v0 netns {second}")
    for host, address in zip((first, second), ADDRESSES, strict=True):
        commands += [
            f"-n {host} {rest}" for rest in (f"addr add {address}/24 dev v0", "link set v0 up", "link set lo up")
        ]
    with tempfile.TemporaryDirectory() as folder:
        shell = Path(folder, "on")
        shell.write_text(_REMOTE_SHELL.format(prefix=prefix))
        shell.chmod(0o700)
        try:
            for command in [["ip", *command.split()] for command in commands] + [[shell, ADDRESSES[0], "true"]]:
                result = subprocess.run(command, capture_output=True, text=True)
                if result.returncode:
                    raise UnavailableError(f"network namespaces cannot be made here: {result.stderr.strip()}")
            # MPICH can fail to start on a link that has only just come up.
            time.sleep(2)
            yield Hosts(prefix, str(shell))
        finally:
            for host in (first, second):
                subprocess.run(["ip", "netns", "del", host], capture_output=True)
