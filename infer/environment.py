"""What inference knows of the running job: which ranks live on which machine.

`infer` starts no MPI. The package's top level tells it whom to ask, and it asks only when a placement leaves
its ranks open or names machines.
"""

from collections.abc import Callable

Machines = tuple[tuple[int, ...], ...]

_provider: Callable[[], Machines] = lambda: ((0,),)  # noqa: E731


def provide_machines(provider: Callable[[], Machines]) -> None:
    """Set the function that reports the machines."""
    global _provider
    _provider = provider


def machines() -> Machines:
    """Return each machine's ranks. A rank's position in its machine is its device number."""
    return _provider()
