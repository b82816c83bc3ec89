from .builder.catalogue import OpType, complete_config, op_types
from .builder.entries import JobOp, JobTensor
from .builder.job import Job, find_job, jobs
from .builder.training import TrainConfig
from .cluster import Cluster
from .environment import Environment, current_environment
from .errors import Error, JobError
from .inference import infer_op, layout_rules
from .memory_types import MemoryTypes, infer_memory_types
from .mindspore.estimate import estimate_calculation_amount, estimate_ops
from .placement import Placement
from .plan.plan import Plan
from .profile import DeviceProfile
from .sbp import SBP, B, P, S
from .scopes import Scope, current_scope, scope, scope_options
from .signature import OpConfig, OpSignature
from .spec import Shard, TensorSpec
from .symbols import Symbol, symbol_count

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
