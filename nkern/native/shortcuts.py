"""Gives a small program that is called often an entry, so that `codegen.cpu.shortcut` makes its calls from then on."""

import ctypes
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.backends.buffer_map import allocator
from nkern.backends.cpu import shortcut, stamping
from nkern.backends.cpu.entries import FRAME
from nkern.backends.cpu.objects import WRITABLE, as_built_in, new_array_address
from nkern.comm.timeline import timelines
from nkern.infer import dtypes
from nkern.infer.ir.steps import RowStep
from nkern.infer.layout.scopes import entered
from nkern.infer.layout.symbols import Symbol
from nkern.infer.passes.plan import Plan
from nkern.native.entries import Call, Table
from nkern.runtime import tape
from nkern.runtime.cores import thread_count
from nkern.runtime.executable import Executable
from nkern.runtime.fingerprints import ArrayReader, ConstantReader, NumberReader, Recipes, array_word, native_history
from nkern.runtime.native_hook import IN_PLACE, MISSED, HotCall, Shortcut
from nkern.runtime.program import Program
from nkern.runtime.tensor_data import Tensor, key_with
from nkern.runtime.tracing import active

# Native code reads a tensor's fields together, and only the GIL keeps another thread from changing them meanwhile.
READS_TENSORS = not sysconfig.get_config_var("Py_GIL_DISABLED")

_FOR_STAMPS = (sys._getframe, "__name__", "nkern.", array_word)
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
    function, operands, static, out, program, leaves, is_tuple = hot
    plan, places, is_in_place = program.plan, _places(operands, leaves), out is IN_PLACE
    given, count = [*operands, None if is_in_place else out], len(plan.outputs) - len(program.effects.assigned)
    is_small = max(len(operands), len(static), count) <= shortcut.MOST_OPERANDS and plan.arena <= _MOST_TEMPORARIES
    is_plain = _works_in_place(program, operands[0]) if is_in_place else _only_gives_outputs(program)
    is_plain &= not program.inputs.captured and (program.recipes is None or _can_stamp(program.recipes))
    # The options of an update are ours: a template, or an operator's function.
    is_fixed = is_in_place or all(map(_is_unchanging, static))
    if places is None or not (is_small and is_plain and all(map(_is_told, given)) and is_fixed):
        return None
    evaluate = None
    if not (program.executable.is_compiled or _is_exact(plan)):
        takes_shards = program.is_plain and [*map(type, operands)] == [Tensor] * len(leaves)
        if not (takes_shards and program.executable.is_small and count == 1 and not program.is_local):
            return None
        evaluate = _evaluator(program.executable)
    key = [id(entered.get()), id(function), len(operands)]
    for x in operands:
        key += _words(x) + [[*map(id, operands)].index(id(x))] * (type(x) in _HOLDERS)
    key += *_words(out), *map(id, static)
    table: Table | None = getattr(before, "table", None)
    if table is None or len(table.addresses) >= capacity:
        table = Table()
    if tuple(key) in table.addresses:
        return None
    results = [_result(table, program, at, places, out is None, is_tuple) for at in range(count + is_in_place)]
    first = shortcut.RESULTS_AT - (out is not None)
    call = Call(
        program,
        [x._shard if type(x) is Tensor else x for x in leaves],
        [len(FRAME) + at for at in places],
        range(first, first + count),
        [] if out is None or is_in_place else [out],
        is_in_place,
    )
    named = [x._key if type(x) is Tensor else x.dtype if type(x) is np.ndarray else x for x in given]
    table.kept += entered.get(), function, static, named, evaluate, program.recipes
    depth = _IN_PLACE_DEPTH if is_in_place else 1
    table.add(key, call, thread_count(), evaluate, depth, results=results)
    # Whoever is running an entry holds this, and so the table.
    call_natively = functools.partial(_built_in(), table.buckets)
    call_natively.__dict__["table"] = table
    return call_natively


def _only_gives_outputs(program: Program) -> bool:
    """A tensor that is spent or assigned into has to be changed itself, which an array does not."""
    return (
        program.results.are_outputs
        and not program.effects.reduced
        and (program.is_local or not (program.owned or program.inputs.scalars or program.copies))
    )


def _works_in_place(program: Program, x: Tensor) -> bool:
    """Return whether an update leaves its first operand as it was but for the values, and cannot fail halfway."""
    if len(program.plan.outputs) != 1 or (view := program.plan.outputs[0]) is None:
        return False
    is_same = view.buffer.kind == "input" and view.buffer.index == 0 and view.is_whole
    keeps_layout = program.plan.output_specs[0] is program.plan.input_specs.get(0) is x.spec
    return is_same and keeps_layout and not program.executable.can_fault


def _result(table: Table, program: Program, at: int, places: Sequence[int], is_new: bool, is_tuple: bool) -> list[int]:
    """Return the record of an output. One that is not new goes to `out`, or to the first operand."""
    plan, form = program.plan, program.results.forms.get(at)
    view, spec = plan.outputs[at], plan.output_specs[at]
    shape, dtype = (view.shape, view.dtype) if view else ((), dtypes.uint8)
    make, key = allocator(shape, dtype), key_with(spec, form and form.chain.form)
    terms = _terms(program.recipes, at, places) if program.recipes else []
    table.kept += make, key, dtype
    fields = {"key": id(key), "view": id(form), "terms": table.words(terms), "term_count": len(terms)}
    if is_new:
        fields |= {"make": id(make.func), "arguments": id(make.args), "is_in_tuple": is_tuple}
        fields["spec"] = 0 if program.is_local else id(spec)
    if is_new and make.func is np.empty:
        fields |= {"dtype": id(dtype), "axes": len(shape), "extents": table.words(shape)}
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
        match reader := recipes.readers[source]:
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


def _evaluator(executable: Executable) -> Callable[..., Any]:
    return lambda *shards: executable.run([*shards], (), [])[0]


def _places(operands: Sequence[Any], leaves: Sequence[Any]) -> list[int] | None:
    """Return each leaf's position among the operands, if native code can read every leaf there."""
    places: list[int] = []
    for at, x in enumerate(operands):
        if len(places) < len(leaves) and leaves[len(places)] is x and type(x) in _READ:
            places.append(at)
        elif type(x) in (int, float) or (type(x) in _HOLDERS and not any(x is y for y in operands[:at])):
            return None
    return places if len(places) == len(leaves) else None


def _is_unchanging(x: Any) -> bool:
    return all(map(_is_unchanging, x)) if type(x) is tuple else isinstance(x, _UNCHANGING)


def _is_told(x: Any) -> bool:
    """Return whether the key says all that the program assumes of an operand."""
    if type(x) is Tensor:
        return READS_TENSORS and type(x._shard) is np.ndarray and x._shard.flags.c_contiguous and not x.spec.pending
    if type(x) is np.ndarray:
        return x.dtype in dtypes.SUPPORTED
    return abs(x) < 2**63 if type(x) is int else type(x) is not tuple and _is_unchanging(x)


def _words(x: Any) -> list[int]:
    """Objects are aligned, so what is added to an address tells the kinds apart."""
    if type(x) is np.ndarray:
        return [id(x.dtype), x.ndim, WRITABLE * x.flags.writeable, *x.shape, *x.strides]
    return [id(x._key) + 1 if type(x) is Tensor else id(type(x)) + 2 if type(x) in (int, float) else id(x) + 3]


@functools.cache
def _built_in() -> Callable[..., Any]:
    objects = (MISSED, None, np.ndarray, Tensor, float, int, active, entered, tape.sessions, timelines, IN_PLACE)
    records, codes, offsets_in_code = native_history
    addresses = [*map(id, objects), new_array_address(), *map(id, (*_FOR_STAMPS, records, codes))]
    addresses.append(memory.address(offsets_in_code))
    names = ("_key", "spec", "_shard", "_fingerprint", "_view", "_views")
    names += tuple(sorted(set(Tensor.__slots__) - {*names, "__weakref__"}))  # type: ignore[assignment]
    # Each slot is found by what has been put in it.
    probe, marks = object.__new__(Tensor), [object() for _ in names]
    for name, mark in zip(names, marks, strict=True):
        setattr(probe, name, mark)
    words = list((ctypes.c_size_t * (Tensor.__basicsize__ // 8)).from_address(id(probe)))
    offsets = tuple(8 * words.index(id(mark)) for mark in marks)
    description = shortcut.Shortcut(memory.DATA_OFFSET, offsets, READS_TENSORS)
    return as_built_in("shortcut", description, np.array(addresses, np.int64))
