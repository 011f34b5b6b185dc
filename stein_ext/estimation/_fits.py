"""What every way of fitting shares: the folds, and how a fit is judged on rows that it has not seen."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.copies import row_keys
from stein_ext.draws import Draws
from stein_ext.gof._resampling.autocorrelation import time_of_mean
from stein_ext.regions import Modes

FOLDS = 5
_NORMAL_QUANTILE = 1.959964
_TIMED_COLUMNS = 16
_OUTERMOST = 6


class Rows(NamedTuple):
    """Contiguous folds keep a chain's neighbours together, and copies go with their first."""

    first_copies: Tensor
    folds: Tensor
    distinct: Tensor
    lengths: list[int]
    time: float  # the largest autocorrelation time of some columns of x
    weights: Tensor  # (n, 1), with a mean of 1
    outermost: Tensor  # a few distinct rows
    modes: Tensor  # (n, modes - 1): their indicators, less their shares

    @classmethod
    def of(cls, draws: Draws, modes: Modes | None) -> "Rows":
        x, lengths = draws.rows, list(draws.lengths)
        _, first, inverse = np.unique(row_keys(x.cpu().numpy()), return_index=True, return_inverse=True)
        arrays = first[inverse], np.searchsorted(np.sort(first), first[inverse]) * FOLDS // len(first), np.sort(first)
        columns = x[:, :: -(-x.shape[1] // _TIMED_COLUMNS)].T.cpu().double().numpy()
        time = max(time_of_mean(column, lengths) for column in columns)
        copies, folds, distinct = (torch.from_numpy(each).to(x.device) for each in arrays)
        weights = x.new_ones(len(x), 1, dtype=torch.float64) if draws.weights is None else draws.weights[:, None]
        weights, centred = weights / weights.mean(), (x if modes is None else modes.centred(x))[distinct].double()
        centred -= centred.mean(0)
        radii = (centred / centred.std(0)).nan_to_num_(0, 0, 0).abs_().amax(1)
        outermost = distinct[radii.topk(min(_OUTERMOST, len(distinct) // 10)).indices]
        indicators = weights[:, :0] if modes is None else modes.indicators()[:, 1:]
        return cls(copies, folds, distinct, lengths, time, weights, outermost, indicators)


class Fit(NamedTuple):
    name: str
    mean: Tensor  # (k,), from all the rows
    held_out: Tensor  # (n, k): the values less their control variate and mode's level, as fitted without their fold
    levels: Tensor  # (modes - 1, k). The scores cannot correct the modes' shares, so these keep their noise
    reach: Tensor  # (k,): the change without the outermost rows, which stands for the tails beyond the sample
    sway: Tensor  # (k,): the jackknife's error, over the folds. It shows a mean that rests on a few rows

    def loss(self, rows: Rows) -> Tensor:
        return ((self.held_out - self.mean).square() * rows.weights).mean(0).nan_to_num_(torch.inf, torch.inf)

    def where(self, is_kept: Tensor, other: "Fit") -> "Fit":
        return Fit("", *(mine.where(is_kept, theirs) for mine, theirs in zip(self[1:], other[1:], strict=True)))

    def errors(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The held-out mean's standard error, with its distance from the whole fit: as measured, and made cautious."""
        from scipy.special import stdtrit  # slow to import

        left = self.held_out + rows.modes @ self.levels
        centre = (left * rows.weights).mean(0)
        n, gaps = len(self.held_out), (centre - self.mean).tolist()
        series = torch.zeros_like(self.held_out).index_add_(0, rows.first_copies, (left - centre) * rows.weights)
        errors = []
        for column, gap in zip(series.T.cpu().numpy(), gaps, strict=True):
            if not np.isfinite(column).all():
                errors.append((np.inf, np.inf))
                continue
            time = time_of_mean(column, rows.lengths)
            freedom = _freedom(column, time)
            seen = np.sqrt(column.var(ddof=1) * time / n)
            widened = seen * stdtrit(freedom, 0.975) / _NORMAL_QUANTILE
            # About one independent draw's worth of the model lies beyond the sample, where the fit is at its worst.
            unseen = 2 * rows.time / n * np.abs(column).max() / np.sqrt(freedom)
            errors.append((math.hypot(seen, gap), math.hypot(widened, unseen, gap)))
        measured, cautious = centre.new_tensor(errors).T
        return measured, cautious.maximum(self.sway)


def sway_of(means: Tensor) -> Tensor:
    """From the (folds, ...) means without each fold."""
    return (means.var(0, correction=0) * (FOLDS - 1)).sqrt()


def _freedom(series: np.ndarray, time: float) -> float:
    """How many stretches the variance really rests on. What a good fit leaves is often all in a few far rows."""
    squares = np.square(
        np.add.reduceat(series / (np.abs(series).max() or 1), np.arange(0, len(series), round(2 * time)))
    )
    return max(1.0, squares.sum() ** 2 / np.square(squares).sum()) if squares.any() else np.inf
