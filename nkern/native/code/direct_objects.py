"""What the built-in of `direct` is bound to, and how it reads and makes arrays, tensors, keys and fingerprints."""

from collections.abc import Sequence

from nkern.backends.cpu.emitter import Emitter, Pointer, Record
from nkern.backends.cpu.objects import AXES, EXTENTS, FLAGS, TYPE, c_int
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, declared, ir_type
from nkern.infer import dtypes
from nkern.native.code import stamping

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
LONGEST_FOLLOWED = 12
_UNSET = ("_positions", "_provisional", "_path_digest")


class ObjectWriter:
    """Writes one call's work on Python's objects. It holds their references, and can leave the call to Python."""

    def __init__(self, e: Emitter, data_offset: int, tensor_offsets: Sequence[tuple[str, int]]) -> None:
        self.e = e
        self.offset = data_offset
        self.slots = dict(tensor_offsets)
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
            self.require(self.length(path) <= LONGEST_FOLLOWED)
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
            self.require(count <= LONGEST_FOLLOWED)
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
