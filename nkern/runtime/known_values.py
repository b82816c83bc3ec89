"""Works out, during tracing, the small tensors that depend on no argument.

NumPy programs steer Python with arrays: `for i in np.arange(n)`, or `np.roll(f, shifts[i])` with a global table. Such a
tensor is made of constants and of captured integer tables, so the plan may depend on its value, for as long as the
tables keep theirs.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from nkern.arrays.transfers import to_host
from nkern.infer.dtypes import Array
from nkern.infer.ir.builtin import Box, Constant, Input, Iota
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.infer.ir.op import Factored
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import world
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import LOCAL, Trace

MOST_ELEMENTS = 2**16


def table_of(leaf: Any) -> Array | None:
    """Return a copy of a captured tensor or array, if every rank can read it alone and it may be a table."""
    is_table = isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0 and leaf.dtype.kind in "biu"
    if not is_table:
        return None
    if not isinstance(leaf, Tensor):
        return np.array(leaf)
    is_everywhere = leaf.spec.is_broadcast and leaf.placement.size == world.world_size()
    return to_host(leaf._shard) if is_everywhere and leaf._shard is not None else None


class KnownValues:
    """The values that one trace has been asked for.

    Attributes:
        tables: the captured leaves that they depend on, by position.
    """

    def __init__(self, first_table: int | None) -> None:
        """The leaves from `first_table` on may be read, or none if it is None."""
        self.tables: dict[int, Array] = {}
        self._first_table = first_table
        self._known: dict[Value, Array] = {}

    def of(self, trace: Trace, x: Tensor) -> Array | None:
        """Return a tensor's values, or None if they are not known until run time."""
        value = trace.value(x)
        if value not in self._known:
            # A micro-batch is traced once, and stands for all.
            values = self._ancestors(trace, value) if trace.graph.phase.run is None else None
            if values is None:
                return None
            self._known[value] = self._computed(values)
        return self._known[value].copy()

    def _ancestors(self, trace: Trace, result: Value) -> list[Value] | None:
        """Return, in order, the values that lead to one from those that are known. Inputs become known here."""
        found = {result}
        waiting = [result]
        tables: dict[int, Array] = {}
        inputs: dict[Value, Array] = {}
        while waiting:
            value = waiting.pop()
            if value in self._known:
                continue
            if value.size > MOST_ELEMENTS:
                return None
            if isinstance(value.op, Input):
                array = self._input(trace, value, tables)
                if array is None:
                    return None
                inputs[value] = array
            elif not _is_same_anywhere(value):
                return None
            waiting += [x for x in value.inputs if x not in found]
            found.update(value.inputs)
        self.tables |= tables
        self._known |= inputs
        return sorted(found, key=lambda value: value.number)

    def _input(self, trace: Trace, value: Value, tables: dict[int, Array]) -> Array | None:
        source = trace.graph.sources[value.input_index]
        if isinstance(source, np.ndarray):
            return np.array(source, order="C") if value.spec.is_broadcast else None
        if not isinstance(source, Leaf) or self._first_table is None or source.position < self._first_table:
            return None
        table = table_of(trace.leaves[source.position])
        if table is None:
            return None
        tables[source.position] = table
        return np.ascontiguousarray(table)

    def _computed(self, values: list[Value]) -> Array:
        """Run the ops on this rank alone, which may be the only one that is tracing."""
        from nkern.infer.passes.planner import make_plan
        from nkern.runtime.running.program import Program

        graph = Graph()
        arrays: list[Array] = []
        copies: dict[Value, Value] = {}
        for value in values:
            spec = TensorSpec.create(value.shape, value.dtype, LOCAL, B)
            if value in self._known:
                copies[value] = graph.input(spec, None)
                arrays.append(self._known[value])
            elif isinstance(value.op, Box):
                copies[value] = copies[value.inputs[0]]
            elif isinstance(value.op, Constant | Iota):
                copies[value] = graph.add(replace(value.op, spec=spec))
            else:
                copies[value] = graph.add(value.op, [copies[x] for x in value.inputs], value.output)
        plan = make_plan(graph, [copies[values[-1]]], 0)
        return np.array(Program.on_arrays(plan, tape=graph.tape).run(arrays)[0])


def _is_same_anywhere(value: Value) -> bool:
    """Return whether a value follows from its operands' alone, whatever their layouts."""
    op = value.op
    if isinstance(op, Box):
        # An alias is where a gradient starts, which a Python number would not carry.
        return value.spec is not value.inputs[0].spec or value.dtype.kind in "biu"
    return isinstance(op, Factored | Constant | Iota) and not op.numbers and not value.spec.mirrored
