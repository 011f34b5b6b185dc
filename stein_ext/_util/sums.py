"""Sums whose bits do not depend on the threads."""

import numpy as np
from torch import Tensor


def total(values: Tensor) -> np.ndarray:
    """Sums over the last dimension. On a CPU, torch's own change bits with the thread count."""
    return values.numpy().sum(-1) if values.is_cpu else values.sum(-1).cpu().numpy()


def running_total(values: Tensor) -> Tensor:
    """On a GPU, torch's cumsum changes bits from run to run."""
    return values.cpu().cumsum(-1).to(values.device)


def pair_mass(weights: Tensor) -> np.ndarray:
    """Σ_{i≠j} wᵢwⱼ term by term, since (Σw)² - Σw² cancels when one weight dominates."""
    return 2 * total(weights[:, 1:] * running_total(weights)[:, :-1])
