"""Where a sample stops sharply, as if at a bound that its scores do not show. Stein's identity fails there."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.distributions import constraints

from stein_ext._util.spacing import lower_median
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.intake.bounded import has_no_map
from stein_ext.models.rbm import GaussBernRBM
from stein_ext.models.scores import is_distribution
from stein_ext.models.supports import is_whole_space, support_of
from stein_ext.models.unconstraining import mapped

_FEWEST_ROWS, _STRETCHES, _LANES, _OUTERMOST = 20, 64, 16, 4
_OUTER_SHARES = np.array([0.2, 0.4, 0.65])  # of the stretches
_SURE, _SUSPECT = 0.001, 0.1  # p-values: for all the ends together, and then for each other end
_LEAST_CROSSING = 0.02
_UNSURE = 15  # over n, the p-value that earns a retest: among few rows, an edge that matters may hardly show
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


class Edges(NamedTuple):
    change: Callable[[Draws], Draws]  # of the columns, after which each edge lies along one
    chances: np.ndarray  # (2, d): that each of those columns' lower and upper end is no edge
    level: float

    @classmethod
    def of(cls, draws: Draws) -> "Edges | None":
        x, (n, d) = draws.rows, draws.rows.shape
        if draws._is_unbounded or is_unbounded(draws) or n < _FEWEST_ROWS:
            return None
        level = min(0.5, max(_SURE, _UNSURE / n)) / (2 * d)
        if d > 1 and abs(x[0].sum() - 1) < 1e-4 and ((x.sum(1) - 1).abs() < 1e-4).all() and (x > 0).all():
            return cls(_off_the_simplex, np.ones((2, d - 1)), level)
        for change in [_as_gaps] * _are_ordered(x) + [_unchanged]:
            # Copies of a row are a crowd too, so a suspicion is checked without them. The scores can only clear it.
            if _chances((changed := change(draws)).rows, None).min() <= level:
                distinct = Blocks.of(changed).draws
                if (chances := _chances(distinct.rows, distinct.scores)).min() <= level:
                    return cls(change, chances, level)
        return None

    @property
    def is_sure(self) -> bool:
        return self.change is _off_the_simplex or bool(self.chances.min() < _SURE / self.chances.size)

    def found(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.chances <= max(self.level, _SUSPECT)).to(device)


def edges_of(draws: Draws) -> Doubt | None:
    if has_no_map(draws.model):
        return Doubt(f"the support of {type(draws.model).__name__} has no map to the whole space: {_ADVICE}", None)
    if (edges := Edges.of(draws)) is None:
        return None
    if edges.change is _off_the_simplex:
        return Doubt(f"the draws look constrained, since each adds up to 1: {_ADVICE}", edges.change)
    changed, is_edge, change = edges.change(draws), edges.found(draws.rows.device), edges.change
    extremes, k = torch.stack(changed.rows.aminmax(dim=0)).double(), int(edges.chances.min(0).argmin())
    low, high = extremes.where(is_edge, extremes.new_tensor([[-math.inf], [math.inf]]))
    places = " and ".join(f"{end[k].item():.4g}" for end in (low, high) if end[k].isfinite())
    more = f", as {others:,} more do at theirs" if (others := int(is_edge.any(0).sum()) - 1) else ""
    reason = (
        f"the draws look constrained: {changed._labels[k]} stops at a sharp edge, at {places}{more}. If the model "
        f"goes on beyond that, the sample is wrong. If it is a bound, or where an angle wraps, {_ADVICE}"
    )

    def remedy(given: Draws) -> Draws:
        # Given the outermost rows, the others are a right sample of the model between them.
        each = change(given)
        inner = each._where(((each.rows > low) & (each.rows < high)).all(1))
        return _with_rows(inner, *stretched(inner.rows.double(), inner.scores.double(), low, high))

    return Doubt(reason, remedy, edges.is_sure)


def _are_ordered(x: Tensor) -> bool:
    """By a constraint, and not just by their units: so the order fails between the columns of unrelated rows."""
    if x.shape[1] < 2 or not ((x[:_FEWEST_ROWS].diff() > 0).all() and (x.diff() > 0).all()):
        return False
    return bool((x[:, :-1].roll(len(x) // 2, 0) > x[:, 1:]).double().mean(0).max() > _LEAST_CROSSING)


def _unchanged(draws: Draws) -> Draws:
    return draws


def _off_the_simplex(draws: Draws) -> Draws:
    return _with_rows(draws, *mapped(constraints.simplex, draws.rows.double(), draws.scores.double()))


def _as_gaps(draws: Draws) -> Draws:
    """Ordered columns, as the differences between them and the last one's negative."""
    x, scores, names = draws.rows, draws.scores.cumsum(1).neg_(), draws._labels
    gaps = torch.cat([x.diff(), -x[:, -1:]], 1)
    names = (*(f"{b} - {a}" for a, b in pairwise(names)), f"-{names[-1]}")
    return draws._with(rows=gaps, _scores=scores, names=names, model=None)


def stretched(x: Tensor, scores: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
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


def _chances(x: Tensor, scores: Tensor | None) -> np.ndarray:
    """(2, d): how likely each column's lower and upper end is to be so crowded, if the density goes on beyond it.

    Beyond the outermost rows it falls as fast as their scores say, and at least as a normal tail does. Each
    stretch of rows gives only its outermost, since a chain's visit to a tail is a crowd in itself.
    """
    (n, d), count = x.shape, min(len(x), _STRETCHES)
    if n < _FEWEST_ROWS:
        return np.ones((2, d))
    size = n // count if n > 4 * count else 1
    size -= size % _LANES if size > 4 * _LANES else 0
    x, slopes = x[: n - n % size].unflatten(0, (-1, size)), None
    spread = x[:, :: -(-size // 4)].flatten(0, 1).double().std(0).cpu().numpy()
    if scores is None:
        folded = x if size % _LANES else x.unflatten(1, (-1, _LANES))  # which makes long vectors of few columns
        lowest, highest = (pick(pick(folded, 1).view(len(x), -1, d), 1) for pick in (torch.amin, torch.amax))
    else:
        (lowest, below), (highest, above), scores = x.min(1), x.max(1), scores[: n - n % size].reshape(x.shape)
        inward = [sign * scores.gather(1, places[:, None])[:, 0] for sign, places in ((1, below), (-1, above))]
        slopes = torch.stack(inward).double().cpu().numpy()
    depths = torch.stack([lowest, -highest]).double().cpu().numpy()
    slopes = None if slopes is None else np.take_along_axis(slopes, depths.argsort(1), 1)
    depths.sort(1)
    ks = (count * _OUTER_SHARES).round().astype(int)
    spans = depths[:, ks - 1] - depths[:, :1]
    innermost = (-ndtri(1 - (1 - ks / len(x)) ** (1 / size))).clip(min=0)[:, None]  # its depth in a normal sample
    with np.errstate(all="ignore"):
        rates = (innermost + 0.4 + spans / (2 * spread)) / spread
        if slopes is not None:
            own = [slopes[:, :k].mean(1) + 2 * slopes[:, :k].std(1) / math.sqrt(k) for k in ks]
            # Those rows may span a whole light mode, where the scores cancel, so the very outermost count too.
            rates = np.maximum(rates, np.stack(own, 1)).clip(min=slopes[:, :_OUTERMOST].mean(1, keepdims=True))
        return np.where(spread > 0, (-np.expm1(-rates * spans)) ** (ks[:, None] - 1), 1).min(1)
