from .errors import (
    CancelledError,
    CollectiveError,
    CollectiveTimeoutError,
    DeadlockError,
    DivergenceError,
    MismatchError,
    RankLeftError,
)
from .group import Group, world
from .handle import Handle
from .recording import Call, Record, record

__all__ = [
    "Call",
    "CancelledError",
    "CollectiveError",
    "CollectiveTimeoutError",
    "DeadlockError",
    "DivergenceError",
    "Group",
    "Handle",
    "MismatchError",
    "RankLeftError",
    "Record",
    "record",
    "world",
]
