"""The torch backend's tile: each pair's sums from matrix products, or from differences where those would cancel."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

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


class Unit:
    """Points at unit bandwidth around the centre: as given, whitened, times the precision, and their scores."""

    def __init__(self, problem: Problem, sample: Sample, centre: Tensor, is_column: bool) -> None:
        self.given, self.s, self._is_column = sample.x.double(), sample.score * problem.length, is_column
        self.w = self.p = centred = (self.given - centre) / problem.length
        if metric := problem.metric:
            self.w, self.p = metric.apply(metric.whitener, centred), metric.apply(metric.precision, centred)
        self.norms = dot(self.w, self.w)
        self.image_norms = dot(self.p, self.p) if metric else self.norms
        self.largest = self.norms.maximum(self.image_norms).max().item()
        self._features: dict[Any, Tensor] = {}

    @cached_property
    def largest_score(self) -> float:
        return self.s.abs().max().item()

    def features(self, product: Any, dtype: torch.dtype, trace: Tensor | int = 0) -> Tensor:
        """A row's and a column's multiply to a pair's "r", "metric", "scores", or (a, b) for its cross term."""
        if (product, dtype) not in self._features:
            self._features[product, dtype] = self._made(product, trace).to(dtype)
        return self._features[product, dtype]

    def _made(self, product: Any, trace: Tensor | int) -> Tensor:
        if product == "scores":
            return self.s
        if product in ("r", "metric"):
            vectors, own = (self.w, self.norms) if product == "r" else (self.p, self.image_norms)
            parts = [vectors if self._is_column else -2 * vectors]
        else:
            s = self.s if product[not self._is_column] else 0 * self.s
            parts, own = ([-self.p, -s], dot(s, self.p)) if self._is_column else ([s, self.p], dot(s, self.p) + trace)
        # Each side's own term meets a column of ones.
        return torch.cat([*parts, *[own, torch.ones_like(own)][:: -1 if self._is_column else 1]], 2)


class Tile:
    """All the pairs of a small problem, at unit bandwidth, where m = precision (x - y).

    With `for_vectors`, it is ready to sum multiples of m, which cancel sooner than the pairs' sums do. Autograd does.
    """

    def __init__(self, problem: Problem, x: Unit, y: Unit, for_vectors: bool = False) -> None:
        self.problem, profile, (_, n, d), dtype = problem, problem.profile, problem.rows.x.shape, problem.rows.x.dtype
        self.x, self.y, for_vectors, largest = x, y, for_vectors or torch.is_grad_enabled(), max(x.largest, y.largest)
        is_narrow = (
            profile.holds_in_float32
            and dtype == torch.float32
            and not for_vectors
            and n * problem.columns.n > _FEWEST_FLOAT32_PAIRS
            and largest <= profile.trusted_norm(FLOAT32_PRODUCTS, d)
            and max(x.largest_score, y.largest_score) < 1e10
        )
        self._dtype = torch.float32 if is_narrow else torch.float64
        self.r = self._product("r").clamp_(min=0)
        self.metric = self._product("metric").clamp_(min=0) if problem.metric else self.r
        # Products lose digits in proportion to the norms, so close pairs far out subtract the inputs as given.
        reach, self._close = profile.trusted_norm(FLOAT64_PRODUCTS[dtype], d), torch.empty(0, 3, dtype=torch.long)
        if for_vectors or not (2 * x.largest <= reach and 2 * y.largest <= reach):
            trusted = x.norms + y.norms.mT <= reach * (1 + profile.sensitivity * self.r)
            if for_vectors:
                trusted &= x.image_norms + y.image_norms.mT <= _MOST_CANCELLATION[dtype] * self.metric
            self._close = trusted.logical_not_().nonzero()
        if torch.is_grad_enabled() and n > 1 and len(self._close) * d > _MOST_RECORDED_DIFFERENCES:
            raise Crowded
        for pairs, delta, m in self._differences():
            self.metric[pairs], self.r[pairs] = dot(m, m)[:, 0], dot(delta, m)[:, 0].clamp(min=0)

    def _product(self, product: Any, trace: Tensor | int = 0) -> Tensor:
        return self.x.features(product, self._dtype, trace).bmm(self.y.features(product, self._dtype).mT)

    def _differences(self) -> Iterator[tuple[tuple[Tensor, ...], Tensor, Tensor]]:
        """Some close pairs' item, row and column, their x - y and their m."""
        step = max(1, max(self.r.numel(), 2**18) // self.x.s.shape[-1])
        for close in self._close.split(step) if len(self._close) else ():
            item, i, j = pairs = close.unbind(1)
            delta = (self.x.given[item, i] - self.y.given[item, j]) / self.problem.length[item, 0]
            yield pairs, delta, self.problem.times_precision(delta)

    def scores(self) -> Tensor:
        return self._product("scores")

    def cross(self, a: bool = True, b: bool = True) -> Tensor:
        """b sᵀm - a tᵀm + ab tr(precision)."""
        cross = self._product((a, b), trace := self.problem.trace * (a and b))
        for (item, i, j), _, m in self._differences():
            cross[item, i, j] = dot(b * self.x.s[item, i] - a * self.y.s[item, j], m)[:, 0] + trace
        return cross

    def values(self) -> Tensor:
        if self.problem.is_base:
            return self.problem.profile.value(self.r)
        phi, factors = self.problem.profile.factored(self.r)
        return stein_value(phi, self.scores(), self.cross(), self.metric, factors)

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
