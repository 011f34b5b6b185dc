"""How strongly consecutive rows depend on each other, and what the Markov bootstrap does about it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from stein_ext._util.warn import warn

_FEWEST_EFFECTIVE_POINTS = 25
_NEAR_TIMES = 2  # an AR(1) chain has then lost all but 2% of its correlation
_VALUES_INSPECTED = 2**18


class AutocorrelationWarning(UserWarning):
    """The rows depend on each other more than the test allows for."""


def warn_if_autocorrelated(x: Tensor) -> None:
    rows = x[: max(1000, _VALUES_INSPECTED // x.shape[1])]
    (n, d), centred = rows.shape, rows - rows.mean(0)
    # Squashed, so that two adjacent outliers prove nothing.
    squashed = centred.div_(centred.abs().mean(0)).clamp_(-2, 2)
    squashed -= squashed.mean(0)
    lagged = ((squashed[1:] * squashed[:-1]).sum(0) / squashed.square().sum(0)).nan_to_num_()
    most, mean, noise = float(lagged.max()), float(lagged.mean()), 1 / math.sqrt(n)
    if most > max(0.25, (4.5 + math.sqrt(2 * math.log(d))) * noise) or mean > max(0.1, 5 * noise):
        warn(
            f"consecutive rows of x are correlated (up to {most:.2f}), but this test takes them to be independent "
            'and would reject a correct sampler too often. For MCMC output, use ksd_test with bootstrap="markov".',
            AutocorrelationWarning,
        )


def integrated_time(series: Tensor) -> float:
    """The larger integrated autocorrelation time of a `(chains, n)` series and of its absolute deviations.

    The latter shows chains that alternate about their mean. Each is Geyer's initial monotone sum. The
    chains share one mean, so chains that disagree give a long time.
    """
    values, n = series.cpu().double().numpy(), series.shape[1]
    values = values - values.mean()
    if n < 2 or not values.any():
        return 1.0
    values /= np.abs(values).max()
    longest = 1.0
    for centred in values, np.abs(values) - np.abs(values).mean():
        size = 2 ** math.ceil(math.log2(2 * n))
        covariance = np.fft.irfft(np.square(np.abs(np.fft.rfft(centred, size))).sum(0), size)[: n - n % 2]
        if covariance[0] > 1e-20:
            pairs = np.minimum.accumulate(covariance.reshape(-1, 2).sum(1)).clip(min=0)
            longest = max(longest, 2 * pairs.sum() / covariance[0] - 1)
    return float(longest)


class MarkovPlan(NamedTuple):
    time: float  # the largest integrated autocorrelation time
    flip_probability: float
    near: int  # pairs up to this many rows apart keep their sign in every draw

    @classmethod
    def of(cls, columns: Iterable[Tensor], points: int, flip_probability: float | None) -> "MarkovPlan":
        """Each column is one coordinate of the chains, `(chains, n)`; together the chains have `points` rows."""
        time = max(map(integrated_time, columns))
        usable = max(1.0, min(time, points / _FEWEST_EFFECTIVE_POINTS))
        if time > points / _FEWEST_EFFECTIVE_POINTS:
            warn(
                f"the chains are too short for their autocorrelation: {points:,} rows at an autocorrelation time of "
                f"{time:.3g} are worth fewer than {_FEWEST_EFFECTIVE_POINTS} independent points, so the p-value is "
                "unreliable. Drop any warm-up, and run them for longer.",
                AutocorrelationWarning,
            )
        if flip_probability is None:
            flip_probability = 1 / (2 * points ** (1 / 3) * usable ** (2 / 3))
        return cls(time, flip_probability, math.ceil(_NEAR_TIMES * usable))
