"""Names what `jit` has traced, so that it can be handled as any other job."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from nkern.arrays.devices import device_of
from nkern.arrays.transfers import copied
from nkern.infer.builder.job import Job
from nkern.infer.builder.naming import Argument
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import tape
from nkern.runtime.signatures import Signature
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import ARRAYS, Trace


def traced_job(
    name: str, function: Callable[..., Any], signature: Signature, trace: Trace, results: Sequence[Any], tree: Any
) -> Job:
    """Return the job. What was passed is fed by default, and a leaf of a tree is named as "weights.up.0"."""
    graph, names = trace.graph, dict[int, str]()
    try:
        parameters = inspect.signature(function).parameters.values()
        positional = dict(
            enumerate(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        )
    except ValueError:
        positional = {}
    for place, (key, *path) in signature.paths().items():
        names[place] = _joined(key if isinstance(key, str) else positional.get(key, f"argument_{key}"), path)
    pairs = zip(tree.paths(), results, strict=True)
    outputs = [(_joined("result", path), trace.value(x)) for path, x in pairs if isinstance(x, Tensor)]
    arguments: dict[str, Argument] = {}
    for at, x in enumerate(trace.leaves):
        label = names.get(at, f"captured_{at - len(signature.leaves)}")
        label += f"_{at}" * (label in arguments)
        arguments[label] = Argument(label, _kept(x))
    for label, x, initial in zip(arguments, trace.stand_ins, trace.initial, strict=True):
        if initial is not None and x._value is not initial:
            outputs.append((f"{label}.assigned", x._value))
    # A feed need not come with the reduced form that the traced tensor had.
    twins = {x.reduced for x in graph.values if x.reduced}
    graph.values = [x for x in graph.values if x not in twins]
    for x in graph.values:
        x.reduced = None
    job = Job._traced(name, graph, list(arguments.values()), outputs)
    job._names.fingerprints = trace.fingerprints
    return job


def _joined(stem: str, path: Sequence[Any]) -> str:
    return ".".join([stem, *map(str, path)]).replace("/", ".")


def _kept(x: Any) -> Any:
    if isinstance(x, Tensor):
        return tape.snapshot(x)
    return None if isinstance(x, TensorSpec) else copied(x, device_of(x)) if isinstance(x, ARRAYS) else x
