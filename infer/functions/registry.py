"""Declares a public function once, as a function of values with its public signature and docstring.

From a declaration come `nk.*`, `kernels.*`, the backward kernels, tensors' methods, the builder's op types and the
reference. The annotations say what each parameter is:

| Annotation | Parameter |
|---|---|
| `Value` | An operand. The caller's array, list or number is made a tensor |
| `Operand` | An operand that may also stay a weak scalar: a Python number, or a run-time one |
| `RunTimeFloat` | An `Operand` that users know as a float, such as `eps`. A new value needs no new plan |
| `KeyBits` | An `Operand` that the caller gives as a random key |
| any of those `| None` | An optional operand |
| `Sequence[Value]`, `*name: Value` | Any number of operands, in one argument or in many |
| anything else | An option. It is static, so each value of it has a plan of its own |
"""

import functools
import importlib
import inspect
import pkgutil
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypedDict, TypeVar, Unpack, overload

from nkern.infer.functions.random_keys import Key
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives.elementwise import Operand

RunTimeFloat: TypeAlias = Annotated[Operand, float]
KeyBits: TypeAlias = Annotated[Operand, Key]

# A function of values: it takes the operands and then the options, all by position.
Composite: TypeAlias = Callable[..., Any]

_Body = TypeVar("_Body", bound=Composite)


@dataclass(frozen=True)
class Parameter:
    """One parameter of a declared function.

    Attributes:
        is_operand: whether it is run-time data, rather than an option.
        is_variadic: whether it stands for any number of operands.
        public_type: for an operand, the type that users know it by, if that is not a tensor's.
    """

    name: str
    kind: inspect._ParameterKind
    annotation: object
    is_operand: bool = False
    is_optional: bool = False
    is_weak: bool = False
    is_variadic: bool = False
    public_type: type | None = None

    @property
    def is_key(self) -> bool:
        return self.public_type is Key


@dataclass(frozen=True, eq=False)
class Declaration:
    """A public function. Its signature is read on first use, so that declaring costs an import almost nothing.

    Attributes:
        namespace: "" for `nk` itself, or a name such as "nn".
        kernel: whether `nkern.kernels` offers it on plain arrays, with a backward kernel.
        gradients: the operands whose gradients that gives. By default they are all that are not weak.
        backward: a function `(g, result, *options)`, if the backward kernel takes the result in place of the operands.
    """

    name: str
    namespace: str
    body: Composite
    kernel: bool = False
    gradients: Sequence[str] = ()
    backward: Composite | None = None

    @property
    def qualified_name(self) -> str:
        """Its name below `nk`, such as "sum" or "linalg.qr"."""
        return f"{self.namespace}.{self.name}" if self.namespace else self.name

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.body, eval_str=True)

    @functools.cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(map(_classified, self.signature.parameters.values()))

    @functools.cached_property
    def operands(self) -> tuple[Parameter, ...]:
        """The parameters that are run-time data. Only the last may be variadic."""
        operands = tuple(x for x in self.parameters if x.is_operand)
        if any(x.is_variadic for x in operands[:-1]):
            raise TypeError(f"only the last operand of {self.qualified_name} may be variadic")
        return operands

    @functools.cached_property
    def options(self) -> tuple[Parameter, ...]:
        return tuple(x for x in self.parameters if not x.is_operand)

    @functools.cached_property
    def differentiated(self) -> tuple[Parameter, ...]:
        """The operands whose gradients the backward kernel gives."""
        unknown = set(self.gradients) - {x.name for x in self.operands}
        if unknown:
            raise TypeError(f"{self.qualified_name} has no operand {min(unknown)!r} to give a gradient")
        if self.gradients:
            return tuple(x for x in self.operands if x.name in self.gradients)
        return tuple(x for x in self.operands if not x.is_weak)

    @functools.cached_property
    def results_type(self) -> type | None:
        """What holds its results, if it can give several: `tuple`, `list` or a named tuple's class."""
        several = [x for x in alternatives(self.signature.return_annotation) if x is not Value]
        return (typing.get_origin(several[0]) or several[0]) if several else None

    @functools.cached_property
    def apply(self) -> Composite:
        """The function `(*operands, *options)`, which gives a value, or a tuple if there is a `results_type`.

        Its attribute `declaration` leads back here.
        """
        is_in_order = self.parameters == self.operands + self.options
        is_plain = not any(x.is_variadic or x.kind is inspect.Parameter.KEYWORD_ONLY for x in self.parameters)
        if is_in_order and is_plain and self.results_type is None:
            apply = functools.partial(self.body)
        else:
            apply = functools.partial(self._apply_rearranged)
        marks = {name: mark for name, mark in vars(self.body).items() if name != "__wrapped__"}
        names = [inspect.Parameter(x.name, inspect.Parameter.POSITIONAL_ONLY) for x in self.operands + self.options]
        vars(apply).update(marks, __name__=self.name, __signature__=inspect.Signature(names), declaration=self)
        weak = tuple(at for at, x in enumerate(self.operands) if x.is_weak)
        optional = tuple(at for at, x in enumerate(self.operands) if x.is_optional)
        if weak or optional:
            vars(apply).update(scalar_positions=weak, none_positions=optional)
        return apply

    def packed(self, results: Sequence[object]) -> Any:
        """Return the results of `apply`, or tensors that stand for them, in the form that the signature promises."""
        kind = self.results_type
        assert kind is not None
        if len(results) == 1 and Value in alternatives(self.signature.return_annotation):
            return results[0]
        return kind(results) if kind in (tuple, list) else kind(*results)

    def _apply_rearranged(self, *arguments: object) -> Value | tuple[Value, ...]:
        count = len(arguments) - len(self.options)
        given = {x.name: option for x, option in zip(self.options, arguments[count:], strict=True)}
        for at, x in enumerate(self.operands):
            given[x.name] = arguments[at:count] if x.is_variadic else arguments[at]
        bound = inspect.BoundArguments(self.signature, given)
        result = self.body(*bound.args, **bound.kwargs)
        if self.results_type is None:
            return typing.cast(Value, result)
        return (result,) if isinstance(result, Value) else tuple(result)


def alternatives(annotation: object) -> tuple[Any, ...]:
    """Return the members of a union, or else the annotation alone."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def _classified(parameter: inspect.Parameter) -> Parameter:
    annotation = parameter.annotation
    members = alternatives(annotation)
    common = (parameter.name, parameter.kind, annotation)
    is_optional = type(None) in members
    if typing.get_origin(members[0]) is Annotated:
        _, public_type = typing.get_args(members[0])
        return Parameter(*common, is_operand=True, is_optional=is_optional, is_weak=True, public_type=public_type)
    if annotation == Sequence[Value] or parameter.kind is parameter.VAR_POSITIONAL:
        return Parameter(*common, is_operand=True, is_variadic=True)
    if Value not in members:
        return Parameter(*common)
    return Parameter(*common, is_operand=True, is_optional=is_optional, is_weak=Number in members)


_declared: dict[str, Declaration] = {}


class _Options(TypedDict, total=False):
    kernel: bool
    gradients: Sequence[str]
    backward: Composite


@overload
def function(body: _Body, /) -> _Body: ...
@overload
def function(
    namespace: str = "", /, *, name: str = "", aliases: Sequence[str] = (), **options: Unpack[_Options]
) -> Callable[[_Body], _Body]: ...
def function(
    namespace: str | Composite = "", /, *, name: str = "", aliases: Sequence[str] = (), **options: Unpack[_Options]
) -> Composite:
    """Declare a public function, and leave it as it is, for other composites to call. See `Declaration`.

    Its name is by default the body's, less a trailing underscore, so that `sum_` need not hide the built-in.
    `aliases` are its other qualified names.
    """
    if not isinstance(namespace, str):
        return function()(namespace)

    def declare(body: _Body) -> _Body:
        declaration = Declaration(name or body.__name__.removesuffix("_"), namespace, body, **options)
        for qualified_name in (declaration.qualified_name, *aliases):
            if _declared.setdefault(qualified_name, declaration) is not declaration:
                raise TypeError(f"{qualified_name} is declared twice")
        vars(body)["declaration"] = declaration
        return body

    return declare


def declaration_of(body: Composite) -> Declaration:
    """Return the declaration of a function that `function` has decorated, or of its `apply`."""
    declaration: Declaration = vars(body)["declaration"]
    return declaration


def find(qualified_name: str) -> Declaration | None:
    """Return the declaration that has this name or alias. It imports modules until one has declared it."""
    likeliest = f"{__package__}.{qualified_name.partition('.')[0]}"
    for module in sorted(_modules(), key=lambda module: module != likeliest):
        if qualified_name in _declared:
            break
        importlib.import_module(module)
    declaration = _declared.get(qualified_name)
    if declaration is not None:
        # Another thread may still be importing its module.
        importlib.import_module(declaration.body.__module__)
    return declaration


def declarations() -> Mapping[str, Declaration]:
    """Return every declaration, under its qualified name and under each alias."""
    for module in _modules():
        importlib.import_module(module)
    return types.MappingProxyType(_declared)


@functools.cache
def _modules() -> tuple[str, ...]:
    package = importlib.import_module(__package__)
    return tuple(module.name for module in pkgutil.iter_modules(package.__path__, f"{__package__}."))
