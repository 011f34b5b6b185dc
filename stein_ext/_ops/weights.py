"""The weights of a U- or V-statistic."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem
from stein_ext._util.checks import check_weights
from stein_ext._util.sums import pair_mass, total
from stein_ext._util.waits import ever


class Weighting(NamedTuple):
    weights: Tensor | None  # over the largest size among them, in float64
    mass: Any  # Σ wᵢwⱼ over the statistic's pairs, per problem
    is_delicate: bool  # the sum rests on weights that could underflow, or cancel, in float32

    @classmethod
    def of(cls, weights: Tensor | None, x: Tensor, statistic: str) -> "Weighting":
        if statistic not in ("u", "v", "root"):
            raise ValueError(f"statistic must be one of 'u', 'v', 'root', not {statistic!r}")
        n, unbiased = x.shape[1], statistic == "u"
        if unbiased and n < 2:
            raise ValueError("the U-statistic needs at least 2 points, but x has 1; use statistic='v'")
        if weights is None:
            return cls(None, n * (n - 1) if unbiased else n * n, False)
        check_weights(weights, x, signed=not unbiased)
        largest = largest_of(weights)
        if ever(largest == 0):
            raise ValueError("weights must not all be zero")
        weights = weights / largest
        if not unbiased and ever(total(weights) <= 0):
            raise ValueError(
                f"weights must not be negative, but row {int((weights < 0).nonzero()[0, 1])} is: signed ones must add "
                "up to more than zero"
            )
        if ever((mass := pair_mass(weights, statistic)) == 0):
            raise ValueError("the U-statistic needs at least 2 points with positive weights")
        return cls(weights, mass, x.dtype == torch.float32 and ever((mass < 1e-6) | (weights < 0).any(1)))


def largest_of(weights: Tensor) -> Tensor:
    """(batch, 1). No result depends on it, so it is a constant to autograd."""
    return weights.detach().abs().amax(1, keepdim=True).double()


def with_relative_weights(
    problem: Problem, weights: Tensor | None, name: str, *, signed: bool = False
) -> tuple[Problem, Tensor | None, Any]:
    """The columns' checked weights over their largest, which is (batch, 1), and a problem wide enough to hold them."""
    if weights is None:
        return problem, None, 1
    check_weights(weights, problem.columns.x, name, signed=signed)
    largest = largest_of(weights)
    weights = weights / torch.where(largest > 0, largest, 1)
    is_delicate = problem.rows.x.dtype == torch.float32 and ever((weights <= 1e-9) & (weights != 0))
    return problem.widened() if is_delicate else problem, weights, largest
