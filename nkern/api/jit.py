"""`jit`, which checks its options and chooses the kind of function to make."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, TypedDict, Unpack, overload

from nkern.infer.errors import ArgumentError, ArgumentTypeError
from nkern.infer.layout.cluster import Cluster
from nkern.runtime.jit.automatic import Automatic
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.signatures import Parameters


class _Options(TypedDict, total=False):
    donate: Parameters
    static: Parameters
    fuse: str
    auto: bool
    memory_limit: float | None
    cluster: Cluster | None


@overload
def jit(f: Callable[..., object], **options: Unpack[_Options]) -> Jitted: ...
@overload
def jit(**options: Unpack[_Options]) -> Callable[[Callable[..., object]], Jitted]: ...
def jit(
    f: Callable[..., object] | None = None,
    *,
    donate: Parameters = (),
    static: Parameters = (),
    fuse: str = "parallel",
    auto: bool = False,
    memory_limit: float | None = None,
    cluster: Cluster | None = None,
) -> Any:
    """Return `f` as a function that is traced once for each signature, and run as fused kernels and collectives.

    Arguments and results may be nested dicts, lists and tuples. Integers and floats are run-time values.

    Args:
        donate: the positions or names of arguments whose memory the results may reuse. They cannot be used afterwards.
        static: the positions or names of arguments whose values shape the plan.
        fuse: "none" gives each op a kernel, "producers" fuses ops with those that read them, and "parallel" also
            lets independent kernels share a launch.
        auto: choose the layouts of all the ops together, and of the broadcast arguments that the results replace.
        memory_limit: with `auto`, the most bytes that a rank's tensors may take.
        cluster: the machines to plan for and predict the times of, in place of this job's.

    >>> @nk.jit
    ... def squared_distance(x, y):
    ...     return nk.sum((x - y) ** 2)
    >>> float(squared_distance(nk.arange(4.0, sbp=nk.S(0)), 1.0))
    6.0
    """
    if not isinstance(cluster, Cluster | None):
        raise ArgumentTypeError(f"jit: cluster is {cluster!r:.60}.", "Pass an nk.infer.Cluster.")
    options: dict[str, Any] = {"donate": donate, "static": static, "fuse": fuse, "cluster": cluster}
    make: Callable[..., Jitted] = functools.partial(Jitted, **options)
    if auto:
        make = functools.partial(Automatic, **options, memory_limit=_as_limit(memory_limit))
    elif memory_limit is not None:
        raise ArgumentError("jit: memory_limit guides the automatic choice of layouts.", "Pass auto=True too.")
    return make if f is None else make(f)


def _as_limit(limit: object) -> int | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) >= 1:
        raise ArgumentError(f"jit: memory_limit is {limit!r:.60}.", "Pass a number of bytes, such as 8 * 2**30.")
    return int(min(float(limit), 2**62))
