"""Makes tensors from each rank's own pieces."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nkern.arrays import foreign, memory
from nkern.arrays.checksums import checksum
from nkern.arrays.devices import gpu, is_cupy_array
from nkern.arrays.transfers import copied
from nkern.comm.errors import Failure, ranks_text
from nkern.comm.mailbox import Mailbox
from nkern.comm.operations import Gathered
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, PlacementError, TracingError, located, user_line
from nkern.infer.functions.marks import gives_arrays, may_share
from nkern.infer.ir.graph import Value
from nkern.infer.layout.placement import Placement, as_placement
from nkern.infer.layout.sbp import B, SBPLike, sbp_text
from nkern.infer.layout.scopes import current_scope, entered
from nkern.infer.layout.spec import TensorSpec, joined_cuts
from nkern.runtime import faults, fingerprints, world
from nkern.runtime.dispatch import call, is_tracing
from nkern.runtime.running.block_functions import signature_of
from nkern.runtime.running.collectives import keyspace_of
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import can_borrow, plain_array

_calls = itertools.count()


class _Told(NamedTuple):
    """What a member says of its pieces. The first member's count of such calls tells the tensors from all others."""

    shapes: list[Shape]
    checksums: list[int]
    call: int


@located
def from_local(
    piece: object, /, placement: Placement | None = None, sbp: SBPLike | None = None, *, copy: bool | None = None
) -> Tensor:
    """Return the tensor of which each rank passes its own piece, of any length along a split axis.

    Along a broadcast mesh axis the ranks must pass equal values, and along a partial one, the terms of the sum. The
    ranks of the placement exchange their pieces' shapes, and checksums of those that must be equal. The piece is
    copied unless `copy=False`.

    A rank outside the placement may run the same line, with anything as its piece. It then waits for the shape.

    >>> x = nk.from_local(np.ones((2, 5)), sbp=nk.S(0))  # two rows from each rank
    >>> x.shape == (2 * nk.world_size(), 5)
    True
    """
    if is_tracing():
        raise TracingError("it cannot be traced, since the shape depends on other ranks.", "Call it outside jit.")
    with contextlib.suppress(Error):
        # A piece that cannot be read is refused below, where the other ranks hear of it.
        piece = foreign.viewed(piece)
    if placement is None:
        is_on_gpu = entered.get() is None and is_cupy_array(piece)
        placement = Placement(gpu().name) if is_on_gpu else current_scope().placement
    placement = as_placement(placement)
    world.check_placement(placement)
    (tensor,) = _joined_everywhere("from_local", placement, lambda: [(piece, sbp)], copy, [])
    return tensor


@located
def map_shards(f: Callable[..., Any], /, *args: object, sbp: SBPLike | list[SBPLike] | None = None) -> Any:
    """Call `f` on each rank, with its shards in place of the tensors, and return `from_local` of what that gives.

    `f` may do anything, such as use `comm` or give a piece of any length. It returns an array or a tuple of them. The
    result is the same under every layout only if `f` makes it so. It is not traced, and has no gradient.

    Partial sums are added up first. Tensors that are split like the first one get the same shard boundaries. If `f` has
    a parameter `offset`, it gets the position at which the first tensor's shard begins.

    Args:
        sbp: the results' layout, or a list with an entry for each. By default it is the first tensor's.

    >>> nk.map_shards(lambda shard: shard[shard % 2 == 0], nk.arange(6, sbp=nk.S(0))).tolist()
    [0, 2, 4]
    """
    if is_tracing():
        raise TracingError("it cannot be traced, since the shapes depend on other ranks.", "Make f an op with nk.op.")
    tensors = [x for x in args if isinstance(x, Tensor)]
    if not callable(f) or not tensors:
        raise ArgumentTypeError("it needs a function, and then at least one tensor.")
    if len({x.placement for x in tensors}) > 1:
        raise PlacementError("the tensors are on different placements.", "Move one with .to(placement=...).")
    first = tensors[0].spec.resolved()
    is_tuple = False
    given = [call("map_shards", _cut_like, (x,), first) if isinstance(x, Tensor) else x for x in args]
    operands = [x._fingerprint for x in given if isinstance(x, Tensor)]

    def pieces() -> list[tuple[object, SBPLike | None]]:
        nonlocal is_tuple
        shard = first.shard(world.rank())
        signature = signature_of(f)
        options = {"offset": shard.offsets} if shard and signature and "offset" in signature.parameters else {}
        results = f(*(x.local() if isinstance(x, Tensor) else x for x in given), **options)
        is_tuple = isinstance(results, tuple)
        if not is_tuple:
            results = (results,)
        if sbp is None and any(_lacks_split_axis(x, first) for x in results):
            fix = "Say how it lies, as with sbp=nk.P for terms of a sum."
            raise ArgumentError("a result lacks the split axis.", fix)
        layouts: list[Any] = [first.sbp if sbp is None else sbp] * len(results)
        if isinstance(sbp, list) and is_tuple:
            layouts = sbp
        if len(layouts) != len(results) or not results:
            raise ArgumentError(f"the function gave {len(results)} results, and sbp lists {len(layouts)}.")
        return list(zip(results, layouts, strict=True))

    results = _joined_everywhere("map_shards", first.placement, pieces, None, operands)
    return tuple(results) if is_tuple or results[1:] else results[0]


def _lacks_split_axis(result: object, first: TensorSpec) -> bool:
    return any(first.splitters(axis) for axis in range(plain_array(result).ndim, first.ndim))


@may_share
@gives_arrays
def _cut_like(x: Value, first: TensorSpec) -> Value:
    spec = x.spec.resolved()
    cuts = {first.splitters(axis): bounds for axis, bounds in enumerate(first.cuts) if first.splitters(axis)}
    wanted = [cuts.get(spec.splitters(axis), (0, -1)) for axis in range(x.ndim)]
    fitting = [each if each[-1] == n else None for each, n in zip(wanted, x.shape, strict=True)]
    return x.graph.box(x, spec.cut_at(fitting))


def _joined_everywhere(
    name: str,
    placement: Placement,
    pieces: Callable[[], list[tuple[object, SBPLike | None]]],
    copy: bool | None,
    operands: Sequence[Any],
) -> list[Tensor]:
    """Return the tensors of each member's pieces. Outsiders are told the specs, but are not waited for.

    `operands` are the fingerprints of the tensors that the pieces are made from.
    """
    mailbox = Mailbox(f"{name} at {user_line()} on {ranks_text(placement.ranks)}", min(placement.ranks))
    if world.rank() not in placement:
        text = mailbox.read()
        if text is None:
            raise PlacementError(f"it failed on {placement}, so there is no tensor.")
        return [Tensor._new(TensorSpec.from_bytes(line.encode()), None, 0) for line in text.splitlines()]
    keyspace = keyspace_of(tuple(sorted(placement.ranks)))
    text = None
    try:
        fault = next((each for each in operands if type(each) is Failure), None)
        if fault:
            keyspace.fail(name, fault)
            raise faults.raised(fault)
        try:
            checked = [_checked(piece, placement, sbp, copy) for piece, sbp in pieces()]
        except Exception as error:
            keyspace.refuse(name, error if isinstance(error, Error) else Error(f"the function raised {error!r}"))
            raise
        terms = {
            "axes": ", ".join(str(spec.ndim) for _, spec in checked),
            "dtype": ", ".join(str(spec.dtype) for _, spec in checked),
            "sbp": ", ".join(str(spec.sbp) for _, spec in checked),
        }
        own = _Told([x.shape for x, _ in checked], [_copies_checksum(*each) for each in checked], next(_calls))
        gathered = keyspace.all_gather_object(name, {**terms, "placement": str(placement)}, own)
        told = [_Told(*detail) for detail in gathered.details]
        specs = [_joined(spec, gathered, [each.shapes[at] for each in told]) for at, (_, spec) in enumerate(checked)]
        for at, spec in enumerate(specs):
            _check_copies(spec, gathered, [each.checksums[at] for each in told])
        text = "\n".join(spec.to_bytes().decode() for spec in specs)
    finally:
        if world.rank() == mailbox.author and placement.size < world.world_size():
            mailbox.post([rank for rank in range(world.world_size()) if rank not in placement], text)
    tensors = []
    for at, ((x, _), spec) in enumerate(zip(checked, specs, strict=True)):
        shard = memory.read_only(x) if copy is False else copied(x, placement.device, spec.storage_dtype)
        fingerprint = fingerprints.of_new(spec, (told[0].call, at), *(each or 0 for each in operands))
        tensors.append(Tensor._new(spec, shard, fingerprint))
    return tensors


def _copies_checksum(piece: Array, spec: TensorSpec) -> int:
    """Only a piece that another rank has a copy of can be compared. Equal sums may have different addends."""
    has_copies = any(entry is B and extent > 1 for entry, extent in zip(spec.sbp, spec.placement.shape, strict=True))
    return checksum(piece) if has_copies and not spec.pending else 0


def _check_copies(spec: TensorSpec, gathered: Gathered, checksums: Sequence[int]) -> None:
    found: dict[tuple[int, ...], int] = {}
    for rank, own in zip(gathered.ranks, checksums, strict=True):
        position = spec.placement.coordinates(rank) or ()
        piece = tuple(at for at, entry in zip(position, spec.sbp, strict=True) if entry is not B)
        if found.setdefault(piece, own) != own:
            fix = (
                f"With sbp={sbp_text(spec.sbp)}, ranks along a broadcast axis must pass equal pieces. Pass sbp=nk.S(0) "
                "to join their own, or take one rank's for all with nk.from_rank(piece)."
            )
            raise gathered.mismatch("the values", [f"checksum {each:016x}" for each in checksums], fix)


def _checked(piece: object, placement: Placement, sbp: SBPLike | None, copy: bool | None) -> tuple[Array, TensorSpec]:
    array = plain_array(piece)
    spec = TensorSpec.create(array.shape, array.dtype, placement, sbp)
    if copy is False and not can_borrow(piece, spec):
        raise ArgumentError("this piece has to be copied.", "Leave out copy=False.")
    return array, spec


def _joined(spec: TensorSpec, gathered: Gathered, told: Sequence[Shape]) -> TensorSpec:
    """Return the spec whose shards have the shapes that the members told each other."""
    shapes = dict(zip(gathered.ranks, map(tuple, told), strict=True))
    cuts = joined_cuts(spec, shapes)
    if None in cuts:
        axis = cuts.index(None)
        fix = f"Ranks that hold the same part of axis {axis} must pass the same extent. Is sbp={spec.sbp} right?"
        raise gathered.mismatch("shape", [str(shape) for shape in shapes.values()], fix)
    return spec.cut_at(cuts)
