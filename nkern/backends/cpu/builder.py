"""How the CPU computes the mathematical functions: by our vector code, or LLVM's intrinsics."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from llvmlite import ir
from llvmlite.ir import Value

from nkern.backends.cpu import logarithms, polynomials, powers, remainders, trigonometry
from nkern.backends.cpu.machine import Machine
from nkern.backends.llvm.vectors import Vec, declared, type_suffix


def _from(module: ModuleType, names: str) -> dict[str, Callable[..., Vec]]:
    return {name: getattr(module, name) for name in names.split()}


# These are the same code on every processor.
_PLAIN = {
    **_from(polynomials, "expm1 sinh cosh tanh erf ndtr"),
    **_from(trigonometry, "asin acos atan atan2"),
}
# These take a `Machine` first.
_FITTED: dict[str, Callable[..., Vec]] = {
    **_from(logarithms, "log log2 log10 log1p asinh acosh atanh"),
    **_from(trigonometry, "sin cos tan"),
    "exp": polynomials.exp,
    "fmod": remainders.fmod,
    "pow": powers.power,
}


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """llvmlite's, with what `Vec` and `Flow` ask of a target."""

    def mathematics(self, name: str, x: Vec, *others: Vec) -> Vec:
        """Return one of LLVM's functions of operands of one type."""
        full_name = f"llvm.{name}.{type_suffix(x.dtype, x.lanes)}"
        return x.like(declared(self, full_name, x.ir.type, [y.ir for y in (x, *others)]))

    def elementary(self, emitter: Any, name: str, *operands: Vec) -> Vec:
        """Return one of ours."""
        return _PLAIN[name](*operands) if name in _PLAIN else _FITTED[name](Machine(emitter, emitter.target), *operands)

    def frozen(self, value: Value) -> Value:
        """Return some fixed value in place of poison."""
        instruction = ir.Instruction(self.block, value.type, "freeze", [value])
        self._insert(instruction)
        return instruction
