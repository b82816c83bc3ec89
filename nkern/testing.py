"""Tools for users' tests: a checker of an op's rules and gradient, and a way to run a test on several ranks."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from nkern.infer import missing_names as _missing_names
from nkern.tools.checking import check_op
from nkern.tools.on_ranks import on_ranks

__all__ = ["check_op", "on_ranks"]

if not _TYPE_CHECKING:
    __getattr__ = _missing_names.nothing_lazy(__name__)
