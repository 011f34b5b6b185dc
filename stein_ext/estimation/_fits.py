"""What every way of fitting shares: the folds, and how a fit is judged on rows that it has not seen."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.copies import row_keys
from stein_ext.gof._resampling.autocorrelation import time_of_mean

FOLDS = 5
_NORMAL_QUANTILE = 1.959964
_TIMED_COLUMNS = 16


class Rows(NamedTuple):
    """Contiguous folds keep a chain's neighbours together, and copies go with their first."""

    first_copies: Tensor
    folds: Tensor
    distinct: Tensor
    lengths: list[int]
    time: float  # the largest autocorrelation time of some columns of x

    @classmethod
    def of(cls, x: Tensor, lengths: list[int]) -> "Rows":
        _, first, inverse = np.unique(row_keys(x.cpu().numpy()), return_index=True, return_inverse=True)
        distinct, copies = np.sort(first), first[inverse]
        folds = np.searchsorted(distinct, copies) * FOLDS // len(distinct)
        columns = x[:, :: -(-x.shape[1] // _TIMED_COLUMNS)].T.cpu().double().numpy()
        time = max(time_of_mean(column, lengths) for column in columns)
        return cls._make([*(torch.from_numpy(each).to(x.device) for each in (copies, folds, distinct)), lengths, time])


class Fit(NamedTuple):
    name: str
    mean: Tensor  # (k,), from all the rows
    held_out: Tensor  # (n, k): the values less their control variate, as fitted without each row's fold

    def loss(self) -> Tensor:
        return (self.held_out - self.mean).square().mean(0).nan_to_num_(torch.inf, torch.inf)

    def errors(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The held-out mean's standard error, with its distance from the whole fit: as measured, and made cautious."""
        from scipy.special import stdtrit  # slow to import

        centre = self.held_out.mean(0)
        n, gaps = len(self.held_out), (centre - self.mean).tolist()
        series = torch.zeros_like(self.held_out).index_add_(0, rows.first_copies, self.held_out - centre)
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
        return measured, cautious


def _freedom(series: np.ndarray, time: float) -> float:
    """How many stretches the variance really rests on. What a good fit leaves is often all in a few far rows."""
    squares = np.square(
        np.add.reduceat(series / (np.abs(series).max() or 1), np.arange(0, len(series), round(2 * time)))
    )
    return max(1.0, squares.sum() ** 2 / np.square(squares).sum()) if squares.any() else np.inf
