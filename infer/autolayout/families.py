"""Sorts a job's nodes into families, each of which is given one choice of layout.

Any such sorting gives a correct plan. In a small job only what must agree does. In a large one, a call's elementwise
ops go together, and so do the ops that play the same part in repeated layers, so that depth costs the solver nothing.
"""

from collections.abc import Hashable, Iterable, Sequence

from nkern.infer.autolayout.nodes import Node
from nkern.infer.primitives.attention import AttentionGradient
from nkern.infer.primitives.calls import Call
from nkern.infer.primitives.elementwise import Map

# A job is small if at most this many of its ops have a choice.
SMALL_JOB = 200


class _Sets:
    def __init__(self) -> None:
        self._parents: dict[Node, Node] = {}

    def root(self, node: Node) -> Node:
        while node in self._parents:
            parent = self._parents[node]
            # Skipping every other ancestor keeps the paths short.
            self._parents[node] = self._parents.get(parent, parent)
            node = self._parents[node]
        return node

    def join(self, a: Node, b: Node) -> None:
        a, b = self.root(a), self.root(b)
        if a is not b:
            self._parents[b] = a

    def join_alike(self, keyed: Iterable[tuple[Hashable, Node]]) -> None:
        firsts: dict[Hashable, Node] = {}
        for key, node in keyed:
            self.join(firsts.setdefault(key, node), node)

    def members(self, nodes: Sequence[Node]) -> list[list[Node]]:
        found: dict[Node, list[Node]] = {}
        for node in nodes:
            found.setdefault(self.root(node), []).append(node)
        return list(found.values())


def families(nodes: Sequence[Node]) -> list[list[Node]]:
    """Return the families, in the order of their first members."""
    sets = _Sets()
    open_nodes = [x for x in nodes if _has_choice(x)]
    # One kernel gives all of these results, if they are laid out alike.
    sets.join_alike(
        ((x.value.op.name, getattr(x.value.op, "notation", None), x.inputs), x)
        for x in open_nodes
        if isinstance(x.value.op, AttentionGradient | Call)
    )
    if len(open_nodes) > SMALL_JOB:
        for reader in open_nodes:
            for x in reader.inputs:
                if _fuses(x, reader):
                    sets.join(x, reader)
        groups = sets.members(nodes)
        sets.join_alike((role, group[0]) for role, group in zip(_roles(nodes, groups), groups, strict=True))
    for node in nodes:
        if node.follows:
            sets.join(node.follows, node)
    return sets.members(nodes)


def _has_choice(node: Node) -> bool:
    return any(keys[1:] for keys in node.ways.axes)


def _fuses(x: Node, reader: Node) -> bool:
    a, b = x.value, reader.value
    is_same = isinstance(a.op, Map) and isinstance(b.op, Map) and a.call is b.call and a.shape == b.shape
    return is_same and not x.ways.may_be_pending and _has_choice(x)


def _roles(nodes: Sequence[Node], groups: Sequence[Sequence[Node]]) -> list[int]:
    """Number the groups so that the same part of each layer has one number.

    An op is known by its line and shapes, and by what it reads as far back as two ops that join tensors. Any further
    would tell every layer from the next. What derives from one input alone, such as a weight, is known by its reader.
    """
    numbers: dict[Hashable, int] = {}

    def number(*key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    own: dict[Node, int] = {}
    # The last op that joined tensors on the way to each node: itself alone, and with those before it.
    joins: dict[Node, tuple[int, int] | None] = {}
    for node in nodes:
        value = node.value
        read = [x for x in node.inputs if x.value.size > 1]
        # An input's line is that of the call, and its index is all that tells it from another.
        plain = number(node.ways, value.label, value.line)
        if len(read) > 1:
            before = [joins[x] or (-1, -1) for x in read]
            own[node] = number(plain, *(far for _, far in before))
            joins[node] = (plain, number(plain, *(near for near, _ in before)))
        else:
            own[node] = number(plain, *(own[x] for x in read))
            joins[node] = joins[read[0]] if read else None
    roles: dict[Node, int] = {}
    for group in groups:
        roles.update(dict.fromkeys(group, number(*(own[x] for x in group))))
    for group in reversed(groups):
        readers = [reader for x in group for reader, _ in x.readers if reader not in group]
        if readers and not any(joins[x] for x in group):
            roles.update(dict.fromkeys(group, number(roles[group[0]], roles[readers[0]])))
    return [roles[group[0]] for group in groups]
