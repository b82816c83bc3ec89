"""How the CPU computes the mathematical functions: by our vector code, or LLVM's intrinsics."""

from collections.abc import Callable
from types import ModuleType

from llvmlite import ir

from nkern.backends.cpu import logarithms, polynomials, powers, remainders, trigonometry
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.vectors import Vec, declared, type_suffix


def _from(module: ModuleType, names: str) -> dict[str, Callable[..., Vec]]:
    return {name: getattr(module, name) for name in names.split()}


_OURS = {
    **_from(polynomials, "exp expm1 sinh cosh tanh erf ndtr"),
    **_from(logarithms, "log log2 log10 log1p asinh acosh atanh"),
    **_from(trigonometry, "sin cos tan asin acos atan atan2"),
    "fmod": remainders.fmod,
    "pow": powers.power,
}


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """llvmlite's, with what `Vec` asks of a target."""

    def __init__(self, block: ir.Block, target: Target) -> None:
        super().__init__(block)
        self.target = target

    def mathematics(self, name: str, x: Vec, *others: Vec) -> Vec:
        if name in _OURS:
            return _OURS[name](x, *others)
        full_name = f"llvm.{name}.{type_suffix(x.dtype, x.lanes)}"
        return x.like(declared(self, full_name, x.ir.type, [y.ir for y in (x, *others)]))

    def frozen(self, value: ir.Value) -> ir.Value:
        """Return some fixed value in place of poison."""
        instruction = ir.Instruction(self.block, value.type, "freeze", [value])
        self._insert(instruction)
        return instruction
