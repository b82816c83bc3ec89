"""Writes docs/ops.md from the plans that nkern makes. Run it from the repository's root."""

import math
import re
import textwrap
import warnings
from collections import defaultdict

from catalogue import CALLS, function_of, planned, specs_of
from launch import ROOT

import nkern as nk
from nkern.infer.layout.sbp import sbp_text

PAGE = ROOT / "docs/ops.md"
LINE = nk.Placement("cpu", range(4))
LAYOUTS = [nk.S(0), nk.S(1), nk.P]
M, N = 2**18, 2**6

HEAD = """# Layout rules

This page shows what each function sends, and its result's [SBP](layouts.md) (split, broadcast, partial sum), for each
SBP of its operands on four ranks. `tests/support/ops_page.py` generates it from real plans. To check any other call:

```python
import nkern as nk

x = nk.infer.TensorSpec.create((2**18, 64), nk.float32, nk.Placement("cpu", range(4)), nk.S(0))
plan = nk.jit(lambda x: nk.cumulative_sum(x, axis=0)).explain(x)
assert [(step.kind, step.nbytes) for step in plan.collectives] == [("all_gather", 3 * 64 * 8)]
```

| Operands | Shape | Dtype |
|---|---|---|
| `x`, `y`; `z`; `k` | m x n, with m = 262,144 and n = 64 | float32; complex64; int64 |
| `v`; `i` | m | float32; int64 |
| `w` | n, always `B` | float32 |
| `a` | n x n, with n = 2,048 when there is no other operand but `w` | float32 |
| `s` | m x n x n | float32 |

Each column is the operands' SBP; under `S(1)`, vectors are `B`. Operands that are all `B` give `B` and send nothing.
On a mesh, the rules apply along each axis.

| In a cell | Meaning |
|---|---|
| An SBP alone | The result's SBP. Nothing is sent |
| `∝ 1`, `∝ n`, `∝ mn` | The bytes that a rank sends: a few numbers, a few rows, or a share of the whole |
| **gathers** | Each rank ends up with [a whole operand](arrays.md#communication) |
| *reduced first* | Partial operands are all-reduced, and the call runs on `B` |
| `edges` | Only the elements that change rank are sent |
| `merge` | The exchange of a sample sort |
| `fetch`, `deliver` | Each indexed slice goes directly between two ranks |

`assign(x, key, y)` is `x[key] = y`, and `stencil` assigns the mean of four shifted slices to the interior.
"""

TAIL = """
## Shapes that depend on the data

These run only outside `jit`. The ranks first all-gather one count each.

- `x[mask]`, `nonzero`, `flatnonzero`, `argwhere`, and `repeat` with an array of counts, leave each result on the rank
  of its source, so the shards are uneven. A mask of several axes first moves a split to the leading one.
- `x[mask] = y` splits `y` to match the mask's true elements.
- `unique`, `unique_all`, `unique_counts`, `unique_inverse` and `unique_values` sort, exchange edges, then apply a mask.
"""


def growth(sizes):
    """Name how some bytes grew when m, and then n, was doubled."""
    powers = [round(math.log2(max(later, 1) / sizes[0])) for later in sizes[1:]]
    return "".join(name + {1: "", 2: "²", 3: "³"}[power] for name, power in zip("mn", powers, strict=True) if power > 0)


def cell(call, sbp):
    def plan_at(m, n, rank=1):
        return planned(function_of(call, m, n), list(specs_of(call, m, n, LINE, [sbp])), rank)

    def sent(plan):
        return sum(step.nbytes for step in plan.collectives)

    n = 2**11 if re.search(r"\(a\b", call) else N
    plan, results = plan_at(M, n)
    text = ", ".join(dict.fromkeys(f"`{sbp_text(x.sbp)}`" for x in results))
    kinds = list(dict.fromkeys(step.kind for step in plan.collectives))
    if not kinds:
        return text
    if sbp is nk.P and text == "`B`" and kinds == ["all_reduce"]:
        return "*reduced first*"
    # Where only one rank sends, it is the first.
    plan = plan if sent(plan) else plan_at(M, n, 0)[0]
    sizes = list(map(sent, [plan, plan_at(2 * M, n, plan.rank)[0], plan_at(M, 2 * n, plan.rank)[0]]))
    return f"{text} {', '.join(kinds)} ∝ {growth(sizes) or 1}{' **gathers**' * bool(plan.gathers)}"


def short(calls):
    """List calls, giving the arguments once for those that share them."""
    groups = defaultdict(list)
    for call in calls:
        match = re.fullmatch(r"([\w.]+)(\([^()]*\))", call)
        groups[match[2] if match else call].append(match[1] if match else "")
    return "; ".join(
        ", ".join(f"`{name}`" for name in [*names[:-1], names[-1] + arguments]) for arguments, names in groups.items()
    )


def unplanned():
    """Return the public functions that no call names."""
    text = " ".join(call for calls in CALLS.values() for call in calls) + TAIL
    spaces = {"": nk, "linalg.": nk.linalg, "fft.": nk.fft, "nn.": nk.nn, "random.": nk.random}
    found = {prefix + name: getattr(space, name) for prefix, space in spaces.items() for name in space.__all__}
    named = {x for name, x in found.items() if callable(x) and re.search(rf"(?<![\w.]){name}\b", text)}
    skipped = (
        "nkern.io",
        "nkern.infer",
        "nkern.runtime",
        "nkern.api.inspection",
        "nkern.api.gradients",
        "nkern.api.batching",
        "nkern.api.mapping",
        "nkern.api.derivatives",
        "nkern.api.control_flow",
        "nkern.api.custom",
        "nkern.tools.calibration",
        "nkern.tools.profiler.profiling",
    )
    return [
        name
        for name, x in sorted(found.items())
        if callable(x) and not isinstance(x, type) and x not in named and not x.__module__.startswith(skipped)
    ]


def page():
    parts = [HEAD]
    for section, calls in CALLS.items():
        rows = defaultdict(list)
        for call in calls:
            rows[tuple(cell(call, sbp) for sbp in LAYOUTS)].append(call)
        lines = [f"| {short(group)} | {' | '.join(cells)} |\n" for cells, group in rows.items()]
        parts.append(f"\n## {section}\n\n| Call | `S(0)` | `S(1)` | `P` |\n|---|---|---|---|\n{''.join(lines)}")
    names = ", ".join(f"`{name}`" for name in unplanned())
    others = f"These functions create a tensor, each rank making its own shard, or are not covered above: {names}."
    return "".join([*parts, TAIL, "\n## Other functions\n\n", textwrap.fill(others, 120), "\n"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    PAGE.write_text(page())
