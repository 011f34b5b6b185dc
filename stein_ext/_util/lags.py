"""How a series goes with itself, some rows later."""

import numpy as np
from scipy import fft


def lagged_products(series: np.ndarray, lags: int | None = None) -> np.ndarray:
    """For (..., k, n), the sums over the k series and over t of series[t] · series[t + lag], for the first lags."""
    lags = series.shape[-1] if lags is None else lags
    size = fft.next_fast_len(series.shape[-1] + lags, real=True)
    spectrum = fft.rfft(series, size)
    return fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(-2), size)[..., :lags]
