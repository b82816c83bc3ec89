"""Where a tensor lives: a kind of device and a mesh of ranks."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkern.infer.dtypes import Array
from nkern.infer.errors import PlacementError
from nkern.infer.layout import environment
from nkern.infer.layout.symbols import Symbol
from nkern.infer.misplaced import fix_for

DEVICES = ("cpu", "cuda")
MAX_RANKS = 2**20

Coordinates = tuple[int, ...]

_NAME = re.compile(r"\s*([0-9]{1,7}):([0-9]{1,7})(?:-([0-9]{1,7}))?\s*")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Placement(Symbol):
    """A device kind and the ranks that hold a tensor.

    `Placement("cpu")` is every rank, and `Placement("cpu", [[0, 1], [2, 3]])` is a 2 x 2 mesh. A flat list is a
    set of ranks, and is sorted; a nested one is kept as written.

    Attributes:
        device: "cpu" or "cuda".
        shape: the extent of each mesh axis.
        ranks: the mesh's ranks, flattened in row-major order.
        described_width: None, unless the placement names machines that this job does not have. Then it is the
            number of devices assumed on each, and the placement can be planned for but holds no data.

    >>> mesh = nk.Placement("cpu", [[0, 1], [2, 3]])
    >>> mesh.shape, mesh.coordinates(2)
    ((2, 2), (1, 0))
    """

    _keyword = "placement"

    device: str
    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    described_width: int | None

    def __init__(self, device: str = "cpu", ranks: Any = None) -> None:
        if ranks is None:
            ranks = range(sum(map(len, environment.machines())))
        if isinstance(ranks, range) and len(ranks) > MAX_RANKS:
            raise PlacementError(f"a placement has at most {MAX_RANKS} ranks, not {len(ranks)}.")
        try:
            mesh = np.array(sorted(ranks) if isinstance(ranks, set | frozenset) else ranks)
        except (ValueError, TypeError):
            raise PlacementError(f"the mesh {ranks!r} is ragged.", "Give every row the same length.") from None
        if mesh.ndim == 0 or mesh.size == 0 or mesh.dtype.kind not in "iu":
            raise PlacementError(
                f"{ranks!r} is not a list of ranks.", "Pass a list such as [0, 1] or [[0, 1], [2, 3]]."
            )
        flat = np.sort(mesh) if mesh.ndim == 1 else mesh.ravel()
        self.__dict__.update(device=device, shape=mesh.shape, ranks=tuple(flat.tolist()), described_width=None)
        self.__post_init__()

    def __post_init__(self) -> None:
        if not isinstance(self.device, str) or self.device not in DEVICES:
            raise PlacementError(
                f"{self.device!r} is not a device.", 'Pass "cpu" or "cuda" first, then the ranks.', "device_not_found"
            )
        if len(self.ranks) > MAX_RANKS:
            raise PlacementError(f"a placement has at most {MAX_RANKS} ranks, not {len(self.ranks)}.")
        if min(self.ranks) < 0 or len(set(self.ranks)) != math.prod(self.shape):
            raise PlacementError(f"the ranks {list(self.ranks)} are not distinct and non-negative.")

    @classmethod
    def parse(cls, device: str, names: str | Sequence[str]) -> "Placement":
        """Return the union of names of the form `machine:device` or `machine:first-last`, both ends included."""
        pairs: set[tuple[int, int]] = set()
        for name in names if isinstance(names, tuple | list) else [names]:
            match = _NAME.fullmatch(name) if isinstance(name, str) else None
            if match is None:
                raise PlacementError(f"{name!r} does not name devices.", 'Write "machine:first-last", as in "0:0-3".')
            machine, first, last = int(match[1]), int(match[2]), int(match[3] or match[2])
            if last < first:
                raise PlacementError(f"the range in {name!r} is reversed.", f'Write "{machine}:{last}-{first}".')
            if len(pairs) + last - first >= MAX_RANKS:
                raise PlacementError(f"{name!r} takes the placement past {MAX_RANKS} ranks.")
            pairs.update((machine, number) for number in range(first, last + 1))
        if not pairs:
            raise PlacementError("no devices were named.", 'Pass names such as ["0:0-3"].')
        machines = environment.machines()
        if all(machine < len(machines) and number < len(machines[machine]) for machine, number in pairs):
            return cls(device, [machines[machine][number] for machine, number in pairs])
        width = max(len(machines[0]), 1 + max(number for _, number in pairs))
        ranks = tuple(sorted(machine * width + number for machine, number in pairs))
        return cls._from_fields(device, (len(ranks),), ranks, width)

    def machine_devices(self) -> dict[int, list[int]]:
        """Return the sorted device numbers that the placement uses on each machine."""
        if self.described_width is not None:
            pairs = [divmod(rank, self.described_width) for rank in self.ranks]
        else:
            machines = environment.machines()
            locations = {rank: (m, number) for m, ranks in enumerate(machines) for number, rank in enumerate(ranks)}
            # Ranks beyond this job are taken to be on more machines like the first.
            pairs = [locations.get(rank) or divmod(rank, len(machines[0])) for rank in self.ranks]
        devices: dict[int, list[int]] = {}
        for machine, number in sorted(pairs):
            devices.setdefault(machine, []).append(number)
        return devices

    def on(self, device: str) -> "Placement":
        """Return the same ranks, on "cpu" or "cuda"."""
        return (
            self if device == self.device else self._from_fields(device, self.shape, self.ranks, self.described_width)
        )

    @property
    def ndim(self) -> int:
        """The number of mesh axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self.ranks)

    @functools.cached_property
    def _coordinates(self) -> dict[int, Coordinates]:
        return dict(zip(self.ranks, np.ndindex(*self.shape), strict=True))

    def coordinates(self, rank: int) -> Coordinates | None:
        """Return a rank's position in the mesh, or None if it has none."""
        return self._coordinates.get(rank)

    def neighbours(self, rank: int, axes: Sequence[int]) -> tuple[int, ...]:
        """Return the ranks, `rank` among them, whose positions differ from its own only on the mesh `axes`."""
        return tuple(sorted(self._line(rank, axes)))

    def _line(self, rank: int, axes: Sequence[int]) -> tuple[int, ...]:
        """Return `neighbours` in the order of the mesh."""
        here = self._coordinates[rank]
        index = tuple(slice(None) if axis in axes else slice(at, at + 1) for axis, at in enumerate(here))
        return tuple(self._mesh[index].ravel().tolist())

    def _reversed(self, axes: Sequence[int]) -> "Placement":
        ranks = tuple(np.flip(self._mesh, tuple(axes)).ravel().tolist())
        return self._from_fields(self.device, self.shape, ranks, self.described_width)

    @functools.cached_property
    def _mesh(self) -> Array:
        return np.array(self.ranks).reshape(self.shape)

    def __contains__(self, rank: int) -> bool:
        return rank in self._coordinates

    def __repr__(self) -> str:
        mesh = np.array2string(self._mesh, separator=", ", threshold=32, formatter={"int": str})
        return f'Placement("{self.device}", {" ".join(mesh.split())})'


def as_placement(value: object) -> Placement:
    """Return `value` if it is a placement. A device name stands for every rank."""
    if isinstance(value, str):
        return Placement(value)
    if not isinstance(value, Placement):
        fix = fix_for(value, 'Pass one such as nk.Placement("cpu", [0, 1]).')
        raise PlacementError(f"{value!r} is not a placement.", fix)
    return value


def ranks_of(placements: Iterable[Placement]) -> tuple[int, ...]:
    """Return, in order, the ranks that are in any of some placements."""
    return tuple(sorted({rank for placement in placements for rank in placement.ranks}))
