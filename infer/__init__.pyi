from .builder.inference import complete_config, infer_op, layout_rules
from .builder.job import Job, find_job, jobs
from .builder.op_types import OpType, op_types
from .builder.ops import JobOp
from .builder.tensors import JobTensor
from .builder.training import TrainConfig
from .errors import Error, JobError
from .ir.signature import OpConfig, OpSignature
from .layout.cluster import Cluster
from .layout.environment import Environment, current_environment
from .layout.memory_types import MemoryTypes, infer_memory_types
from .layout.placement import Placement
from .layout.profile import DeviceProfile
from .layout.sbp import SBP, B, P, S
from .layout.scopes import Scope, current_scope, scope, scope_options
from .layout.spec import Shard, TensorSpec
from .layout.symbols import Symbol, symbol_count
from .mindspore.estimate import estimate_calculation_amount, estimate_ops
from .passes.plan import Plan

__all__ = [
    "SBP",
    "B",
    "Cluster",
    "DeviceProfile",
    "Environment",
    "Error",
    "Job",
    "JobError",
    "JobOp",
    "JobTensor",
    "MemoryTypes",
    "OpConfig",
    "OpSignature",
    "OpType",
    "P",
    "Placement",
    "Plan",
    "S",
    "Scope",
    "Shard",
    "Symbol",
    "TensorSpec",
    "TrainConfig",
    "complete_config",
    "current_environment",
    "current_scope",
    "estimate_calculation_amount",
    "estimate_ops",
    "find_job",
    "infer_memory_types",
    "infer_op",
    "jobs",
    "layout_rules",
    "op_types",
    "scope",
    "scope_options",
    "symbol_count",
]
