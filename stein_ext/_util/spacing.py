"""The evenly spaced rows from which a sample's centre, median distance and covariance are estimated."""

import numpy as np
from torch import Tensor

MEDIAN_POINTS = 1000
_CENTRE_POINTS = 32
_LEAST_STEPS = 16  # between two of the median's rows
_ROWS_PER_COLUMN = 20


def evenly_spaced(n: int, count: int) -> np.ndarray:
    return np.linspace(0, n - 1, min(n, count)).astype(np.int64)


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
    rows = x[:, :: max(1, x.shape[1] // _CENTRE_POINTS)]
    return rows.sort(1).values[:, (rows.shape[1] - 1) // 2]  # a GPU has no deterministic median
