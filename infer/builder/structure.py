"""A job's structure as JSON that loads again, and as Graphviz.

Loading replays the ops that were added, and the primitives of those that were traced, and completes the job again.
The derived ops and each output's description are there for viewers.
"""

import dataclasses
import json
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.builder.entries import JobOp, JobTensor
from nkern.infer.errors import Error, FormatError
from nkern.infer.functions import optimizers
from nkern.infer.ir.graph import Leaf, Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout.sbp import sbp_text
from nkern.infer.layout.symbols import Symbol
from nkern.infer.primitives import configs
from nkern.infer.stored import read_json

if TYPE_CHECKING:
    from nkern.infer.builder.job import Job

FORMAT = "nkern-job/1"

_OPTIMIZERS = {"SGD": optimizers.SGD, "AdamW": optimizers.AdamW}


def to_json(job: "Job") -> str:
    """Return the JSON. Each symbol is written once, in a table."""
    symbols: dict[Symbol, int] = {}

    def encoded(x: Any) -> Any:
        if isinstance(x, Symbol):
            return {"symbol": symbols.setdefault(x, len(symbols)), "text": repr(x)}
        if isinstance(x, np.dtype):
            return {"dtype": x.name}
        if isinstance(x, complex):
            return {"complex": encoded((x.real, x.imag))}
        if isinstance(x, tuple):
            return list(map(encoded, x))
        return {"float": repr(x)} if isinstance(x, float) and not math.isfinite(x) else x

    def described(op: JobOp) -> dict[str, Any]:
        entry = {"name": op.name, "type": op.type, "origin": op.origin, "line": op.line, "inputs": encoded(op.inputs)}
        entry["attributes"] = {key: encoded(x) for key, x in op.config.attributes}
        entry["placement"], entry["outputs"] = encoded(op.placement), list(map(_tensor, op.outputs))
        if op.origin == "traced":
            own = {x: index for index, x in enumerate(op._values)}
            entry["results"] = [own[x._values[0]] for x in op.outputs]
            entry["primitives"] = [
                {
                    "op": x.config.op,
                    "attributes": {key: encoded(item) for key, item in x.config.attributes},
                    "inputs": [own.get(y, job._names.of_values[y]) for y in x.inputs],
                }
                for x in op._values
            ]
        return entry

    stored: dict[str, Any] = {"format": FORMAT, "name": job.name, "complete": job.is_complete, "train": None}
    if config := job.train_config:
        kind = next(name for name, kind in _OPTIMIZERS.items() if isinstance(config.optimizer, kind))
        settings = {key: np.asarray(x).tolist() for key, x in dataclasses.asdict(config.optimizer).items()}
        stored["train"] = {**vars(config), "optimizer": {"type": kind, **settings}}
    stored.update(outputs=job.outputs, ops=list(map(described, job.ops.values())))
    return json.dumps({**stored, "symbols": [x.to_bytes().decode() for x in symbols]}, indent=1)


def _tensor(x: JobTensor) -> dict[str, Any]:
    fields = ("name", "shape", "batch_axis", "split_axis", "is_list", "is_mirrored", "boxing_disabled")
    return {**{name: getattr(x, name) for name in fields}, "dtype": x.dtype.name, "sbp": list(map(repr, x.sbp))}


def from_json(cls: type["Job"], text: str | bytes, name: str | None) -> "Job":
    """Return a new job. If the text is bad, none is left behind."""
    stored = read_json(text, FORMAT)
    job, where = cls(stored.get("name", "") if name is None else name), "symbols"
    try:
        symbols = [Symbol.from_bytes(x.encode()) for x in stored["symbols"]]

        def decoded(x: Any) -> Any:
            if isinstance(x, dict) and "symbol" in x:
                return symbols[_among(x["symbol"], range(len(symbols)), "a symbol's number")]
            if isinstance(x, dict) and "complex" in x:
                return complex(*decoded(x["complex"]))
            if isinstance(x, dict):
                return dtypes.as_dtype(x["dtype"]) if "dtype" in x else float(x["float"])
            return tuple(map(decoded, x)) if isinstance(x, list) else x

        where = "ops"
        for index, op in enumerate(list.copy(stored["ops"])):
            where = f"ops[{index}]"
            attributes = {key: decoded(x) for key, x in op["attributes"].items()}
            if _among(op["origin"], ("added", "traced", "derived"), "origin") == "added":
                job._add(op["type"], decoded(list.copy(op["inputs"])), op["name"], attributes, "added", str(op["line"]))
            elif op["origin"] == "traced":
                _retrace(job, op, attributes, decoded)
        where = "train"
        if (train := stored["train"]) is not None:
            settings = dict(train["optimizer"])
            optimizer = _OPTIMIZERS[settings.pop("type")](**settings)
            job.train(train["loss"], optimizer, train["learning_rate"], train["loss_scale"])
        where = "outputs"
        if _among(stored["complete"], (False, True), "complete") and job.ops:
            job.complete(list.copy(stored["outputs"]))
        job.is_complete = stored["complete"]
    except (Error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        job.discard()
        cause = f"it lacks {error}." if type(error) is KeyError else getattr(error, "cause", f"{error}.")
        raise FormatError(f"the job's {where} cannot be loaded: {cause:.300}") from error
    return job


def _among(x: Any, options: Any, field: str) -> Any:
    if x not in options or type(x) is not type(options[0]):
        raise FormatError(f"{field} cannot be {x!r:.60}.")
    return x


def _retrace(job: "Job", op: dict[str, Any], attributes: dict[str, Any], decoded: Any) -> None:
    graph, values = job._graph, list[Value]()
    job._names.check_name(op["name"])
    graph.begin(str(op["type"]), str(op["line"]))
    for primitive in op["primitives"]:
        inputs = [job.tensor(x)._values[0] if isinstance(x, str) else values[x] for x in primitive["inputs"]]
        own = {key: decoded(x) for key, x in primitive["attributes"].items()}
        if primitive["op"] == "input":
            values.append(graph.input(own["spec"], Leaf(job._names.add_argument(op["name"]))))
        else:
            kind, output = configs.primitive(OpConfig.of(primitive["op"], **own))
            values.append(graph.add(kind, inputs, output))
    job._names.wrap(
        op["name"],
        OpConfig.of(graph.call.label, **attributes),
        values,
        [JobTensor(job, "", [values[at]]) for at in op["results"]],
        "traced",
    )


def to_dot(job: "Job") -> str:
    """Return Graphviz source, in which an edge shows its tensor's shape and layout."""
    numbers = {name: index for index, name in enumerate(job.ops)}
    lines = [f"digraph {_quoted(job.name)} {{", "  node [shape=box];"]
    for index, op in enumerate(job.ops.values()):
        style = ", style=dashed" if op.origin == "derived" else ", style=rounded" if not op.inputs else ""
        lines.append(f"  op{index} [label={_quoted(op.name, op.type)}{style}];")
        for x in (job.tensor(name) for name in op.inputs if isinstance(name, str)):
            label = _quoted(f"{x.shape} {x.dtype}", "mirrored" if x.is_mirrored else sbp_text(x.sbp))
            lines.append(f"  op{numbers[x.name.partition('/')[0]]} -> op{index} [label={label}];")
    return "\n".join([*lines, "}\n"])


def _quoted(*lines: str) -> str:
    """Graphviz reads escapes and HTML's entities even inside quotes."""
    printable = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    escaped = (line.replace("&", "&amp;").replace("\\", "\\\\").replace('"', '\\"') for line in printable)
    return '"' + "\\n".join(escaped) + '"'
