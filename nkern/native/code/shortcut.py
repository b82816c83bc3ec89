"""The built-in that makes a small call which has been made before, from its key to its result, with no Python.

`shortcut(buckets, function, operands, static, out)` returns the result, or `missed` if Python has to make the call.
It reads the call's key from the objects, as the words that `shortcuts.encoded` makes of `call_key`: the scope,
`function`, the count of operands, a part for each operand and for `out`, and each of `static`. Objects are told by
their addresses, and a part is:

- an array's dtype, axes, whether it is writable, extents and strides;
- a tensor's `_key`; the type of a float, or of an int that fits 64 bits; or else the object itself;
- and after an operand that is an array or a tensor, the position of the first that is the same object.

With `in_place` for `out`, the result is the first operand, which is overwritten if nothing else sees its memory.

A call with a runner but no batch stays on NumPy's arithmetic, or on a GPU. That runner is a Python function, which
takes the tensors' shards and gives the one result's.
"""

from dataclasses import dataclass

from llvmlite.ir import Module

from nkern.backends.cpu.emitter import LINE, Emitter, Pointer, Record
from nkern.backends.cpu.objects import AXES, BASE, DATA, DTYPE, EXTENTS, FLAGS, STRIDES, TYPE, WRITABLE, c_int
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, declared, ir_type, select
from nkern.infer import dtypes
from nkern.native.code import calls, stamping
from nkern.native.code.calls import CALL, FRAME
from nkern.native.code.description import NativeCode

# The objects that it is bound to, as an array of their addresses. Nothing may be traced, taped or profiled.
BOUND: tuple[str, ...] = ("missed", "none", "array", "tensor", "float", "int", "trace", "scope", "tapes", "profiles")
BOUND += ("in_place", "new_array", "byte", "device_array", *stamping.BOUND)
# A result's array is `make(*arguments)`, and with a `spec` it is a tensor's shard. With no `make`, it is `out`.
# That has the `key` and the `view`. If it has `terms`, they are the record whose hash is its fingerprint.
# With a `dtype`, NumPy's C API makes the array from that and the rest. It is aligned within so many `padded` bytes.
RESULT: tuple[str, ...] = ("make", "arguments", "spec", "is_in_tuple", "key", "view", "terms", "term_count")
RESULT += ("dtype", "axes", "extents", "padded")
# The frame has a place for each operand, and for `out`, and then for each result.
MOST_OPERANDS = MOST_RESULTS = 16
RESULTS_AT = len(FRAME) + MOST_OPERANDS + 1

# NumPy allows 64 axes.
_KEY_WORDS = 3 + (MOST_OPERANDS + 1) * (4 + 2 * 64) + MOST_OPERANDS
# Below this much work a kernel is over sooner than another thread could take the GIL.
_HOLDS_GIL = 2**12


@dataclass(frozen=True)
class Shortcut(NativeCode):
    """Determines the built-in.

    Attributes:
        data_offset: where an array keeps its data's address.
        tensor_offsets: where a tensor keeps each of its slots, by name.
        reads_tensors: if not, a tensor is told by its address like any other object, and so is in no key.
    """

    data_offset: int
    tensor_offsets: tuple[tuple[str, int], ...]
    reads_tensors: bool

    def emit(self, target: Target) -> Module:
        e = Emitter(target, "ppi>p")
        return e.finish(_Writer(e, self).write())


class _Writer:
    def __init__(self, e: Emitter, shortcut: Shortcut) -> None:
        self.e = e
        self.offset = shortcut.data_offset
        self.slots = dict(shortcut.tensor_offsets)
        self.reads_tensors = shortcut.reads_tensors
        self.bound = Record(self.data(e.arguments[0]), BOUND)
        self.buckets, self.function, self.operands, self.static, self.out = map(e.arguments[1].follow, range(5))
        self.key = e.stack(8 * _KEY_WORDS)
        self.words = Variable(e.int(0))
        self.frame = Record(e.stack(8 * (RESULTS_AT + MOST_RESULTS)), FRAME)
        self.made = e.stack(8 * MOST_RESULTS)
        self.cell = e.stack(8)
        self.result = e.stack(8)
        # Another thread could give a tensor a new shard while a kernel reads the old.
        self.shards = e.stack(8 * (MOST_OPERANDS + 1))
        self.held = Variable(e.int(0))
        self.stamper = stamping.Stamper(e, self.bound, self.slots["_fingerprint"], MOST_OPERANDS + 1)

    def data(self, array: Pointer) -> Pointer:
        return (array + self.offset).follow(DATA)

    def is_a(self, x: Pointer, name: str) -> Vec:
        return (x + self.offset)[TYPE].equals(self.bound[name])

    def python(self, name: str, *arguments: Pointer | Int) -> Pointer:
        return self.e.external(name, *arguments, result="p")  # type: ignore[no-any-return]

    def size(self, name: str, x: Pointer) -> Vec:
        return self.e.external(name, x, result="i")  # type: ignore[no-any-return]

    def owned(self, x: Pointer) -> Vec:
        self.e.external("Py_IncRef", x)
        return x.as_int()

    def variable(self, name: str) -> Vec:
        """Return the address of a context variable's value, which the context keeps alive."""
        self.e.external("PyContextVar_Get", self.bound.follow(name), 0, self.cell, result="i")
        self.e.external("Py_DecRef", self.cell.follow(0))
        return self.cell[0]

    def note(self, *words: Int) -> None:
        for word in words:
            (self.key + self.words.value * 8).store(self.e.int(word))
            self.words.value += 1

    def write(self) -> Pointer:
        e, bound = self.e, self.bound
        self.result.store(bound["missed"])
        operands = self.python("PySequence_Tuple", self.operands)
        count = self.size("PyTuple_Size", operands)
        options = self.size("PyTuple_Size", self.static)
        watchers = self.size("PySet_Size", bound.follow("tapes")) | self.size("PyList_Size", bound.follow("profiles"))
        is_plain = self.variable("trace").equals(bound["none"]) & watchers.equals(0)
        with e.when(is_plain & (count.at_least(options) <= MOST_OPERANDS)):
            self.note(self.variable("scope"), self.function.as_int(), count)
            with e.range(0, count) as at:
                x = self.python("PyTuple_GetItem", operands, at)
                self.describe(x, at)
                with e.when(self.is_a(x, "array") | self.is_a(x, "tensor")):
                    first = Variable(e.int(0))
                    with e.repeat(
                        lambda: self.python("PyTuple_GetItem", operands, first.value).as_int().differs(x.as_int())
                    ):
                        first.value += 1
                    self.note(first.value)
            self.describe(self.out, e.int(MOST_OPERANDS))
            with e.range(0, options) as at:
                self.note(self.python("PyTuple_GetItem", self.static, at).as_int())
            calls.find(e, self.data(self.buckets), self.key, self.words.value, self.frame)
            with e.when(self.frame["call"].differs(0)):
                call = Record(self.frame.follow("call"), CALL)
                with e.when(call["runner"].differs(0) & self.may_run()):
                    self.make(call)
        e.external("Py_DecRef", operands)
        with e.range(0, self.held.value) as at:
            e.external("Py_DecRef", self.shards.follow(at))
        with e.when(self.result[0].equals(bound["missed"])):
            self.owned(bound.follow("missed"))
        return self.result.follow(0)

    def is_in_place(self) -> Vec:
        return self.bound["in_place"].equals(self.out.as_int())

    def may_run(self) -> Vec:
        """As `memory.seen_elsewhere` has it. The references to the shard are its tensor's and this call's."""
        e = self.e
        is_free = Variable(self.e.constant(True, dtypes.bool_))
        with e.when(self.is_in_place()):
            tensor = self.stamper.operands.follow(0)
            shard = self.shards.follow(0)
            has_no_views = (tensor + self.slots["_views"])[0].equals(self.bound["none"])
            is_writable = (c_int(shard + self.offset, FLAGS) & WRITABLE).differs(0)
            is_free.value = has_no_views & is_writable & c_int(shard, 0).equals(2)
            with e.when((shard + self.offset)[BASE].differs(0)):
                is_free.value &= c_int((shard + self.offset).follow(BASE), 0).equals(1)
        return is_free.value

    def describe(self, x: Pointer, index: Vec) -> None:
        """Add an operand to the key, and its data to the frame."""
        e = self.e
        place = self.frame.rest + index * 8
        words = x + self.offset
        is_array, is_tensor, is_float, is_int = (self.is_a(x, name) for name in ("array", "tensor", "float", "int"))
        is_tensor &= e.constant(self.reads_tensors, dtypes.bool_)
        (self.stamper.operands + index * 8).store(x.as_int())
        with e.when(is_array):
            self.note(words[DTYPE], c_int(words, AXES), c_int(words, FLAGS) & WRITABLE)
            for field in (EXTENTS, STRIDES):
                with e.range(0, c_int(words, AXES)) as axis:
                    self.note(words.follow(field)[axis])
            place.store(words[DATA])
        with e.when(is_tensor):
            key = (x + self.slots["_key"])[0]
            shard = (x + self.slots["_shard"]).follow(0)
            fingerprint = (x + self.slots["_fingerprint"]).follow(0)
            is_sound = self.is_a(fingerprint, "int") | fingerprint.as_int().equals(self.bound["none"])
            has_shard = self.is_a(shard, "array") | self.is_a(shard, "device_array")
            self.note(select(has_shard & is_sound, key + 1, 0))
            with e.when(self.is_a(shard, "array")):
                place.store(self.data(shard).as_int())
            with e.when(has_shard):
                (self.shards + self.held.value * 8).store(self.owned(shard))
                self.held.value += 1
        with e.when(is_float):
            self.note(self.bound["float"] + 2)
            number = declared(e.builder, "PyFloat_AsDouble", ir_type(dtypes.float64), [x.ir])
            place.store(Vec(e.builder, number, dtypes.float64))
        with e.when(is_int):
            place.store(e.external("PyLong_AsLongLongAndOverflow", x, self.cell, result="i"))
            self.note(select(c_int(self.cell, 0).equals(0), self.bound["int"] + 2, 0))
        with e.when(~(is_array | is_tensor | is_float | is_int)):
            self.note(x.as_int() + 3)

    def make(self, call: Record) -> None:
        """Allocate, run, and set the result: null for an error, or still `missed` if Python must make the call."""
        e = self.e
        count = call["result_count"]
        is_made = Variable(e.constant(True, dtypes.bool_))
        self.allocate(call, is_made)
        with e.when(is_made.value & call["batch"].differs(0)):
            is_made.value = calls.run(e, self.frame, self.offset, self.launch)
        with e.range(0, count) as at:
            result = calls.item(call, "results", RESULT, at)
            with e.when(is_made.value & result["term_count"].differs(0)):
                is_made.value = self.stamper.stamp(call, result, self.made.follow(at))
        with e.when(is_made.value):
            self.give(call)
        with e.range(0, count) as at:
            e.external("Py_DecRef", self.made.follow(at))
        with e.when(~is_made.value), e.when(self.python("PyErr_Occurred").as_int().differs(0)):
            self.result.store(e.int(0))

    def allocate(self, call: Record, is_made: Variable) -> None:
        """Put each result in `made`, or null once one has failed. With no batch, that also computes it."""
        e = self.e
        count = call["result_count"]
        is_native = call["batch"].differs(0)
        with e.range(0, count) as at:
            result = calls.item(call, "results", RESULT, at)
            place = self.made + at * 8
            place.store(e.int(0))
            with e.when(is_made.value & result["make"].equals(0)):
                operand = self.stamper.operands[0]
                place.store(select(self.is_in_place(), operand, self.out.as_int()))
                self.owned(place.follow(0))
            with e.when(is_made.value & result["make"].differs(0)):
                with e.when(is_native & result["dtype"].differs(0)):
                    place.store(self.new_array(result).as_int())
                with e.when(is_native & result["dtype"].equals(0)):
                    array = self.python("PyObject_CallObject", result.follow("make"), result.follow("arguments"))
                    place.store(array.as_int())
                with e.when(~is_native):
                    array = self.python("PyObject_Vectorcall", call.follow("runner"), self.shards, self.held.value, 0)
                    place.store(array.as_int())
                array = place.follow(0)
                is_made.value = array.as_int().differs(0)
                with e.when(is_made.value):
                    with e.when(is_native):
                        (self.frame.at + (RESULTS_AT + at) * 8).store(self.data(array).as_int())
                    with e.when(result["spec"].differs(0)):
                        place.store(self.tensor(array, result))
                        is_made.value = place[0].differs(0)

    def give(self, call: Record) -> None:
        """Set the result: None, the one that was made, or a tuple of them."""
        e = self.e
        count = call["result_count"]
        with e.when(count.equals(0)):
            self.result.store(self.owned(self.bound.follow("none")))
        with e.when(count.differs(0)):
            is_tuple = calls.item(call, "results", RESULT, 0)["is_in_tuple"].differs(0)
            with e.when(~is_tuple):
                self.result.store(self.owned(self.made.follow(0)))
            with e.when(is_tuple):
                results = self.python("PyTuple_New", count)
                self.result.store(results.as_int())
                with e.when(results.as_int().differs(0)), e.range(0, count) as at:
                    e.external("PyTuple_SetItem", results, at, self.owned(self.made.follow(at)), result="i")

    def new_array(self, result: Record) -> Pointer:
        """Do what `memory.empty` does for an array that is not from the pool."""
        e = self.e
        dtype, axes, extents = result.follow("dtype"), result["axes"], result["extents"]
        with e.when(result["padded"].equals(0)):
            self.cell.store(self.from_numpy(dtype, axes, extents).as_int())
        with e.when(result["padded"].differs(0)):
            padded = result.at + 8 * RESULT.index("padded")
            root = self.from_numpy(self.bound.follow("byte"), 1, padded.as_int())
            self.cell.store(e.int(0))
            with e.when(root.as_int().differs(0)):
                start = self.data(root).as_int() + (LINE - 1) & -LINE
                self.cell.store(self.from_numpy(dtype, axes, extents, start, WRITABLE).as_int())
                with e.when(self.cell[0].differs(0)):
                    (self.cell.follow(0) + (self.offset + 8 * BASE)).store(self.owned(root))
                e.external("Py_DecRef", root)
        return self.cell.follow(0)

    def from_numpy(self, dtype: Pointer, axes: Int, extents: Vec, data: Int = 0, flags: int = 0) -> Pointer:
        # It takes over a reference to the dtype.
        arguments: list[Int] = [self.bound["array"], self.owned(dtype), axes, extents, 0, data, flags, 0]
        return self.e.call_at(self.bound.follow("new_array"), "iiiiiiii>p", arguments)  # type: ignore[no-any-return]

    def tensor(self, shard: Pointer, result: Record) -> Vec:
        tensor = self.python("PyType_GenericAlloc", self.bound.follow("tensor"), 0)
        with self.e.when(tensor.as_int().differs(0)):
            none = self.bound.follow("none")
            contents = {"_key": result.follow("key"), "_spec": result.follow("spec"), "_shard": shard}
            contents["_known_view"] = result.follow("view")
            for name, offset in self.slots.items():
                (tensor + offset).store(self.owned(contents.get(name, none)))
        self.e.external("Py_DecRef", shard)
        return tensor.as_int()

    def launch(self, call: Record, slots: Pointer) -> Vec:
        e = self.e
        is_done = Variable(self.e.constant(True, dtypes.bool_))
        self.stamper.keep_numbers(call, self.frame.follow("workspace"))
        with e.when(call["pool"].differs(0)), e.when(self.size("PyList_Size", call.follow("alarms")) > 0):
            returned = self.python("PyObject_CallNoArgs", call.follow("wake"))
            is_done.value = returned.as_int().differs(0)
            e.external("Py_DecRef", returned)
        with e.when(is_done.value & (call["work"] < _HOLDS_GIL)):
            calls.started(e, call, slots)
        with e.when(is_done.value & (call["work"] >= _HOLDS_GIL)):
            thread = self.python("PyEval_SaveThread")
            calls.started(e, call, slots)
            e.external("PyEval_RestoreThread", thread)
        return is_done.value
