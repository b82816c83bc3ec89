"""Finds the lines of a row program for which a quicker and less accurate instruction cannot show in the result.

A kernel on half types moves so few bytes for each element that libdevice's `exp` and an exact division would bound it.
"""

from nkern.backends.cuda.generator.bodies import Body, Role
from nkern.backends.passes import needs, passes
from nkern.infer import dtypes
from nkern.infer.ir.row_programs import REDUCTIONS, SUM, Program
from nkern.infer.primitives.scalar_ops import divide, exp, subtract


def shortcuts(body: Body) -> dict[int, str]:
    """Return the intrinsic that each such line calls."""
    program = body.program
    is_single = [dtypes.widened(line.dtype) == dtypes.float32 for line in program]
    exponentials = [index for index, line in enumerate(program) if line.op is exp and is_single[index]]
    found = {}
    if _moves_only_halves(body):
        # The error is at most 2**-17, where a half type rounds by 2**-11.
        found = dict.fromkeys(exponentials, "approximate_exp")
        for index, line in enumerate(program):
            # Any other quotient has NumPy's bits.
            if line.op is divide and is_single[index] and not set(exponentials).isdisjoint(needs(program, [index])):
                found[index] = "approximate_divide"
    return found | {index: "exp_for_sum" for index in exponentials if _is_term_of_softmax_sum(program, index)}


def _moves_only_halves(body: Body) -> bool:
    arrays = [operand for _, operand in body.in_order(Role.ARRAY, Role.TABLE)]
    results = [operand for _, operand in body.in_order(Role.RESULT)]
    reads_halves = all(dtypes.is_half(x.dtype) for x in arrays if dtypes.is_float(x.dtype))
    return bool(arrays) and reads_halves and all(dtypes.is_half(x.dtype) for x in results)


def _is_term_of_softmax_sum(program: Program, index: int) -> bool:
    """Return whether a line is `exp(x - max(x))`, and is only summed. Small terms vanish in a sum of 1 or more."""
    is_only_summed = all(line.op is SUM for line in program if index in line.arguments)
    return is_only_summed and _maximum_in(program, index) is not None


def _maximum_in(program: Program, index: int) -> int | None:
    """If a line is `exp(x - max(x))`, return that of the maximum."""
    if program[index].op is not exp or program[program[index].arguments[0]].op is not subtract:
        return None
    x, largest = program[program[index].arguments[0]].arguments
    return largest if program[largest].op is REDUCTIONS["max"] and program[largest].arguments == (x,) else None


def begins_with_softmax_sum(program: Program) -> bool:
    """Return whether the first two passes find only `max(x)` and `sum(exp(x - max(x)))`, in float32."""
    levels = passes(program)[:-1]
    if len(levels) < 2 or len(levels[0]) != 1 or len(levels[1]) != 1:
        return False
    summed = program[levels[1][0]]
    is_single = summed.dtype == program[levels[0][0]].dtype == dtypes.float32
    return summed.op is SUM and is_single and _maximum_in(program, summed.arguments[0]) == levels[0][0]
