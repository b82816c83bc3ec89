"""Inference of shapes, layouts and data movement. It needs neither MPI nor a compiler."""

from nkern.infer.errors import Error
from nkern.infer.inference import infer_op, layout_rules
from nkern.infer.placement import Placement
from nkern.infer.sbp import SBP, B, P, S
from nkern.infer.scopes import Scope, current_scope, scope
from nkern.infer.signature import OpConfig, OpSignature
from nkern.infer.spec import Shard, TensorSpec
from nkern.infer.symbols import Symbol, symbol_count

__all__ = [
    "SBP",
    "B",
    "Error",
    "OpConfig",
    "OpSignature",
    "P",
    "Placement",
    "S",
    "Scope",
    "Shard",
    "Symbol",
    "TensorSpec",
    "current_scope",
    "infer_op",
    "layout_rules",
    "scope",
    "symbol_count",
]
