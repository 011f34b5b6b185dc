"""The linear kernel, from its d (d + 1) features.

With p = (x - centre) / h and a = sᵀp / h + d / 2h², u = (c² + pᵀq) sᵀt + a(x) + a(y). So a sum over the columns needs
only their moments.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs.engine import Points, checked_bandwidths
from stein_ext._pairs.tiled import Side, Tile, part_of
from stein_ext._pairs.torch_engine import TorchEngine
from stein_ext._util.inputs import as_batch
from stein_ext._util.packing import WORD_ROWS
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import slices
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.kernels import Linear
from stein_ext.kernels.base import Reference

_BLOCK_ROWS = 16  # at least; a block's pairs are summed directly
_CALL_WORK = 3e6  # the multiply-adds that take as long as Python does for one column's moments


class LinearEngine(TorchEngine):
    def __init__(self, kernel: Linear, rows: Points, reference: Reference, progress: bool | None) -> None:
        super().__init__(rows, reference, progress)
        self._c, self._centre = kernel.c, as_batch(kernel._centres(reference))
        self._bandwidth = checked_bandwidths(kernel._bandwidths(reference), self._x)[:, None, None]

    def _positions(self, x: Tensor) -> Tensor:
        """[p, c], whose products are the base kernel."""
        return torch.nn.functional.pad((x - self._centre) / self._bandwidth, (0, 1), value=self._c)

    def _drifts(self, positions: Tensor, score: Tensor) -> Tensor:
        """a, as (batch, n, 1)."""
        products = (positions[..., :-1] * score).sum(-1, keepdim=True)
        return (products + score.shape[-1] / 2 / self._bandwidth) / self._bandwidth

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        return _ops.product(as_batch(a), as_batch(b), self._backend).view(*a.shape[:-1], b.shape[-1])

    def _times(self, a: Tensor, b: Tensor) -> Tensor:
        return self._product(a, b)

    def _features(self, x: Tensor, score: Tensor, as_rows: bool) -> Side:
        positions = self._positions(x[None])
        return positions[0], score, self._drifts(positions, score[None])[0]

    def _values(self, rows: Side, columns: Side) -> Tensor:
        (p, s, a), (q, t, b) = rows[:3], columns[:3]
        return self._product(p, q.mT) * self._product(s, t.mT) + (a + b.mT)

    def _tile(self, tile: Tile, rows: Side, columns: Side, shared: Side) -> Tensor:
        return self._values(rows, columns)

    def _terms(self, x: Tensor, s: Tensor, y: Tensor, t: Tensor) -> Tensor:
        h = self._bandwidth[0, 0, 0]
        p, q = ((points - self._centre[0, 0]) / h for points in (x, y))
        k = self._c**2 + (p * q).sum(-1)
        summands = k * (s * t).sum(-1), (s * p).sum(-1) / h, (t * q).sum(-1) / h, x.shape[-1] / h**2
        return torch.stack(torch.broadcast_tensors(k, *summands))

    def _diagonal(self) -> Tensor:
        positions = self._positions(self._x)
        return (
            positions.square().sum(-1) * self._score.square().sum(-1) + 2 * self._drifts(positions, self._score)[..., 0]
        )

    def _moments(self, columns: Side, weights: Tensor) -> Side:
        q, t, b = columns
        return self._product((weights * t).mT, q), weights.sum(-2, keepdim=True), self._product(weights.mT, b)

    def _summed(self, rows: Side, moments: Side) -> Tensor:
        """Σⱼ wⱼuᵢⱼ, as (..., n, 1)."""
        (p, s, a), (products, total, drift) = rows, moments
        return (self._product(s, products) * p).sum(-1, keepdim=True) + a * total + drift

    def discrepancy(self, weights: Tensor | None, statistic: str) -> Tensor:
        return self._discrepancy(weights, statistic)

    def row_sums(self, weights: Tensor | None, window: Window) -> tuple[Tensor, Tensor]:
        (batch, n, d), w = self._x.shape, torch.ones_like(self._x[..., :1]) if weights is None else weights[..., None]
        if window != TRIANGLE:
            lower = self._x.new_zeros(batch, n)
            for rows, products in self._lower_products(lambda points: w[0, points], window):
                lower[0, rows] += products[:, 0]
            return lower, self._diagonal()
        # Blocks of about d rows: their tiles, and their moments, then take as much memory as the points.
        size, positions = min(n, max(_BLOCK_ROWS, d)), self._positions(self._x)
        *blocks, w = (
            torch.nn.functional.pad(values, (0, 0, 0, -n % size)).unflatten(1, (-1, size))
            for values in (positions, self._score, self._drifts(positions, self._score), w)
        )
        side = tuple(blocks)
        lower = self._product(self._values(side, side).tril(-1), w)
        if size < n:
            moments = self._moments(tuple(values[:, :-1] for values in side), w[:, :-1])
            earlier = self._summed(tuple(values[:, 1:] for values in side), tuple(each.cumsum(1) for each in moments))
            lower = torch.cat([lower[:, :1], lower[:, 1:] + earlier], 1)
        return lower.flatten(1)[:, :n], self._diagonal()

    def _lower_products(self, values: Callable[[slice], Tensor], window: Window) -> Iterator[tuple[slice, Tensor]]:
        _, n, d = self._x.shape
        if window.most_lag < n or 4 * d * (d + 1) > min(n, window.columns):
            yield from super()._lower_products(values, window)
            return
        side, _ = self._sides(None)
        identity = torch.eye(d + 1, d, dtype=torch.float64, device=self._x.device) / self._bandwidth[0]

        def features(points: slice) -> Tensor:
            p, s, _ = part_of(side, points)
            return (p[:, :, None] * s[:, None] + identity).flatten(1)

        size, passed, moments = 4 * WORD_ROWS, 0, None
        with Progress("Stein kernel", self._progress, n - window.first_row) as bar:
            for rows in slices(n, size, window.first_row):
                # The columns before this pair with all these rows, and all later ones.
                common = max(0, min(window.columns, rows.start - window.least_lag + 1)) // WORD_ROWS * WORD_ROWS
                for columns in slices(common, size, passed):
                    more = self._product(features(columns).mT, values(columns))
                    moments, passed = more if moments is None else moments.add_(more), columns.stop
                if moments is not None:
                    yield rows, self._product(features(rows), moments)
                for columns in slices(min(window.columns, rows.stop - window.least_lag), 2 * size, passed):
                    yield rows, self._lower_product(Tile(rows, columns), side, side, values(columns), window)
                bar.advance(rows.stop - rows.start)

    def matvec(self, v: Tensor, columns: Points | None) -> Tensor:
        (_, n, d), (_, m, count) = self._x.shape, v.shape
        if (
            d > max(n, m)
            or count * ((n + m) * d * (d + 32) + _CALL_WORK) > n * m * (2 * d + count + 32) + 2 * _CALL_WORK
        ):
            return super().matvec(v, columns)
        rows, others = self._sides(columns)
        return torch.cat([self._summed(rows, self._moments(others, w)) for w in v[0].double().split(1, 1)], 1)[None]

    def witness(self, at: Tensor, weights: Tensor | None) -> Tensor:
        (_, n, d), p, q = self._x.shape, self._positions(self._x), self._positions(at.double())
        w = torch.ones_like(p[..., :1]) if weights is None else weights[..., None]
        t = w * self._score
        attraction = self._product(q, self._product(p.mT, t)) if d < n else self._product(self._product(q, p.mT), t)
        return (attraction + q[..., :-1] * (w.cumsum(1)[:, -1:] / self._bandwidth)) / n

    def witness_terms(self, at: Tensor) -> Tensor:
        p, q = self._positions(self._x), self._positions(at.double())
        return self._product(p, q.mT)[..., None] * self._score[:, :, None] + (q[..., :-1] / self._bandwidth)[:, None]
