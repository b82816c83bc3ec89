"""Writes a tape's arithmetic as steps in float64, where that gives what Python does."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.functions.optimizers import check_step
from nkern.infer.ir.numbers import Number, Tape
from nkern.native.code.calls import STEPS, STORES

# float64 holds every integer that is smaller than this.
_EXACT_BELOW = 2**53


class NeedsPython(Exception):
    """Native code cannot make this call."""


class Arithmetic:
    """A call's numbers. `places` says where in the frame each leaf is.

    Attributes:
        steps: each is a `STEP`.
    """

    def __init__(self, tape: Tape, leaves: Sequence[object], places: Sequence[int]) -> None:
        self.steps: list[list[int]] = []
        if tape.local:
            raise NeedsPython
        self._examples = tape.replay(leaves)
        # The step that gives each number which is not the same in every call.
        self._varying: dict[int, int] = {}
        for index, (function, operands) in enumerate(tape.entries):
            example = self._examples[index]
            if function is None:
                kind = "int" if isinstance(example, int | np.integer) else "float"
                self._varying[index] = self._add(kind, places[operands[0]], 0, example)
            elif function is check_step:
                self._require_at_least(operands[0], 0)
                self._require_at_least(operands[1], 1)
            elif any(type(x) is Number and x.index in self._varying for x in operands):
                self._varying[index] = self._operate(function, operands, example)

    def store(self, index: int, dtype: DType, offset: int) -> None:
        """Have the number with an index put in the workspace."""
        example = self._examples[index]
        if dtype not in STORES[1:] or (dtype == dtypes.int64 and type(example) is not int):
            raise NeedsPython
        # Times one, since a step stores once.
        step = self._add("mul", self._step_of_number(index), self._constant(1), example)
        self.steps[step][-2:] = STORES.index(dtype, 1), offset

    def _require_at_least(self, x: object, least: int) -> None:
        """The root of a negative number is NaN, which sends the call back to Python."""
        above = self._add("sub", self._step_of(x), self._constant(least), 0.0)
        self._add("pow", above, self._constant(0.5), 0.0)

    def _operate(self, function: Callable[..., object], operands: Sequence[object], example: object) -> int:
        name = function.__name__ if function.__module__ == "_operator" else ""
        values = [self._examples[x.index] if type(x) is Number else x for x in operands]
        is_whole_power = name == "pow" and type(values[0]) is int
        if name not in STEPS or is_whole_power or any(type(x) not in (int, float) for x in (*values, example)):
            raise NeedsPython
        first = self._step_of(operands[0])
        second = self._step_of(operands[1]) if len(operands) > 1 else 0
        step = self._add(name, first, second, example)
        # An integer's zero has no sign, and adding zero removes it.
        return self._add("add", step, self._constant(0), example) if type(example) is int else step

    def _step_of(self, x: object) -> int:
        return self._step_of_number(x.index) if type(x) is Number else self._constant(x)

    def _step_of_number(self, index: int) -> int:
        return self._varying[index] if index in self._varying else self._constant(self._examples[index])

    def _constant(self, value: object) -> int:
        if not isinstance(value, int | float | np.floating) or (isinstance(value, int) and abs(value) >= _EXACT_BELOW):
            raise NeedsPython
        return self._add("constant", _bits(value), 0, value)

    def _add(self, op: str, a: int, b: int, example: object) -> int:
        """Add a step, with the magnitude beyond which Python would give something else, or raise."""
        limit = np.inf
        if type(example) is int:
            limit = _EXACT_BELOW - 1
        elif op in ("truediv", "pow"):
            limit = sys.float_info.max
        self.steps.append([STEPS.index(op), a, b, _bits(limit), 0, 0])
        return len(self.steps) - 1


def _bits(number: float | np.floating) -> int:
    return int(np.float64(number).view(np.int64))
