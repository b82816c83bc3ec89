from .errors import Error
from .inference import infer_op, layout_rules
from .mindspore.estimate import estimate_calculation_amount, estimate_ops
from .placement import Placement
from .sbp import SBP, B, P, S
from .scopes import Scope, current_scope, scope
from .signature import OpConfig, OpSignature
from .spec import Shard, TensorSpec
from .symbols import Symbol, symbol_count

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
    "estimate_calculation_amount",
    "estimate_ops",
    "infer_op",
    "layout_rules",
    "scope",
    "symbol_count",
]
