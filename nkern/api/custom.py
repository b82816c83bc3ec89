"""`op`, which makes a user's function of arrays an op on tensors."""

import collections
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import Any, cast

import numpy as np

from nkern.api.gradients import fitted_gradient
from nkern.infer import dtypes, overrides
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, PlacementError, UnsupportedError, located
from nkern.infer.functions.notation import Fit, Notation
from nkern.infer.functions.relayout import moved
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.steps import RoutineStep
from nkern.infer.layout.memory_types import HOST, infer_memory_types
from nkern.infer.layout.sbp import REDUCTIONS
from nkern.infer.primitives import calls
from nkern.infer.primitives.calls import USERS_ROUTINES
from nkern.infer.primitives.elementwise import is_scalar, type_of
from nkern.infer.primitives.movement import zeros
from nkern.runtime import tape
from nkern.runtime.dispatch import call_many, eager_cache, is_tracing
from nkern.runtime.running.block_functions import SUPPLIED, BlockFunction, signature_of
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace

Function = Callable[..., Any]
Names = str | Sequence[str]
Halo = int | Sequence[int] | Callable[..., int | Sequence[int]]
Launch = tuple[Any, ...] | Callable[..., tuple[Any, ...]]

# The ops that are alive, in the order in which they were made, by the names of their routines.
OPS: "weakref.WeakValueDictionary[str, Op]" = weakref.WeakValueDictionary()

_made: collections.Counter[str] = collections.Counter()
# An eager gradient makes a call again, perhaps after the user has let go of its op.
_awaiting_gradient: "weakref.WeakKeyDictionary[tape.Origin, Op]" = weakref.WeakKeyDictionary()


@located
def op(
    signature: str,
    *,
    whole: Names = (),
    reduction: str | None = None,
    halo: Mapping[str, Halo] | None = None,
    dtype: Any = None,
    gradient: Function | None = None,
    host: bool | Names = (),
    launch: Launch | None = None,
) -> Callable[[Function], "Op"]:
    """Return the decorator that makes a function of arrays an op, which shards, traces and differentiates.

    The function is NumPy's, Numba's or CuPy's, or a `cuda.jit` kernel. It takes this rank's block of each operand, and
    then any options. It returns the results' blocks, or fills a parameter `out`. Parameters `offset` and `global_shape`
    get, for each factor in order, where the blocks start and its whole extent.

    Args:
        signature: the factors of each operand and result, as in "... m k, k n -> ... m n".
        whole: the factors that the function must see all of. `_` is such an axis that needs no name.
        reduction: "sum", "prod", "max" or "min", if that combines the results of the pieces of a factor that they lack.
            Without it, such a factor is whole.
        halo: for some factors, how many neighbours each position reads: a number, a pair (before, after), or a function
            of other factors and options, by name, that gives either.
        dtype: the result's, a tuple for several, or a function of the operands'. By default the floats' are promoted.
        gradient: takes the result's gradient and then the op's arguments, as tensors, and returns each operand's
            gradient, or None for one. A parameter `result` gets the op's.
        host: the operands that the function takes as NumPy's arrays even on a GPU. True is all, and the results.
        launch: for a `cuda.jit` kernel, `(blocks, threads)` or `(blocks, threads, shared_bytes)`, or a function of any
            of the kernel's parameters, by name, that gives either. By default each element has a thread.

    >>> @nk.op("... n -> ... n", whole="n")  # any axis but the last may be split
    ... def running_max(x):
    ...     return np.maximum.accumulate(x, axis=-1)
    >>> running_max(nk.asarray([[1, 3, 2], [5, 4, 6]], sbp=nk.S(0))).tolist()
    [[1, 3, 3], [5, 5, 6]]
    """
    if reduction not in (None, *REDUCTIONS):
        raise ArgumentError(f"reduction is {reduction!r:.60}.", f"Pass one of {', '.join(REDUCTIONS)}.")
    halo = halo or {}
    if not isinstance(halo, Mapping):
        raise ArgumentTypeError(f"halo is {halo!r:.60}.", 'Give it for each factor, as in halo={"n": 1}.')
    if gradient is not None and not callable(gradient):
        raise ArgumentTypeError(f"gradient is {gradient!r:.60}.", "Pass a function.")
    notation = Notation.read(signature, _listed(whole), halo, reduction is not None)
    return located(lambda function: Op(function, notation, reduction, dict(halo), dtype, gradient, host, launch))


@dataclass(eq=False)
class Op:
    """What `op` makes of a function. Call it on tensors, arrays and numbers.

    Attributes:
        function: the function of blocks, unchanged.
    """

    function: Function
    _notation: Notation
    _reduction: str | None
    _halos: Mapping[str, Halo]
    _dtype: Any
    _gradient: Function | None
    host: InitVar[bool | Names]
    launch: InitVar[Launch | None] = None

    def __post_init__(self, host: bool | Names, launch: Launch | None) -> None:
        function = self.function
        if not callable(function):
            raise ArgumentTypeError(f"{function!r:.60} is not a function.")
        self.__doc__ = function.__doc__
        self.__name__ = str(getattr(function, "__name__", "op"))
        self._is_hosted = host is True
        # These decide shapes, so their values cannot wait for run time.
        self._shaping = {name for term in self._notation.results for name in term}
        self._shaping.update(*(inspect.signature(x).parameters for x in self._halos.values() if callable(x)))
        self._is_kernel = _is_kernel(function)
        if self._is_kernel:
            function = self._kernel_function(host, launch)
        elif launch is not None:
            raise ArgumentError(f"launch is for a cuda.jit kernel, which {self.__name__} is not.", "Leave it out.")
        self.__signature__, self._operands = _public_signature(function, self.__name__, len(self._notation.operands))
        named = () if isinstance(host, bool) else _listed(host)
        places = infer_memory_types([(name, "float32") for name in self._operands], [], named).inputs
        self._hosted = tuple(at for at, place in enumerate(places) if place == HOST)
        self._host_arguments = (*self._operands, "out") if host is True else tuple(named)
        # The operands for which the gradient last gave None.
        self._constants: set[int] = set()
        _made[self.__name__] += 1
        self._name = f"{self.__name__} #{_made[self.__name__]}"
        OPS[self._name] = self
        self._routine = BlockFunction(function, self.__name__, self._reduction, self._dtype is not None)
        USERS_ROUTINES[self._name] = self._routine
        # The caches of programs outlive the op, and must not keep alive the arrays that its functions capture.
        self._composite = functools.partial(Op._added, cast(Op, weakref.proxy(self)))
        self._composite.__dict__["scalar_positions"] = range(len(self._operands), 2**16)
        weakref.finalize(self, _forget_programs, self._name).atexit = False

    @functools.cached_property
    def _stacked_operands(self) -> tuple[int, ...]:
        """Those for which `vmap` may hand the function all its examples at once, as more of what `...` stands for."""
        signature = signature_of(self.function)
        counts_axes = signature is not None and not {"offset", "global_shape"}.isdisjoint(signature.parameters)
        keeps_axes = all("..." in term for term in self._notation.results)
        if not keeps_axes or counts_axes or self._is_kernel or self._reduction:
            return ()
        return tuple(at for at, term in enumerate(self._notation.operands) if "..." in term)

    def _kernel_function(self, host: bool | Names, launch: Launch | None) -> Function:
        from nkern.backends.cuda.users.ops import KernelFunction

        if host:
            raise ArgumentError(f"{self.__name__} is a kernel, which cannot read the host's arrays.", "Leave out host.")
        notation = self._notation
        return KernelFunction(self.function, len(notation.operands), len(notation.results), self._shaping, launch)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if overrides.active and (override := overrides.find(args, kwargs)):
            return override(self, args, kwargs)
        try:
            operands, numbers, static = self._separated(args, kwargs)
        except Error as error:
            error.locate(self.__name__)
            raise
        if is_tracing():
            current_trace().has_users_gradients = True
        results = call_many(self.__name__, self._composite, [*operands, *numbers.values()], tuple(numbers), static)
        for origin in filter(None, map(tape.origin_of, results)):
            _awaiting_gradient[origin] = self
        return results if len(results) > 1 else results[0]

    def __repr__(self) -> str:
        return f"<op {self.__name__}>"

    def _separated(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any], Any]:
        """Return the operands, the options that are run-time numbers, and the others with their types' names."""
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{error}.", f"Its parameters are {self.__signature__}.") from None
        bound.apply_defaults()
        given = dict(bound.arguments)
        operands = [given.pop(name) for name in self._operands]
        last = next(reversed(given), None)
        if last is not None and self.__signature__.parameters[last].kind is inspect.Parameter.VAR_KEYWORD:
            given |= given.pop(last)
        numbers = {}
        static = []
        for name, x in given.items():
            x = x.item() if isinstance(x, np.generic) else x
            if is_scalar(x) and not isinstance(x, bool) and name not in self._shaping:
                numbers[name] = x
            else:
                static.append((name, _plain(name, x), repr(x)))
        return operands, numbers, tuple(static)

    def _added(self, *arguments: Any) -> tuple[Value, ...]:
        *given, names, static = arguments
        operands = given[: len(self._operands)]
        numbers = given[len(self._operands) :]
        options = {name: x for name, x, _ in static}
        graph = operands[0].graph
        home = operands[0].placement
        if self._is_kernel and all(x.placement.device == "cpu" for x in operands):
            raise PlacementError("a cuda.jit kernel cannot run on the CPU.", 'Move the tensors with x.to("cuda").')
        inputs = [*operands, *(graph.scalar(x, dtypes.promote(type_of(x)), home) for x in numbers)]
        inputs = [moved(x, x.placement.on("cpu"), None) for x in inputs] if self._is_hosted else inputs
        fit = self._notation.fitted([x.shape for x in operands], options)
        results = calls.call(
            self._name,
            fit.text().replace("->", "," * len(numbers) + "->"),
            inputs,
            list(zip(map(fit.shape, fit.results), self._dtypes([x.dtype for x in operands]), strict=True)),
            attributes={
                "reduction": self._reduction or "sum",
                "halos": tuple(self._reaches(fit, options).items()),
                "hosted": (*self._hosted, *range(len(operands), len(inputs))),
                "stacked": self._stacked_operands,
            },
            numbers=names,
            static=tuple(options.items()),
            axes=self._axes(fit, [x.shape for x in operands]),
        )
        results = [moved(x, home, None) for x in results]
        options |= dict(zip(names, numbers, strict=True))
        pulls = [functools.partial(self._pull, at, options) for at in range(len(results))]
        return tuple(calls.derived(x, pull, operands, *results) for x, pull in zip(results, pulls, strict=True))

    def _axes(self, fit: Fit, shapes: Sequence[Sequence[int]]) -> tuple[tuple[int, int, int, bool], ...]:
        """Return for each factor an operand and an axis that have it, its extent, and whether it is reduced."""
        shown = {
            name: (at, axis)
            for at, term in enumerate(fit.operands)
            for axis, name in enumerate(term)
            if shapes[at][axis] == fit.extents[name]
        }
        kept = fit.whole | set(fit.extents).intersection(*fit.results)
        return tuple((*shown[name], extent, name not in kept) for name, extent in fit.extents.items() if name in shown)

    def _dtypes(self, given: Sequence[dtypes.DType]) -> list[dtypes.DType]:
        stated = self._dtype
        count = len(self._notation.results)
        if stated is None:
            stated = dtypes.promote(*([x for x in given if dtypes.is_inexact(x)] or given))
        elif callable(stated) and not isinstance(stated, type):
            stated = stated(*given)
        listed = list(stated) if isinstance(stated, tuple | list) else [stated] * count
        if len(listed) != count:
            raise ArgumentError(f"there are {len(listed)} dtypes for {count} results.")
        return list(map(dtypes.as_dtype, listed))

    def _reaches(self, fit: Fit, options: Mapping[str, object]) -> dict[str, tuple[int, int]]:
        """Return how far each halo reaches, before and after."""
        found = {}
        known = {**options, **fit.extents}
        for name, halo in self._halos.items():
            if callable(halo):
                wanted = inspect.signature(halo).parameters
                unknown = wanted.keys() - known.keys()
                if unknown:
                    raise ArgumentError(f"the halo of {name!r} takes {min(unknown)!r}, which is no factor or option.")
                halo = halo(**{each: known[each] for each in wanted})
            sides = [as_int(x, "a halo") for x in (halo if isinstance(halo, tuple | list) else (halo, halo))]
            if len(sides) != 2 or min(sides) < 0:
                raise ArgumentError(f"the halo of {name!r} is {halo}.", "Pass a count, or one before and one after.")
            found[name] = (sides[0], sides[1])
        return found

    def _pull(self, at: int, options: Mapping[str, object], g: Value, _: Value, *values: Value) -> list[Value | None]:
        if self._gradient is None:
            fix = "Pass gradient= to nk.op, or wrap its operands in nk.stop_gradient."
            raise UnsupportedError(f"the op {self.__name__} has no gradient.", fix)
        count = len(self._operands)
        trace = current_trace()
        operands, results = (tuple(map(Tensor._tracing, each)) for each in (values[:count], values[count:]))
        seeds = tuple(Tensor._tracing(g if i == at else zeros(x.spec, g)) for i, x in enumerate(values[count:]))
        signature = signature_of(self._gradient)
        if signature and "result" in signature.parameters:
            options = {**options, "result": results if results[1:] else results[0]}
        parts = self._gradient(seeds if seeds[1:] else seeds[0], *operands, **options)
        parts = parts if isinstance(parts, tuple | list) else (parts,)
        if len(parts) != count:
            raise ArgumentError(f"the gradient of {self.__name__} must return {count}, one for each operand.")
        self._constants = {index for index, part in enumerate(parts) if part is None}
        fitted = (fitted_gradient(self.__name__, part, x) for part, x in zip(parts, operands, strict=True))
        return [None if part is None else trace.value(part) for part in fitted]


def _forget_programs(routine: str) -> None:
    """Drop the eager programs that call a routine whose op is gone."""
    for key, program in list(eager_cache.programs.items()):
        if any(isinstance(step, RoutineStep) and step.call.routine == routine for step in program.plan.kernels):
            eager_cache.programs.pop(key, None)


def _is_kernel(function: Function) -> bool:
    """Return whether `cuda.jit` made a function, without importing Numba."""
    module = sys.modules.get("numba.cuda.dispatcher")
    return module is not None and isinstance(function, module.CUDADispatcher)


def _listed(names: Names) -> list[str]:
    return names.replace(",", " ").split() if isinstance(names, str) else list(names)


def _plain(name: str, x: object) -> object:
    """Return an option as a plan can hold it."""
    if isinstance(x, tuple | list):
        return tuple(_plain(name, each) for each in x)
    if isinstance(x, Number):
        return int(x)
    if isinstance(x, np.generic):
        return x.item()
    if x is None or isinstance(x, np.dtype) or type(x) in (bool, int, float, complex, str):
        return x
    fix = "Give an array a term in the signature. An option is a number, text, a dtype, None or a tuple of those."
    raise ArgumentTypeError(f"the option {name!r} is a {type(x).__name__}.", fix)


def _public_signature(function: Function, name: str, count: int) -> tuple[inspect.Signature, list[str]]:
    """Return the parameters that callers pass, and the names of the first `count`, which are the operands."""
    kind = inspect.Parameter
    signature = signature_of(function)
    if signature is None:
        parameters = [kind("operands", kind.VAR_POSITIONAL), kind("options", kind.VAR_KEYWORD)]
    else:
        parameters = list(signature.parameters.values())
    if any(x.kind is kind.VAR_POSITIONAL for x in parameters[:count]):
        rest = [x for x in parameters if x.kind > kind.VAR_POSITIONAL]
        parameters = [*(kind(f"x{at}", kind.POSITIONAL_ONLY) for at in range(count)), *rest]
    operands = [x.name for x in parameters[:count] if x.kind <= kind.POSITIONAL_OR_KEYWORD and x.name not in SUPPLIED]
    if len(operands) < count:
        raise ArgumentTypeError(
            f"the signature has {count} operands, but {name} starts with only {operands}.",
            f"Put the operands first, before any options and {', '.join(SUPPLIED)}.",
        )
    for x in parameters:
        if x.name in SUPPLIED and not (x.default is x.empty or isinstance(x.default, tuple | None)):
            raise ArgumentError(f"{name} has a parameter {x.name!r} of its own, but nkern fills that in.", "Rename it.")
    kept = [x for x in parameters if x.name not in SUPPLIED and x.kind is not kind.VAR_POSITIONAL]
    return inspect.Signature(kept), operands
