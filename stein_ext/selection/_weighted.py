"""Choosing at most m rows and their weights together. Both methods hold m columns of u."""

import numpy as np
import torch

from stein_ext._util.greedy import Columns
from stein_ext._util.progress import Progress

_RESOLUTION = 1e-10  # of a row's own u: with less left unexplained, it adds only rounding errors
_STEPS_PER_ROW = 10


def signed(u: Columns, m: int, progress: Progress) -> tuple[list[int], np.ndarray]:
    """The best weights on a set are in proportion to U⁻¹1. A pivoted Cholesky factorisation grows 1ᵀU⁻¹1 greedily."""
    factor, chosen, gains = u.diagonal.new_empty(m, len(u.diagonal)), [], []
    unexplained, ones = u.diagonal.clone(), torch.ones_like(u.diagonal)
    progress.total += m
    for step in range(m):
        gain = torch.where(unexplained > _RESOLUTION * u.diagonal, ones.square() / unexplained, 0)
        if gain[row := u.least(-gain)] <= 0:
            break
        factor[step] = column = (u.column(row) - factor[:step, row] @ factor[:step]) / unexplained[row].sqrt()
        chosen.append(row)
        gains.append(float(ones[row] / column[row]))
        ones.sub_(column, alpha=gains[-1])
        unexplained.addcmul_(column, column, value=-1)
        progress.advance(1)
    weights = np.linalg.solve(np.triu(factor[: len(chosen), chosen].cpu().numpy()), gains)
    return chosen, weights / weights.sum()


def simplex(u: Columns, m: int, progress: Progress) -> tuple[list[int], np.ndarray]:
    """Adds the row that would gain the most by itself, and weighs the set afresh, which may drop others."""
    chosen, weights = [u.least(u.diagonal)], np.ones(1)
    columns = u.diagonal.new_empty(m + 1, len(u.diagonal))
    columns[0] = u.column(chosen[0])
    progress.total += m - 1
    for _ in range(_STEPS_PER_ROW * m):
        pull = torch.as_tensor(weights, device=columns.device) @ columns[: len(chosen)]
        value = float(pull[chosen].cpu().numpy() @ weights)
        distance = (u.diagonal - 2 * pull + value).maximum(_RESOLUTION * u.diagonal)
        gain = (value - pull).clamp_(min=0).square_().div_(distance)
        gain[chosen] = 0
        if not gain[row := u.least(-gain)] > _RESOLUTION * value or row in chosen:
            break
        columns[len(chosen)], rows = u.column(row), [*chosen, row]
        new = _least_on_the_simplex(columns[: len(rows), rows].cpu().numpy(), np.append(weights / value, 0))
        kept = np.flatnonzero(new).tolist()
        if len(kept) > m or not new[-1]:
            break
        if len(kept) < len(rows):
            columns[: len(kept)] = columns[kept]
        progress.advance(max(0, len(kept) - len(chosen)))
        chosen, weights = [rows[k] for k in kept], new[kept] / new.sum()
    return chosen, weights


def _least_on_the_simplex(gram: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Up to its scale, that is the least vᵀUv / 2 - Σv over v ≥ 0. This is Lawson and Hanson's inner loop."""
    scale = np.diagonal(gram) ** -0.5
    gram = gram * scale * scale[:, None] + 1e-13 * np.eye(len(gram))
    v, free = start / scale, np.ones(len(gram), bool)
    while True:
        target = np.zeros(len(v))
        target[free] = np.linalg.solve(gram[np.ix_(free, free)], scale[free])
        if not len(blocked := np.flatnonzero(free & (target <= 0))):
            return target * scale
        steps = v[blocked] / np.maximum(v[blocked] - target[blocked], 1e-300)
        v += steps.min() * (target - v)
        free[blocked[steps.argmin()]] = False
