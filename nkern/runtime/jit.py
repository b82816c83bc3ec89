"""`jit`: a function of tensors, traced once for each signature and then run as one plan."""

import functools
import gc
import numbers
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

import numpy as np

from nkern.arrays import foreign
from nkern.arrays.devices import stand_in
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, TracingError
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.cluster import Cluster
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.passes import check_fusion
from nkern.runtime import destinations, interrupts, tape, world
from nkern.runtime.dispatch import MISSED, ProgramCache
from nkern.runtime.guards.guard import Check
from nkern.runtime.guards.inputs import History
from nkern.runtime.guards.observer import Observer
from nkern.runtime.guards.versions import Call, Versions, first_call
from nkern.runtime.retracing import RetraceWatch
from nkern.runtime.signatures import (
    CONSTANTS,
    MUTABLE,
    TREES,
    Parameters,
    Signature,
    parameters_of,
    taken_apart,
)
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, active

if TYPE_CHECKING:
    from nkern.infer.builder.job import Job
    from nkern.infer.passes.plan import Plan
    from nkern.runtime.compiling import Planner
    from nkern.runtime.program import Program


_PROGRAMS = 256
# How many different guards a function's shortcuts may have.
_CHECKS = 8
# What arithmetic on run-time numbers may raise.
_ARITHMETIC = (Error, ArithmeticError, ValueError)


def _never() -> None:
    """The check of a function that has no shortcut yet."""


class Jitted:
    """What `jit` returns. Call it as the function, or ask it to `explain` itself."""

    _solo, _is_asked = False, True

    def __init__(
        self,
        function: Callable[..., Any],
        donate: Parameters = (),
        static: Parameters = (),
        fuse: str = "parallel",
        cluster: Cluster | None = None,
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"{function!r} is not a function.", "Pass options by keyword: jit(f, static=(1,)).")
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", "jit")
        self._donate, self._static = parameters_of(function, donate), parameters_of(function, static)
        if self._donate & self._static:
            raise ArgumentError("an argument cannot be both donated and static.")
        self._cache, self._fuse, self._watch = ProgramCache(_PROGRAMS), check_fusion(fuse), RetraceWatch(function)
        self._cluster = cluster
        # The guards of the versions that have shortcuts, and the one that last passed.
        self._checks: dict[Hashable, Check] = {}
        self._check: Check = _never
        # So many arguments come before the first that is static.
        self._varying = min((x for x in self._static if isinstance(x, int)), default=sys.maxsize)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operands, check = args, self._check
        static: tuple[Any, ...] = ()
        if kwargs or len(args) > self._varying:
            operands, static = self._flat(args, kwargs)
        if (captured := check()) is not None:
            result = self._cache.shortcut(check, operands + captured if captured else operands, static, None)
            if result is not MISSED:
                return result
        if len(self._checks) > 1 and (result := self._other_shortcut(operands, static, None)) is not MISSED:
            return result
        # An eager gradient has to see each call, those on tensors that the function captures too.
        if active.get() is not None or (tape.sessions and (tape.is_taking.get() or self._is_watched(args, kwargs))):
            return self._function(*args, **kwargs)
        return self._run(args, kwargs, None)

    def _other_shortcut(self, operands: tuple[Any, ...], static: tuple[Any, ...], out: Any) -> Any:
        """Try the shortcuts of the other versions. A shortcut is found by its guard, and takes that guard's inputs."""
        for check in list(self._checks.values()):
            if check is not self._check and (captured := check()) is not None:
                result = self._cache.shortcut(check, operands + captured, static, out)
                if result is not MISSED:
                    self._check = check
                    return result
        return MISSED

    def _flat(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return a call as a shortcut takes it: the operands, and what tells its keywords and static arguments."""
        operands = [*args, *kwargs.values()]
        if not kwargs and len(args) <= self._varying:
            return tuple(operands), ()
        static: list[Any] = [len(args), *kwargs]
        for at, name in enumerate([*range(len(args)), *kwargs]):
            if name in self._static:
                static.append(operands[at])
                operands[at] = None
        return tuple(operands), tuple(static)

    def _is_watched(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Return whether a call reads a tensor whose gradient another thread is taking."""
        return any(map(tape.origin_of, self._find(args, kwargs).leaves))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _like(self, function: Callable[..., Any]) -> "Jitted":
        """Return another function of the same parameters, with these options. It may need them all, so spends none."""
        return type(self)(function, static=tuple(self._static), fuse=self._fuse, cluster=self._cluster)

    def explain(self, *args: Any, **kwargs: Any) -> "Plan":
        """Return this rank's plan for these arguments, without running it. A `TensorSpec` can stand for a tensor."""
        return self._find(args, kwargs).version.program.plan

    def source(self, *args: Any, form: str = "llvm", **kwargs: Any) -> str:
        """Return the text of the kernels for these arguments, without running them.

        Args:
            form: "program" for the row programs, "llvm" for the IR that is written for the CPU, "assembly" for its
                machine code, or "ptx" for a GPU's. A kernel on plain arrays gives that for NumPy's too, with no GPU.
        """
        from nkern.backends.listings import FORMS, listing
        from nkern.runtime.compiling import jit_program

        if form not in FORMS:
            raise ArgumentError(f"source: form is {form!r:.60}.", f"Pass one of {', '.join(FORMS)}.")
        signature = self._signature(args, kwargs)
        if form == "ptx" and self._solo:
            signature.leaves[:] = [
                stand_in(x.shape, x.strides, x.dtype) if isinstance(x, np.ndarray) else x for x in signature.leaves
            ]
            trace, results, _ = self._trace(signature, args, kwargs)
            plan = jit_program(trace, results, (), self._planner(signature, trace), True).plan
        else:
            plan = self.explain(*args, **kwargs)
        return listing([x for step in plan.kernels for x in step.members], form)

    def layouts(self, *args: Any) -> tuple[Any, ...]:
        """Return the arguments, with each tensor or `TensorSpec` as the spec in which the plan takes it.

        With `auto`, that says how to create or load weights that are too large to be broadcast first.
        """
        call = self._find(args, {})
        chosen = call.version.program.layouts()
        specs = [chosen.get(at, x.spec if isinstance(x, Tensor) else x) for at, x in enumerate(call.leaves)]
        return tuple(self._signature(args, {}).arguments(specs)[0])

    def job(self, *args: Any, **kwargs: Any) -> "Job":
        """Return the job that these arguments fill, to inspect, store, launch, or plan for any rank.

        Its inputs have the names of their parameters, and its outputs are "result" and each argument that changes.
        """
        from nkern.runtime.inspection import traced_job

        signature = self._signature(args, kwargs)
        return traced_job(self._name, self._function, signature, *self._trace(signature, args, kwargs))

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
        signature = self._signature(args, kwargs)
        call, versions = self._prepare(signature, args, kwargs)
        version, leaves = call.version, call.leaves
        program, has_stores = version.program, bool(version.effects.stores)
        self._watch.calls += 1
        if not version.has_run:
            versions.note_run(version)
        try:
            if TensorSpec in map(type, leaves):
                raise ArgumentTypeError(
                    "a TensorSpec has no values to run on.", "Pass it to explain(), or pass a tensor."
                )
            if out is not None and has_stores:
                result = _run_into(call, out, named(args, kwargs))
            elif out is not None:
                program.run(leaves, out)
                result = out
            elif has_stores:
                result = interrupts.uninterrupted(lambda: call.result(program.run(leaves), named(args, kwargs)))
            else:
                result = version.structure.unflatten(program.run(leaves))
        except _ARITHMETIC as error:
            # A run-time number is held to more than a constant is: a slice that it bounds must lie inside the axis,
            # and the function cannot catch a division by zero.
            if version.varying and _fails_on_numbers(program, leaves):
                versions.reject(version)
                return self._run(args, kwargs, out)
            if isinstance(error, Error):
                error.locate(self._name)
            raise
        for at, _ in program.effects.assigned if signature.foreign else ():
            foreign.mark_written(signature.foreign.get(at))
        if not has_stores and self._cache.is_due(program):
            self._add_shortcut(call, leaves[len(signature.leaves) :], self._flat(args, kwargs), out, result)
        return result

    def _add_shortcut(
        self, call: Call, captured: Sequence[Any], flat: tuple[tuple[Any, ...], tuple[Any, ...]], out: Any, result: Any
    ) -> None:
        from nkern.native import shortcuts

        # The calls that take the shortcut are not counted.
        self._watch.silence()
        version, (operands, static), is_tuple = call.version, flat, type(result) is tuple
        items = result if is_tuple and result else [] if result is None else [result]
        if type(out) is tuple or not all(type(x) in MUTABLE for x in items):
            return
        check = self._checks.get(version.guard.key, version.guard.check)
        if len(self._checks) < _CHECKS or version.guard.key in self._checks:
            before, given = self._cache.shortcut, [*operands, *captured]
            shortcuts.add(self._cache, version.program, check, given, static, out, call.leaves, is_tuple)
            # A guard with no shortcut would only slow the calls down.
            if self._cache.shortcut is not before:
                self._check = self._checks[version.guard.key] = check

    def _find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """Return the call for these arguments and the state that the function captures now."""
        return self._matched(self._signature(args, kwargs), args, kwargs)[0]

    def _matched(self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, Versions]:
        """Return the call and the versions that it is from, having traced the function if none of them fitted."""
        versions: Versions = self._cache.programs.get(signature.key) or Versions(self._new_history())
        call = versions.match(signature)
        if call is None:
            call = self._compile(signature, versions, named(args, kwargs))
            self._cache.add(signature.key, versions)
        return call, versions

    def _new_history(self) -> History:
        return History(is_shared=not self._solo and world.world_size() > 1)

    # What `_matched` gives, with the leaves ready to be run on.
    _prepare = _matched

    def _compile(self, signature: Signature, versions: Versions, arguments: dict[int | str, Any]) -> Call:
        from nkern.runtime.compiling import jit_program

        observer, _, structure = self._observed(signature, versions.history, arguments)
        trace, outputs = observer.trace, observer.journal.outputs
        planner, was_collecting = self._planner(signature, trace), gc.isenabled()
        # Planning makes many objects and few cycles, and the collector would take a third of its time.
        gc.disable()
        try:
            program = jit_program(trace, outputs, signature.donated, planner, self._is_asked)
        except Error as error:
            error.locate(self._name)
            raise
        finally:
            if was_collecting:
                gc.enable()
        keys = dict(zip(signature.shapes, signature.key[1:], strict=True))
        self._watch.traced(self._name, keys, versions.why_missed)
        call = first_call(program, structure, observer, signature)
        versions.add(call.version)
        return call

    def _planner(self, signature: Signature, trace: Trace) -> "Planner":
        from nkern.runtime.compiling import plain_planner

        return plain_planner(self._fuse, self._cluster)

    def _signature(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Signature:
        return taken_apart(args, kwargs, self._static, self._donate)

    def _trace(self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Trace, list[Any], Any]:
        """Return a trace of its own, and the leaves and the tree of what the function returned."""
        observer, results, structure = self._observed(signature, History(), named(args, kwargs))
        return observer.trace, results, structure

    def _observed(
        self, signature: Signature, history: History, arguments: dict[int | str, Any]
    ) -> tuple[Observer, list[Any], Any]:
        while True:
            observer = Observer(self._name, signature, self._solo, history)
            try:
                results, structure = observer.run(self._function, arguments)
                break
            except Exception:
                # The function may need the value of a captured number, where it was given a run-time one.
                if observer.refusals.error is not None or not (suspects := observer.suspects()):
                    raise
                history.fixed |= suspects
        for x in results:
            if not isinstance(x, (Tensor, Number, np.ndarray, np.generic, int, float, complex, *CONSTANTS)):
                raise TracingError(f"{self._name} returned a {type(x).__name__}.", TREES)
        return observer, results, structure


def named(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    """Return a call's arguments by their positions and names."""
    return dict([*enumerate(args), *kwargs.items()])


def _run_into(call: Call, out: Any, arguments: dict[int | str, Any]) -> Any:
    """Run a kernel that stores things. It may store its results, which must not then be the caller's `out`."""
    program, outs = call.version.program, out if type(out) is tuple else (out,)
    if program.results.count > call.version.structure.num_leaves:
        raise TracingError("out= cannot be used with a kernel that stores arrays.", "Use its result.")
    targets, outputs = destinations.checked_outs(outs, program.result_specs), program.run(call.leaves)
    for target, output in zip(targets, outputs, strict=True):
        target[...] = output
    for x in outs:
        foreign.mark_written(x)
    call.result(outputs, arguments)
    return out


def _fails_on_numbers(program: "Program", leaves: Sequence[Any]) -> bool:
    """Return whether a call fails in its arithmetic on numbers, which comes before any memory is touched."""
    try:
        program.inputs.tape.replay(leaves)
    except _ARITHMETIC:
        return True
    return False


class _Options(TypedDict, total=False):
    donate: Parameters
    static: Parameters
    fuse: str
    auto: bool
    memory_limit: float | None
    cluster: Cluster | None


@overload
def jit(f: Callable[..., Any], **options: Unpack[_Options]) -> Jitted: ...
@overload
def jit(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    f: Callable[..., Any] | None = None,
    *,
    donate: Parameters = (),
    static: Parameters = (),
    fuse: str = "parallel",
    auto: bool = False,
    memory_limit: float | None = None,
    cluster: Cluster | None = None,
) -> Any:
    """Return `f` as a function that is traced once for each signature, and run as fused kernels and collectives.

    Arguments and results may be nested dicts, lists and tuples. Integers and floats are run-time values.

    Args:
        donate: the positions or names of arguments whose memory the results may reuse. They are then spent.
        static: the positions or names of arguments whose values shape the plan.
        fuse: "none" gives each op a kernel, "producers" fuses ops with those that read them, and "parallel" also
            lets independent kernels share a launch.
        auto: choose the layouts of all the ops together, and of the broadcast arguments that the results replace.
        memory_limit: with `auto`, the most bytes that a rank's tensors may take.
        cluster: the machines to plan for and predict the times of, in place of this job's.
    """
    if not isinstance(cluster, Cluster | None):
        raise ArgumentTypeError(f"jit: cluster is {cluster!r:.60}.", "Pass an nk.infer.Cluster.")
    options: dict[str, Any] = {"donate": donate, "static": static, "fuse": fuse, "cluster": cluster}
    make: Callable[..., Jitted] = functools.partial(Jitted, **options)
    if auto:
        from nkern.runtime.automatic import Automatic

        make = functools.partial(Automatic, **options, memory_limit=_as_limit(memory_limit))
    elif memory_limit is not None:
        raise ArgumentError("jit: memory_limit guides the automatic choice of layouts.", "Pass auto=True too.")
    return make if f is None else make(f)


def _as_limit(limit: Any) -> int | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) >= 1:
        raise ArgumentError(f"jit: memory_limit is {limit!r:.60}.", "Pass a number of bytes, such as 8 * 2**30.")
    return int(min(float(limit), 2**62))
