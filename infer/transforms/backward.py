"""The walk that carries a gradient from a result back to its targets, over any graph of numbered nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar


class Numbered(Protocol):
    """A node. Its number is above those of its parents."""

    number: int


_Node = TypeVar("_Node", bound=Numbered)
_Gradient = TypeVar("_Gradient")
Parents = Callable[[_Node], Sequence[_Node | None]]


def ancestry(
    results: Iterable[_Node], first: int, parents: Parents[_Node], stops: Iterable[_Node] = ()
) -> tuple[list[_Node], list[_Node]]:
    """Return in order the nodes from number `first` on that lead to `results`, and the older ones that they read."""
    ends, seen = set(stops), set(results)
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        if node.number >= first and node not in ends:
            fresh = {parent for parent in parents(node) if parent is not None} - seen
            seen |= fresh
            waiting += fresh
    ordered = sorted(seen, key=lambda node: node.number)
    return [node for node in ordered if node.number >= first], [node for node in ordered if node.number < first]


def backward(
    seeds: Mapping[_Node, _Gradient],
    targets: Sequence[_Node],
    parents: Parents[_Node],
    pull: Callable[[_Node, _Gradient, list[bool]], Sequence[_Gradient | None]],
    add: Callable[[_Gradient, _Gradient], _Gradient],
) -> list[_Gradient | None]:
    """Return each target's gradient, given those of some results, or None where they do not depend on it.

    `pull(node, gradient, wanted)` returns a gradient or None for each parent; those that are not wanted are ignored.
    """
    nodes, _ = ancestry(seeds, min((target.number for target in targets), default=0), parents)
    kept, active = set(targets), set(targets)
    for node in nodes:
        if not active.isdisjoint(parents(node)):
            active.add(node)
    gradients = dict(seeds)
    for node in reversed(nodes):
        if node in gradients and any(wanted := [parent in active for parent in parents(node)]):
            g = gradients[node] if node in kept else gradients.pop(node)
            for parent, part in zip(parents(node), pull(node, g, wanted), strict=True):
                if parent is not None and parent in active and part is not None:
                    gradients[parent] = add(gradients[parent], part) if parent in gradients else part
    return [gradients.get(target) for target in targets]
