"""Whether dependence among the rows would mislead a test. docs/tests.md has the measured rates.

u is an inner product of features of its two points. So if rows l apart have features with the correlation ρ(l), the
U-statistic moves by √(2k) Σ ρ(l) of its standard deviations, where k is the features' effective number. A warning
needs a move that is both large and beyond chance. The features here are the points, the scores and the points' sizes.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.copies import row_keys
from stein_ext._util.lags import lagged_products
from stein_ext._util.spacing import evenly_spaced
from stein_ext._util.warn import warn
from stein_ext.gof._resampling.autocorrelation import AutocorrelationWarning

_LEAST_MOVE = 0.2  # which turns a level of 5% into about 7%
_SURE = 4.0  # standard errors
_FEWEST_ROWS, _USUAL_ROWS, _MOST_VALUES, _MOST_COLUMNS = 12, 2048, 2**18, 256
_SCALE_ROWS, _GRAM_ROWS = 101, 128


class _Lags(NamedTuple):
    """For each kind of feature. Lags wrap around, and begin at 1."""

    correlations: np.ndarray  # (kinds, lags), less their mean for independent rows
    features: np.ndarray  # (kinds, 1): their effective number
    one_pair: np.ndarray  # (kinds, 1): the most that a single pair can add to a correlation
    neighbours: np.ndarray  # (kinds, columns): each column's own, at lag 1
    rows: int

    @classmethod
    def of(cls, x: Tensor, scores: Tensor, rows: int) -> "_Lags":
        """From the first and the last rows, which differ most in a sample that is sorted or drifts."""
        n, step = len(x), -(-x.shape[1] // _MOST_COLUMNS)
        parts = [slice(n)] if n <= rows else [slice(rows // 2), slice(n - rows // 2, n)]
        values = np.stack([np.concatenate([v[part, ::step].cpu().numpy().T for part in parts], 1) for v in (x, scores)])
        m = values.shape[2]
        quartiles = np.sort(values[..., :: m // _SCALE_ROWS | 1])
        low, middle, high = (quartiles[..., [quartiles.shape[2] * k // 4]] for k in (1, 2, 3))
        features = np.empty((3, *values.shape[1:]), np.float32)
        with np.errstate(over="ignore"):  # bounded, so that a few outliers prove nothing
            np.clip((values - middle) / np.maximum(high - low, np.finfo(values.dtype).tiny), -1.5, 1.5, features[:2])
        np.abs(features[0], features[2])
        features -= features.mean(2, keepdims=True)

        squares = np.square(features)
        total = squares.sum((1, 2))[:, None] + 1e-20
        products = lagged_products(features, wrap_around=True)[:, 1 : (m + 1) // 2]
        # In torch: NumPy's BLAS threads would go on spinning, and take cores from the test that follows.
        some = torch.from_numpy(features[..., np.random.default_rng(0).permutation(m)[:_GRAM_ROWS]]).double()
        gram, k = (some.mT @ some).numpy() * (m / total[..., None]) + 1 / (m - 1), some.shape[2]
        variance = (np.square(gram).sum((1, 2)) - np.square(gram.diagonal(0, 1, 2)).sum(1))[:, None] / (k * (k - 1))
        count = 1 / np.maximum(variance, (1 - features.shape[1] / m) / features.shape[1]).clip(1e-9, 1)
        neighbours = np.einsum("kdm,kdm->kd", features[..., 1:], features[..., :-1]) / (squares.sum(2) + 1e-20)
        correlations = np.where(total > 1e-10, products / total + 1 / (m - 1), 0)
        return cls(correlations, count, squares.sum(1).max(1)[:, None] / total, neighbours, m)

    @property
    def error(self) -> np.ndarray:
        """Of one correlation."""
        return (self.rows * self.features) ** -0.5

    @property
    def spike_bar(self) -> np.ndarray:
        """What the largest of all the correlations stays below."""
        return (math.sqrt(2 * math.log(self.rows)) + 1.5) * self.error + self.one_pair

    def move(self) -> tuple[float, int]:
        """The largest move that is beyond chance, in standard deviations, and the lag with the most correlation."""
        rho, widths = self.correlations, 2 ** np.arange(max(1, int(math.log2(self.rows / 8))))
        sums, error = rho.cumsum(1)[:, widths - 1], self.error * np.sqrt(widths)
        # 1 + 2 Σ ρ is a ratio of variances, whose cube root is close to normal. Over few lags, so is the sum itself.
        root = 1.5 * (np.cbrt(1 + 2 * sums) - 1)
        sure_sums = np.where((root > _SURE * error) | (sums < -_SURE * error - self.one_pair), sums, 0)
        sure_lags = np.where(np.abs(rho) > self.spike_bar, rho, 0)
        columns = self.neighbours.shape[1]
        bar = (math.sqrt(2 * math.log(columns)) + _SURE) / math.sqrt(self.rows)
        alone = np.where(self.neighbours > bar, self.neighbours / (1.01 - self.neighbours), 0) / columns
        moves = np.abs(np.concatenate([sure_sums, sure_lags, alone], 1)) * np.sqrt(2 * self.features)
        sure = np.abs(sure_lags).max(0)
        return float(moves.max()), 1 + int((sure >= 0.8 * sure.max()).argmax())


def _rows_inspected(x: Tensor) -> int:
    return max(_USUAL_ROWS, 2 ** int(math.log2(max(1, min(len(x) / 4, _MOST_VALUES / x.shape[1])))))


def _repeats_per_row(x: Tensor, skip_stays: bool) -> float:
    """The pairs of equal rows over n, less those that the values' rounding explains."""
    rows = x[: max(_USUAL_ROWS, 4 * _MOST_VALUES // x.shape[1])].cpu().numpy()
    keys = row_keys(rows)
    if skip_stays:
        moved = np.append(True, keys[1:] != keys[:-1])
        rows, keys = rows[moved], keys[moved]
    if np.diff(np.sort(keys)).all():
        return 0.0
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    if len(first) == 1:  # which each test refuses or rejects in its own words
        return 0.0
    chance = len(rows) * (len(rows) - 1) / 2
    for column in np.sort(rows[first][:, evenly_spaced(x.shape[1], _MOST_COLUMNS)].T):
        gaps = np.diff(column)
        step = np.maximum(gaps[gaps > 0].min(), np.spacing(np.abs(column))) if gaps.any() else 0
        near = np.searchsorted(column, column + 1.5 * step, "right") - np.arange(1, len(column) + 1)
        chance *= near.sum() / math.comb(len(column), 2)
    excess = (counts * (counts - 1)).sum() / 2 - 3 * chance
    return max(0.0, excess * len(x) / len(rows) ** 2 if not skip_stays else excess / len(rows))


def _warn_of_repeats(x: Tensor, count: float, skip_stays: bool = False) -> None:
    if math.sqrt(2 * count) * _repeats_per_row(x, skip_stays) > _LEAST_MOVE:
        warn(
            "rows of x are repeated, as after resampling. The test counts each copy as a new draw, and would reject "
            "a correct sample too often. Move the copies apart with MCMC steps, or test the draws from before the "
            "resampling.",
            AutocorrelationWarning,
        )


def warn_if_dependent(x: Tensor, scores: Tensor, *, band: int | None = None, may_repeat: bool = False) -> None:
    """For a test of independent rows. One that takes only the pairs within a `band` of lags is moved further."""
    if len(x) < _FEWEST_ROWS:
        return
    lags = _Lags.of(x, scores, _rows_inspected(x))
    move, lag = lags.move()
    move *= math.sqrt(x.shape[1] / lags.neighbours.shape[1] * max(1, len(x) / (2 * band) if band else 1))
    if move > _LEAST_MOVE:
        which = "consecutive rows of x" if lag == 1 else f"rows of x that are {lag} apart"
        warn(
            f"{which} are correlated, but this test takes them to be independent. That moves its statistic by "
            f"about {move:.2g} standard deviations or more, so the verdict is unreliable. For MCMC output, use "
            'bootstrap="markov", or --bootstrap markov. '
            "If the rows were only sorted, shuffle them.",
            AutocorrelationWarning,
        )
    elif not may_repeat:
        _warn_of_repeats(x, float(lags.features[1, 0]))


def warn_if_misarranged(x: Tensor, scores: Tensor, lengths: list[int], *, may_repeat: bool = False) -> None:
    """For a test of chains, in which a row must depend most on its neighbours."""
    if len(x) < _FEWEST_ROWS:
        return
    lags = _Lags.of(x, scores, max(_rows_inspected(x), 8 * lengths[0] if len(lengths) > 4 else 0))
    nearest = np.abs(lags.correlations[:, 0]).max()
    excess = lags.correlations - nearest
    is_sure = excess > np.maximum(math.sqrt(2) * lags.spike_bar, _LEAST_MOVE / np.sqrt(2 * lags.features))
    if not is_sure.any():
        return None if may_repeat else _warn_of_repeats(x, float(lags.features[1, 0]), skip_stays=True)
    strength = np.where(is_sure, excess, 0).max(0)
    lag = 1 + int((strength >= 0.8 * strength.max()).argmax())
    if len(lengths) > 1 and lag % lengths[0] == 0:
        cause = (
            f"the {len(lengths):,} chains of x are correlated with each other, so its axes may be swapped. It must be "
            "(chains, draws, parameters), whereas emcee gives (draws, walkers, parameters): swap the first two."
        )
    else:
        cause = (
            f"rows of x that are {lag} apart are more correlated than neighbours, as if {lag} chains were "
            f"interleaved. If so, pass x.reshape(-1, {lag}, d).swapaxes(0, 1), and the scores likewise."
        )
    warn(f"{cause} As it stands, the test would reject a correct sampler too often.", AutocorrelationWarning)
