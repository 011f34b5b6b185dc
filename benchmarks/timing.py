"""What the benchmarks share."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import stein_ext as se

KERNELS = {"rbf": se.RBF, "imq": se.IMQ, "matern": se.Matern52}


def best_times(*calls: Callable[[], object], repeats: int = 3) -> list[float]:
    """The best of interleaved repeats, so that noise falls on all the calls alike."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    best = [float("inf")] * len(calls)
    for _ in range(repeats):
        for i, call in enumerate(calls):
            wait()
            start = time.perf_counter()
            call()
            wait()
            best[i] = min(best[i], time.perf_counter() - start)
    return best


def sample(n: int, d: int, dtype: torch.dtype = torch.float32, device: str = "cpu") -> tuple[Tensor, Tensor, float]:
    """Normal points, the scores of a shifted model, and about their median distance."""
    x = torch.randn(n, d, dtype=dtype, device=device)
    return x, 0.2 - x, (2 * d) ** 0.5
