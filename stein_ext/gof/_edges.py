"""Where a sample stops sharply, as if at a bound that its scores do not show. Stein's identity fails there."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.distributions import constraints

from stein_ext.draws import Draws
from stein_ext.draws.form import Form
from stein_ext.intake.bounded import bounded_support
from stein_ext.models.rbm import GaussBernRBM
from stein_ext.models.scores import is_distribution
from stein_ext.models.supports import is_whole_space, support_of
from stein_ext.models.unconstraining import mapped

_FEWEST_ROWS, _STRETCHES, _OUTER_SHARE = 20, 64, 2 / 3
_SURE, _SUSPECT = 0.003, 0.05  # p-values: for all the ends together, and then for each other end


class Doubt(NamedTuple):
    """A reason for which a right sample would be rejected, and how to make a sample that is free of it."""

    reason: str
    remedy: Callable[[Draws], Draws] | None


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
        return Doubt(reason, lambda each: _unconstrained(each, constraints.simplex))
    chances = _chances(draws)
    if chances.min() > _SURE / (2 * d):
        return None
    is_edge, extremes = torch.from_numpy(chances < _SUSPECT).to(x.device), torch.stack(x.aminmax(dim=0)).double()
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
        return _unconstrained(inner, constraints.interval(low, high))

    return Doubt(reason, remedy)


_ADVICE = "pass unconstrained draws and scores, such as `unconstrain` makes, or the model as a Distribution."


def _unconstrained(draws: Draws, support: constraints.Constraint) -> Draws:
    z, scores = (each.to(draws.rows.dtype) for each in mapped(support, draws.rows.double(), draws.scores.double()))
    names, lengths = draws._labels[: z.shape[1]], tuple(filter(None, draws.lengths))
    return draws._with(
        rows=z, _scores=scores, names=names, lengths=lengths, divergences=None, model=None, log_prob=None, _form=Form()
    )


def _chances(draws: Draws) -> np.ndarray:
    """(2, d): how likely each column's lower and upper end is to be so crowded, if the density goes on beyond it.

    Beyond the outermost rows it falls as fast as their scores say, and at least by e in a standard deviation. Each
    stretch of rows gives only its outermost, since a chain's visit to a tail is a crowd in itself.
    """
    n, count = len(draws.rows), min(len(draws.rows), _STRETCHES)
    x, scores = (values[: n - n % count].unflatten(0, (count, -1)) for values in (draws.rows, draws.scores))
    spread = x[:, :: -(-x.shape[1] // 8)].flatten(0, 1).double().std(0).cpu().numpy()
    chances, k = [], round(_OUTER_SHARE * count / (1 if n >= 2 * count else 2))
    for sign, (values, places) in (1, x.min(1)), (-1, x.max(1)):
        inward = sign * scores.gather(1, places[:, None])[:, 0].double().cpu().numpy()
        depths = sign * values.double().cpu().numpy()
        outer = depths.argsort(0)[:k]
        depths, inward = (np.take_along_axis(each, outer, 0) for each in (depths, inward))
        with np.errstate(all="ignore"):
            slope = np.maximum(inward.mean(0) + 2 * inward.std(0) / math.sqrt(k), 1 / spread)
            chances.append(np.where(spread > 0, (-np.expm1(slope * (depths[0] - depths[-1]))) ** (k - 1), 1))
    return np.nan_to_num(np.stack(chances), nan=1)
