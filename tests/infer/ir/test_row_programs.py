"""A row program's `repr` is the key of its code in the kernel cache."""

import nkern as nk
from nkern.infer import TensorSpec
from nkern.infer.ir import row_programs
from nkern.infer.ir.scalar import SCALAR_OPS


def test_a_key_holds_only_names_and_numbers():
    (kernel,) = nk.jit(lambda x: nk.sum(nk.exp(x))).explain(TensorSpec.create((9,), nk.float32)).kernels
    assert repr(kernel.program).replace("dtype=dtype('float32'), ", "") == (
        "(Instruction(op=load, arguments=(), operand=0), Instruction(op=exp, arguments=(0,), operand=None), "
        "Instruction(op=sum, arguments=(1,), operand=None), Instruction(op=store, arguments=(2,), operand=1))"
    )


def test_no_two_ops_share_a_name():
    assert nk.exp.__name__ in SCALAR_OPS
    own = {op for op in vars(row_programs).values() if isinstance(op, row_programs.RowOp)}
    ops = own | {*row_programs.REDUCTIONS.values(), *SCALAR_OPS.values()}
    assert len(set(map(repr, ops))) == len(ops)
