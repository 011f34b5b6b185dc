"""Stein's equations for each parameter: series s f(z) + f′(z), whose means are zero under the model."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.ranges import slices
from stein_ext._util.run import BackendName
from stein_ext._util.spacing import evenly_spaced
from stein_ext.draws import Draws
from stein_ext.kernels import IMQ, Whitened

KINDS = ("location", "scale", "skew", "tails")
_SOFT_LIMIT = 3.0  # of the scale's f, which is otherwise z
_VALUES_AT_ONCE = 2**19
_ROWS_PER_COLUMN = 20  # that a half of the sample needs, to give the other its correlations


class Standard(NamedTuple):
    """The sample in robust standard deviations."""

    z: Tensor  # (n, d), float64
    scores: Tensor
    spread: Tensor  # (d,), in the units of x; 1 for a constant column

    @classmethod
    def of(cls, run: Draws, backend: BackendName) -> "Standard":
        rows = run.rows[evenly_spaced(len(run.rows), 2000)]
        spread = torch.ones(run.rows.shape[1], dtype=torch.float64)
        if (run.rows != run.rows[0]).any():
            spread = _covariance(run.rows, "diagonal", backend).sqrt()
        centre = torch.from_numpy(np.median(rows.numpy(), 0)).double()
        return cls((run.rows - centre).div_(spread), run.scores * spread, spread)


def _covariance(x: Tensor, kind: str, backend: BackendName) -> Tensor:
    kernel: Any = Whitened(IMQ(1.0), covariance=kind).resolved(x, backend=backend)
    return kernel.covariance


def soft(z: Tensor) -> Tensor:
    """z near the centre, but bounded, so that heavy tails leave the equations a variance."""
    return (z / _SOFT_LIMIT).tanh_().mul_(_SOFT_LIMIT)


def marginal_scores(standard: Standard, backend: BackendName) -> Tensor | None:
    """Σs / diag Σ, whose equations judge a parameter's marginal, as those of s judge it given the others.

    Each half takes Σ from the other: its own would bias the sums by d / √n. None where there are no correlations.
    """
    (n, d), half = standard.z.shape, len(standard.z) // 2
    halves = standard.z[half:], standard.z[:half]
    if d == 1 or half < _ROWS_PER_COLUMN * d or any((rows == rows[0]).all() for rows in halves):
        return None
    slopes = [(matrix := _covariance(rows, "sample", backend)) / matrix.diagonal() for rows in halves]
    if all((matrix.abs().sum(0) < 1 + 2 * d / math.sqrt(half)).all() for matrix in slopes):
        return None
    return torch.cat(
        [scores @ matrix for scores, matrix in zip(standard.scores.split([half, n - half]), slopes, strict=True)]
    )


def block_sums(values: Tensor, size: int) -> Tensor:
    """Over each `size` consecutive entries of the first dimension. The last block may be short."""
    whole = len(values) // size * size
    sums = values[:whole].unflatten(0, (-1, size)).sum(1)
    return sums if whole == len(values) else torch.cat([sums, values[whole:].sum(0, keepdim=True)])


def _less_its_regression(series: Tensor, on: Tensor) -> Tensor:
    """So that a wrong location does not show as skew, nor a wrong scale as tails. Each half uses the other's slope."""
    halves = list(zip(series.tensor_split(2), on.tensor_split(2), strict=True))
    slopes = [
        ((y * (centred := x - x.mean(0))).sum(0) / centred.square().sum(0)).nan_to_num_(0, 0, 0) for y, x in halves
    ]
    for (y, x), slope in zip(halves, slopes[::-1], strict=True):
        y.addcmul_(x, slope.clamp_(-1, 1), value=-1)
    return series


def _in_the_other_halfs_units(z: Tensor) -> tuple[Tensor, Tensor]:
    """The rows, and the spreads that divided them. A centre of their own would bias every equation of scale."""
    halves = z.tensor_split(2)
    centres = [soft(rows).mean(0) for rows in halves]
    spreads = [
        soft(rows - centre).square_().mean(0).sqrt_().clamp_(min=0.1)
        for rows, centre in zip(halves, centres, strict=True)
    ]
    centre, spread = (
        torch.cat([each.expand_as(rows) for each, rows in zip(values[::-1], halves, strict=True)])
        for values in (centres, spreads)
    )
    return (z - centre).div_(spread), spread


class Equations(NamedTuple):
    """Arrays end in (kinds, d)."""

    sums: Tensor  # over short stretches of rows
    by_chain: Tensor
    slopes: Tensor  # (d,): the mean of f′, for the scale
    information: Tensor  # (d,): how fast the location's equation falls as the parameter rises

    @classmethod
    def of(cls, z: Tensor, scores: Tensor, given_others: bool, run: Draws, stretch: int) -> "Equations":
        (n, d), parts = z.shape, []
        chain_of_row = torch.repeat_interleave(torch.tensor(run.lengths))
        for columns in slices(d, max(1, _VALUES_AT_ONCE // n)):
            (u, spread), s = _in_the_other_halfs_units(z[:, columns]), scores[:, columns].contiguous()
            f, bump = soft(u), u.square().mul_(-0.5).clamp_(min=-300).exp_()
            slope = (f / _SOFT_LIMIT).square_().neg_().add_(1)
            scale, skew = torch.addcmul(slope, s * spread, f), (s * spread).sub_(u).mul_(bump)
            tails = torch.addcmul(bump, u, skew)
            series = torch.stack([s, scale, _less_its_regression(skew, s), _less_its_regression(tails, scale)], 1)
            by_chain = series.new_zeros(len(run.lengths), *series.shape[1:]).index_add_(0, chain_of_row, series)
            information = (
                s.var(0)
                if given_others
                else -((s - s.mean(0)) * f).mean(0) / ((z[:, columns] - z[:, columns].mean(0)) * f).mean(0)
            )
            parts.append((block_sums(series, stretch), by_chain, slope.mean(0), information))
        return cls(*(torch.cat(pieces, -1) for pieces in zip(*parts, strict=True)))
