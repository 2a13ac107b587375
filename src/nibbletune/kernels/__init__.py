"""The maths: a PyTorch reference for every operation, and faster backends tested against it."""

from nibbletune.kernels.cross_entropy import linear_cross_entropy, wide_logits
from nibbletune.kernels.dispatch import backend_for, cpu_multiplies_bfloat16
from nibbletune.kernels.linear import Projector, project
from nibbletune.kernels.operands import (
    Activation,
    AttentionPattern,
    LogitTransform,
    Packed,
    Projection,
    Term,
)
from nibbletune.kernels.recompute import recomputable
from nibbletune.kernels.transfers import sent

__all__ = [
    "Activation",
    "AttentionPattern",
    "LogitTransform",
    "Packed",
    "Projection",
    "Projector",
    "Term",
    "backend_for",
    "cpu_multiplies_bfloat16",
    "linear_cross_entropy",
    "project",
    "recomputable",
    "sent",
    "wide_logits",
]
