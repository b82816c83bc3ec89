"""Tools for users' tests: a checker of an op's rules and gradient, and a way to run a test on several ranks."""

from nkern.tools.checking import check_op
from nkern.tools.on_ranks import on_ranks

__all__ = ["check_op", "on_ranks"]
