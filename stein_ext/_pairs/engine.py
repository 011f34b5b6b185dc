"""What the door asks of a kernel that is neither whitened, tilted nor a sum."""

from typing import Protocol

import torch
from torch import Tensor

from stein_ext._util.checks import check_bandwidths, is_concrete
from stein_ext._util.windows import Window

Points = tuple[Tensor, Tensor]  # (batch, n, d) points and their scores


class Engine(Protocol):
    """Holds the rows. Arrays have one batch dimension, which only `discrepancy` may find longer than 1.

    `columns` are other points, or None for the rows. Results may be in either precision.
    """

    def discrepancy(self, weights: Tensor | None, statistic: str) -> Tensor: ...
    def row_sums(self, weights: Tensor | None, window: Window) -> tuple[Tensor, Tensor]: ...
    def forms(self, multipliers: Tensor, factor: Tensor | None, window: Window) -> Tensor: ...
    def gram(self, columns: Points | None) -> Tensor: ...
    def terms(self, columns: Points | None) -> Tensor: ...
    def matvec(self, v: Tensor, columns: Points | None) -> Tensor: ...
    def paired(self, columns: Points) -> Tensor: ...
    def witness(self, at: Tensor, weights: Tensor | None) -> Tensor: ...
    def witness_terms(self, at: Tensor) -> Tensor: ...


def mass(weights: Tensor, statistic: str) -> Tensor:
    """Σ wᵢwⱼ over the statistic's pairs, differentiably. A running sum neither cancels nor depends on the threads."""
    running = weights.cumsum(1)
    if statistic != "u":
        return running[:, -1].square()
    return 2 * (weights[:, 1:] * running[:, :-1]).cumsum(1)[:, -1]


def root(squares: Tensor) -> Tensor:
    """With a gradient of zero at zero."""
    return torch.where(squares <= 0, 0, torch.where(squares <= 0, 1, squares).sqrt())


def checked_bandwidths(bandwidths: Tensor, x: Tensor) -> Tensor:
    """In float64 beside `x`, for a kernel whose bandwidths no op will check."""
    if is_concrete(bandwidths):
        check_bandwidths(bandwidths.detach(), x)
    return bandwidths.to(x.device, torch.float64)
