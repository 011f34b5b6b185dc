"""How a series goes with itself, some rows later."""

import numpy as np


def lagged_products(series: np.ndarray, *, wrap_around: bool = False) -> np.ndarray:
    """For (..., k, n), the (..., n) sums over the k series and over t of series[t] · series[t + lag]."""
    n = series.shape[-1]
    size = n if wrap_around else 2 ** (2 * n - 1).bit_length()
    spectrum = np.fft.rfft(series, size)
    return np.fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(-2), size)[..., :n]
