"""What the scores' residuals from a line say of the model's shape. Each column of them is in one parameter's sds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._util.spacing import evenly_spaced

_LEAST_UNMATCHED, _NEAR = 0.1, 2.0  # the second as a ratio of variances
_MOST_CURVED_COLUMNS, _ROWS_PER_TERM, _FEWEST_CURVE_ROWS = 25, 5, 1500
_NOISE_ROWS_PER_COLUMN, _NOISE_ROWS, _MOST_NOISE_ERRORS = 30, (400, 3000), 3.0


class Extrapolation(NamedTuple):
    """Of the residuals' quadratic part, from the sample to the model. Each is (d,)."""

    drift: Tensor  # what it adds to each mean
    stretch: Tensor  # and to each variance, as a share
    growth: Tensor  # of its own mean square
    noise_share: Tensor  # of the residuals' sd, that is left beyond it


def where_the_model_lies(
    white: Tensor, residuals: Tensor, mean: Tensor, covariance: Tensor, axes: Tensor
) -> Extrapolation:
    """`mean` and `covariance` are the model's, for the sample's `white` points."""
    (n, d), squares = white.shape, residuals.square().mean(0)
    terms, beyond = (d + 1) * (d + 2) // 2, covariance - torch.eye(d)
    widest = torch.linalg.eigvalsh(covariance)[-1] if beyond.norm() > _NEAR - 1 else 1.0
    if widest > _NEAR and d <= _MOST_CURVED_COLUMNS and n >= _ROWS_PER_TERM * terms:
        some = evenly_spaced(n, max(_FEWEST_CURVE_ROWS, _ROWS_PER_TERM * terms))
        curves, left = _curvatures(white[some], residuals[some])
        root = torch.linalg.cholesky_ex(covariance).L
        own, there = (each.flatten(1).square().sum(1) / 2 for each in (curves, root.T @ curves @ root))
        drift = (curves * (beyond + mean.outer(mean))).sum((1, 2)) / 2
        # What is left is of a higher order, and so grows at least as fast.
        growth = (there - own).clamp(min=0) + left * (there / own).nan_to_num(0, 0).clamp(min=1).sub(1)
        return Extrapolation(
            drift, (curves @ mean * axes.T).sum(1), growth, (left / squares).nan_to_num(0, 0).sqrt().clamp(max=1)
        )
    along = white @ mean
    drift = residuals.T @ (along.square() + (_product(white, beyond) * white).sum(1)) / (2 * n)
    stretch = (residuals * _product(white, axes)).T @ along / n
    return Extrapolation(drift, stretch, squares * max(0, widest - _NEAR), torch.ones_like(squares))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Of which a few digits will do."""
    return (a.float() @ b.float()).double()


def _curvatures(white: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's (d, d) second derivatives, by least squares; and the mean squares that they leave."""
    (n, d), (a, b) = white.shape, torch.triu_indices(*[white.shape[1]] * 2)
    design = torch.cat([white[:, a] * white[:, b], white, white.new_ones(n, 1)], 1)
    slopes = torch.linalg.solve(design.T @ design + 1e-9 * n * torch.eye(design.shape[1]), design.T @ residuals)
    halves = white.new_zeros(d, d, d)
    halves[:, a, b] = slopes[: len(a)].T
    return halves + halves.mT, (residuals - design @ slopes).square().sum(0) / (n - design.shape[1])


def unmatched_share(z: Tensor, residuals: Tensor, slopes: Tensor, sd: Tensor, worth: float) -> float:
    """How much of the model's skew and tails the sample lacks: all for a normal fit, and none for a right run.

    It is the regression of Stein's equations for those shapes on what the residuals alone would put into them.
    """
    n, own, lacking = len(z), [], []
    bump = z.square().mul_(-0.5).clamp_(min=-30).exp_()
    for shape, slope in (bump, -(z * bump).mean(0)), (z * bump, (bump - z * z * bump).mean(0)):
        line = (shape * z).mean(0)
        shape = shape - shape.mean(0) - line * z
        size = shape.square().mean(0).sqrt()[:, None]
        own.append(_product(shape.T, residuals) / n / size)
        lacking.append(own[-1] + ((slope - line)[:, None] * slopes - _product(shape.T, z) / n / sd) / size)
    model, sample = torch.stack(own), torch.stack(lacking)
    share = ((model * sample).sum().abs() + (model / sd).norm() / math.sqrt(worth)) / model.square().sum()
    return min(1.0, _LEAST_UNMATCHED + share.nan_to_num(1).item())


def are_noise(white: Tensor, residuals: Tensor) -> bool:
    """As a minibatch's are. Those of a model that is not normal are alike at like points."""
    n, d = white.shape
    count = max(_NOISE_ROWS[0], _NOISE_ROWS_PER_COLUMN * d)
    if count > min(n, _NOISE_ROWS[1]):
        return False
    some = evenly_spaced(n, count)
    points, values = white[some].clamp(-3, 3).float(), residuals[some]
    values = (values / values.abs().median(0).values.clamp(min=1e-150)).clamp_(-4, 4).float()
    values -= values.mean(0)
    # Most models bend within a column, which costs far less to see.
    bends = values * (points.square() - points.square().mean(0))
    if bends.sum(0).square().sum() > (1 + _MOST_NOISE_ERRORS**2) * bends.square().sum():
        return False
    products, likeness = (values @ values.T).fill_diagonal_(0), points @ points.T / math.sqrt(d)
    lengths = likeness.diagonal() / math.sqrt(d)
    even = likeness.square() - lengths - lengths[:, None] + 1
    terms = products.mul_(even).mul_(1 + likeness / 3)
    return bool(terms.sum() < _MOST_NOISE_ERRORS * math.sqrt(2) * terms.norm())
