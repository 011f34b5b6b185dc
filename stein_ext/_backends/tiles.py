"""The torch backend's tile: each pair's sums from matrix products, or from differences where those would cancel."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem, Sample
from stein_ext._backends.profiles import FLOAT32_PRODUCTS, FLOAT64_PRODUCTS, stein_value

_FEWEST_FLOAT32_PAIRS = 1024  # among fewer, one cancelling value can be the whole sum
_MOST_CANCELLATION = {torch.float32: 1e10, torch.float64: 1e4}  # squared: how many times |m| the points' images may be
_MOST_RECORDED_DIFFERENCES = 2**22


class Crowded(Exception):
    """Autograd would hold too many differences: take fewer rows."""


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


class Unit(NamedTuple):
    """Points at unit bandwidth around the centre: as given, whitened, times the precision, and their scores."""

    given: Tensor
    w: Tensor
    p: Tensor
    s: Tensor

    @classmethod
    def of(cls, problem: Problem, sample: Sample, centre: Tensor) -> "Unit":
        given, length = sample.x.double(), problem.length
        w = p = centred = (given - centre) / length
        if metric := problem.metric:
            w, p = metric.apply(metric.whitener, centred), metric.apply(metric.precision, centred)
        return cls(given, w, p, sample.score * length)


class Tile:
    """All the pairs of a small problem, at unit bandwidth, where m = precision (x - y).

    With `for_vectors`, it is ready to sum multiples of m, which cancel sooner than the pairs' sums do. Autograd does.
    """

    def __init__(self, problem: Problem, centre: Tensor, for_vectors: bool = False) -> None:
        self.problem, profile, (_, n, d), dtype = problem, problem.profile, problem.rows.x.shape, problem.rows.x.dtype
        x, y = self.x, self.y = Unit.of(problem, problem.rows, centre), Unit.of(problem, problem.columns, centre)
        norms = dot(x.w, x.w), dot(y.w, y.w)
        image_norms = (dot(x.p, x.p), dot(y.p, y.p)) if problem.metric else norms
        for_vectors, largest = for_vectors or torch.is_grad_enabled(), torch.cat([*norms, *image_norms], 1).max().item()
        is_narrow = (
            profile.holds_in_float32
            and dtype == torch.float32
            and not for_vectors
            and n * problem.columns.n > _FEWEST_FLOAT32_PAIRS
            and largest <= profile.trusted_norm(FLOAT32_PRODUCTS, d)
            and torch.cat([x.s, y.s], 1).abs().max().item() < 1e10
        )
        self._dtype = torch.float32 if is_narrow else torch.float64
        self.r = self._products(-2 * x.w, y.w, *norms).clamp_(min=0)
        self.metric = self._products(-2 * x.p, y.p, *image_norms).clamp_(min=0) if problem.metric else self.r
        # Products lose digits in proportion to the norms, so close pairs far out subtract the inputs as given.
        reach, self._close = profile.trusted_norm(FLOAT64_PRODUCTS[dtype], d), torch.empty(0, 3, dtype=torch.long)
        if for_vectors or not 2 * largest <= reach:
            trusted = norms[0] + norms[1].mT <= reach * (1 + profile.sensitivity * self.r)
            if for_vectors:
                trusted &= image_norms[0] + image_norms[1].mT <= _MOST_CANCELLATION[dtype] * self.metric
            self._close = trusted.logical_not_().nonzero()
        if torch.is_grad_enabled() and n > 1 and len(self._close) * d > _MOST_RECORDED_DIFFERENCES:
            raise Crowded
        for pairs, delta, m in self._differences():
            self.metric[pairs], self.r[pairs] = dot(m, m)[:, 0], dot(delta, m)[:, 0].clamp(min=0)

    def _products(self, rows: Tensor, columns: Tensor, row_terms: Tensor, column_terms: Tensor) -> Tensor:
        """rowᵀcolumn plus a term of each, in one product."""
        rows = torch.cat([rows, row_terms, torch.ones_like(row_terms)], 2)
        columns = torch.cat([columns, torch.ones_like(column_terms), column_terms], 2)
        return rows.to(self._dtype) @ columns.to(self._dtype).mT

    def _differences(self) -> Iterator[tuple[tuple[Tensor, ...], Tensor, Tensor]]:
        """Some close pairs' item, row and column, their x - y and their m."""
        step = max(1, max(self.r.numel(), 2**18) // self.x.s.shape[-1])
        for close in self._close.split(step) if len(self._close) else ():
            item, i, j = pairs = close.unbind(1)
            delta = (self.x.given[item, i] - self.y.given[item, j]) / self.problem.length[item, 0]
            yield pairs, delta, self.problem.times_precision(delta)

    def scores(self) -> Tensor:
        return self.x.s.to(self._dtype) @ self.y.s.to(self._dtype).mT

    def cross(self, a: bool = True, b: bool = True) -> Tensor:
        """b sᵀm - a tᵀm + ab tr(precision)."""
        (_, _, p, s), (_, _, q, t), trace = self.x, self.y, self.problem.trace * (a and b)
        s, t = s if b else 0 * s, t if a else 0 * t
        cross = self._products(torch.cat([s, p], 2), -torch.cat([q, t], 2), dot(s, p) + trace, dot(t, q))
        for (item, i, j), _, m in self._differences():
            cross[item, i, j] = dot(s[item, i] - t[item, j], m)[:, 0] + trace
        return cross

    def values(self) -> Tensor:
        return stein_value(self.problem.profile.derivatives(self.r), self.scores(), self.cross(), self.metric)

    def terms(self) -> list[Tensor]:
        """The base kernel, and the four summands of u."""
        value, slope, curvature = self.problem.profile.derivatives(self.r)
        drifts = slope * self.cross(a=False), slope * self.cross(b=False)
        return [value, value * self.scores(), *drifts, slope * self.problem.trace + curvature * self.metric]

    def times_m(self, coefficients: Tensor) -> Tensor:
        """Σⱼ cᵢⱼ mᵢⱼ."""
        sums = torch.zeros_like(self.x.p)
        for pairs, _, m in self._differences():
            sums.index_put_(pairs[:2], coefficients[pairs][:, None] * m, accumulate=True)
        if len(self._close):
            coefficients = coefficients.index_put(self._close.unbind(1), coefficients.new_zeros(()))
        return sums + torch.baddbmm(coefficients.sum(2, keepdim=True) * self.x.p, coefficients, self.y.p, alpha=-1)
