"""From sums over pairs to a statistic: the U-statistic ("u"), the V-statistic ("v") or its root ("root").

All of it is differentiable, and its bits do not depend on the threads.
"""

import torch
from torch import Tensor

from stein_ext._util import waits

_ONE_THREADS_TERMS = 4096  # torch shares a longer sum among its threads


def total(values: Tensor) -> Tensor:
    """Over the last dimension."""
    while values.is_cpu and (count := values.shape[-1]) > _ONE_THREADS_TERMS:
        values = torch.nn.functional.pad(values, (0, -count % _ONE_THREADS_TERMS))
        values = values.unflatten(-1, (-1, _ONE_THREADS_TERMS)).sum(-1)
    return values.sum(-1)


def running_total(values: Tensor) -> Tensor:
    """On a GPU, torch's cumsum changes bits from run to run, so there the sums double their reach at each step."""
    if not waits.is_remote(values):
        return values.cumsum(-1)
    sums, reach = values.clone(), 1
    while reach < values.shape[-1]:
        sums[..., reach:] += sums[..., :-reach].clone()
        reach *= 2
    return sums


def pair_mass(weights: Tensor, statistic: str) -> Tensor:
    """Σ wᵢwⱼ over the statistic's pairs. Term by term for "u", since (Σw)² - Σw² cancels when one weight dominates."""
    if statistic == "u":
        return 2 * total(weights[..., 1:] * running_total(weights)[..., :-1])
    return total(weights).square()


def pair_total(lower: Tensor, diagonal: Tensor, weights: Tensor | None, statistic: str) -> Tensor:
    """Σ wᵢwⱼuᵢⱼ over the statistic's pairs, from each row's Σ_{j<i} wⱼuᵢⱼ and uᵢᵢ."""
    if statistic != "u":
        lower = lower.add(diagonal if weights is None else diagonal * weights, alpha=0.5)
    return 2 * total(lower if weights is None else lower * weights)


def finished(mean: Tensor, statistic: str) -> Tensor:
    """From the mean of u over the statistic's pairs."""
    if statistic == "u":
        return mean
    square = mean * (mean > 0) + 0.0  # clamps rounding errors at 0, but turns an overflow to -inf into a NaN
    if statistic == "v":
        return square
    is_zero = square == 0  # where the gradient is to be zero too
    return (square + is_zero).sqrt() * ~is_zero


def prefix_roots(lower: Tensor, diagonal: Tensor) -> Tensor:
    """The root of each prefix's V-statistic."""
    counts = torch.arange(1, lower.shape[-1] + 1, device=lower.device)
    return finished(running_total(2 * lower + diagonal), "root") / counts
