"""Groups primitives that were added by calls, rather than by `add_op`, into one op for each call."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from nkern.infer.job.graph import Value
from nkern.infer.signature import OpConfig
from nkern.infer.symbols import Symbol

_PLAIN = (type(None), bool, int, float, str)


def calls(values: Sequence[Value], wanted: Collection[Value]) -> Iterator[tuple[list[Value], list[Value]]]:
    """Give each call's values and its outputs: its last value, and any that is read elsewhere or `wanted`.

    An input is a call of its own, before the one that brought it in.
    """
    groups: list[list[Value]] = []
    open_group: list[Value] = []
    for value in values:
        if value.config.op == "input":
            groups.append([value])
            continue
        if open_group and value.call is not open_group[0].call:
            groups.append(open_group)
            open_group = []
        open_group.append(value)
    groups += [open_group] if open_group else []
    homes = {value: index for index, group in enumerate(groups) for value in group}
    exposed = {*wanted, *(x for value in values for x in value.inputs if homes.get(x) != homes[value])}
    for group in groups:
        yield group, [group[-1], *(x for x in group[:-1] if x in exposed)]


def config_of(value: Value) -> OpConfig:
    """Return the name of the call that added a value, with those of its arguments that are plain data."""
    function, *arguments = (value.call and value.call.applied) or (lambda: None,)
    attributes = dict(zip(inspect.signature(function).parameters, arguments, strict=False))
    return OpConfig.of(value.label, **{name: x for name, x in attributes.items() if _is_plain(x)})


def _is_plain(x: Any) -> bool:
    return all(map(_is_plain, x)) if type(x) is tuple else type(x) in _PLAIN or isinstance(x, Symbol | np.dtype)
