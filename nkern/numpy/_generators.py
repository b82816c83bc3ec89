"""`RandomState` and `Generator`: NumPy's own generators underneath, whose arrays are given as tensors.

They are subclasses of NumPy's, so that SciPy and scikit-learn take them. Such a library gets NumPy's arrays.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.api.creation import asarray
from nkern.infer import dtypes
from nkern.infer.arguments import as_axis, broadcast_shapes
from nkern.infer.errors import ArgumentError, ArgumentTypeError, TracingError, located, user_line
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.spec import SPLIT_FROM
from nkern.numpy import _fallback
from nkern.numpy._draws import Request, Source, as_ours, as_size, draw
from nkern.numpy._operands import is_supported
from nkern.numpy._seeds import agreed_seed, global_generator
from nkern.runtime import callers, draws
from nkern.runtime.guards.refusals import DRAWING_LIBRARIES
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import active

# These only shift and scale another draw. So their parameters may be tensors that are split, or traced.
_SHIFTED_AND_SCALED: dict[str, tuple[str, dict[str, float], Callable[..., Any]]] = {
    "normal": ("standard_normal", {"loc": 0.0, "scale": 1.0}, lambda x, loc, scale: loc + scale * x),
    "uniform": ("random", {"low": 0.0, "high": 1.0}, lambda x, low, high: low + (high - low) * x),
    "exponential": ("standard_exponential", {"scale": 1.0}, lambda x, scale: scale * x),
}
_NUMBERS = frozenset([int, float, np.int64, np.float64])
_Method = Callable[..., Any]


def _is_called_by_library() -> bool:
    return callers.calling_module().partition(".")[0] in DRAWING_LIBRARIES


def _public(method: _Method) -> _Method:
    """Decorate a method that gives tensors, so that a library gets NumPy's method instead."""
    name = method.__name__
    ours = located(method)

    @functools.wraps(method)
    def wrapper(self: "_Generator", *args: object, **kwargs: object) -> Any:
        if _is_called_by_library():
            return getattr(self._eager_source("a library's draw"), name)(*args, **kwargs)
        return ours(self, *args, **kwargs)

    return wrapper


class _Generator(draws.Stream):
    """What the two kinds have in common."""

    _source: Source

    def _wrap(self, source: Source) -> None:
        """Compiled code takes its bits from the base class, so that shares the source's."""
        self._source = source
        example = source.example if isinstance(source, Number) else source
        super().__init__(example._bit_generator)  # type: ignore[call-arg]

    def __reduce__(self) -> Any:
        return _wrapping, (self._eager_source("copying a generator"),)

    def _eager_source(self, name: str) -> Any:
        """Return NumPy's generator, for what a `jit` function could not do again at each call."""
        if active.get() is not None or isinstance(self._source, Number):
            raise _refusal(f"{name} cannot be traced.", "Use it, and make the generator, outside the jit function.")
        return self._source

    def _draw(self, method: str, arguments: dict[str, Any]) -> Any:
        size = as_size(arguments.pop("size", None))
        out = arguments.pop("out", None)
        if out is not None:
            return self._draw_into(out, method, arguments, size)
        tensors = [x for x in arguments.values() if isinstance(x, Tensor)]
        cannot_read = active.get() is not None or not all(x.spec.is_broadcast for x in tensors)
        if tensors and cannot_read and method in _SHIFTED_AND_SCALED:
            return self._shifted_and_scaled(method, arguments, size)
        return draw(self._source, Request(method, arguments, size))

    def _draw_into(self, out: Any, method: str, arguments: dict[str, Any], size: tuple[int, ...] | None) -> Any:
        if not isinstance(out, Tensor):
            return getattr(self._eager_source("an array as out="), method)(**arguments, size=size, out=out)
        dtype = np.dtype(arguments.get("dtype", np.float64))
        if out.dtype != dtype:
            raise ArgumentTypeError(f"out is {out.dtype}, and the draw is {dtype}.", "Pass dtype= too.")
        if size not in (None, out.shape):
            raise ArgumentError(f"size is {size}, and out has shape {out.shape}.")
        # NumPy fills it in the order of its memory.
        is_fortran = not out._chain.is_contiguous and out._chain.stand_in().flags.f_contiguous
        target = out.T if is_fortran else out
        target[...] = draw(self._source, Request(method, arguments, target.shape))
        return out

    def _shifted_and_scaled(self, method: str, arguments: dict[str, Any], size: tuple[int, ...] | None) -> Any:
        standard, defaults, formula = _SHIFTED_AND_SCALED[method]
        parameters = {name: _as_float64(x) for name, x in (defaults | arguments).items()}
        shape = broadcast_shapes(*(getattr(x, "shape", ()) for x in parameters.values()), size or ())
        if size not in (None, shape):
            raise ArgumentError(f"the parameters cannot be broadcast to the size {size}.")
        return formula(draw(self._source, Request(standard, {}, shape or size)), **parameters)

    def _order(self, count: object) -> Any:
        return draw(self._source, Request("permutation", {"x": operator.index(count)}))  # type: ignore[arg-type]

    def _permutation(self, x: Any, axis: int) -> Any:
        if isinstance(x, Number) or (isinstance(x, Tensor | np.integer | int) and not getattr(x, "ndim", 0)):
            return self._order(x)
        if not isinstance(x, Tensor) and not is_supported(np.asarray(x).dtype):
            return np.take(x, self._eager_source("a permutation of objects").permutation(np.shape(x)[axis]), axis)
        x = asarray(x)
        return _taken(x, self._order(x.shape[as_axis(axis, x.ndim)]), axis)

    def _shuffle(self, x: Any, axis: int) -> None:
        if not isinstance(x, Tensor):
            self._eager_source("shuffling what is no tensor").shuffle(x, *([axis] if axis else []))
        elif not x.ndim:
            raise ArgumentTypeError("a 0-d tensor has no axis to shuffle.")
        elif x.size:
            x[...] = self._permutation(x, axis)

    def _choice(self, a: Any, axis: int, **arguments: Any) -> Any:
        """NumPy draws positions and takes what is there, which for a tensor need not gather it."""
        if not isinstance(a, Tensor) or not a.ndim:
            return self._draw("choice", {"a": a, **arguments, **({"axis": axis} if axis else {})})
        positions = self._draw("choice", {"a": a.shape[as_axis(axis, a.ndim)], **arguments})
        chosen = _taken(a, positions, axis)
        return chosen if isinstance(positions, Tensor) or not chosen.ndim else chosen.copy()

    def bytes(self, length: int) -> Any:
        """Return random bytes."""
        return self._eager_source("bytes").bytes(length)


def _wrapping(source: Source) -> Any:
    example = source.example if isinstance(source, Number) else source
    kind: Any = RandomState if isinstance(example, np.random.RandomState) else Generator
    generator = kind.__new__(kind)
    generator._wrap(source)
    return generator


def _refusal(cause: str, fix: str) -> TracingError:
    error = TracingError(cause, fix)
    error.locate("numpy.random")
    return error


def _as_float64(x: Any) -> Any:
    return x if isinstance(x, Number | int | float) else asarray(x, dtypes.float64)


def _taken(x: Tensor, positions: object, axis: int) -> Tensor:
    return x[(*[slice(None)] * as_axis(axis, x.ndim), positions)]


def _made(maker: Callable[[Any], object], seed: Any) -> Source:
    """Return a new generator of NumPy's. Under `jit` each call makes its own."""
    line = user_line()
    trace = active.get()
    if trace is None:
        return _seeded(maker, line, seed)
    if not isinstance(seed, Number | np.random.SeedSequence | None) and np.asarray(seed).dtype.kind not in "iu":
        raise _refusal("under jit a generator is made from a seed.", "Call default_rng(seed), or make it outside.")
    return draws.at_each_call(trace, _seeded, (maker, line, seed), maker(0))


def _seeded(maker: Callable[[Any], object], line: str, seed: Any) -> object:
    if isinstance(seed, Tensor):
        seed = seed.tolist()
    return maker(agreed_seed(line) if seed is None else seed)


class RandomState(_Generator, np.random.RandomState):
    """NumPy's legacy generator. With no seed, every rank's is the same.

    >>> import nkern.numpy as np
    >>> np.random.RandomState(0).randint(10, size=3).tolist()
    [5, 0, 3]
    """

    def __init__(self, seed: Any = None) -> None:
        self._wrap(_made(np.random.RandomState, seed))

    @located
    def seed(self, seed: Any = None) -> None:
        """Start the stream again from a seed."""
        trace = active.get()
        if trace is None:
            _seeded(self._eager_source("seed").seed, user_line(), seed)
        else:
            line = user_line()
            draws.at_each_call(trace, lambda x, seed: _seeded(x.seed, line, seed), (self._source, seed), None)

    def get_state(self, legacy: bool = True) -> Any:
        """Return the state, as NumPy does."""
        return self._eager_source("get_state").get_state(legacy)

    def set_state(self, state: Any) -> None:
        """Go back to what `get_state` gave."""
        self._eager_source("set_state").set_state(state)

    def rand(self, *shape: int) -> Any:
        """Return uniform numbers from [0, 1)."""
        return self.random_sample(shape) if shape else self.random_sample()

    def randn(self, *shape: int) -> Any:
        """Return standard normal numbers."""
        return self.standard_normal(shape) if shape else self.standard_normal()

    @_public
    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
        """Return a sample of a vector, or of `range(a)`."""
        if isinstance(a, Tensor) and a.ndim > 1:
            raise ArgumentError(f"a has {a.ndim} axes, and must have one.", "Use a Generator's choice.")
        return self._choice(a, 0, size=size, replace=replace, p=p)

    @_public
    def permutation(self, x: Any) -> Any:
        """Return a copy with the first axis in a random order, or `range(x)` so."""
        return self._permutation(x, 0)

    @_public
    def shuffle(self, x: Any) -> None:
        """Put the first axis in a random order, in place."""
        self._shuffle(x, 0)


class GlobalState(RandomState):
    """The generator behind the module's functions. It is looked up at the first draw, since that starts MPI."""

    def __init__(self) -> None:
        np.random.RandomState.__init__(self, np.random.get_bit_generator())  # type: ignore[attr-defined]

    @property
    def _source(self) -> Source:
        return global_generator()


class Generator(_Generator, np.random.Generator):
    """NumPy's `Generator`. `default_rng` makes one."""

    def __init__(self, bit_generator: np.random.BitGenerator) -> None:
        is_traced = active.get() is not None
        self._wrap(_made(np.random.Generator, bit_generator) if is_traced else np.random.Generator(bit_generator))

    @property
    def bit_generator(self) -> Any:
        """NumPy's source of bits, which has the state."""
        return self._eager_source("bit_generator").bit_generator

    def spawn(self, n_children: int) -> list[Any]:
        """Return independent generators."""
        return [Generator(child.bit_generator) for child in self._eager_source("spawn").spawn(n_children)]

    @_public
    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, shuffle: bool = True
    ) -> Any:
        """Return a sample of the slices along an axis, or of `range(a)`."""
        return self._choice(a, axis, size=size, replace=replace, p=p, shuffle=shuffle)

    @_public
    def permutation(self, x: Any, axis: int = 0) -> Any:
        """Return a copy with an axis in a random order, or `range(x)` so."""
        return self._permutation(x, axis)

    @_public
    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Put an axis in a random order, in place."""
        self._shuffle(x, axis)

    @_public
    def permuted(self, x: Any, *, axis: int | None = None, out: Any = None) -> Any:
        """Return `x` with each slice along an axis in a random order of its own."""
        theirs = self._eager_source("permuted").permuted
        return _fallback.call("numpy.random.permuted", theirs, (x,), {"axis": axis, "out": out})


@located
def default_rng(seed: Any = None) -> Generator:
    """Return a `Generator` that gives NumPy's numbers for the seed. With no seed, every rank's is the same.

    >>> import nkern.numpy as np
    >>> np.random.default_rng(0).integers(10, size=3).tolist()
    [8, 6, 5]
    """
    if isinstance(seed, Generator):
        return seed
    source = seed._source if isinstance(seed, RandomState) else seed
    generator: Generator = _wrapping(_made(np.random.default_rng, source))
    return generator


def _is_small(size: object) -> bool:
    if type(size) is tuple and all(type(extent) is int for extent in size):
        return math.prod(size) < SPLIT_FROM
    return size is None or (type(size) is int and size < SPLIT_FROM)


def _distribution(theirs: Any, signature: inspect.Signature) -> Callable[..., Any]:
    name = theirs.__name__
    names = list(signature.parameters)[1:]
    size_at = names.index("size")

    def method(self: _Generator, *args: Any, **kwargs: Any) -> Any:
        """A small draw whose parameters are numbers goes straight to NumPy, since a loop may make millions."""
        source = self._source
        if active.get() is not None or type(source) is Number or not _NUMBERS.issuperset(map(type, args[:size_at])):
            return public(self, *args, **kwargs)
        if len(args) <= size_at and not kwargs:
            return theirs(source, *args)
        size = args[size_at] if len(args) > size_at else kwargs.get("size")
        are_numbers = all(key == "size" or type(x) in _NUMBERS for key, x in kwargs.items())
        if are_numbers and len(args) <= size_at + 1 and _is_small(size) and not _is_called_by_library():
            return as_ours(theirs(source, *args, **kwargs))
        return public(self, *args, **kwargs)

    def drawn(self: _Generator, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        if len(arguments) < len(args) + len(kwargs) or not signature.parameters.keys() >= kwargs.keys():
            # This says what is wrong with them.
            signature.bind(self, *args, **kwargs)
        return self._draw(name, arguments)

    drawn.__name__ = method.__name__ = method.__qualname__ = name
    public = _public(drawn)
    method.__doc__ = f"Return NumPy's `{name}`: a tensor, or with no size and only numbers, a number."
    vars(method)["__signature__"] = signature
    return method


def _add_distributions(ours: type[_Generator], theirs: type) -> None:
    """Give a class each of NumPy's methods that takes a `size`."""
    for name, method in vars(theirs).items():
        if name.startswith("_") or getattr(ours, name) is not getattr(theirs, name) or not callable(method):
            continue
        signature = inspect.signature(method)
        if "size" in signature.parameters:
            setattr(ours, name, _distribution(method, signature))


_add_distributions(RandomState, np.random.RandomState)
_add_distributions(Generator, np.random.Generator)
