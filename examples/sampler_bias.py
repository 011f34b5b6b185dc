"""Measure the bias of unadjusted Langevin at several step sizes, knowing only the target's score."""

import torch
from torch import Tensor

import stein_ext as se


def log_density(x: Tensor) -> Tensor:
    """A banana, up to a constant."""
    return -0.5 * x[:, 0] ** 2 - 2 * (x[:, 1] - 0.2 * x[:, 0] ** 2) ** 2


score = se.score_from_log_prob(log_density)
torch.manual_seed(0)
for step in 0.2, 0.1, 0.01:
    # The ends of separate chains are independent, as the test requires.
    x = torch.randn(3000, 2)
    for _ in range(round(8 / step)):
        x = x + step * score(x) + (2 * step) ** 0.5 * torch.randn_like(x)
    result = se.ksd_test(x, score)
    print(f"step {step:<5} KSD {se.ksd(x, score, result.kernel):.4f}  p-value {result.pvalue:.3f}")
