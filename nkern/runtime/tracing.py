"""Runs a function on stand-ins for its arguments, so that its calls fill a graph."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from nkern.arrays import foreign, memory
from nkern.arrays.devices import ARRAY_TYPES, HOST, AnyArray, DeviceArray, device_of, gpu, is_cupy_array
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.errors import (
    ArgumentTypeError,
    DTypeError,
    Error,
    PlacementError,
    RangeError,
    ShapeError,
    TracingError,
    user_line,
)
from nkern.infer.functions import arithmetic, automatic_splits, memory_order, relayout, view_chains
from nkern.infer.functions.registry import Composite
from nkern.infer.ir import replays
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBP, B
from nkern.infer.layout.scopes import current_scope, entered, scope
from nkern.infer.layout.spec import SPLIT_FROM, TensorSpec
from nkern.infer.primitives.elementwise import ScalarFunction
from nkern.runtime import callers
from nkern.runtime.equality import exact_key
from nkern.runtime.overlaps import Writes
from nkern.runtime.tensor_data import ARRAY_0D, Tensor, View

# Where plain arrays are taken to be. It is not rank 0 of the job, but whichever process is calling.
LOCAL = Placement("cpu", [0])

active: contextvars.ContextVar["Trace | None"] = contextvars.ContextVar("trace", default=None)


def holds_tensors(x: object) -> bool:
    """Return whether `x` is a list or tuple that has a tensor in it, at any depth."""
    if not isinstance(x, list | tuple):
        return False
    kinds = set(map(type, x))
    return Tensor in kinds or (not kinds.isdisjoint((list, tuple)) and any(map(holds_tensors, x)))


def plain_array(x: object) -> Array:
    """Return array-like data as a plain array of a supported dtype, without a copy if it is one. CuPy's stays put."""
    if type(x) is np.ndarray and x.dtype in dtypes.SUPPORTED:
        return x
    if isinstance(x, np.generic) and x.dtype in dtypes.SUPPORTED:
        return np.asarray(x)
    if type(x) is DeviceArray:
        return cast(Array, x)
    x = foreign.viewed(x)
    if is_cupy_array(x):
        return cast(Array, DeviceArray.of(x))
    if isinstance(x, np.ndarray) and hasattr(x, "mask"):
        raise ArgumentTypeError("a masked array's mask would be lost.", "Pass x.filled(value).")
    if holds_tensors(x):
        raise ArgumentTypeError("a list of tensors is not an array.", "Join them with nk.stack or nk.concat.")
    try:
        array = np.asarray(x)
    except Error:
        raise
    except TypeError as error:
        fix = "Give a GPU's data as one CuPy array, by cupy.asarray or cupy.stack."
        raise ArgumentTypeError(f"this {type(x).__name__} cannot be read as an array: {error}", fix) from None
    except ValueError as error:
        raise ShapeError(f"this is not an array: {error}") from None
    if array.dtype == object:
        if type(x) is int:
            raise RangeError(f"the number {x} does not fit 64 bits.", "Write it as a float.")
        raise DTypeError(f"a {type(x).__name__} is not an array of numbers.", "Pass a tensor, an array or a number.")
    return array.astype(dtypes.as_dtype(array.dtype), copy=False)


def can_borrow(x: Any, spec: TensorSpec) -> bool:
    """Return whether `x` is an array that could be a tensor's shard as it is."""
    is_there = isinstance(x, np.ndarray) if spec.placement.device == HOST else is_cupy_array(x)
    return is_there and x.dtype == spec.storage_dtype


class _Body(NamedTuple):
    """The body of a loop that is being traced.

    Attributes:
        first: the number of its first value.
        made: the tensors that its calls gave, by id. A copy holds the very value that it was made from.
    """

    first: int
    refusal: Error
    made: dict[int, Tensor]

    def is_older(self, x: Tensor) -> bool:
        """Return whether a tensor was there before the body."""
        return x._value is not None and x._value.number < self.first and id(x) not in self.made


class _KnownCall(NamedTuple):
    """What a call did: its `Call.applied`, its ops, and the strides that NumPy would give each result."""

    applied: tuple[Any, ...]
    replay: replays.Replay
    views: list[View | None]


class Trace:
    """A graph being filled.

    Attributes:
        leaves: the arguments, then the tensors that the function took from elsewhere.
        stand_ins: for each leaf, what the function handles in its place.
        initial: each leaf's value at the start, if it is a tensor or an array.
        is_local: whether the function takes and gives plain arrays, and knows nothing of other ranks.
        strides: the inputs that are not row-major.
        fingerprints: those of the inputs that are constant tensors.
        writes: those to its leaves.
        has_users_gradients: whether a backward pass may call the user's code.
        can_draw: whether a generator that has state may be drawn from, since this code runs once in each call.
        kinds: the 0-d leaves of which it matters whether they are scalars or arrays.
        work_arrays: for each leaf of which it matters, whether it is a work array.
        depends_on_caller: whether a result's layout depends on `callers.leaves_layouts_open`.
    """

    def __init__(self, leaves: Sequence[Any], is_local: bool) -> None:
        self.graph = Graph()
        self.is_local = is_local
        self.graph.tape.lift = lambda array: Tensor._tracing(self._operand(array, None))
        self.leaves = list(leaves)
        self._local_placement = LOCAL.on(gpu().name) if DeviceArray in map(type, leaves) else LOCAL
        self.strides: dict[int, tuple[int, ...]] = {}
        self.fingerprints: dict[int, Any] = {}
        self.has_users_gradients = False
        self.can_draw = False
        self.kinds: set[int] = set()
        self.work_arrays: dict[int, bool] = {}
        self.depends_on_caller = False
        self._kind_sources: dict[int, int] = {}
        self.writes = Writes()
        self._captured: dict[int, Tensor] = {}
        self._body: _Body | None = None
        # Arrays and numbers are on every rank, so what is made of them alone can be made again on any placement.
        self._remakes: dict[Value, Callable[[Placement], Value]] = {}
        self._replays: dict[Hashable, _KnownCall] = {}
        self._met: set[int] = set()
        self.stand_ins = [self._stand_in(x, position) for position, x in enumerate(leaves)]
        self._leaf_of = {id(x): at for at, x in enumerate(self.stand_ins)}
        self.initial = [x._value if isinstance(x, Tensor) else None for x in self.stand_ins]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Send this thread's calls to the graph."""
        token = active.set(self)
        try:
            with scope(self._local_placement, B) if self.is_local else contextlib.nullcontext():
                yield
        finally:
            active.reset(token)
            self.graph.tape.open = False
            self.graph.tape.lift = None
            self.graph.tape.failure = None
            self._remakes.clear()
            self._replays.clear()
            self._met.clear()

    @contextlib.contextmanager
    def repeating(self, refusal: Error) -> Iterator[None]:
        """Trace the body of a loop. It is traced once and runs many times, so a write to an older tensor is refused."""
        outer = self._body
        self._body = _Body(len(self.graph.values), refusal, {})
        try:
            yield
        finally:
            self._body = outer

    def spend_made(self, how: str) -> None:
        """Spend the tensors that the body which is being traced has made, so that none can leak out of it."""
        assert self._body is not None
        # A user's gradient may yet read any of them.
        if self.has_users_gradients:
            return
        for x in self._body.made.values():
            if x._base is x:
                x._value = None
                x._spent = f"{how} at {user_line()}"

    @property
    def is_repeating(self) -> bool:
        """Whether the body of a loop is being traced."""
        return self._body is not None

    def call(self, name: str, function: Composite, operands: Sequence[object], static: Sequence[object]) -> Tensor:
        """Apply a function of values to tensors, arrays and numbers."""
        return self.call_many(name, function, operands, static)[0]

    def call_many(
        self, name: str, function: Callable[..., object], operands: Sequence[object], static: Sequence[object]
    ) -> tuple[Tensor, ...]:
        """Apply one that may give a tuple."""
        graph = self.graph
        key, values = self._call_key(name, function, operands, static)
        known = self._replays.get(key)
        if known is None:
            first = len(graph.values)
            tensors = self._inferred(name, function, operands, static)
            if key is not None and self._has_come_before(key) and _is_composite(function):
                replay = replays.recorded(graph, first, values, [x._value for x in tensors])
                if replay is not None:
                    self._replays[key] = _KnownCall(graph.call.applied, replay, [x._view for x in tensors])
            return tensors
        graph.begin(name, user_line(), known.applied)
        results = known.replay.add_to(graph, values)
        tensors = tuple(map(Tensor._tracing, results, known.views))
        if self._remakes and all(x in self._remakes for x in values):
            self._note_remakes(function, [x._value if type(x) is Tensor else x for x in operands], static, results)
        if self._body:
            self._body.made.update({id(x): x for x in tensors})
        return tensors

    def _has_come_before(self, key: Hashable) -> bool:
        """Most calls at a new position or extent never come again, and are not worth recording."""
        count = len(self._met)
        self._met.add(hash(key))
        return len(self._met) == count

    def _call_key(
        self, name: str, function: Callable[..., object], operands: Sequence[object], static: Sequence[object]
    ) -> tuple[Hashable, list[Value]]:
        """Return all that the ops of a call depend on, or None if that is not known; and its tensors' values."""
        graph = self.graph
        values: list[Value] = []
        if len(graph.values) < replays.REPLAYED_FROM or graph.phase.run is not None:
            return None, values
        parts: list[Hashable] = [name, function, entered.get(), graph.phase]
        for x in operands:
            if type(x) is not Tensor:
                parts.append(_scalar_key(x))
                if parts[-1] is None:
                    return None, values
                continue
            view = x._view
            if self.writes.count:
                self._catch_up(x if view is None or view.base is None else view.base)
            if x._value is None or x._value.graph is not graph:
                return None, values
            parts += (view and view.chain.form, x._value in self._remakes)
            values.append(x._value)
        layouts = replays.operands_key(values)
        if layouts is None or not values:
            return None, values
        try:
            key = (*parts, layouts, exact_key(tuple(static)) if static else None)
            hash(key)
        except (TypeError, TracingError):
            # An option holds a run-time number.
            return None, values
        return key, values

    def _inferred(
        self, name: str, function: Callable[..., object], operands: Sequence[object], static: Sequence[object]
    ) -> tuple[Tensor, ...]:
        """Apply a function by running it."""
        try:
            # A traced tensor may be assigned to later, so note what it is now.
            given = [self.value(x) if isinstance(x, Tensor) else x for x in operands]
            applied = (function, *(x if _is_weak(x) else ... for x in operands), *static)
            self.graph.begin(name, user_line(), applied)
            values = [x for x in given if isinstance(x, Value)]
            placed = [x for x in values if x not in self._remakes]
            run = self.graph.phase.run
            has_batch = run is not None and not run.varying.isdisjoint(values)
            is_on_one_device = len({x.placement.device for x in placed}) == 1
            place = run.meeting_place(placed, has_batch) if run and is_on_one_device else _common_mesh(placed)
            if place is not None:
                given, placed = self._brought_together(given, placed, place)
            values.sort(key=lambda x: x.placement.device == HOST)
            results = self._apply(function, given, static, next((x.placement for x in placed or values), None))
            results = self._laid_out(function, operands, given, static, results)
        except Error as error:
            error.locate(name, [_described(x) for x in operands if x is not None])
            raise
        if run and has_batch:
            run.varying.update(results)
        has_operands = values or not hasattr(function, "scalar_positions")
        if operands and has_operands and not placed:
            self._note_remakes(function, given, static, results)
        tensors = tuple(map(Tensor._tracing, results))
        if self._body:
            self._body.made.update({id(x): x for x in tensors})
        chains = [chain_of(x) for x in operands if isinstance(x, (Tensor, *ARRAY_TYPES))]
        for x in tensors:
            order = memory_order.of_result(name, chains, static, x.shape)
            if order:
                x._view = View(None, order)
            elif not x.ndim and hasattr(function, "gives_arrays"):
                x._view = ARRAY_0D
        return tensors

    def _laid_out(
        self,
        function: Composite,
        operands: Sequence[object],
        given: Sequence[object],
        static: Sequence[object],
        results: tuple[Value, ...],
    ) -> tuple[Value, ...]:
        """Split the large results of a call, unless the program has had a say in its layouts."""
        specs = [x.spec for x in given if isinstance(x, Value)]
        origins = {spec.is_automatic for spec in specs if spec.is_split or spec.pending}
        is_automatic = origins == {True}
        large = {x for x in results if automatic_splits.is_large_and_unsplit(x.spec)}
        if not (is_automatic or large) or False in origins or any(map(_holds_layout, static)):
            return results
        arrays = [x for x in given if isinstance(x, (Value, *ARRAY_TYPES)) and x.ndim]
        is_view = hasattr(function, "may_share") and len(arrays) == 1
        if is_view or not arrays or any(map(_is_kept_whole, operands)):
            large.clear()
        if large and not is_automatic:
            self.depends_on_caller = True
            sources = [self.leaves[self._leaf_of[id(x)]] if id(x) in self._leaf_of else x for x in operands]
            if not callers.leaves_layouts_open(sources):
                return results
        laid_out = [automatic_splits.split(x) if x in large else x for x in results]
        return tuple(map(automatic_splits.marked, laid_out) if is_automatic else laid_out)

    def _note_remakes(
        self, function: Composite, operands: Sequence[object], static: Sequence[object], results: Sequence[Value]
    ) -> None:
        """Note how to make again, on another placement, the results of a call whose operands have none."""
        if any(isinstance(x, Placement) for x in static):
            return
        made: dict[Placement, tuple[Value, ...]] = {}

        def remade(index: int, placement: Placement) -> Value:
            if placement not in made:
                made[placement] = self._apply(function, operands, static, placement)
            return made[placement][index]

        for index, result in enumerate(results):
            self._remakes.setdefault(result, functools.partial(remade, index))

    def _brought_together(
        self, operands: Sequence[object], placed: Sequence[Value], place: Placement
    ) -> tuple[list[Any], list[Value]]:
        """Return the operands, and those of them that have a placement, with these moved to one place."""
        moved = {x: x if x.placement is place else self.graph.box(x, x.spec.resolved().moved(place)) for x in placed}
        return [moved.get(x, x) if isinstance(x, Value) else x for x in operands], list(moved.values())

    def _apply(
        self, function: Composite, operands: Sequence[object], static: Sequence[object], placement: Placement | None
    ) -> tuple[Value, ...]:
        weak = getattr(function, "scalar_positions", ())
        optional = getattr(function, "none_positions", ())
        values = [
            x if (x is None and index in optional) or (index in weak and _is_weak(x)) else self._operand(x, placement)
            for index, x in enumerate(operands)
        ]
        result = function(*values, *static)
        return result if isinstance(result, tuple) else (result,)

    def _operand(self, x: object, placement: Placement | None) -> Value:
        """Return anything that can be an operand as a value. What has no placement takes the one given."""
        if isinstance(x, Value):
            remake = self._remakes.get(x)
            return remake(placement) if remake and placement and x.placement is not placement else x
        if isinstance(x, Number):
            return self.graph.scalar(x, arithmetic.own_dtype(x), placement or self._default_placement())
        array = memory.read_only(memory.copy(plain_array(x)))
        return self._host(array, array, placement)

    def is_placed(self, x: Value) -> bool:
        """Return whether a value has a placement of its own, which one made of arrays and numbers alone has not."""
        return x not in self._remakes

    def _default_placement(self) -> Placement:
        return self._local_placement if self.is_local else current_scope().placement

    def value(self, x: Tensor) -> Value:
        """Return the value that a tensor has at this point of the function."""
        stand_in = self.stand_in(x)
        if self.writes.count:
            self._catch_up(stand_in._base)
        if stand_in._is_out_of_date:
            # A view that the function returns is read after that has ended.
            token = active.set(self)
            try:
                stand_in._bring_up_to_date()
            finally:
                active.reset(token)
        assert stand_in._value is not None
        return stand_in._value

    def known_value(self, x: Tensor) -> Array | None:
        """Return a tensor's values, if the plan may depend on them."""
        return None

    def note_kind(self, x: Tensor) -> None:
        """Note that the function asked whether a 0-d tensor is a scalar."""
        at = self._kind_source(x)
        if at is not None:
            self.kinds.add(at)

    def pass_kind(self, result: Tensor, x: Tensor) -> None:
        """Note that what a write to `result` does depends on whether the 0-d tensor `x` is a scalar."""
        at = self._kind_source(x)
        if at is not None:
            self._kind_sources[id(result)] = at

    def _kind_source(self, x: Tensor) -> int | None:
        x = self.stand_in(x)
        return self._kind_sources.get(id(x), None if x.ndim else self._leaf_of.get(id(x)))

    def is_work_array(self, x: Tensor) -> bool:
        """Return whether a tensor is one at this point of the function."""
        x = self.stand_in(x)
        at = self._leaf_of.get(id(x))
        leaf = None if at is None else self.leaves[at]
        if at is None or not isinstance(leaf, Tensor) or leaf.spec is not x.spec:
            return x._is_work_array
        return self.work_arrays.setdefault(at, leaf._is_work_array)

    def assign(self, x: Tensor, value: Value) -> None:
        """Give a tensor that is no view a new value."""
        x = self.stand_in(x)
        if self._body and (id(x) in self._leaf_of or self._body.is_older(x)):
            raise self._body.refusal
        if value.placement is not x.placement:
            value = self.graph.box(value, x.spec.resolved())
        value.is_assigned = value.call is self.graph.call
        _change(x, value)
        at = self._leaf_of.get(id(x))
        if at is not None:
            self.writes.note(self.leaves, at, value)
        self.note_kind(x)

    def may_reshape(self, x: Tensor) -> bool:
        """Return whether the function, or the body that is being traced, made a tensor, and so may change its shape."""
        is_own = self.stand_in(x) is x and id(x) not in self._leaf_of
        return is_own and not (self._body and self._body.is_older(x))

    def relay(self, x: Tensor, value: Value) -> None:
        """Give a traced tensor that is no view its own elements in another layout, which is no write to it."""
        at = self._leaf_of.get(id(x))
        if at is not None and x._value is self.initial[at]:
            self.initial[at] = value
        _change(x, value)

    def _catch_up(self, x: Tensor) -> None:
        """Let a leaf see what has been written to those that overlap it."""
        at = self._leaf_of.get(id(x))
        if at is None or x._value is None or self.writes.last_use.get(at) == self.writes.count:
            return
        value = self.writes.applied(self.leaves, at, x._value)
        if value is not x._value:
            if x._value is self.initial[at]:
                self.initial[at] = value
            _change(x, value)

    def stand_in(self, x: Tensor) -> Tensor:
        """Return the traced tensor that stands for `x`, capturing `x` if it is a real one."""
        value = x._base._value
        if value is not None and value.graph is self.graph:
            return x
        if id(x) not in self._captured:
            self._captured[id(x)] = stand_in = self._stand_in(x, len(self.leaves))
            self._leaf_of[id(stand_in)] = len(self.leaves)
            self.leaves.append(x)
            self.stand_ins.append(stand_in)
            self.initial.append(stand_in._value)
        return self._captured[id(x)]

    def constant(self, x: Tensor) -> Tensor:
        """Return a traced tensor that starts every run with the contents that `x` has now."""
        shard = None if x._shard is None else memory.read_only(x._shard)
        self.fingerprints[len(self.graph.sources)] = x._fingerprint
        constant = Tensor._tracing(self._input(x.spec, shard, shard))
        constant._view = x._view
        return constant

    def _stand_in(self, x: object, position: int) -> Any:
        if isinstance(x, Tensor):
            if self.is_local:
                raise ArgumentTypeError(
                    "kernels take plain arrays, not tensors.", "Use nk.nn and nk.jit, or pass x.local()."
                )
            x._check_usable()
            value = self._input(x.spec, Leaf(position), x._shard)
            if x._reduced_copy is not None:
                value.reduced = self._input(x._reduced_copy.spec, Leaf(position, reduced=True), x._reduced_copy._shard)
                # Lowering needs the reduced copy first.
                self.graph.values[-2:] = value.reduced, value
            stand_in = Tensor._tracing(value)
            stand_in._view = x._view and View(None, x._view.chain.as_base())
            return stand_in
        if isinstance(x, TensorSpec):
            return Tensor._tracing(self._input(x, Leaf(position), None))
        if isinstance(x, ARRAY_TYPES):
            stand_in = Tensor._tracing(self._host(Leaf(position), x, None))
            stand_in._view = View(None, chain_of(x))
            return stand_in
        if x is None:
            return None
        return self.graph.tape.argument(position, x)

    def _host(self, source: Any, array: Any, placement: Placement | None) -> Value:
        """An array is an input where it lies. NumPy's is copied to a GPU that needs it, but CuPy's never leaves one."""
        home = (placement or self._default_placement()).on(device_of(array))
        if placement is not None and home.device != HOST and placement.device == HOST:
            raise PlacementError("a CuPy array cannot meet a tensor on the CPU.", 'Move the tensor with .to("cuda").')
        value = self._input(TensorSpec.create(array.shape, array.dtype, home, B), source, array)
        value = relayout.moved(value, placement or (self._default_placement() if home.device == HOST else home), None)
        self._remakes[value] = functools.cache(functools.partial(self._host, source, array))
        return value

    def _input(self, spec: TensorSpec, source: object, example: AnyArray | None) -> Value:
        if example is not None and not example.flags.c_contiguous:
            self.strides[len(self.graph.sources)] = example.strides
        return self.graph.input(spec, source)


def current_trace() -> Trace:
    """Return the trace that the call in progress is filling."""
    trace = active.get()
    if trace is None:
        raise TracingError("no job is being traced.")
    return trace


def _change(x: Tensor, value: Value) -> None:
    x._expire_views()
    x._value = value
    x.spec = value.spec


def chain_of(x: Any) -> view_chains.Chain:
    """Return the chain of a tensor, or one that has an array's strides."""
    return x._chain if isinstance(x, Tensor) else view_chains.strided(x.shape, x.strides, x.dtype.itemsize)


def _common_mesh(values: Sequence[Value]) -> Placement | None:
    """Return where values meet if they lie on several meshes of the same ranks, and all but one's are broadcast."""
    placements = list(dict.fromkeys(x.placement for x in values))
    if len(placements) < 2 or len({(x.device, frozenset(x.ranks)) for x in placements}) > 1:
        return None
    fixed = {x.placement for x in values if set(x.sbp) != {B}}
    return None if len(fixed) > 1 else next(iter(fixed), max(placements, key=lambda x: x.ndim))


def _is_kept_whole(x: object) -> bool:
    """Return whether `x` is a large broadcast tensor, and no mere repetition of a small one, as from `broadcast_to`."""
    if not isinstance(x, Tensor) or x.spec.is_automatic or x.size < SPLIT_FROM:
        return False
    return math.prod(extent for extent, stride in zip(x.shape, x._chain.strides, strict=True) if stride) >= SPLIT_FROM


def _holds_layout(option: object) -> bool:
    return any(map(_holds_layout, option)) if type(option) is tuple else isinstance(option, SBP | TensorSpec)


def _is_composite(function: Callable[..., object]) -> bool:
    """Return whether a function is one of ours, whose ops depend on nothing but its arguments."""
    is_declared = isinstance(function, ScalarFunction) or hasattr(function, "declaration")
    return is_declared or str(getattr(function, "__module__", "")).startswith("nkern.infer.")


def _scalar_key(x: object) -> Hashable:
    """Return what tells an operand that is no tensor from others, or None if it holds data."""
    if type(x) is Number:
        return Number, x.index, id(x.tape)
    # The text tells 0.0 from -0.0, and 1 from True.
    return repr(x) if x is None or type(x) in (int, bool, float, complex) else None


def _is_weak(x: object) -> bool:
    return type(x) in (bool, int, float, complex, Number)


def _described(x: object) -> str:
    if isinstance(x, Tensor):
        return repr(x.spec)
    if isinstance(x, Number):
        return f"the number {x.example}"
    return f"{x.shape} {x.dtype} array" if isinstance(x, ARRAY_TYPES) else f"{x!r:.60}"
