"""What the example models share."""

from typing import Any

from hub import Tree

import nkern as nk


def dropped(config: Tree, x: nk.Tensor, key: Any, site: int) -> nk.Tensor:
    """Return `x` after dropout if there is a key. Each site draws its own bits from that."""
    return x if key is None else nk.nn.dropout(x, config["dropout"], nk.random.fold_in(key, site))
