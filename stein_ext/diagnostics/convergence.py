"""Split R-hat and the bulk effective sample size, on ranks, after Vehtari et al. (2021)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.lags import lagged_products
from stein_ext._util.ranges import slices

_VALUES_AT_ONCE = 2**20
_FEWEST_DRAWS = 4


def _normal_scores(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Each (chains, n) array's ranks through the normal quantiles. Ties share their mean rank."""
    flat = values.reshape(len(values), -1)
    order = flat.argsort(1)
    ordered, places = np.take_along_axis(flat, order, 1), np.arange(flat.shape[1])
    twice, ties = np.broadcast_to(2 * places, flat.shape), ordered[:, 1:] == ordered[:, :-1]
    if ties.any():
        first = np.maximum.accumulate(np.where(np.pad(ties, ((0, 0), (1, 0))), 0, places), 1)
        last = np.minimum.accumulate(np.where(np.pad(ties, ((0, 0), (0, 1))), places[-1], places)[:, ::-1], 1)
        twice = first + last[:, ::-1]
    scores = np.empty(flat.shape)
    np.put_along_axis(scores, order, table[twice], 1)
    return scores.reshape(values.shape)


def _variances(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within the chains, and pooled."""
    within, n = z.var(2, ddof=1).mean(1), z.shape[2]
    return within, within * (n - 1) / n + z.mean(2).var(1, ddof=1)


def _effective_size(z: np.ndarray, within: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    d, chains, n = z.shape
    covariances = lagged_products(z - z.mean(2, keepdims=True))[:, : n - n % 2] / (chains * n)
    correlations = 1 - (within[:, None] - covariances) / pooled[:, None]
    correlations[:, 0] = 1
    pairs = correlations.reshape(d, -1, 2).sum(2)[:, : max(0, (n - 3) // 2) + 1]
    stops = pairs <= 0
    stops[:, -1] = True
    end, rows = stops.argmax(1), np.arange(d)
    body = np.where(np.arange(pairs.shape[1]) < end[:, None], np.minimum.accumulate(pairs, 1), 0).sum(1)
    last = correlations[rows, 2 * end]
    time = 2 * body - 1 + np.where((last > 0) | (pairs[rows, end] >= 0), last, 0)
    return chains * n / np.maximum(time, 1 / math.log10(chains * n))


def rhat_and_ess(chains: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """For each column of the (n, d) chains, or NaN where undefined.

    Chains of unequal length are cut to the shortest, less any under half of the longest. The ESS is then scaled up.
    """
    longest, d = max(map(len, chains)), chains[0].shape[1]
    total, chains = sum(map(len, chains)), [chain for chain in chains if 2 * len(chain) >= longest]
    n, (rhat, ess) = min(map(len, chains)), np.full((2, d), np.nan)
    if n < _FEWEST_DRAWS:
        return rhat, ess
    half, count = n // 2, 2 * len(chains) * (n // 2)
    table = torch.special.ndtri(
        (torch.arange(2 * count - 1, dtype=torch.float64) / 2 + 5 / 8) / (count + 1 / 4)
    ).numpy()
    for columns in slices(d, max(1, _VALUES_AT_ONCE // count)):
        whole = [chain.numpy()[-n:, columns].T for chain in chains]
        values = np.stack([part for chain in whole for part in (chain[:, :half], chain[:, -half:])], 1).astype(float)
        bulk = _normal_scores(values, table)
        tails = _normal_scores(np.abs(values - np.median(values.reshape(len(values), -1), 1)[:, None, None]), table)
        with np.errstate(divide="ignore", invalid="ignore"):
            (within, pooled), (tail_within, tail_pooled) = _variances(bulk), _variances(tails)
            rhat[columns] = np.sqrt(np.fmax(pooled / within, tail_pooled / tail_within))
            ess[columns] = _effective_size(bulk, within, pooled)
    return rhat, ess * (total / (n * len(chains)))
