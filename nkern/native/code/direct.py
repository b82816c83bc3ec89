"""The built-in that stands in for a tensor's indexing, assignment, operators and conversions.

It makes the commonest of the calls that `runtime.direct` would, in the same steps and with the same fingerprints. Any
other call, and any that NumPy refuses, goes to the Python method that it has replaced.
"""

import time
from dataclasses import dataclass

from llvmlite.ir import Module

from nkern.backends.cpu.emitter import Emitter, Pointer
from nkern.backends.cpu.objects import BASE, CONTIGUOUS, DTYPE, WRITABLE, c_int
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec
from nkern.infer import dtypes
from nkern.native.code.description import NativeCode
from nkern.native.code.direct_objects import ObjectWriter

# What a method does.
GET, SET, UNARY, BINARY, REFLECTED, IN_PLACE, CONVERT = range(7)
# Asking `admit_atomic` takes longer than an element's write, so its answer stands for so many nanoseconds.
_ADMITTED_FOR = 100_000
_MULTIPLIER = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class DirectMethod(NativeCode):
    """Determines the built-in. The attributes are those of `Shortcut`."""

    data_offset: int
    tensor_offsets: tuple[tuple[str, int], ...]

    def emit(self, target: Target) -> Module:
        e = Emitter(target, "ppi>p")
        return e.finish(_Writer(e, self.data_offset, self.tensor_offsets).write())


class _Writer(ObjectWriter):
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
        is_mask = (index + self.offset)[DTYPE].equals(self.bound["bool"])
        most = self.bound["varying_planned_from"] * self.extent(array, e.int(0))
        self.require(is_mask | (self.size(index) * self.size(array) < most))
        found = self.new("PyObject_GetItem", array, index)
        varies = self.cell(self.slot(x, "_shape_varies"))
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
