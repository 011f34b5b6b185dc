"""How strongly consecutive rows depend on each other, and what the Markov bootstrap does about it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from stein_ext._util.lags import lagged_products
from stein_ext._util.warn import warn
from stein_ext.dependence.copies import LONGEST_INNOCENT_STAY

_FEWEST_EFFECTIVE_POINTS = 25
_NEAR_TIMES = 2  # an AR(1) chain has then lost all but 2% of its correlation
_LEAST_SWING = 0.2  # a correlation this far below zero shows an oscillation


class AutocorrelationWarning(UserWarning):
    """The rows depend on each other more than the test allows for."""


def _as_rows(series: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """A row for each chain, filled up with zeros."""
    rows = np.zeros((len(lengths), max(lengths)))
    rows[np.arange(rows.shape[1]) < np.array(lengths)[:, None]] = series
    return rows


def _correlations(series: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """At an even number of lags, from 0. The chains share one mean, so chains that disagree stay correlated."""
    n, rows = max(lengths), _as_rows(series - series.mean(), lengths)
    covariance = lagged_products(rows)[: n - n % 2]
    return covariance / covariance[0] if covariance[0] > 1e-20 else np.zeros(2)


def _initial_monotone_sum(correlations: np.ndarray) -> float:
    """Geyer's."""
    return max(1.0, float(2 * np.minimum.accumulate(correlations.reshape(-1, 2).sum(1)).clip(min=0).sum() - 1))


def time_of_mean(series: np.ndarray, lengths: Sequence[int]) -> float:
    """How many rows are worth one independent draw for the mean of a series, which has chains end to end."""
    size = np.abs(series - series.mean()).max()
    return _initial_monotone_sum(_correlations(series / size, lengths)) if size > 0 and max(lengths) > 1 else 1.0


def integrated_time(series: Tensor, lengths: Sequence[int] | None = None) -> float:
    """The largest integrated autocorrelation time of a series, of its absolute deviations, and of its amplitude.

    The series is `(chains, n)`, or has chains of `lengths` end to end. The deviations show chains that alternate
    about their mean. The amplitude counts only if the series oscillates, which hides its memory from the other two.
    """
    values, lengths = series.cpu().double().numpy().ravel(), lengths or [series.shape[1]] * len(series)
    values = values - values.mean()
    if max(lengths) < 2 or not values.any():
        return 1.0
    values /= np.abs(values).max()
    correlations = _correlations(values, lengths)
    time = max(_initial_monotone_sum(correlations), _initial_monotone_sum(_correlations(np.abs(values), lengths)))
    first_swing = correlations[2 : math.ceil(4 * time) + 1]
    if first_swing.min(initial=0) < -max(_LEAST_SWING, 3 * math.sqrt(time / len(values))):
        speed = np.gradient(values)
        energy = np.square(values) / values.var() + np.square(speed) / max(speed.var(), 1e-300)
        # The square of an amplitude forgets twice as fast as the amplitude does.
        time = max(time, 2 * _initial_monotone_sum(_correlations(np.sqrt(energy), lengths)))
    return time


def _frozen_chains(series: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """Which chains stand still for over half of their draws at a stretch, unless the column is constant."""
    starts, is_frozen = np.cumsum([0, *lengths]), np.zeros(len(lengths), bool)
    edges = np.union1d(np.flatnonzero(series[1:] != series[:-1]) + 1, starts)
    chains, stays = np.searchsorted(starts, edges[:-1], "right") - 1, np.diff(edges)
    is_frozen[chains[stays > np.maximum(np.array(lengths)[chains] / 2, LONGEST_INNOCENT_STAY)]] = np.ptp(series) > 0
    return is_frozen


class MarkovPlan(NamedTuple):
    time: float  # the largest integrated autocorrelation time
    flip_probability: float
    near: int  # pairs up to this many rows apart keep their sign in every draw
    doubts: tuple[str, ...]  # why the chains cannot be judged

    @classmethod
    def of(
        cls, columns: Iterable[Tensor], lengths: Sequence[int], flip_probability: float | None, may_stay: bool = False
    ) -> "MarkovPlan":
        """Each column is one coordinate of the chains, end to end. A discrete one `may_stay` as it is for long."""
        points, time, frozen = sum(lengths), 1.0, np.zeros(len(lengths), bool)
        for column in columns:
            series = column.cpu()
            is_frozen = _frozen_chains(series.numpy(), lengths) & (not may_stay)
            frozen |= is_frozen
            # A frozen chain is evidence. Counted as memory, it would hide itself.
            moving = ~is_frozen | is_frozen.all()
            kept = np.compress(moving, lengths).tolist()
            time = max(time, integrated_time(series[np.repeat(moving, lengths)], kept))
        usable = max(1.0, min(time, points / _FEWEST_EFFECTIVE_POINTS))
        doubts: tuple[str, ...] = ()
        if frozen.any():
            names = ", ".join(f"chain {index}" for index in np.flatnonzero(frozen)[:10])
            warn(
                f"{names} (counting from 0) stood still for most of the run, in one parameter or more. A longer run "
                "will not mend that: look at the start and the step size, or ask `check`.",
                AutocorrelationWarning,
            )
        elif time > points / _FEWEST_EFFECTIVE_POINTS:
            doubts = (
                f"the chains are too short for their autocorrelation: {points:,} rows at an autocorrelation time of "
                f"{time:.3g} are worth fewer than {_FEWEST_EFFECTIVE_POINTS} independent points. Drop any warm-up, and "
                "run them for longer.",
            )
            warn(doubts[0], AutocorrelationWarning)
        if flip_probability is None:
            flip_probability = 1 / (2 * points ** (1 / 3) * usable ** (2 / 3))
        return cls(time, flip_probability, math.ceil(_NEAR_TIMES * usable), doubts if time > 1 else ())
