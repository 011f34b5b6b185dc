"""Sizes from the normal model whose scores are nearest to the sample's.

With the scores as -Λ(x - μ) + r, Stein's identity says that the model's mean is μ + Σ E[r], and likewise for its
variances. So the error of each size is a moment of r under the model, which the sample can only extrapolate.
"""

import torch
from torch import Tensor

from stein_ext._util.spacing import evenly_spaced
from stein_ext.diagnostics._sizes import residuals as _residuals
from stein_ext.diagnostics._sizes.measures import NORMAL_QUANTILE, Measure, Sizes
from stein_ext.draws import Draws

_ROWS_PER_COLUMN, _MOST_COUPLED_COLUMNS, _MOST_VALUES = 2, 2000, 2**22
_MOST_UNCOUPLED_RESIDUAL = 0.25  # summed over the columns, since many weak couplings can make a strong one
_SMALL_RESIDUAL, _DOUBTED_SHARE = 0.03, 0.5  # the second of a correction, which is taken for error
_ROUGHEST, _FAR = 0.3, 3.0  # in standard deviations: an error that still gives a bound, and a gross shift
_BOUND_SHARE = 1 / 3  # of a gross shift


def by_regression(run: Draws, worth: float) -> Sizes:
    d = run.rows.shape[1]
    spread, centre = torch.std_mean(run.rows.double(), 0, correction=0)
    some = evenly_spaced(len(run.rows), max(_MOST_VALUES // d, 4 * d))
    z, scores, n = (run.rows[some] - centre) / spread, run.scores[some] * spread, len(some)
    if not z.isfinite().all() or n < 8:
        return Sizes.unknown(d)
    z, middle, pull = z - z.mean(0), z.mean(0), scores.mean(0)
    scores, worth = scores - pull, min(worth, n)
    if d > min(n / _ROWS_PER_COLUMN, _MOST_COUPLED_COLUMNS):
        return _uncoupled(z, scores, pull, middle)

    root, is_flat = torch.linalg.cholesky_ex(z.T @ z / n)
    slopes = -torch.linalg.solve_triangular(root, z.T @ scores / n, upper=False) @ root
    precision = (slopes + slopes.T) / 2
    factor, is_improper = torch.linalg.cholesky_ex(precision)
    if is_flat or is_improper:
        return Sizes.unknown(d)
    inverse = torch.cholesky_inverse(factor)
    covariance = root @ (axes := inverse @ root.T)
    sd, step = covariance.diagonal().sqrt(), inverse @ (pull @ root)
    axes = axes / sd  # how the model's white coordinates follow each parameter, for one of its sds
    residuals = torch.addmm(z, scores, covariance).div_(sd)
    shift, squares = -(middle + root @ step) / sd, residuals.square().mean(0) * (n / (n - d - 1))

    noise, log_scale, far = NORMAL_QUANTILE * (squares / worth).sqrt(), -sd.log(), Measure.unknown(d)
    errors = noise * (1 + step.square().sum()).sqrt(), noise * axes.norm(dim=0) / 2
    is_exact = squares.max() * inverse.trace() ** 2 < 1e-6
    white = z if is_exact else torch.linalg.solve_triangular(root, z.T, upper=False).T
    if not is_exact and (squares.max() < _SMALL_RESIDUAL or not _residuals.are_noise(white, residuals)):
        drift, stretch, growth, noise_share = _residuals.where_the_model_lies(white, residuals, step, inverse, axes)
        share = _residuals.unmatched_share(z, residuals, covariance / sd, sd, worth)
        # The next order, which is left out, is about the square of this one, and grows with the distance.
        far, squares = _far(shift, stretch, squares, pull), (share + step.square().sum() / 16) * squares + growth
        bend, narrowing = (squares * squares.max()).sqrt(), (1 - stretch).clamp(min=0).log() / 2
        shift, log_scale = (shift - drift) * narrowing.exp(), log_scale + narrowing
        doubts = drift.abs() * narrowing.abs().add(bend.sqrt()).clamp(max=1), _DOUBTED_SHARE * narrowing.abs()
        errors = (
            noise_share * errors[0] + doubts[0] + bend / 2 + shift.abs() * (doubts[1] + bend),
            noise_share * errors[1] + doubts[1] + bend,
        )
    scales, shifts = Measure.of(log_scale, errors[1]), Measure.of(shift, errors[0], may_be_rough=True)
    rough = Measure.beyond(shift, 1.5 * errors[0]).where(errors[0] < _ROUGHEST, far)
    return Sizes(shifts.or_else(rough), scales, None if scales.value.isnan().any() else covariance)


def _far(shift: Tensor, stretch: Tensor, squares: Tensor, pull: Tensor) -> Measure:
    """A lower bound for the grossest shift. The curvature is taken to change exponentially, as a log scale's does."""
    change = (-stretch).clamp(min=-0.99)
    value = shift * (change.log1p() * (1 + change).sqrt() / change).nan_to_num(1)
    is_far = (value.abs() > _FAR + squares) & (value.abs() == value.abs().max()) & (shift * pull < 0)
    return Measure.at_least(_BOUND_SHARE * value * is_far)


def _uncoupled(z: Tensor, scores: Tensor, pull: Tensor, middle: Tensor) -> Sizes:
    """Where the rows are too few for a matrix, each score must follow its own column alone."""
    variances = -z.square().sum(0) / (z * scores).sum(0)
    squares = (scores + z / variances).square().mean(0) * variances
    if not ((variances > 0).all() and squares.sum() < _MOST_UNCOUPLED_RESIDUAL):
        return Sizes.unknown(len(pull))
    shift, log_scale = -(middle + variances * pull) / variances.sqrt(), -variances.log() / 2
    error = squares.sqrt() * (1 + shift.norm() + log_scale.expm1().norm())
    return Sizes(Measure.of(shift, error, may_be_rough=True), Measure.of(log_scale, error))
