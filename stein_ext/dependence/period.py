"""Rows that move with others a fixed way off, as in interleaved chains, or in chains from one seed."""

import math

import numpy as np

from stein_ext._util.lags import lagged_products
from stein_ext.dependence.features import Features

_FEWEST_ROWS, _MOST_ROWS, _USUAL_VALUES = 24, 2**20, 2**14
_FEW_ROWS = 2000  # beyond which no period's peaks can make up most of the noise
_MARGIN = 2.0  # standard errors, beyond the largest that chance gives among so many lags
_LEAST_MOVE = 0.1  # of a test's statistic, in its standard deviations


def period_of(features: Features, n: int) -> int | None:
    """The lag at which the rows' correlation has a sharp peak, once that of neighbours is taken out."""
    if n < _FEWEST_ROWS:
        return None
    n, count = min(n, _MOST_ROWS), max(1, _USUAL_VALUES // n)
    series = features.of(slice(n), slice(None, None, -(-features.columns // count)))[::2].cpu().numpy()
    series = series - series.mean(2, keepdims=True)
    earlier, later = series[..., :-1], series[..., 1:]
    slopes = np.einsum("kdn,kdn->kd", earlier, later) / (np.einsum("kdn,kdn->kd", earlier, earlier) + 1e-20)
    news = later - slopes[..., None] * earlier
    overlaps = np.sqrt(np.arange(n - 1, n - 1 - n * 4 // 5, -1, dtype=np.float32))
    bar = math.sqrt(2 * math.log(n)) + _MARGIN
    for kind, own in enumerate(news):
        scores = (values := lagged_products(own, len(overlaps))) / overlaps
        scores[:2] = 0
        highest = int(scores.argmax())
        if n > _FEW_ROWS and max(scores[highest], -scores.min()) < (bar - 1) * math.sqrt(np.square(scores).mean()):
            return None  # the sizes follow each other only where the points do, or mirror each other
        if scores[highest] <= -scores.min():
            continue
        # The first of several like peaks is the period, and the others are its multiples.
        lag = int((scores >= 0.8 * scores[highest]).argmax())
        others = np.square(scores).sum() - np.square(scores[::lag]).sum()
        error = math.sqrt(max(others, 0) / (len(scores) * (1 - 1 / lag))) * overlaps[lag]
        one_pair = np.square(own).sum(0).max()
        is_sure = values[lag] > bar * error + one_pair
        is_sharp = values[lag] > 2 * values[[lag - 1, min(lag + 1, len(values) - 1)]].max()
        matters = values[lag] * math.sqrt(2 * features.columns) > _LEAST_MOVE * values[0]
        if is_sure and is_sharp and matters and _stands_alone(series, kind, lag):
            return lag
    return None


def _stands_alone(series: np.ndarray, kind: int, lag: int) -> bool:
    """A chain that alternates or oscillates has much correlation on the way there."""

    def correlations(each: int) -> np.ndarray:
        return np.einsum("kdn,kdn->k", series[..., each:], series[..., : series.shape[2] - each]) / squares

    squares = np.einsum("kdn,kdn->k", series, series) + 1e-20
    between = np.stack([correlations(max(1, lag * part // 8)) for part in range(2, 7)])
    return bool(np.sqrt(np.square(between).mean(0)).max() < 0.4 * correlations(lag)[kind])
