"""The linear kernel, from its d (d + 1) features.

At unit bandwidth, with p = x - centre and a = sᵀp + d / 2, u = (c² + pᵀq) sᵀt + a(x) + a(y). So a sum over the columns
needs only their moments. The sums over a whole sample are plain torch, which vmap and torch.compile can follow.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem, Sample
from stein_ext._backends.profiles import Profile
from stein_ext._backends.sweeps import Place
from stein_ext._backends.tiles import dot
from stein_ext._backends.twin import Draws, Members, Twin
from stein_ext._util.packing import WORD_ROWS
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import slices
from stein_ext._util.windows import TRIANGLE, Window

_BLOCK_ROWS = 16  # at least; a block's pairs are summed directly
_CALL_WORK = 3e6  # the multiply-adds that take as long as Python does for one column's moments
Product = Callable[[Tensor, Tensor], Tensor]


class Side(NamedTuple):
    p: Tensor  # with c as a last column, so that their products are the base kernel
    s: Tensor
    a: Tensor


class LinearTile(NamedTuple):
    x: Side
    y: Side
    product: Product

    def values(self) -> Tensor:
        (p, s, a), (q, t, b) = self.x, self.y
        return self.product(p, q.mT) * self.product(s, t.mT) + (a + b.mT)

    def terms(self) -> list[Tensor]:
        (p, s, _), (q, t, _) = self.x, self.y
        k = self.product(p, q.mT)
        others = dot(s, p[..., :-1]), dot(t, q[..., :-1]).mT, k.new_full((), s.shape[-1])
        return [k, k * self.product(s, t.mT), *(each.expand_as(k) for each in others)]


class LinearProfile(Profile):
    sensitivity = math.inf  # so that no rounding of its points counts as harmless

    def __init__(self, c: float, centre: Tensor, product: Product) -> None:
        """`centre` is (batch, 1, d). `product` is differentiable, for one batch dimension."""
        self.c, self.parameters, self.twin = c, [centre], Moments(c, centre, product)


class Moments(Twin):
    def __init__(self, c: float, centre: Tensor, product: Product) -> None:
        self._c, self._centre, self._product = c, centre, product

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return self._product(a.flatten(0, -3), b.flatten(0, -3)).view(*a.shape[:-1], b.shape[-1])

    def _side(self, problem: Problem, sample: Sample) -> Side:
        p, s = (sample.x - self._centre) / problem.length, sample.score * problem.length
        return Side(torch.nn.functional.pad(p, (0, 1), value=self._c), s, dot(s, p) + p.shape[-1] / 2)

    def _sides(self, problem: Problem) -> tuple[Side, Side]:
        rows = self._side(problem, problem.rows)
        return rows, rows if problem.columns is problem.rows else self._side(problem, problem.columns)

    def _moments(self, columns: Side, weights: Tensor) -> list[Tensor]:
        q, t, b = columns
        return [self.product((weights * t).mT, q), weights.sum(-2, keepdim=True), self.product(weights.mT, b)]

    def _summed(self, rows: Side, moments: list[Tensor]) -> Tensor:
        """Σⱼ wⱼuᵢⱼ, as (..., n, 1)."""
        (p, s, a), (products, total, drift) = rows, moments
        return dot(self.product(s, products), p) + a * total + drift

    def tile(self, problem: Problem, place: Place, for_vectors: bool = False) -> LinearTile:
        return LinearTile(*self._sides(problem), self.product)

    def paired(self, problem: Problem) -> Tensor:
        (p, s, a), (q, t, b) = self._sides(problem)
        return ((dot(p, q) * dot(s, t) + (a + b)) * problem.amplitude)[..., 0]

    def diagonal(self, problem: Problem) -> Tensor:
        return self.paired(problem)

    def row_sums(
        self, problem: Problem, weights: Tensor | None, progress: Progress, window: Window = TRIANGLE
    ) -> tuple[Tensor, Tensor]:
        (batch, n, d), side = problem.rows.x.shape, self._side(problem, problem.rows)
        w = torch.ones_like(side.a) if weights is None else weights[..., None]
        if problem.is_base:
            earlier = torch.nn.functional.pad(w * side.p, (0, 0, 1, -1)).cumsum(1)
            return dot(side.p, earlier)[..., 0], dot(side.p, side.p)[..., 0]
        if window != TRIANGLE:
            lower = w.new_zeros(batch, n, 1)
            for items, rows, products in self._lower_products(problem, lambda *index: w[index], window, progress):
                lower[items, rows] += products
            return (lower * problem.amplitude)[..., 0], self.diagonal(problem)
        # Blocks of about d rows: their tiles, and their moments, then take as much memory as the points.
        size = min(n, max(_BLOCK_ROWS, d))
        *blocks, w = [
            torch.nn.functional.pad(each, (0, 0, 0, -n % size)).unflatten(1, (-1, size)) for each in (*side, w)
        ]
        lower = self.product(LinearTile(Side(*blocks), Side(*blocks), self.product).values().tril(-1), w)
        if size < n:
            moments = self._moments(Side(*[each[:, :-1] for each in blocks]), w[:, :-1])
            earlier = self._summed(Side(*[each[:, 1:] for each in blocks]), [each.cumsum(1) for each in moments])
            lower = torch.cat([lower[:, :1], lower[:, 1:] + earlier], 1)
        return lower.flatten(1)[:, :n] * problem.amplitude[:, 0], self.diagonal(problem)

    def _block_products(
        self, problem: Problem, members: Members, ends: Sequence[int], window: Window, progress: Progress
    ) -> Iterator[tuple[slice, slice, range, Tensor]]:
        among = range(len(ends))

        def marks(items: slice, rows: slice) -> Tensor:
            return members(items, rows, among)

        for items, rows, products in self._lower_products(problem, marks, window, progress):
            yield items, rows, among, products

    def _lower_products(
        self, problem: Problem, draws: Draws, window: Window, progress: Progress
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        (_, n, d), items = problem.rows.x.shape, slice(1)
        if window.most_lag < n or 4 * d * (d + 1) > min(n, window.columns):
            yield from super()._lower_products(problem, draws, window, progress)
            return
        identity = torch.eye(d + 1, d, dtype=torch.float64, device=self._centre.device)

        def features(points: slice) -> Tensor:
            p, s, _ = self._side(problem, problem.rows.part(points))
            return (p[..., None] * s[:, :, None] + identity).flatten(2)

        size, passed, moments = 4 * WORD_ROWS, 0, None
        progress.total += n - window.first_row
        for rows in slices(n, size, window.first_row):
            # The columns before this pair with all these rows, and all later ones.
            common = max(0, min(window.columns, rows.start - window.least_lag + 1)) // WORD_ROWS * WORD_ROWS
            for columns in slices(common, size, passed):
                more = self.product(features(columns).mT, draws(items, columns))
                moments, passed = more if moments is None else moments + more, columns.stop
            if moments is not None:
                yield items, rows, self.product(features(rows), moments)
            for columns in slices(min(window.columns, rows.stop - window.least_lag), 2 * size, passed):
                place = Place(items, rows, columns, self._centre, {})
                yield items, rows, self._times_u(problem.part(*place[:3]), place, draws(items, columns), window)
            progress.advance(rows.stop - rows.start)

    def matvec(self, problem: Problem, v: Tensor, progress: Progress) -> Tensor:
        (_, n, d), (_, m, count) = problem.rows.x.shape, v.shape
        if problem.is_base:
            rows, columns = self._sides(problem)
            return self.product(rows.p, self.product(columns.p.mT, v.double()))
        by_moments, by_tiles = count * ((n + m) * d * (d + 32) + _CALL_WORK), n * m * (2 * d + count + 32)
        if d > max(n, m) or by_moments > by_tiles + 2 * _CALL_WORK:
            return super().matvec(problem, v, progress)
        rows, columns = self._sides(problem)
        products = [self._summed(rows, self._moments(columns, w)) for w in v.double().split(1, 2)]
        return torch.cat(products, 2) * problem.amplitude

    def witness(self, problem: Problem, progress: Progress, weights: Tensor | None = None) -> Tensor:
        (q, _, _), (p, t, a), (_, n, d) = *self._sides(problem), problem.columns.x.shape
        w = torch.ones_like(a) if weights is None else weights[..., None]
        pulls = self.product(q, self.product(p.mT, w * t)) if d < n else self.product(self.product(q, p.mT), w * t)
        return (pulls + q[..., :-1] * w.cumsum(1)[:, -1:]) / problem.length

    def witness_terms(self, problem: Problem) -> Tensor:
        (q, _, _), (p, t, _) = self._sides(problem)
        return (self.product(p, q.mT)[..., None] * t[:, :, None] + q[:, None, :, :-1]) / problem.length[..., None]
