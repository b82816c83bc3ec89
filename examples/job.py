"""Builds a job that learns to tell the rings of a target apart, inspects it, trains it, stores it and resumes it.

mpiexec -n 2 python examples/job.py
"""

import argparse
import io
import math
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

import nkern as nk
from nkern import infer

BATCH, HIDDEN, RINGS = 250, 64, 3


def rings(count: int, seed: int) -> dict[str, np.ndarray]:
    """Return points in the plane, and the ring that each lies in."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(RINGS, size=count)
    radii = labels + rng.uniform(0.2, 0.8, count)
    angles = rng.uniform(0, 2 * np.pi, count)
    return {"points": radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1), "labels": labels}


def layer(job: infer.Job, name: str, x: infer.JobTensor, width: int, seed: int) -> infer.JobTensor:
    """Add a dense layer. Every job that has a layer of this name shares its variables."""

    def initial(shape: tuple[int, int]) -> nk.Tensor:
        return nk.random.normal(nk.random.key(seed), shape) / math.sqrt(shape[0])

    with nk.scope(prefix=f"{name}."):
        weight = job.add_op("variable", name="weight", shape=(x.shape[1], width), initial=initial, shared=True)
        bias = job.add_op("variable", name="bias", shape=width, shared=True)
        if x.is_mirrored:
            weight, bias = (job.add_op("to_mirrored", variable) for variable in (weight, bias))
        return x @ weight.output + bias.output


def logits(job: infer.Job, points: infer.JobTensor) -> infer.JobTensor:
    hidden = job.add_op(nk.nn.gelu, layer(job, "hidden", points, HIDDEN, seed=0))
    return layer(job, "top", hidden.output, RINGS, seed=1)


def training_job() -> infer.Job:
    """Return the job that takes a step on a batch, which is split over the ranks."""
    with infer.Job("train") as job:
        points = job.add_op("input", name="points", shape=(BATCH, 2), sbp=nk.S(0)).output
        labels = job.add_op("input", name="labels", shape=BATCH, dtype=nk.int64, sbp=nk.S(0)).output
        loss = job.add_op("cross_entropy", [logits(job, points), labels], name="loss")
        job.train(loss, nk.optim.AdamW(0.03))
    return job


def scoring_job() -> infer.Job:
    """Return the job that finds the accuracy. Each rank feeds points of its own, as many as it has."""
    with infer.Job("score") as job:
        points = job.add_op("input", name="points", shape=(1000, 2), mirrored=True).output
        labels = job.add_op("input", name="labels", shape=1000, dtype=nk.int64, mirrored=True).output
        is_right = logits(job, points).argmax(1) == labels
        job.add_op("mean", job.add_op("to_global", is_right, sbp=nk.S(0)), name="accuracy")
    return job


def describe(job: infer.Job) -> str:
    """Return the forward pass's ops, and this rank's plan for a whole step."""
    added = [op for op in job.ops.values() if op.origin == "added"]
    lines = [f"The ops, on {added[0].output.placement}:"]
    for op in added:
        x = op.output.spec
        lines.append(f"{op.name:24}{op.type:16}{x.shape} {x.dtype} {x.sbp[0]}")
    return "\n".join([*lines, "", job.plan().summary(), ""])


def train(job: infer.Job, steps: range) -> float:
    """Take a step on a new batch for each number, and return the last loss."""
    futures = [job.launch(rings(BATCH, seed=step)) for step in steps]
    losses = [future.result()["loss/out"] for future in futures]
    return float(losses[-1])


def accuracy(job: infer.Job) -> float:
    own = {name: np.array_split(x, nk.world_size())[nk.rank()] for name, x in rings(1000, seed=2**32).items()}
    return float(job.launch(own).result()["accuracy/out"])


def store(job: infer.Job, folder: Path) -> None:
    """Write a job's variables as a checkpoint, and its structure as JSON and for Graphviz."""
    nk.save(folder / "variables", job.variables())
    if nk.rank() == 0:
        (folder / "job.json").write_text(job.to_json(), encoding="utf-8")
        (folder / "job.dot").write_text(job.to_dot(), encoding="utf-8")


def restore(folder: Path) -> infer.Job:
    """Return the job that `store` wrote, with its variables and its count of steps."""
    text = nk.from_rank((folder / "job.json").read_text(encoding="utf-8") if nk.rank() == 0 else None)
    job = infer.Job.from_json(text)
    job.launch(nk.load(folder / "variables"), fetch=[], train=False).result()
    return job


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Build, inspect, train, store and resume a job.")
    parser.add_argument("--steps", type=int, default=100, help="the steps before and after storing (%(default)s)")
    parser.add_argument("--out", type=Path, default="rings", help="the folder to store the job in (%(default)s)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


def main() -> None:
    out, err = (sys.stdout, sys.stderr) if nk.rank() == 0 else (io.StringIO(), io.StringIO())
    with redirect_stdout(out), redirect_stderr(err):
        options = read_options()
    steps = options.steps
    trainer, scorer = training_job(), scoring_job()
    print(describe(trainer), file=out)
    print(f"Step 0: accuracy {accuracy(scorer):.3f}", file=out)
    loss = train(trainer, range(steps))
    print(f"Step {steps}: accuracy {accuracy(scorer):.3f}, loss {loss:.5f}", file=out)

    store(trainer, options.out)
    trainer.discard()
    scorer.discard()
    print(f"Stored in {options.out}, and loaded again", file=out)
    trainer, scorer = restore(options.out), scoring_job()
    loss = train(trainer, range(steps, 2 * steps))
    print(f"Step {2 * steps}: accuracy {accuracy(scorer):.3f}, loss {loss:.5f}", file=out)


if __name__ == "__main__":
    main()
