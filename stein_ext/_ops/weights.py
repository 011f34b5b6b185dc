"""The weights of a U- or V-statistic, and sums whose bits do not depend on the threads."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from stein_ext._ops.checks import check_device, check_finite, check_tensor


def total(values: Tensor) -> np.ndarray:
    """Sums over the last dimension. On a CPU, torch's own change bits with the thread count."""
    return values.numpy().sum(-1) if values.is_cpu else values.sum(-1).cpu().numpy()


def running_total(values: Tensor) -> Tensor:
    """On a GPU, torch's cumsum changes bits from run to run."""
    return values.cpu().cumsum(-1).to(values.device)


def pair_mass(weights: Tensor) -> np.ndarray:
    """Σ_{i≠j} wᵢwⱼ term by term, since (Σw)² - Σw² cancels when one weight dominates."""
    return 2 * total(weights[:, 1:] * running_total(weights)[:, :-1])


def check_weights(weights: Tensor, x: Tensor) -> None:
    check_tensor(weights, "weights", tuple(x.shape[:2]))
    check_device(weights, "weights", x)
    check_finite(weights, "weights")
    if weights.min() < 0:
        raise ValueError(f"weights must not be negative, but row {int((weights < 0).nonzero()[0, 1])} is")


class Weighting(NamedTuple):
    weights: Tensor | None  # over their largest, in float64
    mass: Any  # Σ wᵢwⱼ over the statistic's pairs, per problem
    is_delicate: bool  # the sum rests on weights that could underflow in float32

    @classmethod
    def of(cls, weights: Tensor | None, x: Tensor, statistic: str) -> "Weighting":
        if statistic not in ("u", "v", "root"):
            raise ValueError(f"statistic must be one of 'u', 'v', 'root', not {statistic!r}")
        n, unbiased = x.shape[1], statistic == "u"
        if unbiased and n < 2:
            raise ValueError("the U-statistic needs at least 2 points, but x has 1; use statistic='v'")
        if weights is None:
            return cls(None, n * (n - 1) if unbiased else n * n, False)
        check_weights(weights, x)
        largest = weights.amax(1, keepdim=True).double()
        if largest.min() == 0:
            raise ValueError("weights must not all be zero")
        weights = weights / largest
        mass = pair_mass(weights) if unbiased else total(weights) ** 2
        if mass.min() == 0:
            raise ValueError("the U-statistic needs at least 2 points with positive weights")
        return cls(weights, mass, mass.min() < 1e-6)
