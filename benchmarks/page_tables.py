"""The figures of docs/performance.md. Each function writes the block of the page that bears its name."""

from collections.abc import Callable, Iterable, Mapping

from formatting import duration, listed, table, times
from published import MPIS, Published, mean_ratios, ratios
from report import limits_table
from results import Row, mean

EXAMPLES = {"kmeans": "k-means", "conjugate_gradients": "Conjugate gradients", "heat": "Heat equation"}
MODELS = {"gpt2": "GPT-2", "llama": "SmolLM2"}
PLANS = {"data": "Data parallel", "tensor": "Tensor parallel", "sharded": "Fully sharded", "pipeline": "Pipeline"}
RANKS = {"nkern": "1 rank", "nkern on 2 ranks": "2 ranks"}

BLOCKS: dict[str, Callable[[Published], str]] = {}


def block(function: Callable[[Published], str]) -> Callable[[Published], str]:
    BLOCKS[function.__name__] = function
    return function


def _shape(text: str) -> str:
    return text.replace("x", " x ")


def _ratio(row: Row) -> str:
    return times(row.ratio or 0)


def _share(row: Row) -> str:
    return f"{row.share:.0%} of {row.bound}" if row.share else ""


def _beside(found: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {times(ratio)}" for name, ratio in found.items())


def _grid(corner: str, cells: Mapping[tuple[str, str], str]) -> str:
    """Return a table of cells, which are keyed by their line and column."""
    lines, columns = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
    return table([corner, *columns], [[line, *(cells.get((line, at), "") for at in columns)] for line in lines])


def _races(rows: Mapping[str, Row]) -> str:
    lines = [[label, duration(row.ours), _beside(ratios(row)), _share(row)] for label, row in rows.items()]
    return table(["Case", "nkern", "Ratio to each peer", "Share of the limit"], lines)


def _lost(rows: Iterable[Row]) -> int:
    """Count the cases whose ratio is shown as less than 1."""
    return sum(float(_ratio(row)) < 1 for row in rows)


def _summary(kinds: Mapping[str, Iterable[Row]]) -> str:
    lines = []
    for kind, cases in kinds.items():
        rows = list(cases)
        overall, each = times(mean(row.ratio for row in rows) or 0), mean_ratios(rows)
        lines.append([kind, f"{_lost(rows)} of {len(rows)}", overall, _beside(each) if len(each) > 1 else ""])
    return table(["Summary", "Cases lost", "Geometric mean", "The same beside each peer"], lines)


@block
def host(run: Published) -> str:
    facts = run.run
    return (
        f"- Host: {facts['host']}, with {facts['GiB of memory']} GiB of memory.\n"
        f"- Run: commit {facts['commit']}, on {facts['date']}. "
        f"It took {facts['minutes']:.0f} minutes, and {facts['GiB used']:.0f} GiB at its peak.\n"
        f"- Software: {facts['versions']}, and OpenBLAS's {facts['OpenBLAS kernel']} kernel."
    )


@block
def limits(run: Published) -> str:
    return limits_table(run.run)


@block
def scientific(run: Published) -> str:
    lines = []
    for (name, ranks), row in run.cases("scientific_step").items():
        found = ratios(row)
        by_hand = _ratio(run[f"{row.name} Numba on 2 ranks"]) if ranks == "2 ranks" else ""
        label = f"{EXAMPLES[name]}, {ranks}"
        lines.append([label, duration(row.ours), times(found["NumPy"]), times(found["JAX"]), by_hand, _share(row)])
    peers = [f"Ratio to {peer}" for peer in ("NumPy", "JAX", "mpi4py with Numba")]
    return table(["One step", "nkern", *peers, "Share of the limit"], lines)


@block
def training(run: Published) -> str:
    rows = {
        "Step on 1 rank": run["step_on_one_rank"],
        "Step on 2 ranks, `auto=True`": run["step_on_two_ranks[auto]"],
    }
    for (batch, length), row in run.cases("block").items():
        rows[f"One block's gradient, {batch} x {length} tokens"] = row
    for (size,), row in run.cases("update_200_tensors").items():
        rows[f"AdamW on 200 tensors of {size} elements"] = row
    for (shape,), row in run.cases("gradient_of_a_scan").items():
        steps, state = shape.split("x", 1)
        rows[f"`scan`'s gradient, {steps} steps of {_shape(state)}"] = row
    for (width,), row in run.cases("torch_hooks").items():
        rows[f"`torch_hooks.py` on 2 ranks, layers {width} wide"] = row
    return _races(rows)


@block
def plans(run: Published) -> str:
    found = run["automatic_plan[4]"].ratios
    return table(list(PLANS.values()), [[times(found[f"nkern {kind} on 2 ranks"]) for kind in PLANS]])


@block
def inference(run: Published) -> str:
    rows = {}
    for test, work in [("forward", "forward pass"), ("decoding", "decoding")]:
        for (model, ours), row in run.cases(test).items():
            rows[f"{MODELS[model]}, {work}, {RANKS[ours]}"] = row
    return _races(rows)


@block
def row_kernels(run: Published) -> str:
    cases = run.cases("rows")
    cells = {(f"`{name}`", _shape(shape)): _ratio(row) for (name, shape), row in cases.items()}
    for (name, _), row in cases.items():
        if row.least_share:
            cells[f"`{name}`", "Bandwidth"] = f"{row.share:.0%}"
    return _summary({"Row and column kernels": cases.values()}) + "\n\n" + _grid("Kernel", cells)


@block
def matmul(run: Published) -> str:
    usual, thin = run.cases("product"), run.cases("thin_product")
    halves = {("bfloat16", *key): row for key, row in run.cases("bfloat16_product").items()}
    fused = {("Bias and GELU", *key): row for key, row in run.cases("product_with_gelu").items()}
    kinds = {"float32 and float64": usual, "The same, 1 to 16 rows": thin, "bfloat16": halves, "Bias and GELU": fused}
    cases = usual | thin | halves | fused
    order = sorted(cases, key=lambda key: [int(extent) for extent in key[1].split("x")])
    lines = dict.fromkeys(f"{_shape(shape)}, {transposes}" for _, shape, transposes in order)
    columns = dict.fromkeys(kind for kind, _, _ in cases)
    cells = {(line, column): "" for line in lines for column in columns}
    for (kind, shape, transposes), row in cases.items():
        cells[f"{_shape(shape)}, {transposes}", kind] = _ratio(row)
    return _summary({kind: rows.values() for kind, rows in kinds.items()}) + "\n\n" + _grid("m x k x n", cells)


@block
def attention(run: Published) -> str:
    cases, cells = run.cases("attention"), {}
    for (direction, shape), row in cases.items():
        cells[_shape(shape), direction.title()] = _ratio(row)
        cells[_shape(shape), f"{direction.title()}, share of the peak"] = f"{row.share:.0%}"
    return _summary({"Causal attention": cases.values()}) + "\n\n" + _grid("Batch x heads x length x width", cells)


@block
def eager(run: Published) -> str:
    cases = run.cases("eager")
    lost = sorted((row.ratio or 0, name) for (name,), row in cases.items() if _lost([row]))
    losses = [f"`{name}` {times(ratio)}" for ratio, name in lost] or ["none"]
    return _summary({"Eager ops, beside NumPy": cases.values()}) + f"\n\nThe cases lost are {listed(losses)}."


@block
def small_calls(run: Published) -> str:
    split = {"add": "x + x", "scale": "x * 2", "exp": "exp(x)", "row_sum": "sum(x, axis=1)", "product": "x @ w"}
    jitted = {"add": "x + w", "expression": "x * w + x", "layer": "tanh(x @ w + x)"}
    rows = {f"`kernels.{name}`": row for (name,), row in run.cases("small_kernel").items()}
    rows |= {f"`{jitted[name]}` under `jit`": row for (name,), row in run.cases("small_jit").items()}
    rows |= {f"`{split[name]}`, split over 2 ranks": row for (name,), row in run.cases("small_split_op").items()}
    return _races(rows)


@block
def scaling(run: Published) -> str:
    work = {"product": "Matrix multiplication", "attention": "Attention", "elementwise": "Elementwise arithmetic"}
    cases = run.cases("two_beside_one")
    return _grid("Work", {(work[name], f"2 {kind}"): _ratio(row) for (kind, name), row in cases.items()})


@block
def one_host(run: Published) -> str:
    cases = run.cases("one_host")
    small = {key: row for key, row in cases.items() if row.target is None}
    large = {key: row for key, row in cases.items() if key not in small}
    cells = {(f"`{op}`, {mpi}", size): times(row.ratios[mpi]) for (op, size), row in large.items() for mpi in MPIS}
    kinds = {
        "`all_reduce`": [row for (op, _), row in cases.items() if op == "all_reduce"],
        "The other collectives": [row for (op, _), row in cases.items() if op != "all_reduce"],
    }
    others = {f"`{op}` of {size}": row for (op, size), row in small.items()}
    others["64 MiB from `S(0)` to `S(1)`"] = run["resplit_64_mib"]
    return "\n\n".join([_summary(kinds), _grid("Collective and peer", cells), _races(others)])


@block
def two_hosts(run: Published) -> str:
    cases = run.cases("two_hosts")
    kinds = {f"Beside {mpi}": [row for (_, _, name), row in cases.items() if name == mpi] for mpi in MPIS}
    cells = {(f"`{op}`, {mpi}", size): _ratio(row) for (op, size, mpi), row in cases.items()}
    return _summary(kinds) + "\n\n" + _grid("Collective and peer", cells)


@block
def starting(run: Published) -> str:
    rows = {
        "`import nkern`": run["import[bare]"],
        "`from nkern import asarray, jit, nn`": run["import[with tensors]"],
        "Compiling GPT-2's training step, empty cache": run["cold_compile"],
        "From launch to its first loss, warm cache": run["warm_start"],
    }
    for (ours,), row in run.cases("first_token").items():
        rows[f"From launch to GPT-2's first token, {RANKS[ours]}"] = row
    for (kind,), row in run.cases("planning_64_parts_beside_2").items():
        rows[f"Planning 64 micro-batches, {PLANS[kind].lower()}"] = row
    return _races(rows).replace("nkern with 2 parts on 2 ranks", "2 micro-batches:")


@block
def planning(run: Published) -> str:
    lines = []
    for count in ("5,000", "50,000"):
        each = [run.figure(f"planning_time[{name}] for each of {count} ops") for name in ("chain", "fan", "gradient")]
        lines.append([f"Tracing and planning {count} ops, for each op", f"{min(each):.0f} to {max(each):.0f} µs"])
    compiling = run.figure("first_pca[1] in the compiler, beside 3 imports of scikit-learn")
    lines.append(["Compiling for a first scikit-learn PCA, empty cache", duration(compiling)])
    for which in ("median", "worst"):
        error = run.figure(f"predictions {which} error")
        lines.append([f"The cost model's {which} error, after `nk.calibrate()`", f"{error:.0f}%"])
    return table(["Measure", "Figure"], lines)


@block
def memory(run: Published) -> str:
    step = {
        "nkern on 1 rank": "resident, beside torch's",
        "PyTorch": "resident in torch",
        "nkern, fully sharded, on each of 4 ranks": "resident, sharded on 4 ranks",
    }
    peaks = [[label, f"{run.figure(f'step_memory {name}'):,.0f} MiB"] for label, name in step.items()]
    cells = {}
    for name, label in EXAMPLES.items():
        cells[label, "Peak on 1 rank"] = f"{run.figure(f'memory[{name}] on each of 1'):,.0f} MiB"
        for ranks in (2, 4):
            share = run.figure(f"memory[{name}] on each of {ranks}, beyond a tiny run's")
            cells[label, f"Data on each of {ranks} ranks"] = f"{share:.0f}%"
    return table(["GPT-2's training step", "The process's peak"], peaks) + "\n\n" + _grid("Example", cells)
