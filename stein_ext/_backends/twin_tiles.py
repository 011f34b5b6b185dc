"""The torch backend's tiles: each pair's sums from matrix products, or from differences where those would cancel."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem, Sample
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut
from stein_ext._util.spacing import robust_centre
from stein_ext._util.waits import settle
from stein_ext._util.windows import Window, pairs_in, tiles_in

Index = tuple[Tensor, ...]  # of pairs: their item, row and column


class Unit(NamedTuple):
    """Points at unit bandwidth around the centre: as given, whitened, times the precision, and their scores."""

    given: Tensor
    w: Tensor
    p: Tensor
    s: Tensor

    @classmethod
    def of(cls, problem: Problem, sample: Sample, part: slice, centre: Tensor) -> "Unit":
        given, length = sample.x[:, part].double(), problem.length
        w = p = centred = (given - centre) / length
        if metric := problem.metric:
            w, p = metric.apply(metric.whitener, centred), metric.apply(metric.precision, centred)
        return cls(given, w, p, sample.score[:, part] * length)


class PairSums(NamedTuple):
    """With m = precision (x - y): r, |m|², sᵀt, sᵀm and tᵀm."""

    r: Tensor
    metric: Tensor
    scores: Tensor
    row_drift: Tensor
    column_drift: Tensor


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _distances(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    norms = dot(a, a)[:, :, None] + dot(b, b)[:, None]
    return torch.baddbmm(norms, a, b.mT, alpha=-2).clamp_(min=0), norms


class Tile:
    """With `for_vectors`, it is ready to sum multiples of m, which cancel sooner than the pairs' sums do."""

    def __init__(self, problem: Problem, x: Unit, y: Unit, for_vectors: bool) -> None:
        self.problem, self.x, self.y = problem, x, y
        self.r, norms = _distances(x.w, y.w)
        self.metric, image_norms = _distances(x.p, y.p) if problem.metric else (self.r, norms)
        # Products lose digits in proportion to the norms, so close pairs far out subtract the inputs as given.
        is_double = problem.rows.x.dtype == torch.float64
        reach = (1e2 if is_double else 1e6) / (1 - min(problem.beta, 0))
        self._close = torch.empty(0, 3, dtype=torch.long)
        if for_vectors or not norms.max() <= reach:
            trusted = norms <= reach * (1 + self.r)
            if for_vectors:
                trusted &= image_norms <= (1e4 if is_double else 1e10) * self.metric
            self._close = trusted.logical_not_().nonzero()
        for pairs, delta, m in self._differences():
            self.metric[pairs], self.r[pairs] = dot(m, m), dot(delta, m).clamp_(min=0)

    def _differences(self) -> Iterator[tuple[Index, Tensor, Tensor]]:
        metric = self.problem.metric
        for part in cut(len(self._close), max(1, max(self.r.numel(), 2**18) // self.x.s.shape[-1])):
            item, i, j = pairs = self._close[part.start : part.stop].unbind(1)
            delta = (self.x.given[item, i] - self.y.given[item, j]) / self.problem.length[item, 0]
            yield pairs, delta, metric.apply(metric.precision, delta) if metric else delta

    def sums(self) -> PairSums:
        x, y = self.x, self.y
        row_drift = torch.baddbmm(dot(x.s, x.p)[:, :, None], x.s, y.p.mT, alpha=-1)
        column_drift = torch.baddbmm(-dot(y.s, y.p)[:, None], x.p, y.s.mT)
        for (item, i, j), _, m in self._differences():
            row_drift[item, i, j], column_drift[item, i, j] = dot(x.s[item, i], m), dot(y.s[item, j], m)
        return PairSums(self.r, self.metric, x.s @ y.s.mT, row_drift, column_drift)

    def times_m(self, *coefficients: Tensor) -> Tensor:
        """Σⱼ cᵢⱼ mᵢⱼ for each c, along a new first dimension."""
        stacked = torch.stack(coefficients, -1)
        sums = stacked.new_zeros(*stacked.shape[:2], len(coefficients), self.x.p.shape[2])
        for pairs, _, m in self._differences():
            sums.index_put_(pairs[:2], stacked[pairs][..., None] * m[:, None], accumulate=True)
            stacked[pairs] = 0
        for c, total in zip(stacked.unbind(3), sums.unbind(2), strict=True):
            total += torch.baddbmm(c.sum(2, keepdim=True) * self.x.p, c, self.y.p, alpha=-1)
        return sums.movedim(2, 0)


def tiles(
    problem: Problem, progress: Progress, window: Window | None = None, *, for_vectors: bool = False
) -> Iterator[tuple[slice, slice, slice, Tile]]:
    """Each tile with its items, rows and columns; with a window, those that meet it."""
    batch, n, m = problem.batch, problem.rows.n, problem.columns.n
    side = 2048 if problem.rows.x.is_cuda else 256
    first_row, m = (window.first_row, min(m, window.columns)) if window else (0, m)
    settle()
    progress.total += batch * pairs_in(range(first_row, n), range(m), window)
    for items in cut(batch, max(1, side * side // (min(n, side) * min(m, side)))):
        part = problem.items(items.start, len(items))
        centre = robust_centre(part.rows.x)[:, None].double()
        for i, blocks in tiles_in(n, m, side, window):
            x = Unit.of(part, part.rows, i, centre)
            for j in blocks:
                y = Unit.of(part, part.columns, j, centre)
                yield slice(items.start, items.stop), i, j, Tile(part, x, y, for_vectors)
                progress.advance(len(items) * pairs_in(range(n)[i], range(m)[j], window))
