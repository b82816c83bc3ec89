"""Makes a native call of a small program that is called often, so that `code.shortcut` makes it from then on."""

import ctypes
import functools
import math
import sys
import sysconfig
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import ARRAY_TYPES, DeviceArray
from nkern.backends.buffer_map import allocator
from nkern.backends.cpu.objects import WRITABLE, as_built_in, new_array_address
from nkern.comm.timeline import timelines
from nkern.infer import dtypes
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import BufferKind
from nkern.infer.layout.scopes import entered
from nkern.infer.layout.symbols import Symbol
from nkern.infer.passes.plan import Plan
from nkern.native.code import shortcut, stamping
from nkern.native.code.calls import FRAME
from nkern.native.table import NativeCall, Table
from nkern.runtime import tape
from nkern.runtime.cores import thread_count
from nkern.runtime.fingerprints import ArrayReader, ConstantReader, NumberReader, Recipes, array_word, native_history
from nkern.runtime.keys import call_key
from nkern.runtime.native_hook import IN_PLACE, MISSED, HotCall, Shortcut
from nkern.runtime.running.program import Program
from nkern.runtime.tensor_data import Tensor, key_with
from nkern.runtime.tracing import active

# Native code reads a tensor's fields together, and only the GIL keeps another thread from changing them meanwhile.
READS_TENSORS = not sysconfig.get_config_var("Py_GIL_DISABLED")

_FOR_STAMPS = {"get_frame": sys._getframe, "name_key": "__name__", "own_prefix": "nkern.", "array_word": array_word}
# At least so many of our frames lie between the user's and a call that changes a tensor.
_IN_PLACE_DEPTH = 4
native_history += (
    [None] * stamping.REMEMBERED,
    [None] * stamping.REMEMBERED,
    np.zeros(stamping.REMEMBERED + 1, np.int64),
)
_HOLDERS = (np.ndarray, Tensor)
# Native code reads the values of exactly these types, and of no subclass. None has no value to read.
_READ = (*_HOLDERS, int, float, type(None))
_UNCHANGING = (type(None), bool, int, float, str, type, np.dtype, Symbol, types.FunctionType, types.EllipsisType)
# The native code takes its workspace from the C allocator, which reuses small blocks only.
_MOST_TEMPORARIES = 2**21


def extended(before: Shortcut, hot: HotCall, capacity: int) -> Shortcut | None:
    """Return a shortcut that also makes a call, or None if it cannot or already does."""
    program = hot.program
    places = _places(hot.operands, hot.leaves)
    if places is None or not (_is_small(hot) and _is_plain(hot) and _is_told_by_key(hot)):
        return None
    is_on_gpu = any(type(x) is Tensor and x._is_on_gpu for x in hot.operands)
    evaluate = None
    if is_on_gpu or not (program.executable.is_compiled or _is_exact(program.plan)):
        evaluate = _evaluator(hot)
        if evaluate is None:
            return None
    table: Table | None = getattr(before, "table", None)
    if table is None or len(table.addresses) >= capacity:
        table = Table()
    key = call_key(hot.callee, hot.options, [*hot.operands, hot.out])
    words = encoded(key, hot.operands, hot.out)
    if tuple(words) in table.addresses:
        return None
    # No other object may come to have an address that is among the words.
    table.keep(key, *(x for x in hot.operands if type(x) not in _HOLDERS))
    is_in_place = hot.out is IN_PLACE
    has_out = hot.out is not None
    count = 1 if is_in_place else program.results.count
    # The place of `out` is just before those of the results.
    first = shortcut.RESULTS_AT - 1 if has_out else shortcut.RESULTS_AT
    call = NativeCall(
        program,
        leaves=[x._shard if type(x) is Tensor else x for x in hot.leaves],
        places=[len(FRAME) + at for at in places],
        results=range(first, first + program.results.count),
        outs=[hot.out] if has_out and not is_in_place else [],
        is_in_place=is_in_place,
        evaluate=evaluate,
        depth=_IN_PLACE_DEPTH if is_in_place else 1,
    )
    table.add(words, call, thread_count(), [_result(table, hot, at, places) for at in range(count)])
    call_natively = functools.partial(_built_in(), table.buckets)
    # Whoever is making a call holds this, and so the table.
    call_natively.__dict__["table"] = table
    return call_natively


def encoded(key: tuple[Any, ...], operands: Sequence[object], out: object) -> list[int]:
    """Return a call's key as the words that native code reads from its objects. Its last part is that of `out`.

    Python looks at each call for operands that are one object, or read-only. Here the words have to say that too.
    """
    callee, scope, options, *parts = key
    words = [id(scope), id(callee), len(operands)]
    identities = list(map(id, operands))
    for x, part in zip(operands, parts, strict=False):
        words += _words(x, part)
        if type(x) in _HOLDERS:
            words.append(identities.index(id(x)))
    return [*words, *_words(out, parts[-1]), *map(id, options)]


def _words(x: object, part: Any) -> list[int]:
    """Objects are aligned, so what is added to an address tells the kinds apart."""
    if type(x) is np.ndarray:
        shape, strides, dtype = part
        return [id(dtype), len(shape), WRITABLE if x.flags.writeable else 0, *shape, *strides]
    if type(x) is Tensor:
        return [id(part) + 1]
    return [id(part) + 2] if type(x) in (int, float) else [id(x) + 3]


def _is_small(hot: HotCall) -> bool:
    counts = (len(hot.operands), len(hot.options), hot.program.results.count)
    return max(counts) <= shortcut.MOST_OPERANDS and hot.program.plan.arena <= _MOST_TEMPORARIES


def _is_plain(hot: HotCall) -> bool:
    """Return whether all that a call does is to run its kernels, and to give their outputs with fingerprints."""
    program = hot.program
    if program.inputs.captured or (program.recipes is not None and not _can_stamp(program.recipes)):
        return False
    if hot.out is IN_PLACE:
        return _works_in_place(program, hot.operands[0])
    if not program.results.are_outputs or program.effects.reduced:
        return False
    # A tensor that is spent or assigned into has to be changed itself, which an array does not.
    return program.is_local or not (program.owned or program.inputs.scalars or program.copies)


def _is_told_by_key(hot: HotCall) -> bool:
    if hot.out is IN_PLACE:
        # The options of an update are ours: a template, or an operator's function.
        return all(map(_is_told, hot.operands))
    return all(map(_is_told, [*hot.operands, hot.out])) and all(map(_is_unchanging, hot.options))


def _evaluator(hot: HotCall) -> Callable[..., Any] | None:
    """Return what gives a call's one result from its operands' shards: one kernel of NumPy's, or a GPU's batch."""
    program = hot.program
    executable = program.executable
    takes_shards = program.is_plain and [*map(type, hot.operands)] == [Tensor] * len(hot.leaves)
    if not takes_shards or program.results.count != 1 or program.is_local:
        return None
    if all(x._is_on_gpu for x in hot.operands) and not executable.is_small:
        return executable.without_frame()
    return (lambda *shards: executable.run([*shards], (), [])[0]) if executable.is_small else None


def _works_in_place(program: Program, x: Tensor) -> bool:
    """Return whether an update leaves its first operand as it was but for the values, and cannot fail halfway."""
    view = program.plan.outputs[0] if len(program.plan.outputs) == 1 else None
    if view is None:
        return False
    is_same = view.buffer.kind is BufferKind.INPUT and view.buffer.index == 0 and view.is_whole
    keeps_layout = program.plan.output_specs[0] is program.plan.input_specs.get(0) is x.spec
    return is_same and keeps_layout and not program.executable.can_fault


def _result(table: Table, hot: HotCall, at: int, places: Sequence[int]) -> list[int]:
    """Return the record of an output. One that is not new goes to `out`, or to the first operand."""
    program = hot.program
    is_new = hot.out is None
    plan = program.plan
    form = program.results.forms.get(at)
    view = plan.outputs[at]
    spec = plan.output_specs[at]
    shape, dtype = (view.shape, view.dtype) if view else ((), dtypes.uint8)
    make = allocator(shape, dtype)
    key = key_with(spec, form and form.chain.form)
    terms = _terms(program.recipes, at, places) if program.recipes else []
    table.keep(make, key, dtype)
    fields = {"key": id(key), "view": id(form), "terms": table.words(terms), "term_count": len(terms)}
    if is_new:
        fields |= {"make": id(make.func), "arguments": id(make.args), "is_in_tuple": hot.gives_tuple}
        fields["spec"] = 0 if program.is_local else id(spec)
    nbytes = math.prod(shape) * dtype.itemsize
    if is_new and nbytes < memory.POOLED_FROM:
        fields |= {"dtype": id(dtype), "axes": len(shape), "extents": table.words(shape)}
        fields["padded"] = 0 if nbytes < memory.ALIGNED_FROM else nbytes + memory.ALIGNMENT
    return [fields.get(name, 0) for name in shortcut.RESULT]


def _can_stamp(recipes: Recipes) -> bool:
    """Native code follows no recipe that reads another, and gives no result that this rank does not hold."""
    return not recipes.derived and all(recipes.outputs) and len(recipes.readers) <= stamping.MOST_NUMBERS


def _terms(recipes: Recipes, output: int, positions: Sequence[int]) -> list[tuple[int, int]]:
    """Return where native code finds each word of an output's record."""
    recipe = recipes.outputs[output]
    assert recipe is not None
    numbers = [reader for reader in recipes.readers if isinstance(reader, NumberReader)]
    terms = [(stamping.OBJECT, id(recipe.digest))]
    for source in recipe.sources:
        reader = recipes.readers[source]
        match reader:
            case int():
                terms.append((stamping.TENSOR, positions[reader]))
            case ArrayReader():
                terms.append((stamping.ARRAY, positions[reader.position]))
            case NumberReader():
                terms.append((stamping.NUMBER, numbers.index(reader)))
            case ConstantReader():
                terms.append((stamping.OBJECT, id(reader.word)))
    return terms


def _is_exact(plan: Plan) -> bool:
    return all(
        isinstance(kernel, RowStep)
        and all(line.op.is_exact and not dtypes.is_half(line.dtype) for line in kernel.program)
        for step in plan.kernels
        for kernel in step.members
    )


def _places(operands: Sequence[object], leaves: Sequence[object]) -> list[int] | None:
    """Return each leaf's position among the operands, if native code can read every leaf there."""
    places: list[int] = []
    for at, x in enumerate(operands):
        if len(places) < len(leaves) and leaves[len(places)] is x and type(x) in _READ:
            places.append(at)
        elif type(x) in (int, float) or (type(x) in _HOLDERS and not any(x is y for y in operands[:at])):
            return None
    return places if len(places) == len(leaves) else None


def _is_unchanging(x: object) -> bool:
    return all(map(_is_unchanging, x)) if type(x) is tuple else isinstance(x, _UNCHANGING)


def _is_told(x: object) -> bool:
    """Return whether the key says all that the program assumes of an operand."""
    if type(x) is Tensor:
        shard: Any = x._shard
        return READS_TENSORS and type(shard) in ARRAY_TYPES and shard.flags.c_contiguous and not x.spec.pending
    if type(x) is np.ndarray:
        return x.dtype in dtypes.SUPPORTED
    if type(x) is int:
        return abs(x) < 2**63
    return type(x) is not tuple and _is_unchanging(x)


def stamping_objects() -> dict[str, Any]:
    """Return the objects that `stamping.BOUND` names. Native code is given the data of the last, an array."""
    records, codes, offsets = native_history
    return {**_FOR_STAMPS, "records": records, "codes": codes, "offsets": offsets}


@functools.cache
def _built_in() -> Callable[..., Any]:
    objects = {
        "missed": MISSED,
        "none": None,
        "array": np.ndarray,
        "byte": dtypes.uint8,
        "device_array": DeviceArray,
        "tensor": Tensor,
        "float": float,
        "int": int,
        "trace": active,
        "scope": entered,
        "tapes": tape.sessions,
        "profiles": timelines,
        "in_place": IN_PLACE,
        **stamping_objects(),
    }
    addresses = {name: id(x) for name, x in objects.items()}
    addresses |= {"new_array": new_array_address(), "offsets": memory.address(native_history[2])}
    description = shortcut.Shortcut(memory.DATA_OFFSET, tensor_offsets(), READS_TENSORS)
    return as_built_in("shortcut", description, np.array([addresses[name] for name in shortcut.BOUND], np.int64))


@functools.cache
def tensor_offsets() -> tuple[tuple[str, int], ...]:
    """Return where a tensor keeps each of its slots, which is found by what has been put in it."""
    probe = object.__new__(Tensor)
    marks = {name: object() for name in Tensor.__slots__ if name != "__weakref__"}
    for name, mark in marks.items():
        setattr(probe, name, mark)
    words = list((ctypes.c_size_t * (Tensor.__basicsize__ // 8)).from_address(id(probe)))
    return tuple((name, 8 * words.index(id(mark))) for name, mark in marks.items())
