"""Fine-tunes GPT-2 or a Llama-family model on a text file, under any parallel plan.

    mpiexec -n 2 python examples/train.py book.txt --plan sharded --steps 200
    mpiexec -n 4 python examples/train.py book.txt --plan pipeline,tensor --steps 200 --resume

The folder that --out names gets a checkpoint, a plot of the loss, and the model as `transformers` loads it.
On SIGTERM, SIGUSR1 or Ctrl-C it ends the step, saves the checkpoint and stops.
"""

import argparse
import functools
import hashlib
import json
import math
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import extras
import gpt2
import hub
import llama
import numpy as np
import optree
import paths
import plans
import texts
from hub import Tree

import nkern as nk

FAMILIES = {"gpt2": gpt2, "llama": llama}
# What decides which tokens a step sees and what it does with them, and so must not change when a run is resumed.
_KEPT = ("batch", "length", "seed")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def _number(kind: Any, least: float, below: float = math.inf) -> Any:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < below:
            raise argparse.ArgumentTypeError(
                f"it must be at least {least}" + f" and below {below}" * (below < math.inf)
            )
        return value

    return number


def _size(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([kmgt]?)(i?)b?", text.lower())):
        raise argparse.ArgumentTypeError("write it as 900MB or 8GiB")
    return float(match[1]) * math.pow(1024 if match[3] else 1000, " kmgt".index(match[2] or " "))


def _mesh(text: str) -> list[int]:
    return [int(extent) for extent in re.split("[x,]", text)]


class _Parser(argparse.ArgumentParser):
    def _print_message(self, message: str, file: Any = None) -> None:
        if nk.rank() == 0:
            super()._print_message(message, file)


def parser() -> argparse.ArgumentParser:
    found = _Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, count = found.add_argument, _number(int, 1)
    add("text", type=paths.argument, help="the file to learn from")
    add("--encoding", help="the file's, as Python names it; by default UTF-8, or UTF-16 with a byte order mark")
    add("--model", default="openai-community/gpt2", help="a name on the Hub or a local folder (%(default)s)")
    add("--out", type=paths.argument, default=Path("run"), help="the folder for the results (%(default)s)")
    add("--resume", action="store_true", help="go on from the checkpoint there, on any ranks and plan")
    add("--save-every", type=count, default=100, metavar="STEPS", help="(%(default)s)")
    add("--plan", default="data", help=f"{'|'.join(plans.KINDS)}, or one for each mesh axis, as data,tensor (data)")
    add("--mesh", type=_mesh, help="the extent of each mesh axis, as 2x4; by default they are as alike as can be")
    add("--memory-limit", type=_size, help="for --plan auto, the most that a rank's tensors may take, as 8GiB")
    add("--micro-batches", type=count, help="by default 1, or for a pipeline twice its stages")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="to compute in; the weights stay float32")
    add("--recompute", action="store_true", help="keep only each layer's input for the backward pass")
    add("--steps", type=count, default=100, help="in all, which sets the schedule (%(default)s)")
    add("--stop-after", type=count, metavar="STEP", help="save and stop there, to resume later")
    add("--batch", type=count, default=4, help="the rows in a step (%(default)s)")
    add("--length", type=count, default=128, help="the tokens in a row (%(default)s)")
    add("--lr", type=_number(float, 0), default=1e-4, help="the peak of a cosine schedule (%(default)s)")
    add("--weight-decay", type=_number(float, 0), default=0.1, help="for matrices only (%(default)s)")
    add("--clip", type=_number(float, 0), default=1.0, help="the most for the gradients' norm; 0 is off (%(default)s)")
    add("--dropout", type=_number(float, 0, 1), default=0.0, help="of each layer's outputs (%(default)s)")
    add("--freeze", type=_number(int, 0), metavar="LAYERS", help="leave the embeddings and so many layers as they are")
    add("--seed", type=_number(int, 0, 2**63), default=0)
    return found


class Run:
    """The model, the data and the state of training."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.plan = options, plans.Plan(options.plan.split(","), options.mesh, options.device)
        self.is_auto, self.checkpoint = "auto" in self.plan.kinds, options.out / "checkpoint"
        if options.memory_limit and not self.is_auto:
            raise ValueError("--memory-limit needs --plan auto")
        if self.checkpoint.exists() != options.resume:
            fix = "holds a run: pass --resume, or another --out" if not options.resume else "holds no run to resume"
            raise ValueError(f"{options.out} {fix}")
        text = texts.read_text(options.text, options.encoding)
        self.folder = hub.find_model(options.model)
        if (kind := str(hub.read_config(self.folder).get("model_type"))) not in FAMILIES:
            raise ValueError(f"{options.model} is a {kind} model, but only {' and '.join(FAMILIES)} are known here")
        self.family = FAMILIES[kind]
        self.config = {
            **self.family.read_config(self.folder),
            "dropout": options.dropout,
            "recompute": options.recompute,
        }
        if options.length > (most := self.config.get("n_positions") or self.config["max_position_embeddings"]):
            raise ValueError(f"--length is {options.length}, but the model takes at most {most} tokens")
        tokens = np.array(hub.read_tokenizer(self.folder).encode(text).ids, np.int64)
        self.batches = texts.Batches(tokens, options.batch, options.length, options.seed)
        options.out.mkdir(parents=True, exist_ok=True)
        say(f"{options.text}: {len(tokens):,} tokens; {self.batches.per_epoch} steps to an epoch")
        settings = {f"--{name}": getattr(options, name) for name in (*_KEPT, "freeze")}
        self.saved: Tree = {"settings": settings | {"text": hashlib.sha256(tokens.tobytes()).hexdigest()}, "losses": []}
        self._prepare()

    def _prepare(self) -> None:
        options, plan, saved = self.options, self.plan, self.saved
        schedule = nk.optim.CosineSchedule(options.lr, options.steps, options.steps // 10, options.lr / 10)
        optimizer = nk.optim.AdamW(schedule, weight_decay=options.weight_decay)
        self.step = plans.training_step(
            functools.partial(self.family.forward, self.config),
            optimizer,
            options.micro_batches or (2 * len(plan.stages) if plan.stages[1:] else 1),
            options.clip or None,
            getattr(nk, options.dtype),
            **({"auto": True, "memory_limit": options.memory_limit} if self.is_auto else {}),
        )
        weights = self.family.load(self.folder, self.config)
        specs = plan.specs(weights, self.family.SPLITS)
        state: Any = optimizer.init(specs, decay=lambda w: w.ndim > 1, frozen=_frozen(weights, options.freeze))
        if self.is_auto:
            specs, state, *_ = self.step.layouts(specs, state, *self.arguments(0))
        if not options.resume:
            saved.update(weights=plans.laid_out(weights, specs), state=optree.tree_map(_zeros, state))
            return
        del weights
        settings = nk.load(self.checkpoint, like={"settings": saved["settings"]}, strict=False)["settings"]
        if odd := [name for name, value in saved["settings"].items() if settings.get(name) != value]:
            raise ValueError(f"the run in {options.out} had another {' and '.join(odd)}")
        self.saved = nk.load(self.checkpoint, like={**saved, "weights": specs, "state": state})

    def arguments(self, step: int) -> tuple[Any, ...]:
        """An automatic plan is made for one shape, so its batches are padded to that."""
        key = nk.random.key(self.options.seed) if self.options.dropout else None
        return *map(self.plan.batch, self.batches.at(step, self.is_auto)), key

    def train(self) -> bool:
        """Return False if a signal has stopped it early."""
        from tqdm import tqdm

        options, saved, done = self.options, self.saved, len(self.saved["losses"])
        last = min(options.stop_after or options.steps, options.steps)
        # The first call installs the handlers.
        nk.should_stop()
        with tqdm(total=options.steps, initial=done, unit="step", disable=nk.rank() > 0, smoothing=0.1) as bar:
            for step in range(done, last):
                saved["weights"], saved["state"], loss = self.step(
                    saved["weights"], saved["state"], *self.arguments(step)
                )
                if not math.isfinite(value := float(loss)):
                    raise ValueError(f"the loss of step {step + 1} is {value}, so nothing more is saved. Lower --lr")
                saved["losses"].append(value)
                bar.set_postfix(loss=f"{value:.4f}", refresh=False)
                bar.update()
                is_stopping = step + 1 < last and nk.should_stop()
                if (step + 1) % options.save_every == 0 or step + 1 == last or is_stopping:
                    nk.save(self.checkpoint, saved)
                    plot(saved["losses"], options.out)
                if is_stopping:
                    return False
        return True

    def export(self) -> Path:
        """Write the model, with one file of weights."""
        (folder := self.options.out / "model").mkdir(exist_ok=True)
        nk.save_safetensors(folder / "model.safetensors", self.family.stored(self.config, self.saved["weights"]))
        if nk.rank() == 0 and not folder.samefile(self.folder):
            config = {name: x for name, x in hub.read_config(self.folder).items() if name != "torch_dtype"}
            paths.unlinked(folder / "config.json").write_text(json.dumps({**config, "dtype": "float32"}, indent=2))
            for name in _TOKENIZER:
                if (self.folder / name).is_file():
                    shutil.copyfile(self.folder / name, paths.unlinked(folder / name))
        return Path(folder)


def _frozen(weights: Tree, layers: int | None) -> Any:
    if layers is None:
        return None
    blocks = [number < layers for number in range(len(weights["blocks"]))]
    return {name: blocks if name == "blocks" else name in ("tokens", "positions") for name in weights}


def _zeros(x: Any) -> Any:
    return nk.zeros(x.shape, x.dtype, placement=x.placement, sbp=x.sbp) if isinstance(x, nk.infer.TensorSpec) else x


def say(text: str) -> None:
    if nk.rank() == 0:
        print(text, flush=True)


def plot(losses: list[float], folder: Path) -> None:
    if nk.rank() > 0:
        return
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    paths.unlinked(folder / "losses.txt").write_text("".join(f"{loss!r}\n" for loss in losses))
    axes = (figure := Figure(figsize=(7, 4), layout="constrained")).subplots()
    axes.plot(range(1, len(losses) + 1), losses, marker="." if len(losses) < 50 else None)
    axes.set(xlabel="step", ylabel="training loss, in nats for each token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.savefig(paths.unlinked(folder / "loss.png"), dpi=120)


def main() -> None:
    options = parser().parse_args()
    extras.require("matplotlib", "tokenizers", "tqdm", "webencodings")
    try:
        hub.check_device(options.device)
        run = Run(options)
        if not run.train():
            say(f"Stopped by a signal, with step {len(run.saved['losses'])} saved. Pass --resume to go on.")
            return
        model = run.export()
    except (OSError, ValueError, MemoryError, nk.Error) as error:
        hub.fail(Path(sys.argv[0]).name, error)
    losses = run.saved["losses"]
    say(f"After {len(losses)} steps the loss is {losses[-1]:.4f}, from {losses[0]:.4f}.")
    say(f"The plot is {options.out / 'loss.png'}, and transformers loads the model from {model}.")


if __name__ == "__main__":
    main()
