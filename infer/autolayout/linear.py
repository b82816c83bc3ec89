"""Integer linear programs, through HiGHS. Nothing here looks at a clock, so every rank finds the same solution."""

from collections.abc import Mapping, Sequence
from typing import Any

import highspy
import numpy as np

from nkern.infer.dtypes import Array

# A weight for some variables, and the least and the most that their weighted sum may be.
Row = tuple[Mapping[int, float], float, float]


def minimum(costs: Array, upper: Array, integers: int, rows: Sequence[Row], is_exact: bool) -> list[float] | None:
    """Return the cheapest variables from 0 to `upper`, of which the first are integers, or None if there are none.

    Unless it `is_exact`, an integer that is 0 in the best real solution stays so. Few are not, so that is quick.
    """
    highs: Any = highspy.Highs()  # type: ignore[no-untyped-call]
    highs.setOptionValue("output_flag", False)
    # How near the optimum the search must come, and the most nodes that it visits.
    highs.setOptionValue("mip_rel_gap", 0.0 if is_exact else 1e-3)
    highs.setOptionValue("mip_max_nodes", 1000 if is_exact else 20)
    none = np.zeros(0, np.int32)
    first = np.arange(integers, dtype=np.int32)
    highs.addCols(len(costs), costs, np.zeros(len(costs)), upper, 0, none, none, np.zeros(0))
    starts = np.cumsum([0, *(len(row) for row, _, _ in rows)], dtype=np.int32)
    indices = np.array([variable for row, _, _ in rows for variable in row], np.int32)
    weights = np.array([weight for row, _, _ in rows for weight in row.values()], float)
    least, most = (np.array([row[side] for row in rows], float) for side in (1, 2))
    highs.addRows(len(rows), least, most, len(indices), starts[:-1], indices, weights)
    if not is_exact:
        relaxed = _run(highs)
        if relaxed is None:
            return None
        used = np.array(relaxed[:integers])
        if np.allclose(used, used.round(), 0, 1e-6):
            return relaxed
        highs.changeColsBounds(integers, first, np.zeros(integers), (used > 1e-6).astype(float))
    highs.changeColsIntegrality(integers, first, np.ones(integers, np.uint8))
    return _run(highs)


def _run(highs: Any) -> list[float] | None:
    highs.run()
    is_found = highs.getInfo().primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    return list(highs.getSolution().col_value) if is_found else None
