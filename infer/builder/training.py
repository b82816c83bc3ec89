"""A job's train configuration, and the backward pass and update that completing the job adds for it."""

from dataclasses import dataclass, field, replace

from nkern.infer import dtypes
from nkern.infer.builder import adding
from nkern.infer.builder.naming import Argument, NamedGraph
from nkern.infer.builder.op_types import STRUCTURAL
from nkern.infer.builder.ops import JobOp
from nkern.infer.builder.tensors import JobTensor
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import JobError
from nkern.infer.functions.optimizers import Optimizer, updated
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives.elementwise import widen
from nkern.infer.primitives.movement import zeros
from nkern.infer.transforms import gradients
from nkern.infer.transforms.backward import ancestry

# The positions of the step and the learning rate among every job's arguments.
STEP, RATE = range(2)


@dataclass(frozen=True)
class TrainConfig:
    """What `Job.train` was given. `loss` is a tensor's name."""

    loss: str
    optimizer: Optimizer
    learning_rate: float
    loss_scale: float


@dataclass
class Training:
    """What was added for a train configuration.

    Attributes:
        gradients: by the name of the tensor whose gradient each is.
        updates: for each value of a variable, the value that it has after a step.
    """

    gradients: dict[str, JobTensor] = field(default_factory=dict)
    updates: dict[Value, Value] = field(default_factory=dict)


def targets(names: NamedGraph, config: TrainConfig | None) -> tuple[list[JobOp], list[JobTensor]]:
    """Return the variables that training changes and the tensors whose gradients are watched, having checked them."""
    watched = [names.find(op.inputs[0]) for op in names.ops.values() if op.type == "watch_gradient"]
    if config is None:
        if watched:
            cause = f"the gradient of {watched[0].name} is watched, but of what?"
            raise JobError(cause, "Call train().", "loss_not_set")
        return [], []
    loss = names.find(config.loss)
    reached = set(ancestry(loss._value.values, 0, gradients.parents)[0])
    variables = [op for op in map(names.ops.__getitem__, names.variables) if op.config["trainable"]]
    trained = [op for op in variables if not reached.isdisjoint(op.output._value.values)]
    unreached = [x.name for x in watched if reached.isdisjoint(x._value.values)]
    if unreached or not trained:
        target = unreached[0] if unreached else "any trainable variable"
        fix = "Look for a stop_gradient op, or an integer tensor, between the two."
        raise JobError(f"no gradient passes from the loss {loss.name} to {target}.", fix, "gradient_not_found")
    return trained, watched


def add_training(names: NamedGraph, config: TrainConfig) -> Training:
    """Add "name.gradient" for each target; and for each variable its moments, "name.update" and theirs."""
    trained, watched = targets(names, config)
    tensors = {x.name: x._value for x in (*(op.output for op in trained), *watched)}
    step = names.graph.tape.argument(STEP, 1)
    rate = names.graph.tape.argument(RATE, 1.0)
    names.arguments[STEP] = Argument(names.free_name("train.step", False))
    training = Training(_add_gradients(names, config, tensors))
    for op in trained:
        gradient = training.gradients[op.output.name]._value
        training.updates.update(_add_update(names, config.optimizer, op, gradient, rate, step))
    return training


def _add_gradients(names: NamedGraph, config: TrainConfig, tensors: dict[str, JobValue]) -> dict[str, JobTensor]:
    graph, loss = names.graph, names.find(config.loss)._value.first
    values = [x for tensor in tensors.values() for x in tensor.values]
    graph.begin("loss_scale", loss.line)
    seed = graph.scalar(config.loss_scale, loss.dtype, loss.placement)
    # The gradient of a user's op is a function of tensors.
    with names.tracing():
        found = dict(zip(values, gradients.gradients(loss, seed, values), strict=True))
    names.adopt("derived", [x for x in found.values() if x is not None])

    def unscaled(x: Value) -> Value:
        g = found[x]
        wide = replace(x.spec.resolved(), dtype=dtypes.widened(x.dtype))
        return graph.alias(graph.box(zeros(wide, x) if g is None else widen(g) / config.loss_scale, wide))

    named = {}
    for name, tensor in tensors.items():
        graph.begin("gradient", tensor.first.line)
        stem = name.replace("/out", "").replace("/", ".")
        named[name] = names.derive(f"{stem}.gradient", tensor.mapped(unscaled))
    return named


def _add_update(
    names: NamedGraph, optimizer: Optimizer, op: JobOp, gradient: JobValue, rate: Number, step: Number
) -> dict[Value, Value]:
    like = {**op.attributes, "dtype": dtypes.widened(op.output.dtype), "initial": 0.0}
    like.update(trainable=False, shared=False)
    olds = [op.output._value]
    for moment in optimizer._moments:
        name = names.free_name(f"{op.name}.{moment}", False)
        added, _ = adding.add(names, STRUCTURAL["variable"], (), like, name, op.line, origin="derived")
        olds.append(added.output._value)
    names.graph.begin(type(optimizer).__name__, op.line)
    updates: dict[Value, Value] = {}
    for g, p, *moments in zip(gradient.values, *(x.values for x in olds), strict=True):
        updates.update(zip((p, *moments), updated(optimizer, rate, step, p, g, moments), strict=True))
    names.derive(f"{op.name}.update", *(x.mapped(updates.__getitem__) for x in olds))
    return updates
