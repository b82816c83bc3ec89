"""Native code that gives a call's results their fingerprints, from the records that Python would have made."""

from nkern.backends.cpu.emitter import Emitter, Pointer, Record
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.native.code import calls

# The objects that it needs: `sys._getframe`, two strings, and what gives an array's word. Then the history,
# which is a ring: a list of records, one of code objects, and int64 offsets in those, followed by the next position.
BOUND = ("get_frame", "name_key", "own_prefix", "array_word", "records", "codes", "offsets")
REMEMBERED = 8192
# A word of a record is an object at an address, or that of the tensor, the array or the number at a position.
TERM = ("kind", "place")
OBJECT, TENSOR, ARRAY, NUMBER = range(4)
MOST_NUMBERS = 16


class Stamper:
    """Writes that code.

    Attributes:
        operands: for each position, the address of the operand.
    """

    def __init__(self, e: Emitter, bound: Record, fingerprint_offset: int, most_operands: int) -> None:
        self._e = e
        self._bound = bound
        self._offset = fingerprint_offset
        self.operands = e.stack(8 * most_operands)
        self._numbers = e.stack(8 * MOST_NUMBERS)
        self._cell = e.stack(8)

    def keep_numbers(self, call: Record, workspace: Pointer) -> None:
        """Copy the bits of the call's numbers, which do not outlast its workspace."""
        with self._e.range(0, call["number_count"]) as at:
            (self._numbers + at * 8).store((workspace + call.follow("numbers")[at])[0])

    def stamp(self, call: Record, result: Record, tensor: Pointer) -> Vec:
        """Give a result its fingerprint, and add its record to the history. Return False if an exception is set."""
        e = self._e
        is_done = Variable(self._e.constant(False, dtypes.bool_))
        record = self._python("PyTuple_New", result["term_count"])
        with e.when(_exists(record)):
            is_done.value = self._fill(record, result)
            with e.when(is_done.value):
                fingerprint = self._python("PyLong_FromSsize_t", e.external("PyObject_Hash", record, result="i"))
                is_done.value = _exists(fingerprint)
                with e.when(is_done.value):
                    e.external("Py_DecRef", (tensor + self._offset).follow(0))
                    (tensor + self._offset).store(fingerprint.as_int())
                    self.remember(record, call)
            e.external("Py_DecRef", record)
        return is_done.value

    def _python(self, name: str, *arguments: Pointer | Int) -> Pointer:
        return self._e.external(name, *arguments, result="p")  # type: ignore[no-any-return]

    def _set(self, items: Pointer, at: Int, item: Pointer) -> None:
        self._e.external("PyTuple_SetItem", items, at, item.as_int(), result="i")

    def _fill(self, record: Pointer, result: Record) -> Vec:
        e = self._e
        is_done = Variable(self._e.constant(True, dtypes.bool_))
        with e.range(0, result["term_count"]) as at, e.when(is_done.value):
            term = calls.item(result, "terms", TERM, at)
            with e.when(term["kind"].equals(OBJECT)):
                self._cell.store(term["place"])
                e.external("Py_IncRef", self._cell.follow(0))
            with e.when(term["kind"].equals(TENSOR)):
                self._cell.store((self.operands.follow(term["place"]) + self._offset)[0])
                e.external("Py_IncRef", self._cell.follow(0))
            with e.when(term["kind"].equals(ARRAY)):
                array = self.operands.follow(term["place"])
                self._cell.store(self._python("PyObject_CallOneArg", self._bound.follow("array_word"), array).as_int())
            with e.when(term["kind"].equals(NUMBER)):
                bits = self._python("PyLong_FromLongLong", self._numbers[term["place"]])
                word = self._python("PyTuple_New", 1)
                self._cell.store(e.int(0))
                with e.when(_exists(bits) & _exists(word)):
                    self._set(word, 0, bits)
                    self._cell.store(word.as_int())
            is_done.value = self._cell[0].differs(0)
            with e.when(is_done.value):
                self._set(record, at, self._cell.follow(0))
        return is_done.value

    def remember(self, record: Pointer, call: Record) -> None:
        """Add a record to the history. A call that no Python code made has no place, and is left out."""
        e = self._e
        frame = self._users_frame(call)
        with e.when(~_exists(frame)):
            e.external("PyErr_Clear")
        with e.when(_exists(frame)):
            offsets = self._bound.follow("offsets")
            at = offsets[REMEMBERED] & REMEMBERED - 1
            (offsets + 8 * REMEMBERED).store(at + 1)
            (offsets + at * 8).store(
                e.external("PyFrame_GetLasti", frame, result="i").to(dtypes.int32).to(dtypes.int64)
            )
            e.external("Py_IncRef", record)
            e.external("PyList_SetItem", self._bound.follow("records"), at, record, result="i")
            e.external(
                "PyList_SetItem", self._bound.follow("codes"), at, self._python("PyFrame_GetCode", frame), result="i"
            )
            e.external("Py_DecRef", frame)

    def _users_frame(self, call: Record) -> Pointer:
        """Start where the user's frame usually is, since each frame that is looked at has to be made an object."""
        e, bound, cell = self._e, self._bound, self._cell
        cell.store(self._python("PyObject_CallOneArg", bound.follow("get_frame"), call.follow("depth")).as_int())
        is_ours = Variable(cell[0].differs(0))
        with e.repeat(lambda: is_ours.value):
            frame = cell.follow(0)
            names = self._python("PyFrame_GetGlobals", frame)
            is_ours.value = names.as_int().differs(call["caller"])
            with e.when(is_ours.value):
                is_ours.value = self._is_ours(names)
                call["caller"] = select(is_ours.value, call["caller"], names.as_int())
            e.external("Py_DecRef", names)
            with e.when(is_ours.value):
                cell.store(self._python("PyFrame_GetBack", frame).as_int())
                e.external("Py_DecRef", frame)
                is_ours.value = cell[0].differs(0)
        return cell.follow(0)

    def _is_ours(self, names: Pointer) -> Vec:
        e = self._e
        is_ours = Variable(e.constant(False, dtypes.bool_))
        name = self._python("PyDict_GetItem", names, self._bound.follow("name_key"))
        with e.when(_exists(name)):
            matches: Vec = e.external(
                "PyUnicode_Tailmatch", name, self._bound.follow("own_prefix"), 0, 2**30, -1, result="i"
            )
            is_ours.value = matches.equals(1)
            with e.when(matches < 0):
                e.external("PyErr_Clear")
        return is_ours.value


def _exists(x: Pointer) -> Vec:
    return x.as_int().differs(0)
