"""The steps of `unique`. Its shapes depend on the data, so the public functions are in `nkern.api`."""

from nkern.infer.arguments import Shape
from nkern.infer.functions import indexing
from nkern.infer.functions.padding import diff
from nkern.infer.functions.reductions import cumulative_sum
from nkern.infer.functions.shapes import concat, reshape
from nkern.infer.functions.sorting import argsort, sort
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.shards import filled


def sorted_runs(x: Value, is_ordered: bool, equal_nan: bool) -> tuple[Value, ...]:
    """Return the sorted elements, where each run of equal ones begins, and perhaps their positions."""
    flat = reshape(x, -1)
    order = [argsort(flat)] if is_ordered else []
    line = indexing.slices_at(flat, order[0], 0) if order else sort(flat)
    differs = line[1:] != line[:-1]
    differs = differs & (line[:-1] == line[:-1]) if equal_nan else differs
    return line, concat([filled(differs, 0, min(x.size, 1), True), differs], 0), *order


def inverse_indices(begins: Value, order: Value, shape: Shape) -> Value:
    """Return the number of the run that each element is in."""
    return reshape(indexing.put(order, order, cumulative_sum(begins) - 1, 0), shape)


def run_lengths(starts: Value, size: int) -> Value:
    return diff(starts, append=size)
