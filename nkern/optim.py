"""Optimizers, with PyTorch's arithmetic. Under `jit` an update is fused, and in place on donated arguments."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from nkern.api.optimizers import SGD, AdamW, clip_by_global_norm
from nkern.infer import missing_names as _missing_names
from nkern.infer.functions.optimizers import CosineSchedule, LinearSchedule

__all__ = ["SGD", "AdamW", "CosineSchedule", "LinearSchedule", "clip_by_global_norm"]

if not _TYPE_CHECKING:
    __getattr__ = _missing_names.nothing_lazy(__name__)
