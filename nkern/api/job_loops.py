"""`scan` of a job's tensors.

The body's calls add ordinary ops, which read `scan_carry` and `scan_row` ops, and a `scan` op then makes a loop of
them. So the body may use any tensor of the job, and is stored and differentiated as the rest of the job is.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from nkern.infer.builder import adding
from nkern.infer.builder.job import Job
from nkern.infer.builder.op_types import find_type
from nkern.infer.builder.ops import JobOp
from nkern.infer.builder.sources import is_wider_kind
from nkern.infer.builder.tensors import JobTensor
from nkern.infer.ir.graph import Value
from nkern.runtime.repeating import SCAN_FIX, RepeatCheck, RepeatError
from nkern.runtime.trees import flatten


class _Step(NamedTuple):
    """What a body returned: the leaves of the next carry and of `y`, and the tree of `y`."""

    following: list[Any]
    outputs: list[Any]
    tree: Any


class _Undo(Exception):
    """Takes back the ops of a trial."""


class JobScan:
    """One call of `scan` that has a job's tensor among its arguments.

    `f` takes the carry and a row, and returns the leaves of the next carry, and `y`.
    """

    def __init__(self, f: Callable[[Any, Any], tuple[list[Any], Any]], init: object, xs: object) -> None:
        self._f = f
        initial, self._carry_tree = flatten(init)
        self._initial = [np.asarray(x) if isinstance(x, np.generic) else x for x in initial]
        self._sequences, self._row_tree = flatten(xs)
        found = next(x for x in (*self._sequences, *self._initial) if isinstance(x, JobTensor | JobOp))
        # Arrays and numbers take its placement.
        self._beside = found.output if isinstance(found, JobOp) else found
        self._job = cast(Job, self._beside._job)

    def results(self, length: int | None, reverse: bool) -> tuple[Any, Any]:
        """Add the loop, and return the last carry and the stacked outputs. If that raises, the job is as it was."""
        with self._job._names.transaction():
            rows = [self._job.add_op("scan_row", [x, self._beside]) for x in self._sequences]
            carries = self._carries(self._settled_attributes(rows))
            step = self._step([x.output for x in carries], rows)
            parameters = [*carries, *rows]
            inputs = [*(x.outputs[1] for x in parameters), *parameters, *step.following, *step.outputs]
            attributes = {"carries": len(carries), "sequences": len(rows), "length": length, "reverse": reverse}
            # It takes its inputs where they are, whatever the scope's placement.
            results = adding.add(self._job._names, find_type("scan"), inputs, attributes)[0].outputs
        return self._carry_tree.unflatten(results[: len(carries)]), step.tree.unflatten(results[len(carries) :])

    def _carries(self, attributes: Sequence[dict[str, Any]]) -> list[JobOp]:
        pairs = zip(self._initial, attributes, strict=True)
        return [self._job.add_op("scan_carry", [x, self._beside], **own) for x, own in pairs]

    def _settled_attributes(self, rows: Sequence[JobOp]) -> list[dict[str, Any]]:
        """Return the dtype that each Python number of the carry has after a step, and the SBP that each leaf has."""
        found: list[dict[str, Any]] = [{} for _ in self._initial]
        is_weak = [type(x) in (bool, int, float, complex) for x in self._initial]
        if any(is_weak):
            with self._trial():
                carries = [x.output for x in self._carries(found)]
                given = [x if weak else carry for x, carry, weak in zip(self._initial, carries, is_weak, strict=True)]
                # A function that treats a number as a tensor gets one of the default dtype.
                step = self._checked_step(given, rows, ignored=(AttributeError, TypeError))
                for at, new in enumerate(step.following):
                    if is_weak[at] and isinstance(new, JobTensor) and not is_wider_kind(carries[at].dtype, new.dtype):
                        found[at]["dtype"] = new.dtype
        with self._trial():
            carries = [x.output for x in self._carries(found)]
            step = self._checked_step(carries, rows)
            for own, old, new in zip(found, carries, step.following, strict=True):
                if isinstance(new, JobTensor) and (new.shape, new.placement) == (old.shape, old.placement):
                    own["layout"] = None if new.is_mirrored else new.sbp
        return found

    @contextlib.contextmanager
    def _trial(self) -> Iterator[None]:
        with contextlib.suppress(_Undo), self._job._names.transaction():
            yield
            raise _Undo

    def _checked_step(
        self, carry: Sequence[object], rows: Sequence[JobOp], ignored: tuple[type[Exception], ...] = ()
    ) -> _Step:
        """Trace a step of a trial, and refuse one that would not repeat. An `ignored` error ends just the trial."""
        check = RepeatCheck(self._job._names.graph, SCAN_FIX)
        try:
            step = self._step(carry, rows)
            values = self._values(step)
        except RepeatError:
            raise
        except ignored:
            raise _Undo from None
        check.compare(values, lambda: self._values(self._step(carry, rows)))
        return step

    def _values(self, step: _Step) -> list[Value]:
        """Return what a step gave as values. A `scan_carry` op makes one of an array or a number too."""
        values: list[Value] = []
        for leaf in (*step.following, *step.outputs):
            x = leaf.output if isinstance(leaf, JobOp) else leaf
            if not isinstance(x, JobTensor):
                x = self._job.add_op("scan_carry", [x, self._beside]).outputs[1]
            values += x._value.values
        return values

    def _step(self, carry: Sequence[object], rows: Sequence[JobOp]) -> _Step:
        following, y = self._f(self._carry_tree.unflatten(carry), self._row_tree.unflatten(x.output for x in rows))
        return _Step(following, *flatten(y))
