"""`jit(auto=True)`: which arguments are left open, and how they come to be laid out as their plan wants."""

from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING, Any

from nkern.comm.environment import environment
from nkern.infer.ir.graph import Leaf
from nkern.infer.layout.cluster import Cluster, Speeds
from nkern.infer.layout.placement import ranks_of
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import world
from nkern.runtime.caching import ProgramCache
from nkern.runtime.guards.versions import Call, Versions
from nkern.runtime.jit.jitted import Args, Jitted, Kwargs
from nkern.runtime.signatures import Name, Signature, named
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace

if TYPE_CHECKING:
    from nkern.infer.passes.plan import Plan
    from nkern.runtime.compiling import Planner

_PLANS = 16


class Automatic(Jitted):
    """A `Jitted` that chooses layouts.

    Each rank makes the same plan, because that depends only on the arguments and on the calls that have run. One rank
    alone may ask for an explanation, so that leaves nothing behind that could change a later plan.
    """

    def __init__(self, function: Callable[..., object], memory_limit: int | None = None, **options: Any) -> None:
        super().__init__(function, **options)
        self._memory_limit = memory_limit
        self._plans: ProgramCache[Versions] = ProgramCache(_PLANS)
        # The arguments that a run has laid out. A batch of another size keeps them so.
        self._settled: set[Hashable] = set()
        # The choices that the ranks have compared.
        self._agreed: set[int] = set()

    def _like(self, function: Callable[..., object]) -> Jitted:
        return Automatic(function, self._memory_limit, **self._options)

    def _find(self, args: Args, kwargs: Kwargs) -> Call:
        signature = self._signature(args, kwargs)
        return (self._known(signature, args, kwargs) or self._planned(signature, args, kwargs))[0]

    def _prepare(self, signature: Signature, args: Args, kwargs: Kwargs) -> tuple[Call, Versions]:
        found = self._known(signature, args, kwargs)
        if found:
            return found
        call, versions = self._planned(signature, args, kwargs)
        program = call.version.program
        leaves = list(call.leaves)
        if call.version.takes_specs:
            return call, versions
        self._agree(program.plan)
        for at, spec in program.layouts().items():
            if at < len(signature.leaves) and spec is not leaves[at].spec:
                moved = leaves[at].to(sbp=spec.sbp)
                if at in program.owned:
                    # It is to be spent or changed, so its whole goes at once. A run that fails leaves it its values.
                    leaves[at]._hold(moved.spec, moved._shard)
                else:
                    leaves[at] = moved
        signature = self._signature(*signature.arguments(leaves))
        settled = self._cache.programs.get(signature.key) or Versions(versions.history)
        settled.add(call.version)
        self._cache.add(signature.key, settled)
        self._settled.update(_layouts(signature).values())
        return call._replace(leaves=leaves), versions

    def _known(self, signature: Signature, args: Args, kwargs: Kwargs) -> tuple[Call, Versions] | None:
        versions = self._cache.programs.get(signature.key)
        call = versions and versions.match(signature, named(args, kwargs))
        return (call, versions) if versions and call else None

    def _agree(self, plan: "Plan") -> None:
        """Ranks that were given other options would otherwise fail in some collective, with no hint of why."""
        from nkern.runtime.running.collectives import keyspace_of

        ranks = ranks_of(plan.placements)
        if plan.choice not in self._agreed and len(ranks) > 1 and world.rank() in ranks:
            for placement in plan.placements:
                world.check_placement(placement)
            gathered = keyspace_of(ranks).all_gather_object(
                f"the first call of {self._name}", {}, f"{plan.choice & 0xFFFFFFFF:08x}"
            )
            if len(set(gathered.details)) > 1:
                fix = "Pass the same arguments, memory_limit and cluster on every rank."
                raise gathered.mismatch("the automatic plan", gathered.details, fix)
        self._agreed.add(plan.choice)

    def _planned(self, signature: Signature, args: Args, kwargs: Kwargs) -> tuple[Call, Versions]:
        key = (signature.key, tuple(x in self._settled for x in _layouts(signature).values()))
        settled = self._cache.programs.get(signature.key)
        versions = self._plans.programs.get(key) or Versions(settled.history if settled else self._new_history())
        call = versions.match(signature, named(args, kwargs))
        if call is None:
            call = self._compile(signature, versions, named(args, kwargs))
            self._plans.add(key, versions)
        return call, versions

    def _planner(self, signature: Signature, trace: Trace) -> "Planner":
        from nkern.infer.autolayout.planner import AutomaticPlanner

        names = [name for name, layout in _layouts(signature).items() if layout in self._settled]
        settled = set(signature.positions(names))
        inputs = {
            index: source.position
            for index, source in enumerate(trace.graph.sources)
            if isinstance(source, Leaf) and _is_open(trace, source.position, len(signature.leaves), settled)
        }
        spent = set(signature.positions(self._donate))
        spent.update(at for at, x in enumerate(signature.leaves) if isinstance(x, TensorSpec))
        free = {index for index, at in inputs.items() if at in spent}
        return AutomaticPlanner(self._cluster or _common_speeds(), self._fuse, self._memory_limit, free, set(inputs))


def _layouts(signature: Signature) -> dict[Name, Hashable]:
    """Return each argument's name and specs. Unlike its key, which has strides too, that is the same on every rank."""
    specs = [getattr(x, "spec", None) for x in signature.leaves]
    return {name: (name, *(specs[at] for at in signature.positions([name]))) for name in signature.argument_keys()}


def _is_open(trace: Trace, at: int, arguments: int, settled: Collection[int]) -> bool:
    """An argument that is broadcast, as tensors are by default, is open."""
    if at >= arguments or at in settled or not isinstance(trace.leaves[at], Tensor | TensorSpec):
        return False
    x = trace.initial[at]
    return x is not None and set(x.sbp) == {B} and not (x.spec.mirrored or x.spec.boxing_disabled)


def _common_speeds() -> Speeds:
    """A calibrated profile can differ from rank to rank, so this is the default, for the job's machines and cores."""
    machines = world.machines()
    profile = DeviceProfile(cores=max(int(environment().fewest_cores + 1e-6), 1))
    return profile if len(machines) == 1 else Cluster(len(machines[0]), cpu=profile)
