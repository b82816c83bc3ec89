"""Machines that are only described, for which the cost model predicts times."""

import functools
from dataclasses import dataclass, field

from nkern.infer.errors import ArgumentError, ArgumentTypeError
from nkern.infer.layout.profile import H100, DeviceProfile


@dataclass(frozen=True)
class Cluster:
    """Identical machines, which hold the ranks in order. Times are seconds, and speeds are a rank's bytes per second.

    Attributes:
        link, latency: sending within a machine, and the time of an empty collective there.
        network, network_latency: the same between machines.
        cpu, gpu: the speeds of a rank's devices. The GPU is by default an H100, by its data sheet.
    """

    ranks_per_machine: int
    link: float = 5e9
    network: float = 1e9
    latency: float = 1.5e-5
    network_latency: float = 4e-4
    cpu: DeviceProfile = field(default_factory=DeviceProfile)
    gpu: DeviceProfile = H100

    def __post_init__(self) -> None:
        for name in ("ranks_per_machine", "link", "network", "latency", "network_latency"):
            kinds, given = (int,) if name == "ranks_per_machine" else (int, float), getattr(self, name)
            if type(given) not in kinds or not 1e-30 < given < 1e30:
                wanted = f"It must be a positive {kinds[-1].__name__}."
                raise ArgumentError(f"the cluster's {name} is {given!r:.60}.", wanted)
        if not isinstance(self.cpu, DeviceProfile) or not isinstance(self.gpu, DeviceProfile):
            raise ArgumentTypeError("a cluster's cpu and gpu must each be an infer.DeviceProfile.")

    def on(self, device: str) -> DeviceProfile:
        """Return the profile of a rank's "cpu" or "cuda"."""
        return self.cpu if device == "cpu" else self.gpu

    def sending(self, nbytes: float, ranks: tuple[int, ...], device: str) -> float:
        """Return the time of a collective in which each of the ranks sends so much, spread evenly over the others."""
        away = _share_away(ranks, self.ranks_per_machine)
        latency = self.network_latency if away else self.latency
        return latency + nbytes * max(away / self.network, (1 - away) / self.link)


# Either says how fast the devices and the links are.
Speeds = DeviceProfile | Cluster


@functools.lru_cache(maxsize=256)
def _share_away(ranks: tuple[int, ...], width: int) -> float:
    return sum(rank // width != ranks[0] // width for rank in ranks) / max(len(ranks) - 1, 1)
