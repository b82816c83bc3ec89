"""Collectives on arrays, keyed by group and instance. This is the only package that uses MPI."""

from nkern.comm.errors import CollectiveError, CollectiveTimeoutError, MismatchError, RankLeftError
from nkern.comm.group import Group, world

__all__ = ["CollectiveError", "CollectiveTimeoutError", "Group", "MismatchError", "RankLeftError", "world"]
