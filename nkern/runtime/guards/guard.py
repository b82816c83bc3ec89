"""Compiles what a trace read into a function that checks it, and finds the program's captured inputs."""

import functools
import keyword
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from nkern.infer.functions.random_keys import Key
from nkern.infer.ir.numbers import Number
from nkern.runtime.equality import exact_key
from nkern.runtime.guards import objects
from nkern.runtime.guards.objects import CONTAINERS, MISSING, SCALARS, host_array, is_record
from nkern.runtime.guards.sources import Access, Source
from nkern.runtime.tensor import Tensor

# Returns the objects that were asked for, or None if something has changed.
Check = Callable[..., tuple[Any, ...] | None]

_CODE = (types.FunctionType, types.BuiltinFunctionType, types.CodeType, types.ModuleType, type)
# Up to this size it is quicker to copy an array's bytes than to compare it by elements.
_SMALL_BYTES = 2**14


def is_equal(x: object, old: object) -> bool:
    """Return whether no function could tell a value from an earlier one."""
    try:
        return type(x) is type(old) and bool(exact_key(x) == exact_key(old))
    except TypeError:
        return False


def has_values(x: Any, old: Any) -> bool:
    """Return whether an array has the very bits of an earlier copy."""
    array = x if type(x) is np.ndarray else host_array(x)
    if array.shape != old.shape or array.dtype != old.dtype:
        return False
    if old.nbytes <= _SMALL_BYTES or old.itemsize not in (1, 2, 4, 8) or old.dtype.hasobject:
        return bool(array.tobytes() == old.tobytes())
    return bool((array.view(f"u{old.itemsize}") == old.view(f"u{old.itemsize}")).all())


# The names that a guard's lines may use.
_HELPERS: dict[str, object] = {name: getattr(objects, name) for name in ("item", "cell_value", "flat", "keys_of")}
_HELPERS |= {"__name__": __name__, "MISSING": MISSING, "is_equal": is_equal, "has_values": has_values}


class Guard:
    """Tells whether all that a trace read is still so.

    Attributes:
        check: returns the current value of each of the sources that were `wanted`, or None.
        statics: the static arguments that `check` may be given in place of those traced, as the signature's items.
        key: is equal for two guards that check the same.
        reads_data: whether it depends on more than which functions and modules the names refer to.
        nbytes: the size of the copies of arrays that it keeps.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        wanted: Sequence[Source],
        statics: Mapping[int, Source],
        conditions: Sequence[tuple[Number, bool]],
    ) -> None:
        writer = _Writer(sources)
        inputs = set(wanted)
        self.statics = [at for at, x in statics.items() if x.is_static and x.children]
        parameters = writer.parameters([statics[at] for at in self.statics])
        for source in sources:
            writer.check(source, source in inputs)
        writer.keep_apart(sources, wanted)
        for number, is_value in conditions:
            writer.condition(number, is_value)
        found = "".join(f"{writer.variable(source)}, " for source in wanted)
        self._lines = writer.lines
        self._namespace: dict[str, Any] = {**_HELPERS, **writer.constants}
        body = "".join(f"        {line}\n" for line, _ in writer.lines)
        # A value that is gone, or of another kind, makes a line raise.
        text = f"def check({parameters}):\n    try:\n{body}        return ({found})\n"
        text += "    except Exception:\n        return None\n"
        exec(compile(text, "<guard>", "exec"), self._namespace)
        self.check: Check = self._namespace.pop("check")
        self.key: Hashable = (text, *map(id, writer.constants.values()))
        self.reads_data = writer.reads_data
        self.nbytes = sum(x.contents.nbytes for x in sources if isinstance(x.contents, np.ndarray))

    def changed(self) -> str:
        """Return the name of the first thing that has changed, or "" if none has."""
        namespace = dict(self._namespace)
        for line, name in self._lines:
            try:
                exec(line.replace("return None", "raise LookupError"), namespace)
            except Exception:
                return name
        return ""


class _Writer:
    """Writes a guard's lines, each with the user's name for what it is about."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.lines: list[tuple[str, str]] = []
        self.constants: dict[str, Any] = {}
        self.reads_data = False
        self._names: dict[int, str] = {}
        self._variables: dict[Source, str] = {}
        self._numbers = {x.number.index: x for x in sources if x.number is not None}
        self._computed: dict[int, tuple[str, str]] = {}

    def constant(self, x: object) -> str:
        name = self._names.setdefault(id(x), f"c{len(self._names)}")
        self.constants[name] = x
        return name

    def parameters(self, statics: Sequence[Source]) -> str:
        """Each hides the constant that is its default. Two arguments that were one object must be so again."""
        names: list[str] = []
        for source in statics:
            name = first = self.constant(source.value)
            if first in names:
                name = f"{first}_{len(names)}"
                self.constants[name] = source.value
                self.require(f"{name} is {first}", source.name)
            names.append(name)
        return ", ".join(f"{name}={name}" for name in names)

    def require(self, test: str, name: str) -> None:
        self.lines.append((f"if not ({test}): return None", name))

    def variable(self, source: Source) -> str:
        if _is_constant(source):
            return self.constant(source.value)
        assert source.parent is not None
        if source not in self._variables:
            expression = self._expression(source, source.parent)
            self._variables[source] = variable = f"v{len(self._variables)}"
            self.lines.append((f"{variable} = {expression}", source.name))
        return self._variables[source]

    def _expression(self, source: Source, parent: Source) -> str:
        holder = self.variable(parent)
        access = source.access
        # Where a value is expected, Python's own syntax is several times quicker than a call.
        if source.value is not MISSING:
            is_method = access is Access.OWN and type(source.value) in (types.FunctionType, property)
            if (access is Access.ATTRIBUTE or is_method) and _is_name(source.key):
                return f"{holder}.{source.key}"
            module = _module_of(parent) if access is Access.ITEM else None
            if module is not None and _is_name(source.key):
                return f"{self.constant(module)}.{source.key}"
            if access is Access.ITEM and type(parent.value) in (dict, list, tuple, np.ndarray):
                return f"{holder}[{self.constant(source.key)}]"
            if access is Access.CELL:
                return f"{holder}.cell_contents"
        return access.value.format(parent=holder, key=self.constant(source.key))

    def check(self, source: Source, is_wanted: bool) -> None:
        x = source.value
        is_scalar = x is MISSING or isinstance(x, SCALARS)
        if is_scalar and not source.is_used:
            return
        if x is MISSING and source.access is Access.ITEM and source.parent and type(source.parent.value) is dict:
            self.require(f"{self.constant(source.key)} not in {self.variable(source.parent)}", source.name)
            return
        if not _is_constant(source):
            self.reads_data |= not _is_code(source)
            self.require(self._identity_test(source), source.name)
        if source.unlike is not None:
            self.require(f"{self.variable(source)} != {self.constant(source.unlike)}", source.name)
        if source.first is None and not is_scalar:
            for test in self._content_tests(source, is_wanted):
                self.reads_data |= not _is_code(source)
                self.require(test, source.name)

    def keep_apart(self, sources: Sequence[Source], wanted: Sequence[Source]) -> None:
        """Require objects that were distinct to stay so, where a store into one would show in another."""
        kinds = {type(x.value): x.name for x in wanted if isinstance(x.value, CONTAINERS) or is_record(x.value)}
        for kind, name in kinds.items():
            found = [x for x in sources if type(x.value) is kind and x.first is None]
            if kind is not tuple and len(found) > 1 and any(x.is_static or not _is_constant(x) for x in found):
                variables = ", ".join(map(self.variable, found))
                self.require(f"len(set(map(id, ({variables})))) == {len(found)}", name)

    def _identity_test(self, source: Source) -> str:
        x = source.value
        variable = self.variable(source)
        if source.first is not None:
            return f"{variable} is {self.variable(source.first)}"
        is_replaceable = (
            isinstance(x, (*CONTAINERS, np.ndarray, Tensor, types.MethodType, functools.partial))
            or is_record(x)
            or (not isinstance(x, _CODE) and bool(source.operand_uses or source.contents is not None))
            or type(x) is Key
        )
        if (is_replaceable and not source.is_pinned) or (source.number is not None and not source.uses):
            return f"type({variable}) is {self.constant(type(x))}"
        test = f"{variable} is {self.constant(x)}"
        if x is MISSING or is_replaceable or isinstance(x, _CODE):
            return test
        return f"{test} or is_equal({variable}, {self.constant(x)})"

    def _content_tests(self, source: Source, is_wanted: bool) -> list[str]:
        x = source.value
        if type(x) is Tensor:
            return [] if is_wanted else [f"{self.variable(source)}.spec == {self.constant(x.spec)}"]
        if isinstance(source.contents, np.ndarray):
            return [f"has_values({self.variable(source)}, {self.constant(source.contents)})"]
        if isinstance(x, np.ndarray) and not source.operand_uses:
            variable = self.variable(source)
            return [f"{variable}.shape == {x.shape} and {variable}.dtype == {self.constant(x.dtype)}"]
        if source.contents is not None:
            return [f"flat({self.variable(source)}) == {self.constant(source.contents)}"]
        if type(x) is tuple and _is_constant(source):
            return []
        if isinstance(source.keys, range):
            return [f"len({self.variable(source)}) == {len(source.keys)}"]
        if source.keys is not None:
            # Written out, they give the same text in each trace, so that versions can share a guard.
            keys = repr(source.keys) if set(map(type, source.keys)) <= {str} else self.constant(source.keys)
            return [f"keys_of({self.variable(source)}) == {keys}"]
        return []

    def condition(self, number: Number, is_value: bool) -> None:
        variable, name = self._number(number)
        if is_value:
            example = self.constant(number.example)
            self.require(f"{variable} is {example} or is_equal({variable}, {example})", name)
        else:
            self.require(f"type({variable}) is {self.constant(type(number.example))}", name)

    def _number(self, number: Number) -> tuple[str, str]:
        """Return a variable that holds a run-time number, and the name of a captured one that it is made of."""
        if number.index in self._numbers:
            source = self._numbers[number.index]
            return self.variable(source), source.name
        if number.index not in self._computed:
            function, operands = number.tape.entries[number.index]
            parts = [self._number(x) if type(x) is Number else (self.constant(x), "") for x in operands]
            variable = f"n{number.index}"
            name = next(name for _, name in parts if name)
            self.lines.append((f"{variable} = {self.constant(function)}({', '.join(x for x, _ in parts)})", name))
            self._computed[number.index] = variable, name
        return self._computed[number.index]


def _is_constant(source: Source) -> bool:
    """Return whether nothing can put another object in a source's place."""
    parent = source.parent
    if parent is None:
        return True
    if parent.is_static:
        return False
    is_frozen = type(parent.value) in (tuple, types.MethodType, functools.partial)
    return is_frozen and source.access is not Access.OWN and _is_constant(parent)


def _is_code(source: Source) -> bool:
    """Return whether a source is a function or a module, or a part of a function's definition."""
    if isinstance(source.value, _CODE) or callable(source.value) or _are_defaults(source):
        return True
    return isinstance(source.value, SCALARS) and source.parent is not None and _are_defaults(source.parent)


def _are_defaults(source: Source) -> bool:
    return source.access is Access.ATTRIBUTE and source.key in ("__defaults__", "__kwdefaults__")


def _is_name(key: object) -> bool:
    return type(key) is str and key.isascii() and key.isidentifier() and not keyword.iskeyword(key)


def _module_of(source: Source) -> types.ModuleType | None:
    """Return the module whose globals a source is. Python finds a module's attributes without hashing."""
    if source.parent is not None or type(source.value) is not dict:
        return None
    module = sys.modules.get(str(source.value.get("__name__")))
    return module if type(module) is types.ModuleType and vars(module) is source.value else None
