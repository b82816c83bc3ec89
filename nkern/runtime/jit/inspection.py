"""Names what `jit` has traced, so that it can be handled as any other job."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nkern.arrays.devices import ARRAY_TYPES, device_of
from nkern.arrays.transfers import copied
from nkern.infer.builder.job import Job
from nkern.infer.builder.naming import Argument
from nkern.infer.errors import TracingError
from nkern.infer.ir.graph import Leaf
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import tape
from nkern.runtime.draws import KEY_FIX, DrawnSource
from nkern.runtime.running.bindings import Inputs
from nkern.runtime.signatures import Signature
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace

if TYPE_CHECKING:
    from optree import PyTreeSpec


def traced_job(
    name: str,
    function: Callable[..., object],
    signature: Signature,
    trace: Trace,
    results: Sequence[object],
    tree: "PyTreeSpec",
) -> Job:
    """Return the job. What was passed is fed by default, and a leaf of a tree is named as "weights.up.0"."""
    if trace.graph.tape.effects:
        raise TracingError("a job cannot hold one of NumPy's generators.", KEY_FIX)
    names = _leaf_names(function, signature, len(trace.leaves))
    pairs = zip(tree.paths(), results, strict=True)
    outputs = [(_joined("result", path), trace.value(x)) for path, x in pairs if isinstance(x, Tensor)]
    for label, x, initial in zip(names, trace.stand_ins, trace.initial, strict=True):
        if initial is not None and x._value is not initial:
            outputs.append((f"{label}.assigned", x._value))
    # A feed need not come with the reduced copy that the traced tensor had.
    graph = trace.graph
    copies = {x.reduced for x in graph.values if x.reduced}
    graph.values = [x for x in graph.values if x not in copies]
    for x in graph.values:
        x.reduced = None
    job = Job._traced(name, graph, list(map(Argument, names, map(_kept, trace.leaves))), outputs)
    job._names.fingerprints = trace.fingerprints
    return job


def input_names(function: Callable[..., object], signature: Signature, inputs: Inputs) -> dict[int, str]:
    """Return what each of a plan's inputs holds, in terms of the function's parameters."""
    names = _leaf_names(function, signature, inputs.count or 0)
    # For each run-time number, the positions of the leaves that it is computed from.
    origins: list[set[int]] = []
    for operation, operands in inputs.tape.entries:
        numbers = [origins[x.index] for x in operands if isinstance(x, Number)]
        origins.append(set(operands) if operation is None else set().union(*numbers))
    found = {}
    for index, (source, _) in enumerate(inputs.sources):
        if isinstance(source, Leaf):
            found[index] = f"the argument {names[source.position]}"
        elif isinstance(source, DrawnSource):
            found[index] = "random numbers"
        elif isinstance(source, Number) and origins[source.index]:
            listed = " and ".join(names[position] for position in sorted(origins[source.index]))
            is_passed = inputs.tape.entries[source.index][0] is None
            found[index] = f"the argument {listed}" if is_passed else f"computed from {listed}"
        else:
            found[index] = "a constant"
    return found


def _leaf_names(function: Callable[..., object], signature: Signature, count: int) -> list[str]:
    """Return a name of its own for each leaf. Those beyond the signature's were captured."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    positional = {at: x.name for at, x in enumerate(parameters) if x.kind <= x.POSITIONAL_OR_KEYWORD}
    passed = {}
    for position, (key, *path) in signature.paths().items():
        stem = key if isinstance(key, str) else positional.get(key, f"argument_{key}")
        passed[position] = _joined(stem, path)
    names: dict[str, None] = {}
    for position in range(count):
        name = passed.get(position, f"captured_{position - len(signature.leaves)}")
        names[f"{name}_{position}" if name in names else name] = None
    return list(names)


def _joined(stem: str, path: Sequence[object]) -> str:
    return ".".join([stem, *map(str, path)]).replace("/", ".")


def _kept(x: object) -> object:
    """Return a leaf as it is now, or None for a spec, which has to be fed."""
    if isinstance(x, Tensor):
        return tape.snapshot(x)
    if isinstance(x, ARRAY_TYPES):
        return copied(x, device_of(x))
    return None if isinstance(x, TensorSpec) else x
