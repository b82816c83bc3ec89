"""The built-in that stands in for a tensor's indexing, assignment, operators and conversions.

It makes the commonest of the calls that `runtime.direct` would, in the same steps and with the same fingerprints. Any
other call, and any that NumPy refuses, goes to the Python method that it has replaced.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite.ir import Module

from nkern.backends.cpu.emitter import Emitter, Pointer, Record
from nkern.backends.cpu.objects import AXES, BASE, CONTIGUOUS, DTYPE, EXTENTS, FLAGS, TYPE, WRITABLE, c_int
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, declared, ir_type
from nkern.infer import dtypes
from nkern.native.code import stamping
from nkern.native.code.description import NativeCode

# What a method does.
GET, SET, UNARY, BINARY, REFLECTED, IN_PLACE, CONVERT = range(7)
# The objects that every method is bound to, by their addresses.
_CONSTANTS = ("none", "true", "zero", "minus_one", "ellipsis", "missed", "no_options", "exception", "real", "complex")
_TYPES = ("tensor", "array", "int", "float", "slice", "tuple", "keys", "numbers", "integers", "bool", "int64")
_STATE = ("trace", "tapes", "profiles", "quiet", "programs", "kernels", "shortcut_name", "depth")
_FUNCTIONS = ("stepped", "admit_atomic", "acquire", "release")
_DIGESTS = ("view_digest", "none_digest", "ellipsis_digest", "minus_one_digest")
SHARED = (*_CONSTANTS, *_TYPES, *_STATE, *_FUNCTIONS, *_DIGESTS, *stamping.BOUND)
# A method's own objects: the one that it replaces, NumPy's form, its digest, that of a key which is one array, its
# function of values, and the types of scalar that it converts.
OWN = ("python", "evaluate", "digest", "array_digest", "function", "scalars")
# Then come integers. An operator takes complex operands if it has at least `least_complex` of them.
_LIMITS = ("compiled_from", "planned_from", "varying_planned_from", "longest_path", "sampled", "sampled_below")
# `caller` is as in a native call, `draw` is the state of a congruential generator, and `admitted_at` is a time.
_CHANGING = ("caller", "draw", "admitted_at")
BOUND = (*SHARED, *OWN, "action", "is_exact", "least_complex", "has_peers", *_LIMITS, *_CHANGING)

# More references than one call holds at a time, given that a path or a key has at most so many items.
_MOST_HELD = 128
_LONGEST_FOLLOWED = 12
# Asking `admit_atomic` takes longer than an element's write, so its answer stands for so many nanoseconds.
_ADMITTED_FOR = 100_000
_MULTIPLIER = 0x2545F4914F6CDD1D
_UNSET = ("_positions", "_provisional", "_path_digest")


@dataclass(frozen=True)
class DirectMethod(NativeCode):
    """Determines the built-in. The attributes are those of `Shortcut`."""

    data_offset: int
    tensor_offsets: tuple[tuple[str, int], ...]

    def emit(self, target: Target) -> Module:
        e = Emitter(target, "ppi>p")
        return e.finish(_Writer(e, self).write())


class _Writer:
    def __init__(self, e: Emitter, method: DirectMethod) -> None:
        self.e = e
        self.offset = method.data_offset
        self.slots = dict(method.tensor_offsets)
        self.bound = Record((e.arguments[0] + self.offset).follow(0), BOUND)
        self.arguments: Pointer = e.arguments[1]
        self.count: Vec = e.arguments[2]
        # The references that are given up when the call ends.
        self.held = e.stack(8 * _MOST_HELD)
        self.held_count = Variable(e.int(0))
        self.is_locked = Variable(e.constant(False, dtypes.bool_))
        self.result = e.stack(8)
        self.clock = e.stack(16)
        self.passed = e.stack(8 * 4)
        self.stamper = stamping.Stamper(e, self.bound, self.slots["_fingerprint"], 1)
        self.declined = e.builder.append_basic_block()

    # Objects

    def cell(self, first: Pointer) -> Pointer:
        """Return a variable that holds an object's address."""
        with self.e.builder.goto_entry_block():
            cell = self.e.stack(8)
        cell.store(first.as_int())
        return cell

    def object(self, name: str) -> Pointer:
        return self.bound.follow(name)

    def is_(self, x: Pointer, name: str) -> Vec:
        return x.as_int().equals(self.bound[name])

    def is_a(self, x: Pointer, name: str) -> Vec:
        return (x + self.offset)[TYPE].equals(self.bound[name])

    def is_among(self, x: Pointer, name: str) -> Vec:
        """Return whether an object's type is in a set."""
        return self.status("PySet_Contains", self.object(name), (x + self.offset).follow(TYPE)).equals(1)

    def slot(self, x: Pointer, name: str) -> Pointer:
        return (x + self.slots[name]).follow(0)

    def set_slot(self, x: Pointer, name: str, value: Pointer) -> None:
        old = self.slot(x, name)
        self.e.external("Py_IncRef", value)
        (x + self.slots[name]).store(value.as_int())
        self.e.external("Py_DecRef", old)

    def status(self, name: str, *arguments: Pointer | Int) -> Vec:
        """Call a function that returns a C int."""
        word: Vec = self.e.external(name, *arguments, result="i")
        return word.to(dtypes.int32).to(dtypes.int64)

    def require(self, condition: Vec) -> None:
        """Leave the call to Python unless a condition holds."""
        builder = self.e.builder
        rest = builder.append_basic_block()
        builder.cbranch(condition.ir, rest, self.declined)
        builder.position_at_end(rest)

    def leave(self) -> None:
        """End the call."""
        self.require(self.e.constant(False, dtypes.bool_))

    def kept(self, x: Pointer) -> Pointer:
        """Take over a new reference, which is null if an exception has been set."""
        self.require(x.as_int().differs(0))
        (self.held + self.held_count.value * 8).store(x.as_int())
        self.held_count.value += 1
        return x

    def new(self, name: str, *arguments: Pointer | Int) -> Pointer:
        return self.kept(self.e.external(name, *arguments, result="p"))

    def vectorcall(self, function: Pointer, arguments: Sequence[Pointer]) -> Pointer:
        for at, x in enumerate(arguments):
            (self.passed + 8 * at).store(x.as_int())
        result: Pointer = self.e.external("PyObject_Vectorcall", function, self.passed, len(arguments), 0, result="p")
        return result

    def call(self, name: str, *arguments: Pointer) -> Pointer:
        return self.kept(self.vectorcall(self.object(name), arguments))

    def quietly(self, *arguments: Pointer) -> Pointer:
        """Call NumPy's form with its warnings off. If another thread is doing that, the context cannot be entered."""
        quiet = self.object("quiet")
        self.require(self.status("PyContext_Enter", quiet).equals(0))
        result = self.vectorcall(self.object("evaluate"), arguments)
        self.status("PyContext_Exit", quiet)
        return self.kept(result)

    def length(self, items: Pointer) -> Vec:
        return (items + self.offset)[0]

    def item(self, items: Pointer, at: Int) -> Pointer:
        item: Pointer = self.e.external("PyTuple_GetItem", items, at, result="p")
        return item

    def put(self, items: Pointer, at: Int, x: Pointer) -> None:
        self.e.external("Py_IncRef", x)
        self.status("PyTuple_SetItem", items, at, x)

    def tuple_of(self, *items: Pointer) -> Pointer:
        made = self.new("PyTuple_New", len(items))
        for at, x in enumerate(items):
            self.put(made, at, x)
        return made

    def hash_of(self, items: Pointer) -> Pointer:
        return self.new("PyLong_FromSsize_t", self.e.external("PyObject_Hash", items, result="i"))

    def give(self, x: Pointer) -> None:
        self.e.external("Py_IncRef", x)
        self.result.store(x.as_int())

    # Arrays and tensors

    def axes(self, data: Pointer) -> Vec:
        """Return how many axes an array or a scalar has."""
        count = Variable(self.e.int(0))
        with self.e.when(self.is_a(data, "array")):
            count.value = c_int(data + self.offset, AXES)
        return count.value

    def extent(self, array: Pointer, axis: Vec) -> Vec:
        return (array + self.offset).follow(EXTENTS)[axis]

    def size(self, data: Pointer) -> Vec:
        size = Variable(self.e.int(1))
        with self.e.range(0, self.axes(data)) as axis:
            size.value *= self.extent(data, axis)
        return size.value

    def has_flag(self, array: Pointer, flag: int) -> Vec:
        return (c_int(array + self.offset, FLAGS) & flag).differs(0)

    def base_of(self, x: Pointer) -> Pointer:
        base = self.cell(self.slot(x, "_root"))
        with self.e.when(self.is_(base.follow(0), "none")):
            base.store(x.as_int())
        return base.follow(0)

    def is_plain(self, x: Pointer) -> Vec:
        """Return whether a tensor is known to be real or complex, and to lie as in NumPy."""
        kind = self.slot(x, "_direct")
        return self.is_(kind, "real") | self.is_(kind, "complex")

    def elements(self, x: Pointer) -> Pointer:
        """Do what `tensors.elements` does."""
        e = self.e
        base = self.base_of(x)
        self.require(self.is_plain(x) & self.is_plain(base))
        shard = self.slot(base, "_shard")
        e.external("Py_IncRef", shard)
        array = self.cell(self.kept(shard))
        with e.when(base.as_int().differs(x.as_int())):
            path = self.slot(x, "_path")
            self.require(self.length(path) <= _LONGEST_FOLLOWED)
            with e.range(0, self.length(path)) as at:
                step = self.item(path, at)
                is_key = self.is_among(step, "keys")
                with e.when(is_key):
                    array.store(self.new("PyObject_GetItem", array.follow(0), step).as_int())
                with e.when(~is_key):
                    array.store(self.call("stepped", array.follow(0), step).as_int())
                self.require(self.is_a(array.follow(0), "array"))
        return array.follow(0)

    def operand(self, x: Pointer) -> Pointer:
        """Return the elements of a tensor, or a number as it is."""
        data = self.cell(x)
        is_tensor = self.is_a(x, "tensor")
        with self.e.when(is_tensor):
            data.store(self.elements(x).as_int())
        with self.e.when(~is_tensor):
            self.require(self.is_among(x, "numbers"))
        return data.follow(0)

    def tensor(self, **contents: Pointer) -> Pointer:
        """Do what `tensors.new` and `tensors.new_view` do."""
        x = self.new("PyType_GenericAlloc", self.object("tensor"), 0)
        contents["_fingerprint"] = self.object("zero")
        for name, offset in self.slots.items():
            if name not in _UNSET:
                value = contents.get(name) or self.object("none")
                self.e.external("Py_IncRef", value)
                (x + offset).store(value.as_int())
        return x

    def integer(self, x: Pointer) -> Pointer:
        """Return NumPy's integer, or a scalar that holds one, as Python's. Anything else stays as it is."""
        number = self.cell(x)
        with self.e.when(self.is_a(x, "tensor")):
            self.require(self.is_a(self.slot(x, "_fingerprint"), "int"))
            number.store(self.slot(x, "_shard").as_int())
        result = self.cell(x)
        with self.e.when(self.is_among(number.follow(0), "integers")):
            result.store(self.new("PyNumber_Long", number.follow(0)).as_int())
        return result.follow(0)

    def plain_item(self, item: Pointer) -> Pointer:
        """Return an item of a key with Python's integers. It is the same object if it has no others."""
        e = self.e
        result = self.cell(item)
        with e.when(~self.is_a(item, "int") & ~self.is_a(item, "slice")):
            result.store(self.integer(item).as_int())
        with e.when(self.is_a(item, "slice")):
            start, stop, step = map((item + self.offset).follow, range(3))
            are_plain = [self.is_(x, "none") | self.is_a(x, "int") for x in (start, stop)]
            with e.when(~(are_plain[0] & are_plain[1])):
                result.store(self.new("PySlice_New", self.integer(start), self.integer(stop), step).as_int())
        return result.follow(0)

    def plain_key(self, key: Pointer) -> Pointer:
        e = self.e
        result = self.cell(key)
        with e.when(~self.is_a(key, "tuple")):
            result.store(self.plain_item(key).as_int())
        with e.when(self.is_a(key, "tuple")):
            count = self.length(key)
            self.require(count <= _LONGEST_FOLLOWED)
            with e.range(0, count) as at:
                item = self.item(key, at)
                plain = self.plain_item(item)
                with e.when(plain.as_int().differs(item.as_int())):
                    with e.when(result[0].equals(key.as_int())):
                        result.store(self.new("PyTuple_New", count).as_int())
                        with e.range(0, count) as each:
                            self.put(result.follow(0), each, self.item(key, each))
                    self.put(result.follow(0), at, plain)
        return result.follow(0)

    def basic(self, key: Pointer) -> Vec:
        """Require a key of basic indexing. Return whether a slice of it has a bound."""
        e = self.e
        is_bounded = Variable(e.constant(False, dtypes.bool_))
        is_tuple = self.is_a(key, "tuple")
        count = Variable(e.int(1))
        with e.when(is_tuple):
            count.value = self.length(key)
        with e.range(0, count.value) as at:
            found = self.cell(key)
            with e.when(is_tuple):
                found.store(self.item(key, at).as_int())
            item = found.follow(0)
            with e.when(~self.is_a(item, "int")):
                self.require(self.is_a(item, "slice") | self.is_(item, "none") | self.is_(item, "ellipsis"))
            with e.when(self.is_a(item, "slice")):
                start, stop, step = map((item + self.offset).follow, range(3))
                for bound in (start, stop, step):
                    self.require(self.is_(bound, "none") | self.is_a(bound, "int"))
                is_bounded.value |= ~(self.is_(start, "none") & self.is_(stop, "none"))
        return is_bounded.value

    # Fingerprints

    def has_peers(self) -> Vec:
        return self.bound["has_peers"].differs(0)

    def word(self, x: Pointer) -> Pointer:
        """Return what `stamps.stamp` puts in a record for an operand."""
        e = self.e
        word = self.cell(x)
        is_tensor = self.is_a(x, "tensor")
        with e.when(~is_tensor):
            number = declared(e.builder, "PyFloat_AsDouble", ir_type(dtypes.float64), [x.ir])
            value = Vec(e.builder, number, dtypes.float64)
            # A larger integer has another kind of word, and one that is far larger has set an exception.
            self.require(self.is_a(x, "float") | (abs(value) < 2.0**53))
            self.require(e.external("PyErr_Occurred", result="p").as_int().equals(0))
            word.store(self.tuple_of(self.new("PyLong_FromLongLong", value.bits)).as_int())
        with e.when(is_tensor):
            base = self.base_of(x)
            fingerprint = self.slot(base, "_fingerprint")
            self.require(self.is_a(fingerprint, "int"))
            word.store(fingerprint.as_int())
            with e.when(base.as_int().differs(x.as_int())):
                word.store(self.hash_of(self.tuple_of(self.slot(x, "_path_digest"), fingerprint)).as_int())
        return word.follow(0)

    def item_position(self, item: Pointer) -> Pointer:
        """Return what `stamps.position` gives for an item of a basic key."""

        def word(x: Pointer) -> Pointer:
            found = self.cell(x)
            for name in ("none", "ellipsis", "minus_one"):
                with self.e.when(self.is_(x, name)):
                    found.store(self.bound[f"{name}_digest"])
            return found.follow(0)

        result = self.cell(word(item))
        with self.e.when(self.is_a(item, "slice")):
            result.store(self.tuple_of(*(word((item + self.offset).follow(at)) for at in range(3))).as_int())
        return result.follow(0)

    def digest_with(self, digest: Pointer, key: Pointer) -> Pointer:
        """Return the hash of a digest and the position of a basic key."""
        e = self.e
        position = self.cell(key)
        with e.when(~self.is_a(key, "tuple")):
            position.store(self.item_position(key).as_int())
        with e.when(self.is_a(key, "tuple")):
            position.store(self.new("PyTuple_New", self.length(key)).as_int())
            with e.range(0, self.length(key)) as at:
                self.put(position.follow(0), at, self.item_position(self.item(key, at)))
        return self.hash_of(self.tuple_of(digest, position.follow(0)))

    def stamp(self, digest: Pointer, *operands: Pointer) -> Pointer:
        record = self.tuple_of(digest, *map(self.word, operands))
        fingerprint = self.hash_of(record)
        self.stamper.remember(record, self.bound)
        return fingerprint

    # The methods

    def write(self) -> Pointer:
        e, builder = self.e, self.e.builder
        self.result.store(e.int(0))
        trace = self.cell(self.object("none"))
        self.status("PyContextVar_Get", self.object("trace"), 0, trace)
        e.external("Py_DecRef", trace.follow(0))
        tapes = e.external("PySet_Size", self.object("tapes"), result="i")
        self.require(self.is_(trace.follow(0), "none") & (tapes | self.length(self.object("profiles"))).equals(0))
        action = self.bound["action"]
        is_binary = action.equals(BINARY) | action.equals(REFLECTED) | action.equals(IN_PLACE)
        methods = [(action.equals(GET), 2, self.get), (action.equals(SET), 3, self.set), (is_binary, 2, self.binary)]
        methods += [(action.equals(UNARY), 1, self.unary), (action.equals(CONVERT), 1, self.convert)]
        for is_chosen, count, method in methods:
            with e.when(is_chosen):
                self.require(self.count.equals(count))
                self.require(self.is_a(self.arguments.follow(0), "tensor"))
                method(*map(self.arguments.follow, range(count)))  # type: ignore[operator]
        builder.branch(self.declined)
        builder.position_at_end(self.declined)
        with e.range(0, self.held_count.value) as at:
            e.external("Py_DecRef", self.held.follow(at))
        with e.when(self.is_locked.value):
            self.unlock()
        with e.when(self.result[0].equals(0)):
            # An interrupt is no refusal, and goes on its way.
            with e.when(self.status("PyErr_ExceptionMatches", self.object("exception")).differs(0)):
                e.external("PyErr_Clear")
            with e.when(e.external("PyErr_Occurred", result="p").as_int().equals(0)):
                python = self.object("python")
                result = e.external("PyObject_Vectorcall", python, self.arguments, self.count, 0, result="p")
                self.result.store(result.as_int())
        return self.result.follow(0)

    def is_array_tensor(self, key: Pointer) -> Vec:
        """Return whether a key is a tensor, and not one of the scalars that direct calls make."""
        found = Variable(self.e.constant(False, dtypes.bool_))
        with self.e.when(self.is_a(key, "tensor")):
            found.value = ~self.is_(self.slot(key, "_root"), "none") | self.is_a(self.slot(key, "_shard"), "array")
        return found.value

    def index_array(self, key: Pointer) -> Pointer:
        """Return the elements of a tensor that is a whole key. It must be small, and have no fault."""
        array = self.elements(key)
        fingerprint = self.slot(self.base_of(key), "_fingerprint")
        self.require(self.is_a(fingerprint, "int") | self.is_(fingerprint, "none"))
        self.require((self.axes(array) > 0) & (self.size(array) < self.bound["planned_from"]))
        return array

    def get_by_array(self, x: Pointer, key: Pointer) -> None:
        e = self.e
        index, array = self.index_array(key), self.elements(x)
        self.require(self.axes(array) > 0)
        found = self.new("PyObject_GetItem", array, index)
        varies = self.cell(self.slot(x, "_shape_varies"))
        is_mask = (index + self.offset)[DTYPE].equals(self.bound["bool"])
        # Only the usual object for the dtype can be told by its address.
        self.require(is_mask | (index + self.offset)[DTYPE].equals(self.bound["int64"]))
        with e.when(is_mask | self.is_(self.slot(key, "_shape_varies"), "true")):
            varies.store(self.bound["true"])
        result = self.tensor(_shard=found, _direct=self.slot(x, "_direct"), _shape_varies=varies.follow(0))
        with e.when(self.has_peers()):
            self.set_slot(result, "_fingerprint", self.stamp(self.object("array_digest"), x, key))
        self.give(result)

    def get(self, x: Pointer, key: Pointer) -> None:
        e = self.e
        with e.when(self.is_array_tensor(key)):
            self.get_by_array(x, key)
            self.leave()
        key = self.plain_key(key)
        is_bounded = self.basic(key)
        array = self.elements(x)
        self.require(self.axes(array) > 0)
        found = self.new("PyObject_GetItem", array, key)
        kind = self.slot(x, "_direct")
        with e.when(~self.is_a(found, "array")):
            scalar = self.tensor(_shard=found, _direct=kind)
            with e.when(self.has_peers()):
                digest = self.digest_with(self.object("digest"), key)
                self.set_slot(scalar, "_fingerprint", self.stamp(digest, x))
            self.give(scalar)
        with e.when(self.is_a(found, "array")):
            base = self.base_of(x)
            earlier = self.cell(self.object("no_options"))
            with e.when(base.as_int().differs(x.as_int())):
                earlier.store(self.slot(x, "_path").as_int())
            count = self.length(earlier.follow(0))
            self.require(count < self.bound["longest_path"])
            path = self.new("PyTuple_New", count + 1)
            with e.range(0, count) as at:
                self.put(path, at, self.item(earlier.follow(0), at))
            self.put(path, count, key)
            varies = self.cell(self.slot(x, "_shape_varies"))
            with e.when(is_bounded):
                varies.store(self.bound["true"])
            view = self.tensor(_root=base, _path=path, _direct=kind, _shape_varies=varies.follow(0))
            self.set_slot(base, "_was_viewed", self.object("true"))
            with e.when(self.has_peers()):
                before = self.cell(self.object("view_digest"))
                with e.when(count > 0):
                    before.store(self.slot(x, "_path_digest").as_int())
                digest = self.digest_with(before.follow(0), key)
                self.set_slot(view, "_path_digest", digest)
                self.stamp(digest, base)
            self.give(view)

    def unlock(self) -> None:
        """Any exception is put aside meanwhile, since nothing may be called while one is set."""
        exception = [self.cell(self.object("none")) for _ in range(3)]
        self.e.external("PyErr_Fetch", *exception)
        self.e.external("Py_DecRef", self.vectorcall(self.object("release"), ()))
        self.e.external("PyErr_Restore", *(part.follow(0) for part in exception))

    def begin_write(self, base: Pointer) -> None:
        """Do what `writing.write` does. As in `tensors.writable_elements`, nothing else may see the base's memory."""
        e = self.e
        e.external("clock_gettime", time.CLOCK_MONOTONIC, self.clock)
        now = self.clock[0] * 10**9 + self.clock[1]
        with e.when(now - self.bound["admitted_at"] > _ADMITTED_FOR):
            self.require(self.is_(self.call("admit_atomic"), "true"))
            self.bound["admitted_at"] = now
        self.call("acquire")
        self.is_locked.value = e.constant(True, dtypes.bool_)
        shard = self.slot(base, "_shard")
        self.require(self.is_a(shard, "array") & self.is_(self.slot(base, "_views"), "none"))
        self.require(self.has_flag(shard, WRITABLE) & c_int(shard, 0).equals(1))
        with self.e.when((shard + self.offset)[BASE].differs(0)):
            self.require(c_int((shard + self.offset).follow(BASE), 0).equals(1))

    def update(self, x: Pointer, other: Pointer) -> None:
        """Do what `calls.update` does."""
        e = self.e
        base = self.base_of(x)
        self.begin_write(base)
        self.require(self.is_(self.slot(x, "_direct"), "real"))
        is_varying = Variable(base.as_int().differs(x.as_int()) | self.is_(self.slot(x, "_shape_varies"), "true"))
        with e.when(self.is_a(other, "tensor")):
            is_varying.value |= self.is_(self.slot(other, "_shape_varies"), "true")
        target, operand = self.elements(x), self.operand(other)
        self.require((self.axes(target) > 0) & self.is_small(self.size(target), is_varying.value))
        fingerprint = self.cell(self.object("zero"))
        with e.when(self.has_peers()):
            fingerprint.store(self.stamp(self.object("digest"), x, other).as_int())
        self.quietly(target, operand)
        with e.when(self.has_peers()):
            self.set_slot(base, "_fingerprint", fingerprint.follow(0))
        self.give(x)

    def is_small(self, size: Vec, is_varying: Vec) -> Vec:
        return (size < self.bound["planned_from"]) | (is_varying & (size < self.bound["varying_planned_from"]))

    def set(self, x: Pointer, key: Pointer, value: Pointer) -> None:
        e = self.e
        base = self.base_of(x)
        self.begin_write(base)
        is_by_array = self.is_array_tensor(key)
        with e.when(self.is_a(value, "tensor")):
            self.require(self.is_(self.slot(value, "_direct"), "real") | self.is_(self.slot(x, "_direct"), "complex"))
            # Python has to see whether this is part of a shuffle, or has to copy what NumPy would overwrite.
            is_apart = self.base_of(value).as_int().differs(base.as_int())
            self.require(is_apart | ~(self.is_a(key, "int") | is_by_array))
        target = self.elements(x)
        self.require(self.axes(target) > 0)
        source = self.operand(value)
        index = self.cell(key)
        fingerprint = self.cell(self.object("zero"))
        with e.when(is_by_array):
            self.require(self.base_of(key).as_int().differs(base.as_int()))
            index.store(self.index_array(key).as_int())
            with e.when(self.has_peers()):
                fingerprint.store(self.stamp(self.object("array_digest"), x, value, key).as_int())
        with e.when(~is_by_array):
            index.store(self.plain_key(key).as_int())
            self.basic(index.follow(0))
            with e.when(self.has_peers()):
                digest = self.digest_with(self.object("digest"), index.follow(0))
                fingerprint.store(self.stamp(digest, x, value).as_int())
        self.quietly(target, index.follow(0), source)
        with e.when(self.has_peers()):
            self.set_slot(base, "_fingerprint", fingerprint.follow(0))
        self.give(self.object("none"))

    def give_new(self, data: Pointer, kind: Pointer, shape_varies: Pointer, *operands: Pointer) -> None:
        varies = self.cell(self.object("none"))
        with self.e.when(self.axes(data) > 0):
            varies.store(shape_varies.as_int())
        result = self.tensor(_shard=data, _direct=kind, _shape_varies=varies.follow(0))
        with self.e.when(self.has_peers()):
            self.set_slot(result, "_fingerprint", self.stamp(self.object("digest"), *operands))
        self.give(result)

    def unary(self, x: Pointer) -> None:
        self.require(self.is_(self.slot(x, "_direct"), "real"))
        a = self.elements(x)
        self.require(self.size(a) < self.bound["planned_from"])
        self.give_new(self.quietly(a), self.object("real"), self.slot(x, "_shape_varies"), x)

    def binary(self, x: Pointer, other: Pointer) -> None:
        e, bound = self.e, self.bound
        first, second = self.cell(x), self.cell(other)
        with e.when(bound["action"].equals(REFLECTED)):
            first.store(other.as_int())
            second.store(x.as_int())
        with e.when(bound["action"].differs(IN_PLACE) & (self.is_planned(x, other) | self.is_planned(other, x))):
            result = self.by_shortcut("programs", first.follow(0), second.follow(0))
            self.require(~self.is_(result, "missed"))
            self.give(result)
            self.leave()
        # A scalar's in-place operator makes a new tensor. One that a direct call has made holds no array.
        may_be_array = ~self.is_(self.slot(x, "_root"), "none") | self.is_a(self.slot(x, "_shard"), "array")
        with e.when(bound["action"].equals(IN_PLACE) & may_be_array):
            self.update(x, other)
            self.leave()
        operands = first.follow(0), second.follow(0)
        varies = self.cell(self.object("none"))
        complex_count = Variable(e.int(0))
        for each in operands:
            with e.when(self.is_a(each, "tensor")):
                complex_count.value += self.is_(self.slot(each, "_direct"), "complex").to(dtypes.int64)
                with e.when(self.is_(self.slot(each, "_shape_varies"), "true")):
                    varies.store(bound["true"])
        a, b = map(self.operand, operands)
        # NumPy's scalars multiply complex numbers in another way than its arrays do.
        is_real = complex_count.value.equals(0)
        self.require(is_real | ((complex_count.value >= bound["least_complex"]) & (self.axes(a) + self.axes(b) > 0)))
        size = self.result_size(a, b)
        self.require(self.is_small(size, self.is_(varies.follow(0), "true")))
        is_large = (size >= bound["planned_from"]) | ((size >= bound["compiled_from"]) & self.has_gaps(a, b))
        is_compiled = is_large & bound["is_exact"].differs(0) & (is_real | bound["least_complex"].equals(1))
        data = self.cell(self.object("missed"))
        with e.when(is_compiled):
            data.store(self.by_shortcut("kernels", a, b).as_int())
            with e.when(self.is_(data.follow(0), "missed")):
                # Python has to count the calls, but takes as long as a small one. So it sees a sample of those.
                bound["draw"] = bound["draw"] * _MULTIPLIER + 1
                is_sampled = ((bound["draw"] >> 40 & 0xFFFF) % bound["sampled"]).equals(0)
                self.require((size < bound["sampled_below"]) & ~is_sampled)
        with e.when(self.is_(data.follow(0), "missed")):
            data.store(self.quietly(a, b).as_int())
        kind = self.cell(self.object("complex"))
        with e.when(is_real):
            kind.store(bound["real"])
        self.give_new(data.follow(0), kind.follow(0), varies.follow(0), *operands)

    def is_planned(self, x: Pointer, other: Pointer) -> Vec:
        """Return whether an operand is sure to keep a call from being direct."""
        e = self.e
        is_planned = Variable(e.constant(False, dtypes.bool_))
        with e.when(self.is_a(x, "tensor")):
            is_large = self.size(self.slot(x, "_shard")) >= self.bound["planned_from"]
            is_planned.value = is_large & ~self.is_(self.slot(x, "_shape_varies"), "true")
            with e.when(self.is_a(other, "tensor")):
                is_planned.value &= ~self.is_(self.slot(other, "_shape_varies"), "true")
            is_planned.value |= self.is_(self.slot(x, "_direct"), "zero")
        return is_planned.value

    def by_shortcut(self, cache: str, a: Pointer, b: Pointer) -> Pointer:
        """Return the result of a native call of one of the caches of `dispatch`, or `missed`."""
        shortcut = self.new("PyObject_GetAttr", self.object(cache), self.object("shortcut_name"))
        call = (self.object("function"), self.tuple_of(a, b), self.object("no_options"), self.object("none"))
        return self.kept(self.vectorcall(shortcut, call))

    def result_size(self, a: Pointer, b: Pointer) -> Vec:
        """Return how many elements two operands have once they are broadcast, if they can be."""
        e = self.e
        size = Variable(e.int(1))
        counts = self.axes(a), self.axes(b)
        with e.range(0, counts[0].at_least(counts[1])) as back:
            longest = Variable(e.int(1))
            for array, count in zip((a, b), counts, strict=True):
                with e.when(back < count):
                    longest.value = longest.value.at_least(self.extent(array, count - 1 - back))
            # The limit keeps the product from overflowing.
            size.value = (size.value * longest.value.at_most(2**31)).at_most(2**31)
        return size.value

    def has_gaps(self, *operands: Pointer) -> Vec:
        """Return whether NumPy would have to start its inner loop again for each row."""
        has_gaps = Variable(self.e.constant(False, dtypes.bool_))
        for data in operands:
            with self.e.when(self.axes(data) > 1):
                has_gaps.value |= ~self.has_flag(data, CONTIGUOUS)
        return has_gaps.value

    def convert(self, x: Pointer) -> None:
        number = self.slot(x, "_shard")
        self.require(self.is_among(number, "scalars") & self.is_a(self.slot(x, "_fingerprint"), "int"))
        self.give(self.call("evaluate", number))
