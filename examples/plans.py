"""A parallel plan is only a layout for each weight and for the batch. The step is the same under all of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
from hub import Tree

import nkern as nk

KINDS = ("data", "tensor", "sharded", "pipeline", "auto")
# The target of a position that pads a row.
IGNORED = -100


class Plan:
    """A mesh of ranks, with one kind of parallelism along each of its axes."""

    def __init__(self, kinds: Sequence[str], shape: Sequence[int] | None = None, device: str = "cpu") -> None:
        if not kinds or any(kind not in KINDS for kind in kinds):
            raise ValueError(f"a plan is one of {', '.join(KINDS)}, or several joined by commas")
        if list(kinds).count("pipeline") > 1 or ("auto" in kinds and not {"auto", "pipeline"}.issuperset(kinds)):
            raise ValueError("a plan has at most one pipeline axis, and auto mixes with nothing else")
        shape = shape or _factors(nk.world_size(), len(kinds))
        if len(shape) != len(kinds) or math.prod(shape) != nk.world_size() or min(shape) < 1:
            raise ValueError(f"the mesh must have {len(kinds)} extents whose product is {nk.world_size()}, the ranks")
        mesh = np.arange(nk.world_size()).reshape(shape)
        rows = np.moveaxis(mesh, list(kinds).index("pipeline"), 0) if "pipeline" in kinds else mesh[None]
        self.stages = [nk.Placement(device, np.atleast_1d(row)) for row in rows]
        self.kinds = [kind for kind in kinds if kind != "pipeline"] or ["data"]

    def batch(self, rows: Any) -> nk.Tensor:
        """Return a batch that every rank has, as a tensor."""
        sbp = [nk.S(0) if kind in ("data", "sharded") else nk.B for kind in self.kinds]
        return nk.asarray(rows, placement=self.stages[0], sbp=sbp)

    def specs(self, weights: Any, splits: Mapping[str, int]) -> Any:
        """Return each weight's layout. `splits` names the axis that tensor parallelism splits, as the models do."""
        blocks = weights["blocks"]
        # The last stage also gives the logits, which is as much work as this many blocks.
        head = weights["tokens"].size / sum(w.size for w in optree.tree_leaves(blocks[0])) if blocks else 0

        def spec(path: tuple[Any, ...], w: Any) -> nk.infer.TensorSpec:
            if path[0] == "blocks":
                stage = self.stages[int((path[1] + 0.5) / (len(blocks) + head) * len(self.stages))]
            else:
                stage = self.stages[0 if path[0] in ("tokens", "positions") else -1]
            # A bias is split along with its weight's last axis, which a model writes as -1.
            axis = splits.get(path[2] if path[0] == "blocks" else path[0])
            axis = None if axis is None or (w.ndim == 1 and axis != -1) else axis % w.ndim
            other = 1 if "tensor" in self.kinds and axis == 0 and w.ndim > 1 else 0
            ways = {"tensor": nk.B if axis is None else nk.S(axis), "sharded": nk.S(other)}
            return nk.infer.TensorSpec.create(w.shape, w.dtype, stage, [ways.get(kind, nk.B) for kind in self.kinds])

        return optree.tree_map_with_path(spec, weights)


def _factors(ranks: int, count: int) -> list[int]:
    """Return so many extents, as alike as can be."""
    if count == 1:
        return [ranks]
    last = max(n for n in range(1, ranks + 1) if ranks % n == 0 and n**count <= ranks)
    return [*_factors(ranks // last, count - 1), last]


def laid_out(tree: Any, specs: Any) -> Any:
    return optree.tree_map(lambda x, spec: x.to(spec.placement, spec.sbp), tree, specs)


def training_step(
    logits: Callable[..., nk.Tensor],
    optimizer: nk.optim.AdamW,
    micro_batches: int = 1,
    max_norm: float | None = None,
    dtype: Any = nk.float32,
    **options: Any,
) -> Any:
    """Return `step(weights, state, ids, targets, key)`, which gives the new weights and state, and the loss."""

    def loss(weights: Tree, ids: nk.Tensor, targets: nk.Tensor, key: Any) -> nk.Tensor:
        return nk.nn.cross_entropy(logits(weights, ids, key=key).astype(nk.float32), targets, IGNORED)

    computed = loss if dtype == nk.float32 else nk.mixed_precision(loss, dtype)
    mean = nk.micro_batched(computed, micro_batches, weight=lambda _, ids, targets, key: nk.sum(targets != IGNORED))

    def step(weights: Tree, state: Tree, ids: nk.Tensor, targets: nk.Tensor, key: Any = None) -> Any:
        value, grads = nk.value_and_grad(mean)(weights, ids, targets, key and nk.random.fold_in(key, state["step"]))
        # A pipeline may have more ranks than layers.
        value = value.to(nk.Placement("cpu")) if value.placement.size < nk.world_size() else value
        return *optimizer.update(grads, state, weights, max_norm=max_norm), value

    return nk.jit(step, donate=(0, 1), **options)
