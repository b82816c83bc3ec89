"""How each primitive runs on all of `vmap`'s examples at once.

The examples are one more factor of the same op, so its layout rules follow as they always do. An op that broadcasts
only needs its operands lined up, and one that names axes has them shifted. Any other runs in a loop.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, cast

from nkern.infer import dtypes
from nkern.infer.ir.builtin import Box, Broadcast, summed_to
from nkern.infer.ir.factors import axis_names
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Op
from nkern.infer.ir.routines import SpecialRoutine
from nkern.infer.ir.scalar import check
from nkern.infer.primitives.attention import Attention, AttentionGradient
from nkern.infer.primitives.calls import Call, Options
from nkern.infer.primitives.elementwise import Map, where
from nkern.infer.primitives.indexed import Gather, ScatterAdd
from nkern.infer.primitives.movement import Concat, Reshape, Slice, Transpose, Update, broadcast_to
from nkern.infer.primitives.reduction import Matmul, Reduce
from nkern.infer.primitives.shards import CallEach, Each
from nkern.infer.transforms.loops import add_scan, scanned
from nkern.infer.transforms.mapped_axis import Mapped, MappedAxis, padded, reshaped, swapped

_OnShards = TypeVar("_OnShards", Each, CallEach)

# The routines that work along one `axis`, or on the last two, of operands that all have the same other axes.
_ALONG_AXES = {SpecialRoutine.SCAN, SpecialRoutine.CARRY, "recurrence", "fft", "triangle", "matmul"}
_ALONG_AXES |= {"sort", "argsort", "merge", "top_k", "best"}


def batched_op(axis: MappedAxis, old: Value, operands: Sequence[Mapped]) -> Value:
    """Return the result of a value's op for every example, given what stands for each of its operands."""
    if axis.active is not None:
        return _for_active(axis, old, operands)
    return _batched(axis, old, operands)


def can_fail(op: Op) -> bool:
    """Return whether an op reports some operands as faults."""
    return (isinstance(op, Map) and op.function is check) or (isinstance(op, Call) and bool(op.failure))


def _batched(axis: MappedAxis, old: Value, operands: Sequence[Mapped]) -> Value:
    graph = old.graph
    op = old.op
    first = operands[0].value

    def on_all(new: Op) -> Value:
        return graph.add(new, [axis.batched(x) for x in operands], old.output)

    def shifted(index: int) -> int:
        return index % old.ndim + 1

    match op:
        case Map():
            return graph.add(op, _aligned(operands, old.ndim))
        case Matmul():
            return _matmul(axis, old, *operands)
        case Broadcast():
            return broadcast_to(padded(first, old.ndim + 1), (axis.size, *old.shape))
        case Reshape():
            return reshaped(first, (axis.size, *old.shape))
        case Transpose():
            return on_all(Transpose((0, *map(shifted, op.axes))))
        case Reduce():
            return on_all(replace(op, axes=tuple(map(shifted, op.axes))))
        case Concat():
            return on_all(Concat(shifted(op.axis)))
        case Slice() | Update():
            return on_all(replace(op, window=((0, 1, axis.size, None), *op.window)))
        case Gather():
            return graph.add(Gather(shifted(op.axis)), list(map(_with_first_axis, operands)))
        case ScatterAdd():
            _, positions, values = operands
            layout = graph.full(axis.stacked(old.signature.inputs[0]), 0)
            return graph.add(ScatterAdd(shifted(op.axis)), [layout, _with_first_axis(positions), axis.batched(values)])
        case Box():
            return _box(axis, old, op, first)
        case Attention() | AttentionGradient() if not operands[3].is_batched:
            return _attention(axis, old, operands)
        case Call():
            return _call(axis, old, op, operands)
        case Each():
            return on_all(replace(_on_stacked_shards(axis, op), axis=op.axis + 1))
        case CallEach() if op.routine in _ALONG_AXES:
            return on_all(replace(_on_stacked_shards(axis, op), options=_along_next_axis(op.options)))
    return _looped(axis, old, operands)


def _for_active(axis: MappedAxis, old: Value, operands: Sequence[Mapped]) -> Value:
    """Inactive examples are computed too, but must cause no fault, nor spoil the gradient of what is shared."""
    op = old.op
    if can_fail(op):
        return _batched(axis, old, _harmless(axis, op, operands))
    is_shared = [not x.is_batched and dtypes.is_inexact(x.value.dtype) and x.value.constant is None for x in operands]
    if not any(is_shared):
        return _batched(axis, old, operands)
    is_elementwise = isinstance(op, Map) or (isinstance(op, Call) and op.routine == SpecialRoutine.MAP)

    def guarded(x: Mapped, shared: bool) -> Mapped:
        if is_elementwise and shared:
            return Mapped(axis.batched(x), True)
        if isinstance(op, Matmul) and x.is_batched:
            return Mapped(where(axis.is_active(x.value), x.value, 0), True)
        return x

    return axis.guarded(_batched(axis, old, list(map(guarded, operands, is_shared))))


def _harmless(axis: MappedAxis, op: Op, operands: Sequence[Mapped]) -> list[Mapped]:
    """Return operands in which the inactive examples have a valid position, or the identity matrix."""
    first = axis.batched(operands[0])
    if isinstance(op, Map):
        positions = axis.batched(operands[1])
        valid = first | ~axis.is_active(first)
        return [Mapped(valid, True), Mapped(where(axis.is_active(positions), positions, 0), True)]
    rows, columns = (first.graph.iota(first.shape[-2:], index, first.placement) for index in (0, 1))
    return [Mapped(where(axis.is_active(first), first, rows == columns), True), *operands[1:]]


def _aligned(operands: Sequence[Mapped], ndim: int) -> list[Value]:
    """Return operands that broadcast, given the most axes that one example of any has."""
    return [padded(x.value, ndim + 1) if x.is_batched else x.value for x in operands]


def _with_first_axis(x: Mapped) -> Value:
    return x.value if x.is_batched else reshaped(x.value, (1, *x.value.shape))


def _box(axis: MappedAxis, old: Value, op: Box, x: Value) -> Value:
    """The examples stay split, unless the user asks for another split along the same mesh axis."""
    if not op.is_stated and op.spec is old.inputs[0].spec:
        return x.graph.alias(x)
    mesh_axes = axis.free_mesh_axes([op.spec]) if op.is_stated else None
    return x.graph.add(replace(op, spec=axis.stacked(op.spec, mesh_axes)), [x])


def _matmul(axis: MappedAxis, old: Value, a: Mapped, b: Mapped) -> Value:
    """Vectors that meet one shared matrix are the rows of a single matmul."""
    graph = old.graph
    shape = (axis.size, *old.shape)
    if old.ndim == 2 and not b.is_batched and old.shape[0] == 1:
        rows = reshaped(a.value, (axis.size, a.value.shape[2]))
        return reshaped(graph.add(Matmul(), [rows, b.value]), shape)
    if old.ndim == 2 and not a.is_batched and old.shape[1] == 1:
        rows = reshaped(b.value, b.value.shape[:2])
        return reshaped(graph.add(Matmul(), [rows, a.value.mT]), shape)
    return graph.add(Matmul(), _aligned([a, b], old.ndim))


def _attention(axis: MappedAxis, old: Value, operands: Sequence[Mapped]) -> Value:
    """The examples join the op's own batch axis. Keys or a mask that all of that shares are not repeated."""
    batch = old.inputs[0].shape[0]
    _, k, v, *_ = operands
    shares_keys = isinstance(old.op, Attention) and not (k.is_batched or v.is_batched)
    has_mask = len(operands) == (5 if isinstance(old.op, Attention) else 6)

    def joined(at: int, x: Mapped) -> Value:
        may_share = (at in (1, 2) and shares_keys) or (at == 4 and has_mask and not x.is_batched)
        if at == 3 or (may_share and x.value.shape[0] == 1):
            return x.value
        each = axis.batched(x)
        inner = each.shape[2:]
        return reshaped(broadcast_to(each, (axis.size, batch, *inner)), (axis.size * batch, *inner))

    result = old.graph.add(old.op, [joined(at, x) for at, x in enumerate(operands)], old.output)
    return summed_to(reshaped(result, (axis.size, batch, *old.shape[1:])), (axis.size, *old.shape))


def _call(axis: MappedAxis, old: Value, op: Call, operands: Sequence[Mapped]) -> Value:
    """A routine that cannot take another axis is called for each of a rank's examples, so those stay split."""
    graph = old.graph
    terms, result_terms = ([term.strip() for term in side.split(",")] for side in op.notation.split("->"))
    if op.stacked:
        terms = [_with_ellipsis(term) if at in op.stacked else term for at, term in enumerate(terms)]
        result_terms = list(map(_with_ellipsis, result_terms))
    results = tuple(((axis.size, *shape), dtype) for shape, dtype in op.results)
    stacked = replace(op, results=results, stacked=(), notation=f"{','.join(terms)} -> {','.join(result_terms)}")
    if _is_solve_of_shared_matrix(old, op, operands):
        return _solved_as_columns(axis, old, op, *operands)

    varying = [term for term, x in zip(terms, operands, strict=True) if x.is_batched]
    if all(term.startswith("... ") or term == "..." for term in [*varying, *result_terms]):
        leading = old.ndim - _named_axes(result_terms[old.output])
        ndims = [1 + leading + _named_axes(term) for term in terms]
        inputs = [padded(x.value, n) if x.is_batched else x.value for x, n in zip(operands, ndims, strict=True)]
        return graph.add(stacked, inputs, old.output)

    is_put = op.routine == "put" and not op.mapped
    if is_put and operands[1].is_batched and old.inputs[1].size == 1:
        return _put_at_one_position(axis, op, *operands)
    is_put = is_put and not operands[1].is_batched
    if is_put or (op.routine in _ALONG_AXES and not op.mapped):
        is_batched = [not (is_put and at == 1) for at in range(len(operands))]
        stacked = replace(stacked, options=_along_next_axis(op.options))
    else:
        is_batched = [x.is_batched or (op.updates and at == 0) for at, x in enumerate(operands)]
        stacked = replace(stacked, mapped=(tuple(is_batched), *op.mapped))
    # No two levels of `vmap` give their factors the same name, since each adds an axis to the result.
    factor = f"mapped.{len(op.results[0][0])}"

    def spelled(term: str, ndim: int, has_factor: bool) -> str:
        names = axis_names(term, ndim)
        return " ".join([factor, *names] if has_factor else names)

    left = map(spelled, terms, [x.ndim for x in old.inputs], is_batched)
    right = [spelled(term, len(shape), True) for term, (shape, _) in zip(result_terms, op.results, strict=True)]
    inputs = [axis.batched(x) if has_factor else x.value for x, has_factor in zip(operands, is_batched, strict=True)]
    return graph.add(replace(stacked, notation=f"{','.join(left)} -> {','.join(right)}"), inputs, old.output)


def _with_ellipsis(term: str) -> str:
    """Undo the spelling out of a user's `...`, whose factors' names begin with a dot."""
    return " ".join(["...", *(name for name in term.split() if not name.startswith("."))])


def _named_axes(term: str) -> int:
    return sum(name != "..." for name in term.split())


def _put_at_one_position(axis: MappedAxis, op: Call, x: Mapped, position: Mapped, values: Mapped) -> Value:
    """A comparison fuses, where the routine would be called for each example."""
    whole = axis.batched(x)
    along = cast(int, dict(op.options)["axis"]) + 1
    shape = tuple(extent if at == along else 1 for at, extent in enumerate(whole.shape))
    places = whole.graph.iota(shape, along, whole.placement)
    return where(places == padded(position.value, whole.ndim), _with_first_axis(values), whole)


def _is_solve_of_shared_matrix(old: Value, op: Call, operands: Sequence[Mapped]) -> bool:
    """Columns cannot be split, so examples that are stay as they are."""
    if op.routine != "lapack" or dict(op.options)["function"] != "solve" or old.ndim != 2:
        return False
    a, b = operands
    return not a.is_batched and len(b.value.spec.cuts[0]) == 2


def _solved_as_columns(axis: MappedAxis, old: Value, op: Call, a: Mapped, b: Mapped) -> Value:
    """Factorise the matrix once, with every example's right-hand sides side by side."""
    rows, columns = old.shape
    sides = reshaped(swapped(b.value), (rows, axis.size * columns))
    solved = old.graph.add(replace(op, results=((sides.shape, old.dtype),)), [a.value, sides])
    return swapped(reshaped(solved, (rows, axis.size, columns)))


def _along_next_axis(options: Options) -> Options:
    return tuple((name, x + 1 if name == "axis" and isinstance(x, int) else x) for name, x in options)


def _on_stacked_shards(axis: MappedAxis, op: _OnShards) -> _OnShards:
    """What the op gives depends on how an example is cut, so that cannot change."""
    mesh_axes = axis.free_mesh_axes([*op.needs, *op.specs])
    needs, specs = (tuple(axis.stacked(spec, mesh_axes) for spec in each) for each in (op.needs, op.specs))
    return replace(op, needs=needs, specs=specs)


def _looped(axis: MappedAxis, old: Value, operands: Sequence[Mapped]) -> Value:
    """Run an op on one example at a time."""
    graph = old.graph
    sequences = {at: scanned(x.value) for at, x in enumerate(operands) if x.is_batched}
    inputs = [sequences[at].parameter if x.is_batched else x.value for at, x in enumerate(operands)]
    result = graph.add(old.op, inputs, old.output)
    _, (stacked,) = add_scan(graph, axis.size, False, [], list(sequences.values()), [result])
    return stacked
