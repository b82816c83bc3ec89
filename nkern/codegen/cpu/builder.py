"""How the CPU computes the mathematical functions: by our polynomials, the C library, or LLVM's intrinsics."""

from typing import Any

from llvmlite import ir

from nkern.codegen.cpu import polynomials
from nkern.codegen.ir.vectors import Vec, declared, type_suffix
from nkern.infer.ops.scalar import SCALAR_OPS


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """llvmlite's, with what `Vec` asks of a target."""

    def mathematics(self, name: str, x: Vec, *others: Vec) -> Vec:
        """Return a function of operands of one type."""
        if name in ("exp", "log", "tanh", "erf", "ndtr"):
            result: Vec = getattr(polynomials, name)(x)
            return result
        if name in SCALAR_OPS and SCALAR_OPS[name].dear:
            return _library(name, x, *others)
        full_name = f"llvm.{name}.{type_suffix(x.dtype, x.lanes)}"
        return x.like(declared(self, full_name, x.ir.type, [y.ir for y in (x, *others)]))

    def frozen(self, value: Any) -> Any:
        """Return some fixed value in place of poison."""
        instruction = ir.Instruction(self.block, value.type, "freeze", [value])
        self._insert(instruction)
        return instruction


def _library(name: str, x: Vec, *others: Vec) -> Vec:
    """Call the C library's function on each lane."""
    name += "f" if x.dtype.itemsize == 4 else ""
    if x.lanes == 1:
        return x.like(declared(x.builder, name, x.ir.type, [y.ir for y in (x, *others)]))
    result = x.ir
    for lane in range(x.lanes):
        value = declared(x.builder, name, x.ir.type.element, [y.shuffle([lane]).ir for y in (x, *others)])
        result = x.builder.insert_element(result, value, ir.IntType(32)(lane))
    return x.like(result)
