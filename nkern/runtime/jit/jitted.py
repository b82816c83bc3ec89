"""What `jit` returns: a function of tensors, traced once for each key and then run as one plan."""

import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nkern.arrays import foreign
from nkern.arrays.devices import stand_in
from nkern.infer import overrides
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, TracingError, trimmed
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.cluster import Cluster
from nkern.infer.passes import check_fusion
from nkern.infer.tracebacks import trim
from nkern.runtime import interrupts, tape, world
from nkern.runtime.caching import ProgramCache, is_hot
from nkern.runtime.collector import collector_paused
from nkern.runtime.direct.calls import made_ready
from nkern.runtime.guards.guard import Check
from nkern.runtime.guards.inputs import History
from nkern.runtime.guards.needed import needed_positions
from nkern.runtime.guards.objects import is_record
from nkern.runtime.guards.observer import Observer
from nkern.runtime.guards.versions import Call, Versions, first_call
from nkern.runtime.jit.retracing import RetraceWatch
from nkern.runtime.known_values import KnownValues
from nkern.runtime.native_hook import MISSED, HotCall
from nkern.runtime.running import destinations
from nkern.runtime.signatures import CONSTANTS, MUTABLE, TREES, Name, Parameters, Signature, named, parameters_of
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, active

if TYPE_CHECKING:
    from nkern.infer.builder.job import Job
    from nkern.infer.passes.plan import Plan
    from nkern.runtime.compiling import Planner
    from nkern.runtime.running.program import Program


Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_PROGRAMS = 256
# How many different guards a function's shortcuts may have.
_CHECKS = 8
# What arithmetic on run-time numbers may raise.
_ARITHMETIC = (Error, ArithmeticError, ValueError)


def _never() -> None:
    """The check of a function that has no shortcut yet."""


class Jitted:
    """What `jit` returns. Call it as the function, or ask it to `explain` itself."""

    # Whether it takes and gives plain arrays, and so `out=`.
    _is_local = False
    # Whether even its small plans are compiled.
    _wants_code = True

    @trimmed
    def __init__(
        self,
        function: Callable[..., object],
        donate: Parameters = (),
        static: Parameters = (),
        fuse: str = "parallel",
        cluster: Cluster | None = None,
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"{function!r} is not a function.", "Pass options by keyword: jit(f, static=(1,)).")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name: str = getattr(function, "__name__", "jit")
        self._donate = parameters_of(function, donate)
        self._static = parameters_of(function, static)
        if self._donate & self._static:
            raise ArgumentError("an argument cannot be both donated and static.")
        self._fuse = check_fusion(fuse)
        self._cluster = cluster
        self._options: Kwargs = {"static": tuple(self._static), "fuse": self._fuse, "cluster": cluster}
        self._cache: ProgramCache[Versions] = ProgramCache(_PROGRAMS)
        self._watch = RetraceWatch(function)
        # The guards of the versions that have shortcuts, and the one that last passed.
        self._checks: dict[Hashable, Check] = {}
        self._check: Check = _never
        # The number arguments whose values the shortcuts depend on.
        self._needed: set[Name] = set()
        # So many arguments come before the first that is static or needed.
        self._varying = min((x for x in self._static if isinstance(x, int)), default=sys.maxsize)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        operands = args
        options: Args = ()
        check = self._check
        # Nothing needs flattening until there is a shortcut to try.
        if (kwargs or len(args) > self._varying) and check is not _never:
            operands, options = self._flat(args, kwargs)
        captured = check()
        if captured is not None:
            inputs = operands + captured if captured else operands
            result = self._cache.shortcut(check, inputs, options, None)
            if result is MISSED and made_ready(inputs):
                result = self._cache.shortcut(check, inputs, options, None)
            if result is not MISSED:
                return result
        if len(self._checks) > 1:
            result = self._other_shortcut(operands, options, None)
            if result is not MISSED:
                return result
        # A job's tensors take the function's calls one by one, as another trace does.
        is_inlined = active.get() is not None or (overrides.active and overrides.find(args, kwargs))
        try:
            if is_inlined or (tape.sessions and self._is_differentiated(args, kwargs)):
                return self._function(*args, **kwargs)
            return self._run(args, kwargs, None)
        except Error as error:
            trim(error)
            raise

    def _other_shortcut(self, operands: Args, options: Args, out: object) -> Any:
        """Try the shortcuts of the other versions. A shortcut is found by its guard, and takes that guard's inputs."""
        for check in list(self._checks.values()):
            captured = None if check is self._check else check()
            if captured is None:
                continue
            result = self._cache.shortcut(check, operands + captured, options, out)
            if result is not MISSED:
                self._check = check
                return result
        return MISSED

    def _flat(self, args: Args, kwargs: Kwargs) -> tuple[Args, Args]:
        """Return a call as a shortcut takes it: the operands, and what tells its keywords and static arguments."""
        if not kwargs and len(args) <= self._varying:
            return args, ()
        operands = [*args, *kwargs.values()]
        options = [len(args), *kwargs]
        for at, name in enumerate([*range(len(args)), *kwargs]):
            if name in self._static:
                options.append(operands[at])
                operands[at] = None
            elif name in self._needed and type(operands[at]) in (int, float):
                options.append(operands[at])
        return tuple(operands), tuple(options)

    def _is_differentiated(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether an eager gradient has to see each of the function's calls.

        This thread's always has to, since the function may capture its tensors. Another thread's has to if it does.
        """
        return tape.is_taking.get() or any(map(tape.origin_of, self._find(args, kwargs).leaves))

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _like(self, function: Callable[..., object]) -> "Jitted":
        """Return another function of the same parameters, with these options. It may need them all, so spends none."""
        return Jitted(function, **self._options)

    @trimmed
    def explain(self, *args: object, **kwargs: object) -> "Plan":
        """Return this rank's plan for these arguments, without running it. A `TensorSpec` can stand for a tensor.

        >>> normalize = nk.jit(lambda x: nk.exp(x) / nk.exp(x).sum(axis=1, keepdims=True))
        >>> plan = normalize.explain(nk.ones((64, 8), sbp=nk.S(0)))  # print(plan) shows a table of the steps
        >>> len(plan.kernels), plan.collectives
        (1, [])
        """
        return self._find(args, kwargs).version.program.plan

    @trimmed
    def source(self, *args: object, form: str = "llvm", **kwargs: object) -> str:
        """Return the text of the kernels for these arguments, without running them.

        Args:
            form: "program" for the row programs, "llvm" for the IR that is written for the CPU, "assembly" for its
                machine code, "numba" for a GPU's Numba-CUDA Python, or "ptx" for what that compiles to. A kernel on
                plain arrays gives the last two for NumPy's arrays too, with no GPU.
        """
        from nkern.backends.listings import FORMS, listing
        from nkern.runtime.compiling import jit_program
        from nkern.runtime.jit.inspection import input_names

        if form not in FORMS:
            raise ArgumentError(f"source: form is {form!r:.60}.", f"Pass one of {', '.join(FORMS)}.")
        signature = self._signature(args, kwargs)
        if FORMS[form].device == "cuda" and self._is_local:
            signature.leaves = [
                stand_in(x.shape, x.strides, x.dtype) if isinstance(x, np.ndarray) else x for x in signature.leaves
            ]
            trace, results, _ = self._trace(signature, args, kwargs)
            program = jit_program(trace, results, (), self._planner(signature, trace), True)
        else:
            program = self._find(args, kwargs).version.program
        return listing(program.plan, form, input_names(self._function, signature, program.inputs))

    @trimmed
    def layouts(self, *args: object) -> tuple[Any, ...]:
        """Return the arguments, with each tensor or `TensorSpec` as the spec in which the plan takes it.

        With `auto`, that says how to create or load weights that are too large to be broadcast first.
        """
        call = self._find(args, {})
        chosen = call.version.program.layouts()
        specs = [chosen.get(at, x.spec if isinstance(x, Tensor) else x) for at, x in enumerate(call.leaves)]
        return tuple(self._signature(args, {}).arguments(specs)[0])

    @trimmed
    def job(self, *args: object, **kwargs: object) -> "Job":
        """Return the job that these arguments fill, to inspect, store, launch, or plan for any rank.

        Its inputs have the names of their parameters, and its outputs are "result" and each argument that changes.
        """
        from nkern.runtime.jit.inspection import traced_job

        signature = self._signature(args, kwargs)
        return traced_job(self._name, self._function, signature, *self._trace(signature, args, kwargs))

    def _run(self, args: Args, kwargs: Kwargs, out: object) -> Any:
        signature = Signature(args, kwargs, self._static, is_record)
        call, versions = self._prepare(signature, args, kwargs)
        version = call.version
        program = version.program
        self._watch.calls += 1
        if not version.has_run:
            versions.note_run(version)
        try:
            if version.takes_specs:
                fix = "Pass it to explain(), or pass a tensor."
                raise ArgumentTypeError("a TensorSpec has no values to run on.", fix)
            if version.effects.stores:
                result = _run_and_store(call, named(args, kwargs), out)
            else:
                results = program.run(call.leaves, out)
                result = version.structure.unflatten(results) if out is None else out
        except _ARITHMETIC as error:
            # A run-time number is held to more than a constant is: a slice that it bounds must lie inside the axis,
            # and the function cannot catch a division by zero.
            if version.varying and not program.inputs.tape.effects and _fails_on_numbers(program, call.leaves):
                versions.reject(version)
                return self._run(args, kwargs, out)
            if isinstance(error, Error):
                error.locate(self._name)
            raise
        if signature.foreign:
            for at in program.owned:
                foreign.mark_written(signature.foreign.get(at))
        program.calls += 1
        if program.calls >= program.next_review and is_hot(program) and not version.effects.stores:
            self._add_shortcut(call, signature, args, kwargs, out, result)
        return result

    def _add_shortcut(
        self, call: Call, signature: Signature, args: Args, kwargs: Kwargs, out: object, result: object
    ) -> None:
        """Have the call go native, if it can. Its leaves past the signature's are captured."""
        # The calls that take the shortcut are not counted.
        self._watch.silence()
        inputs = call.version.program.inputs
        if inputs.tape.effects or inputs.work_arrays:
            return
        guard = call.version.guard
        has_room = len(self._checks) < _CHECKS or guard.key in self._checks
        if type(out) is tuple or not has_room or not _is_flat(result) or call.version.aliases.shared:
            return
        needed = set(_needed_by_name(call, signature))
        arguments = named(args, kwargs)
        if call.version.tables or any(type(arguments[name]) not in (int, float) for name in needed):
            return
        self._needed |= needed
        self._varying = min([self._varying, *(name for name in needed if isinstance(name, int))])
        check = self._checks.get(guard.key, guard.check)
        operands, options = self._flat(args, kwargs)
        operands += tuple(call.leaves[len(signature.leaves) :])
        hot = HotCall(check, operands, options, out, call.version.program, call.leaves, type(result) is tuple)
        # A guard with no shortcut would only slow the calls down.
        if self._cache.add_shortcut(hot):
            self._check = self._checks[guard.key] = check

    def _find(self, args: Args, kwargs: Kwargs) -> Call:
        """Return the call for these arguments and the state that the function captures now."""
        return self._matched(self._signature(args, kwargs), args, kwargs)[0]

    def _matched(self, signature: Signature, args: Args, kwargs: Kwargs) -> tuple[Call, Versions]:
        """Return the call and the versions that it is from, having traced the function if none of them fitted."""
        versions = self._cache.programs.get(signature.key) or Versions(self._new_history())
        arguments = named(args, kwargs)
        call = versions.match(signature, arguments)
        if call is None:
            call = self._compile(signature, versions, arguments)
            self._cache.add(signature.key, versions)
        return call, versions

    def _new_history(self) -> History:
        return History(is_shared=not self._is_local and world.world_size() > 1)

    # What `_matched` gives, with the leaves ready to be run on.
    _prepare = _matched

    def _compile(self, signature: Signature, versions: Versions, arguments: dict[Name, Any]) -> Call:
        from nkern.runtime.compiling import jit_program

        with collector_paused():
            observer, _, structure = self._observed(signature, versions.history, arguments, not self._is_local)
            trace = observer.trace
            planner = self._planner(signature, trace)
            donated = signature.positions(self._donate)
            try:
                program = jit_program(trace, observer.journal.outputs, donated, planner, self._wants_code, self._name)
            except Error as error:
                error.locate(self._name)
                raise
            trace.graph.release()
        call = first_call(program, structure, observer, signature)
        needed = _needed_by_name(call, signature)
        keys = {name: (key, needed.get(name)) for name, key in signature.argument_keys().items()}
        self._watch.traced(self._name, keys, versions.why_missed)
        versions.add(call.version)
        return call

    def _planner(self, signature: Signature, trace: Trace) -> "Planner":
        from nkern.runtime.compiling import plain_planner

        return plain_planner(self._fuse, self._cluster)

    def _signature(self, args: Args, kwargs: Kwargs) -> Signature:
        return Signature(args, kwargs, self._static, is_record)

    def _trace(self, signature: Signature, args: Args, kwargs: Kwargs) -> tuple[Trace, list[Any], Any]:
        """Return a trace of its own, and the leaves and the tree of what the function returned."""
        observer, results, structure = self._observed(signature, History(), named(args, kwargs), False)
        return observer.trace, results, structure

    def _observed(
        self, signature: Signature, history: History, arguments: dict[Name, Any], specialises: bool
    ) -> tuple[Observer, list[Any], Any]:
        """Trace the function. If it `specialises`, it may depend on the values of number arguments and tables.

        A job's inputs can be fed other values, and Numba passes a kernel any, so neither of those may.
        """
        shared: set[int] = set()
        needed: set[int] = set()
        while True:
            observer = Observer(self._name, signature, self._is_local, history, needed)
            if specialises:
                observer.trace.known_values = KnownValues(len(signature.leaves))
            try:
                results, structure = observer.run(self._function, arguments, shared)
            except Exception as error:
                if observer.refusals.error is not None:
                    raise
                # The function may need the value of a number, where it was given a run-time one.
                trace = observer.trace
                positions = needed_positions(error, trace.graph.tape, trace.stand_ins) if specialises else set()
                suspects = set() if positions and trace.graph.tape.refused else observer.suspects()
                if suspects:
                    history.fixed |= suspects
                elif positions:
                    needed |= positions
                else:
                    raise
                continue
            conflicts = observer.aliases.conflicts(arguments, [source.value for source in observer.aliases.sources])
            if not conflicts:
                break
            shared |= conflicts
        for x in results:
            if not isinstance(x, (Tensor, Number, np.ndarray, np.generic, int, float, complex, *CONSTANTS)):
                raise TracingError(f"{self._name} returned a {type(x).__name__}.", TREES)
        return observer, results, structure


def _needed_by_name(call: Call, signature: Signature) -> dict[Name, tuple[object, ...]]:
    """Return the numbers whose values shaped a call's plan, by the arguments that hold them."""
    found: dict[Name, tuple[object, ...]] = {}
    paths = signature.paths() if call.version.needed else {}
    for at, number in call.version.needed.items():
        name = paths[at][0]
        found[name] = (*found.get(name, ()), number)
    return found


def _is_flat(result: object) -> bool:
    """Return whether a result is None, a tensor or an array, or a tuple of one or more of those."""
    if type(result) is tuple and result:
        return all(type(x) in MUTABLE for x in result)
    return result is None or type(result) in MUTABLE


def _run_and_store(call: Call, arguments: dict[Name, Any], out: object) -> object:
    """Run a function that stores things. It may store its results, which must not then be the caller's `out`."""
    program = call.version.program
    if out is None:
        return interrupts.uninterrupted(lambda: call.result(program.run(call.leaves), arguments))
    if program.results.count > call.version.structure.num_leaves:
        raise TracingError("out= cannot be used with a kernel that stores arrays.", "Use its result.")
    given = out if type(out) is tuple else (out,)
    targets = destinations.checked_outs(given, program.result_specs)
    results = program.run(call.leaves)
    for target, result, array in zip(targets, results, given, strict=True):
        target[...] = result
        foreign.mark_written(array)
    call.result(results, arguments)
    return out


def _fails_on_numbers(program: "Program", leaves: Sequence[object]) -> bool:
    """Return whether a call fails in its arithmetic on numbers, which comes before any memory is touched."""
    try:
        program.inputs.tape.replay(leaves)
    except _ARITHMETIC:
        return True
    return False
