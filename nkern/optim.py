"""Optimizers, with PyTorch's arithmetic. An update is a composite: it fuses, and works in place if donated."""

from nkern.api.optimizers import SGD, AdamW, clip_by_global_norm
from nkern.infer.functions.optimizers import CosineSchedule, LinearSchedule

__all__ = ["SGD", "AdamW", "CosineSchedule", "LinearSchedule", "clip_by_global_norm"]
