"""Columns that hold a constant of the model, and no parameter."""

import torch
from torch import Tensor

_LAST_BITS = 4


def fixed_columns(x: Tensor, scores: Tensor) -> list[int]:
    """Those that are constant, to their last bits, with a score of zero. None if all are.

    A constant column with another score is stuck, and stays in for a test to reject.
    """
    suspects = (scores[0] == 0).nonzero()[:, 0]
    if not len(suspects):
        return []
    low, high = x[:, suspects].aminmax(dim=0)
    is_constant = high - low <= _LAST_BITS * torch.finfo(x.dtype).eps * low.abs()
    fixed = suspects[is_constant & ~scores[:, suspects].any(0)].tolist()
    return fixed if len(fixed) < x.shape[1] else []


def left_out(columns: list[str]) -> str:
    shown = ", ".join(columns[:10]) + (", ..." if len(columns) > 10 else "")
    return (
        f"x is constant in {'column' if len(columns) == 1 else 'columns'} {shown}, which is left out. That suits a "
        "fixed parameter; if it should vary, the sampler is stuck."
    )
