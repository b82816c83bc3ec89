"""The axis that `vmap` maps over, and the values that have it. It is always their first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nkern.infer import dtypes
from nkern.infer.ir.builtin import Broadcast
from nkern.infer.ir.graph import Value
from nkern.infer.layout.sbp import S
from nkern.infer.layout.spec import TensorSpec, even_cuts
from nkern.infer.primitives import calls, loops
from nkern.infer.primitives.elementwise import where
from nkern.infer.primitives.movement import Reshape


class Mapped(NamedTuple):
    """What stands for one example's value: that of every example if it `is_batched`, or else one that they share."""

    value: Value
    is_batched: bool


@dataclass(frozen=True)
class MappedAxis:
    """The examples of one call of `vmap`.

    Attributes:
        layout: that of an argument which is split along the axis, if there is one.
        active: in a branch or an iteration that only some examples take, which those are.
    """

    size: int
    layout: TensorSpec | None = None
    active: Value | None = None

    def mesh_axes(self, spec: TensorSpec) -> tuple[int, ...]:
        """Return the mesh axes that can split the examples of a tensor."""
        if self.layout is None or spec.mirrored or spec.placement.shape != self.layout.placement.shape:
            return ()
        return self.layout.splitters(0)

    def free_mesh_axes(self, specs: Sequence[TensorSpec]) -> list[int]:
        """Return those of them that split no axis of any of some tensors."""
        return [m for m in self.mesh_axes(specs[0]) if all(spec.sbp[m].axis is None for spec in specs)]

    def stacked(self, spec: TensorSpec, mesh_axes: Sequence[int] | None = None) -> TensorSpec:
        """Describe all the examples of a tensor. Some mesh axes split the examples, whatever they did before."""
        mesh_axes = tuple(self.mesh_axes(spec) if mesh_axes is None else mesh_axes)
        whole = loops.stack_spec(spec, self.size)
        sbp = tuple(S(0) if m in mesh_axes else entry for m, entry in enumerate(whole.sbp))
        cuts = list(whole.cuts)
        for axis, extent in enumerate(whole.shape):
            splitters = tuple(m for m, entry in enumerate(sbp) if entry.axis == axis)
            if splitters != whole.splitters(axis):
                cuts[axis] = even_cuts(extent, [spec.placement.shape[m] for m in splitters])
        if self.layout is not None and mesh_axes == self.layout.splitters(0):
            cuts[0] = self.layout.cuts[0]
        return replace(whole, sbp=sbp, cuts=tuple(cuts), batch_axis=0)

    def batched(self, x: Mapped) -> Value:
        """Return the value of every example, repeating one that they share."""
        if x.is_batched:
            return x.value
        graph = x.value.graph
        spec = self.stacked(x.value.spec.resolved())
        if x.value.constant is not None:
            return graph.full(spec, x.value.constant)
        return self.guarded(graph.box(graph.add(Broadcast(spec.shape), [x.value]), spec))

    def among_active(self, chosen: Value) -> Value:
        """Return whether each example is both chosen and active."""
        return chosen if self.active is None else chosen & self.is_active(chosen)

    def is_active(self, beside: Value) -> Value:
        """Return whether each example is active, to broadcast against a batched value."""
        assert self.active is not None
        return lined_up(self.active, beside)

    def guarded(self, x: Value) -> Value:
        """Return a batched value whose inactive examples get no gradient, not even a NaN from what they computed."""
        if self.active is None or not dtypes.is_inexact(x.dtype):
            return x
        return calls.derived(x, lambda g, y, x, active: [where(lined_up(active, g), g, 0)], [x], self.active)


def lined_up(line: Value, beside: Value) -> Value:
    """Return a vector with an element for each example, with the placement and the number of axes of a value."""
    if line.placement is not beside.placement:
        line = line.graph.box(line, line.spec.resolved().moved(beside.placement))
    return padded(line, beside.ndim)


def padded(x: Value, ndim: int) -> Value:
    """Return a batched value with axes of extent 1 after its first, so that its examples broadcast as they did."""
    return reshaped(x, (x.shape[0], *[1] * (ndim - x.ndim), *x.shape[1:]))


def reshaped(x: Value, shape: tuple[int, ...]) -> Value:
    return x if shape == x.shape else x.graph.add(Reshape(shape), [x])


def swapped(x: Value) -> Value:
    """Return a value with its first two axes exchanged."""
    return x.transpose((1, 0, *range(2, x.ndim)))
