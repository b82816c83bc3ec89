"""A job's train configuration, and the backward pass and update that completing the job adds for it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nkern.infer import dtypes
from nkern.infer.builder.entries import JobOp, JobTensor
from nkern.infer.errors import JobError
from nkern.infer.functions.optimizers import Optimizer, updated
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.elementwise import widen
from nkern.infer.primitives.movement import zeros
from nkern.infer.transforms import gradients
from nkern.infer.transforms.backward import ancestry

if TYPE_CHECKING:
    from nkern.infer.builder.job import Job

# The positions of the step and the learning rate among every job's arguments.
STEP, RATE = range(2)


@dataclass(frozen=True)
class TrainConfig:
    """What `Job.train` was given. `loss` is a tensor's name."""

    loss: str
    optimizer: Optimizer
    learning_rate: float
    loss_scale: float


def targets(job: "Job") -> tuple[list[JobOp], list[JobTensor]]:
    """Return the variables that training changes and the tensors whose gradients are watched, having checked them."""
    watched = [job.tensor(str(op.inputs[0])) for op in job.ops.values() if op.type == "watch_gradient"]
    if job.train_config is None:
        if watched:
            raise JobError(
                f"the gradient of {watched[0].name} is watched, but of what?", "Call train().", "loss_not_set"
            )
        return [], []
    loss = job.tensor(job.train_config.loss)
    reached = set(ancestry(loss._values, 0, gradients.parents)[0])
    variables = [op for op in job.ops.values() if op.type == "variable" and op.config["trainable"]]
    trained = [op for op in variables if not reached.isdisjoint(op.output._values)]
    for name in [x.name for x in watched if reached.isdisjoint(x._values)] + ["any trainable variable"] * (not trained):
        fix = "Look for a stop_gradient op, or an integer tensor, between the two."
        raise JobError(f"no gradient passes from the loss {loss.name} to {name}.", fix, "gradient_not_found")
    return trained, watched


def add_training(job: "Job", config: TrainConfig) -> None:
    """Add "name.gradient" for each target; and for each variable its moments, "name.update" and theirs."""
    graph, (trained, watched) = job._graph, targets(job)
    job._names.arguments[STEP] = job._names.arguments[STEP]._replace(name=job._names.free_name("train.step", False))
    step, rate = graph.tape.argument(STEP, 1), graph.tape.argument(RATE, 1.0)
    tensors = {x.name: x for x in (*(op.output for op in trained), *watched)}
    values, (loss,) = [x for tensor in tensors.values() for x in tensor._values], job.tensor(config.loss)._values
    graph.begin("loss_scale", loss.line)
    seed = graph.scalar(config.loss_scale, loss.dtype, loss.placement)
    found = dict(zip(values, gradients.gradients(loss, seed, values), strict=True))
    job._names.adopt("derived", [x for x in found.values() if x is not None])

    def unscaled(x: Value) -> Value:
        g = found[x]
        wide = replace(x.spec.resolved(), dtype=dtypes.widened(x.dtype))
        return graph.alias(graph.box(zeros(wide, x) if g is None else widen(g) / config.loss_scale, wide))

    for name, tensor in tensors.items():
        graph.begin("gradient", tensor._values[0].line)
        made = tensor._mapped("", unscaled)
        job._gradients[name] = job._names.derive(f"{name.replace('/out', '').replace('/', '.')}.gradient", made)
    for op in trained:
        like = {**op.attributes, "dtype": dtypes.widened(op.output.dtype), "initial": 0.0, "trainable": False}
        moments = [
            job._add("variable", (), job._names.free_name(f"{op.name}.{x}", False), like, "derived", op.line)
            for x in config.optimizer._moments
        ]
        graph.begin(type(config.optimizer).__name__, op.line)
        olds = [x.output for x in (op, *moments)]
        columns = zip(job._gradients[op.output.name]._values, *(x._values for x in olds), strict=True)
        rows = [updated(config.optimizer, rate, step, p, g, kept) for g, p, *kept in columns]
        news = [JobTensor(job, "", column, op.output._mirrored_on) for column in zip(*rows, strict=True)]
        job._names.derive(f"{op.name}.update", *news)
        job._updates.update(
            pair for x, y in zip(olds, news, strict=True) for pair in zip(x._values, y._values, strict=True)
        )
