"""The evenly spaced rows from which a sample's centre, median distance and covariance are estimated."""

import numpy as np
import torch
from torch import Tensor

MEDIAN_POINTS = 1000
_CENTRE_POINTS = 32
_LEAST_STEPS = 16  # between two of the median's rows
_ROWS_PER_COLUMN = 20


def evenly_spaced(n: int, count: int) -> np.ndarray:
    return np.linspace(0, n - 1, min(n, count)).astype(np.int64)


def evenly_spaced_rows(x: Tensor, count: int) -> Tensor:
    """The same rows of (batch, n, d), for 1 < count <= n. Copying the indices to a GPU would wait for it."""
    n = x.shape[1]
    indices = torch.arange(count, dtype=torch.float64, device=x.device).mul_((n - 1) / (count - 1)).long()
    indices[-1:].fill_(n - 1)
    return x.index_select(1, indices)


def reference_rows(n: int, d: int) -> np.ndarray:
    """Enough for a covariance. The median takes the same rows from these as from all n, so ranks share only these."""
    steps = max(_LEAST_STEPS, -(-_ROWS_PER_COLUMN * d // MEDIAN_POINTS))
    count = (MEDIAN_POINTS - 1) * steps + 1
    if n <= count:
        return np.arange(n)
    return np.interp(np.arange(count) / steps, np.arange(MEDIAN_POINTS), evenly_spaced(n, MEDIAN_POINTS)).astype(
        np.int64
    )


def robust_centre(x: Tensor) -> Tensor:
    """(batch, d): the median of a few evenly spaced rows, which a burn-in does not move."""
    return lower_median(x[:, :: max(1, x.shape[1] // _CENTRE_POINTS)], 1)


def lower_median(values: Tensor, dim: int) -> Tensor:
    """As `median`, which a GPU refuses under deterministic algorithms."""
    return values.sort(dim).values.select(dim, (values.shape[dim] - 1) // 2)
