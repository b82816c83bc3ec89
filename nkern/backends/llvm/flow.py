"""Loops, branches and variables in an LLVM function."""

import contextlib
from collections.abc import Callable, Iterator

from llvmlite.ir import Block, Function, IRBuilder

from nkern.backends.llvm.vectors import Vec, constant
from nkern.infer import dtypes
from nkern.infer.dtypes import DType, Scalar

Int = Vec | int


class Variable:
    """A value that changes from one iteration or branch to the next."""

    def __init__(self, initial: Vec) -> None:
        self._initial = initial
        builder = initial.builder
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Vec:
        return self._initial.like(self._initial.builder.load(self._slot, typ=self._initial.ir.type))

    @value.setter
    def value(self, x: Vec) -> None:
        x.builder.store(x.ir, self._slot)


class Flow:
    """A function being written."""

    def __init__(self, builder: IRBuilder) -> None:
        self.builder = builder

    def constant(self, value: Scalar, dtype: DType, lanes: int = 1) -> Vec:
        return constant(self.builder, value, dtype, lanes)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Vec]) -> Iterator[None]:
        """Write a while loop."""
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def range(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Vec]:
        """Write a counted loop."""
        counter = Variable(self.int(start))
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index.like(self.builder.add(index.ir, self.int(step).ir, flags=["nsw"]))

    def when(self, condition: Vec) -> contextlib.AbstractContextManager[object]:
        """Write a branch that is taken if a scalar condition holds."""
        return self.builder.if_then(condition.ir)  # type: ignore[no-any-return]

    def int(self, value: Int) -> Vec:
        """Return a Python integer as int64, and a `Vec` as it is."""
        return value if isinstance(value, Vec) else self.constant(value, dtypes.int64)


def first_block(function: Function) -> Block:
    """Return where a new function's code begins. An entry block before it is left for the variables."""
    entry, body = function.append_basic_block(), function.append_basic_block()
    IRBuilder(entry).branch(body)
    return body
