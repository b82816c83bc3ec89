"""Trains an ordinary PyTorch model on several ranks, averaging its gradients from their backward hooks.

    mpiexec -n 2 python examples/torch_hooks.py

The lines that end in "nkern" are all that differs from the program for one process. It needs `pip install torch`.
"""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import extras

from nkern import comm  # nkern

# `main` says what to install, once it has answered --help.
with contextlib.suppress(ModuleNotFoundError):
    import torch


def make_model(width: int) -> Any:
    torch.manual_seed(0)
    hidden = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())]
    return torch.nn.Sequential(*hidden, torch.nn.Linear(width, 10))


def make_batch(number: int, rows: int, width: int) -> tuple[Any, Any]:
    inputs = torch.randn(rows, width, generator=torch.Generator().manual_seed(number))
    return inputs, inputs[:, :10].argmax(1)


def trainer(model: Any) -> Callable[[Any, Any], None]:
    """Return the function that takes one step on a batch, which every rank passes whole."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
    world = comm.world()  # nkern
    torch.set_num_threads(max(torch.get_num_threads() // world.size, 1))  # nkern

    def average(parameter: Any) -> None:  # nkern
        world.all_reduce(parameter.grad, final="div", instance=names[parameter], out=parameter.grad)  # nkern

    names = {parameter: name for name, parameter in model.named_parameters()}  # nkern
    for parameter in names:  # nkern
        parameter.register_post_accumulate_grad_hook(average)  # nkern

    def step(inputs: Any, labels: Any) -> None:
        share = len(mine := torch.arange(len(inputs))[world.rank :: world.size]) * world.size / len(inputs)  # nkern
        loss = torch.nn.functional.cross_entropy(model(inputs[mine]), labels[mine]) * share  # nkern
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rows", type=int, default=128, help="in a batch, over all the ranks")
    parser.add_argument("--width", type=int, default=1024)
    options = parser.parse_args()
    extras.require("torch", fix="Run: pip install torch")
    step = trainer(model := make_model(options.width))
    for number in range(options.steps):
        step(*make_batch(number, options.rows, options.width))
    inputs, labels = make_batch(options.steps, 1000, options.width)
    print(f"The loss on new data is {torch.nn.functional.cross_entropy(model(inputs), labels).item():.6f}.")


if __name__ == "__main__":
    main()
