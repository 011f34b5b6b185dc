"""Where a sample stops sharply, as if at a bound that its scores do not show. Stein's identity fails there."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.distributions import constraints

from stein_ext._util.spacing import lower_median
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.intake.bounded import bounded_support
from stein_ext.models.rbm import GaussBernRBM
from stein_ext.models.scores import is_distribution
from stein_ext.models.supports import is_whole_space, support_of
from stein_ext.models.unconstraining import mapped

_FEWEST_ROWS, _STRETCHES, _OUTER_SHARES = 20, 64, (0.2, 0.4, 0.65)
_SURE, _SUSPECT = 0.001, 0.1  # p-values: for all the ends together, and then for each other end
_UNSURE_ROWS = 150  # about so few may hardly show an edge that matters, so a suspicion earns a retest
_ADVICE = "pass unconstrained draws and scores, such as `unconstrain` makes, or the model as a Distribution."


class Doubt(NamedTuple):
    """A reason for which a right sample would be rejected, and how to make a sample that is free of it."""

    reason: str
    remedy: Callable[[Draws], Draws] | None
    is_sure: bool = True


def is_unbounded(draws: Draws) -> bool:
    """As its model states."""
    support = support_of(draws.model) if is_distribution(draws.model) else None
    return bool(draws._space) or type(draws.model) is GaussBernRBM or (support is not None and is_whole_space(support))


def edges_of(draws: Draws) -> Doubt | None:
    x, (n, d) = draws.rows, draws.rows.shape
    if draws._is_unbounded or is_unbounded(draws) or n < _FEWEST_ROWS:
        return None
    if (support := bounded_support(draws.model)) is not None and not constraints.is_dependent(support):
        return Doubt(f"the support of {type(draws.model).__name__} has no map to the whole space: {_ADVICE}", None)
    if d > 1 and abs(x[0].sum() - 1) < 1e-4 and ((x.sum(1) - 1).abs() < 1e-4).all() and (x > 0).all():
        reason = f"the draws look constrained, since each adds up to 1: {_ADVICE}"
        return Doubt(
            reason,
            lambda each: _with_rows(each, *mapped(constraints.simplex, each.rows.double(), each.scores.double())),
        )
    # Copies of a row are a crowd too, so a suspicion is checked without them.
    level = min(0.5, max(_SURE, (_UNSURE_ROWS / n) ** 2)) / (2 * d)
    if _chances(draws).min() > level or (chances := _chances(Blocks.of(draws).draws)).min() > level:
        return None
    is_edge, extremes = (
        torch.from_numpy(chances <= max(level, _SUSPECT)).to(x.device),
        torch.stack(x.aminmax(dim=0)).double(),
    )
    low, high = extremes.where(is_edge, extremes.new_tensor([[-math.inf], [math.inf]]))
    k = int(chances.min(0).argmin())
    places = " and ".join(f"{end[k].item():.4g}" for end in (low, high) if end[k].isfinite())
    more = f", as {others:,} more do at theirs" if (others := int(is_edge.any(0).sum()) - 1) else ""
    reason = (
        f"the draws look constrained: {draws._labels[k]} stops at a sharp edge, at {places}{more}. If the model "
        f"goes on beyond that, the sample is wrong. If it is a bound, or where an angle wraps, {_ADVICE}"
    )

    def remedy(each: Draws) -> Draws:
        # Given the outermost rows, the others are a right sample of the model between them.
        inner = each._where(((each.rows > low) & (each.rows < high)).all(1))
        return _with_rows(inner, *_stretched(inner.rows.double(), inner.scores.double(), low, high))

    return Doubt(reason, remedy, bool(chances.min() < _SURE / (2 * d)))


def _stretched(x: Tensor, scores: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Onto the whole line, by a map that leaves the bulk of the sample as it is, and so any fault there."""
    if len(x) < 2:
        return x, scores
    reach = (x - lower_median(x, 0)).abs_().mean(0).clamp(min=1e-150) / 2
    a, b = ((distance / reach).expm1().reciprocal() for distance in (x - low, high - x))
    slope, bend = 1 + a + b, (b * (1 + b) - a * (1 + a)) / reach
    return x + reach * (b.log1p() - a.log1p()), (scores - bend / slope) / slope


def _with_rows(draws: Draws, z: Tensor, scores: Tensor) -> Draws:
    if len(z) < _FEWEST_ROWS / 2:
        raise ValueError("too few rows lie within the edges")
    draws = draws._columns(list(range(z.shape[1])))._with(lengths=tuple(filter(None, draws.lengths)), divergences=None)
    return draws._with(rows=z.to(draws.rows.dtype), _scores=scores.to(draws.rows.dtype))


def _chances(draws: Draws) -> np.ndarray:
    """(2, d): how likely each column's lower and upper end is to be so crowded, if the density goes on beyond it.

    Beyond the outermost rows it falls as fast as their scores say, and at least as a normal tail does. Each
    stretch of rows gives only its outermost, since a chain's visit to a tail is a crowd in itself.
    """
    (n, d), count = draws.rows.shape, min(len(draws.rows), _STRETCHES)
    if n < _FEWEST_ROWS:
        return np.ones((2, d))
    size = n // count if n > 4 * count else 1
    x, scores = (values[: n - n % size].unflatten(0, (-1, size)) for values in (draws.rows, draws.scores))
    (lowest, below), (highest, above) = x.min(1), x.max(1)
    inward = [sign * scores.gather(1, places[:, None])[:, 0] for sign, places in ((1, below), (-1, above))]
    depths, slopes = (torch.stack(each).double().cpu().numpy() for each in ([lowest, -highest], inward))
    spread, order = x[:, :: -(-size // 8)].flatten(0, 1).double().cpu().numpy().std(0), depths.argsort(1)
    depths, slopes = (np.take_along_axis(each, order, 1) for each in (depths, slopes))
    chances = np.ones((2, d))
    for k in (round(share * count) for share in _OUTER_SHARES):
        span, own = depths[:, k - 1] - depths[:, 0], slopes[:, :k]
        depth = max(0.0, -float(ndtri(1 - (1 - k / len(x)) ** (1 / size))))  # of the innermost, in a normal sample
        with np.errstate(all="ignore"):
            normal = (depth + 0.4 + span / (2 * spread)) / spread
            slope = np.maximum(own.mean(1) + 2 * own.std(1) / math.sqrt(k), normal)
            chances = np.fmin(chances, np.where(spread > 0, (-np.expm1(-slope * span)) ** (k - 1), 1))
    return chances
