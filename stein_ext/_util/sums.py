"""Sums whose bits do not depend on the threads. A total is a NumPy array on a CPU, and else a tensor."""

from typing import Any

from torch import Tensor

from stein_ext._util import waits


def total(values: Tensor) -> Any:
    """Sums over the last dimension. On a CPU, torch's own change bits with the thread count."""
    return values.sum(-1) if waits.is_remote(values) else values.numpy().sum(-1)


def running_total(values: Tensor) -> Tensor:
    """On a GPU, torch's cumsum changes bits from run to run, so there the sums double their reach at each step."""
    if not waits.is_remote(values):
        return values.cumsum(-1)
    sums, reach = values.clone(), 1
    while reach < values.shape[-1]:
        sums[..., reach:] += sums[..., :-reach].clone()
        reach *= 2
    return sums


def pair_mass(weights: Tensor) -> Any:
    """Σ_{i≠j} wᵢwⱼ term by term, since (Σw)² - Σw² cancels when one weight dominates."""
    return 2 * total(weights[:, 1:] * running_total(weights)[:, :-1])
