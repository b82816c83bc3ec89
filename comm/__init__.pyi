from .errors import CollectiveError, CollectiveTimeoutError, MismatchError, RankLeftError
from .group import Group, world

__all__ = ["CollectiveError", "CollectiveTimeoutError", "Group", "MismatchError", "RankLeftError", "world"]
