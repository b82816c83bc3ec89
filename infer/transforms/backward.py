"""The walks that carry gradients back and tangents forward, over any graph of numbered nodes."""

import sys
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


def forward(
    seeds: Mapping[_Node, _Gradient],
    results: Sequence[_Node | None],
    parents: Parents[_Node],
    push: Callable[[_Node, list[_Gradient | None]], _Gradient | None],
) -> list[_Gradient | None]:
    """Return each result's tangent, given those of some nodes, or None where it depends on none of those.

    `push(node, tangents)` takes a tangent or None for each parent, and returns the node's.
    """
    first = min((node.number for node in seeds), default=sys.maxsize)
    nodes, _ = ancestry([node for node in results if node is not None], first, parents, seeds)
    last_reader = {parent: node for node in nodes for parent in parents(node)}
    kept = set(results)
    tangents: dict[_Node | None, _Gradient | None] = {node: seed for node, seed in seeds.items()}  # noqa: C416
    for node in nodes:
        if node in seeds:
            continue
        given = [tangents.get(parent) for parent in parents(node)]
        if any(tangent is not None for tangent in given):
            tangents[node] = push(node, given)
        # An eager tangent holds memory.
        for parent in parents(node):
            if last_reader[parent] is node and parent not in kept:
                tangents.pop(parent, None)
    return [tangents.get(node) for node in results]
