"""One call's fingerprints, which its collectives compare, and the fault that takes their place if it meets one."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nkern.comm.errors import DivergenceError, Failure, FingerprintError
from nkern.infer.errors import ArgumentError, Error, IndexingError, LinAlgError
from nkern.infer.ir.recipes import Recipe
from nkern.infer.ir.steps import Collective
from nkern.runtime import faults, world
from nkern.runtime.fingerprints import Recipes, Record, history, user_place

if TYPE_CHECKING:
    from nkern.comm.keyspace import KeySpace

# What a collective raises when another member has a fault.
_FAULTS = (ArgumentError, IndexingError, LinAlgError, DivergenceError)
# At least so many of our frames lie between the user's and the search for it.
_OWN_FRAMES = 6


class Ledger:
    """Follows one run of a plan.

    Attributes:
        fault: once there is one, the run skips its kernels, and fails its collectives on their other members.
    """

    __slots__ = ("_place", "_recipes", "_words", "fault")

    def __init__(self, recipes: Recipes, leaves: Sequence[Any], numbers: Sequence[Any]) -> None:
        self._recipes = recipes
        self._words = words = recipes.words.copy()
        self._place = place = user_place(_OWN_FRAMES)
        self.fault: Failure | None = None
        for source, at in recipes.tensors:
            words[source] = leaves[at]._fingerprint
        for source, read in recipes.computed:
            words[source] = read(leaves, numbers)
        if Failure in map(type, words):
            self.fault = next(word for word in words if type(word) is Failure)
        elif not recipes.receives:
            for source, pick in recipes.derived_records:
                record = pick(words)
                history.append((record, *place))
                words[source] = hash(record)

    def hold(self, error: Error) -> None:
        """Keep an error that a kernel of this rank found."""
        self.fault = faults.kept(error, world.rank())

    def fingerprint(self, recipe: Recipe) -> int:
        """Return the fingerprint of a value of the plan."""
        return 0 if self.fault else hash(self._record(recipe))

    def receive(self, source: int, fingerprint: int | Failure) -> None:
        """Take the fingerprint of a result of a loop."""
        self._words[source] = fingerprint

    def outputs(self) -> Sequence[int | Failure]:
        """Return the fingerprint of each output, once the run is over."""
        recipes = self._recipes
        if self.fault:
            return [self.fault] * len(recipes.outputs)
        if recipes.receives:
            self._derive([source for recipe in recipes.outputs if recipe for source in recipe.sources])
        code, offset = self._place
        fingerprints = []
        for pick in recipes.output_records:
            if pick is None:
                fingerprints.append(0)
            else:
                record = pick(self._words)
                history.append((record, code, offset))
                fingerprints.append(hash(record))
        return fingerprints

    def communicate(self, step: Collective, action: Callable[[Any, list[int]], Any], arrays: Sequence[object]) -> Any:
        """Make or start a collective, unless its members' fingerprints differ. Return any handle."""
        if self.fault:
            self.pass_on(step)
            return None
        recipe, received = step.subject
        fingerprint = [hash(self._record(recipe)) if recipe else 0]
        try:
            handle = action(arrays, fingerprint)
        except (FingerprintError, *_FAULTS) as error:
            self._fail(step, error)
            return None
        if received is not None:
            self._words[received] = fingerprint[0]
        return handle

    def pass_on(self, step: Collective) -> None:
        """Fail a collective on its other members, with the fault that this run has met."""
        assert self.fault is not None
        _keyspace(step).fail(step.kind, self.fault)
        self._stop_if_all_know(step, self.fault)

    def wait(self, step: Collective, handle: Any) -> None:
        try:
            handle.wait()
        except (FingerprintError, *_FAULTS) as error:
            self._fail(step, error)

    def _fail(self, step: Collective, error: Error) -> None:
        if isinstance(error, FingerprintError):
            from nkern.runtime import divergence

            placed = (self._record(step.subject.recipe), *self._place) if step.subject.recipe else None
            error = divergence.explained(_keyspace(step), step.kind, placed, error.cause)
        fault = faults.kept(error)
        self.fault = self.fault or fault
        self._stop_if_all_know(step, fault)

    def _stop_if_all_know(self, step: Collective, fault: Failure) -> None:
        """A rank that raised while others went on would be out of step with them."""
        if len(step.route.ranks) == self._recipes.ranks:
            raise faults.raised(fault) from None

    def _record(self, recipe: Recipe) -> Record:
        if self._recipes.receives:
            self._derive(recipe.sources)
        return (recipe.digest, *map(self._words.__getitem__, recipe.sources))

    def _derive(self, sources: Sequence[int]) -> None:
        """Find the words of these sources, and first of those that they are derived from."""
        words, derived = self._words, self._recipes.derived
        waiting = [source for source in sources if words[source] is None]
        while waiting:
            missing = [source for source in derived[waiting[-1]].sources if words[source] is None]
            if missing:
                waiting += missing
                continue
            source = waiting.pop()
            if words[source] is None:
                record = self._record(derived[source])
                history.append((record, *self._place))
                words[source] = hash(record)


def _keyspace(step: Collective) -> "KeySpace":
    """Binding the collective has imported this by now. A program that has none does not wait for it."""
    from nkern.runtime.running.collectives import keyspace_of

    return keyspace_of(step.route.ranks)
