"""What inference knows of the running job: which ranks live on which machine, and who runs what is launched.

`infer` starts no MPI. The package's top level tells it whom to ask, and it asks only when a placement leaves
its ranks open or names machines, or when a job is launched.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Machines = tuple[tuple[int, ...], ...]

# Each gives a module of a higher layer, importing it on first use.
providers: dict[str, Callable[[], Any]] = {}


def machines() -> Machines:
    """Return each machine's ranks. A rank's position in its machine is its device number."""
    found: Machines = providers["world"]().machines()
    return found


@dataclass(frozen=True)
class Environment:
    """The ranks that jobs run on.

    Attributes:
        machines: each machine's ranks, in the order of their device numbers.
        rank: this process's.
    """

    machines: Machines
    rank: int

    @property
    def machine(self) -> int:
        """The number of this process's machine."""
        return next(number for number, ranks in enumerate(self.machines) if self.rank in ranks)

    @property
    def devices(self) -> dict[str, dict[int, list[int]]]:
        """For each kind of device that can hold data, the device numbers on each machine: one for each rank."""
        numbers = {number: list(range(len(ranks))) for number, ranks in enumerate(self.machines)}
        return dict.fromkeys(("cpu", "cuda") if providers["world"]().has_gpu() else ("cpu",), numbers)

    def stop(self) -> None:
        """Wait for every launch, and end the thread that runs them. A later launch starts it again."""
        providers["launching"]().stop()

    def close(self) -> None:
        """Stop, forget every job, and end this rank's communication once all ranks have closed or ended."""
        providers["launching"]().close()


def current_environment() -> Environment:
    """Return the environment. Under a launcher the first call starts MPI, and every rank must make it."""
    return Environment(machines(), providers["world"]().rank())
