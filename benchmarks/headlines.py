"""The few figures that the README repeats, in its chart and in its claims."""

from formatting import times
from published import MPIS, Published, mean_ratios, ratios
from results import mean


def figures(run: Published) -> dict[str, dict[str, float]]:
    """Return each kind of work's ratio to each peer. That of many cases is their geometric mean."""
    heat, kernels = run["scientific_step[heat-2 ranks]"], run.cases("rows").values()
    matmuls, between = run.cases("product").values(), run.cases("two_hosts")
    reductions = [row for (op, _), row in run.cases("one_host").items() if op == "all_reduce"]
    one_host = {peer: ratio for peer, ratio in mean_ratios(reductions).items() if peer in MPIS}
    hosts: dict[str, float] = {}
    for mpi in MPIS:
        hosts |= mean_ratios(row for (_, _, name), row in between.items() if name == mpi)
    return {
        "Heat equation, 2 ranks": ratios(run[f"{heat.name} Numba on 2 ranks"]) | ratios(heat),
        "GPT-2 training step, 1 rank": ratios(run["step_on_one_rank"]),
        "GPT-2 training step, 2 ranks": ratios(run["step_on_two_ranks[auto]"]),
        f"Softmax, norms and the like\n(mean of {len(kernels)} cases)": mean_ratios(kernels),
        f"Matrix multiplication\n(mean of {len(matmuls)} cases)": mean_ratios(matmuls),
        f"All-reduce on one host\n(mean of {len(reductions)} sizes)": one_host,
        f"Collectives between hosts\n(mean of {len(between) // len(hosts)} cases)": hosts,
    }


def claims(run: Published) -> str:
    heat, one_rank, two_ranks, _, _, one_host, hosts = (
        {peer: times(ratio) for peer, ratio in found.items()} for found in figures(run).values()
    )
    kernels = times(mean(row.ratio for row in run.cases("rows").values()) or 0)
    return (
        f"On {run.run['host']}:\n\n"
        f"- The heat-equation example runs {heat['NumPy']} times as fast as in NumPy, "
        f"and {heat['JAX']} times as fast as in JAX.\n"
        f"- GPT-2's training step is {one_rank['JAX']} times as fast as JAX's on one rank, "
        f"and {two_ranks['PyTorch DDP']} times as fast as PyTorch DDP's on two.\n"
        f"- Row and column kernels, such as softmax, norms and their gradients, average {kernels} times the speed of\n"
        "  the fastest of PyTorch, torch.compile, JAX, NumPy and numexpr.\n"
        f"- An all-reduce on one host averages {one_host['MPICH']} times the speed of MPICH's, "
        f"and {one_host['Open MPI']} times Open MPI's.\n"
        f"  Between hosts, collectives average {hosts['MPICH']} and {hosts['Open MPI']} times theirs."
    )
