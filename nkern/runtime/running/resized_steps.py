"""Kernels in a loop's body whose extents vary. They are bound once for each set of extents."""

import functools
from collections.abc import Sequence
from typing import cast

from nkern.backends.interface import Action, Backend, BoundStep, Frame
from nkern.infer.ir.steps import Step
from nkern.infer.passes.plan import Resized


class BoundResized(BoundStep):
    """A batch of kernels, of which the loop's counter picks one form.

    Attributes:
        counter: the index of that number.
        forms: the batch under each set of extents.
        choices: for each iteration, the position of its form.
    """

    def __init__(self, steps: Sequence[Step], resized: Resized, backend: Backend) -> None:
        self.counter = resized.counter
        self.choices = resized.choices
        count = max(self.choices) + 1
        batches = list(zip(*[resized.forms.get(step, [step] * count) for step in steps], strict=True))
        bound = {batch: backend.bind(batch) for batch in dict.fromkeys(batches)}
        self.forms = [bound[batch] for batch in batches]

    def _choice(self, frame: Frame) -> int:
        return self.choices[cast(int, frame.numbers[self.counter])]

    def run(self, frame: Frame) -> None:
        self.forms[self._choice(frame)].run(frame)

    def parts(self) -> list[Action]:
        parts = [form.parts() for form in self.forms]
        return [functools.partial(self._run_part, each) for each in zip(*parts, strict=True)]

    def _run_part(self, actions: Sequence[Action], frame: Frame) -> None:
        actions[self._choice(frame)](frame)
