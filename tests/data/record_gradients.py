"""Records gradients_torch.json: PyTorch's first and second derivatives at singular points."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from singular_points import RECORDED, directions, weighted_sum


def gradients(result, xs):
    if not result.requires_grad:
        return [torch.zeros_like(x) for x in xs]
    return torch.autograd.grad(result, xs, create_graph=True, materialize_grads=True)


def as_text(parts):
    """A complex number is its two parts."""
    flat = np.concatenate([np.ravel(x.numpy(force=True)).view(float) for x in parts])
    return " ".join(f"{x + 0.0:.10g}" for x in flat)


def derivatives(function, *arrays):
    """Return the gradient, and the Hessian times a direction."""
    xs = [torch.tensor(x, requires_grad=True) for x in arrays]
    first = gradients(weighted_sum(torch, function(torch, *xs)), xs)
    second = gradients(weighted_sum(torch, first, directions(arrays)), xs)
    return [as_text(first), as_text(second)]


if __name__ == "__main__":
    record = {"source": f"torch {torch.__version__}, in float64"}
    record |= {name: derivatives(*case) for name, case in RECORDED.items()}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
    Path(__file__).with_name("gradients_torch.json").write_text(f"{{\n{lines}\n}}\n")
