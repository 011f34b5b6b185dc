"""A user's radial kernel, on tiles of torch operations.

With m = P⁻¹(x - y) / h², u = φ sᵀt - 2φ′ [(s - t)ᵀm + tr P⁻¹ / h²] - 4φ″ |m|². As in the native kernels, a tile is a
few matrix products where the points' norms allow, and direct differences where they do not.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs.engine import Points, checked_bandwidths
from stein_ext._pairs.profile import UserProfile
from stein_ext._pairs.tiled import Side, Tile
from stein_ext._pairs.torch_engine import TorchEngine
from stein_ext._util.packing import WORD_ROWS
from stein_ext._util.ranges import slices
from stein_ext._util.spacing import robust_centre
from stein_ext._util.windows import Window
from stein_ext.kernels import Radial
from stein_ext.kernels.base import Reference

_FLOAT32, _FLOAT64, _DIRECT = range(3)  # the ways to make a tile
# The promised tolerance over the unit roundoff, with a margin, as in csrc/common/pair.h.
_FLOAT32_BUDGET, _FLOAT64_BUDGET, _WIDENED_BUDGET = 48.0, 2e5, 2e10
_FEWEST_PAIRS = 1024  # among fewer, one cancelling value can be the whole sum


class _Features(NamedTuple):
    """A row's product with a column's gives the pair's r, sᵀt, |m|² and what else the bracket needs, at a
    bandwidth of about 1."""

    x: Tensor  # as given
    norm: Tensor
    image: Tensor  # of the point under P⁻¹ / h²
    r: Tensor
    cross: Tensor
    score: Tensor
    metric: Tensor
    narrow: Tensor  # the last four, side by side in float32

    def factors(self, narrow: bool) -> Sequence[Tensor]:
        wide = self.r, self.cross, self.score, self.metric
        return self.narrow.split([each.shape[1] for each in wide], 1) if narrow else wide

    @classmethod
    def of(cls, side: Side) -> "_Features":
        """Weights may follow them."""
        return cls(*side[: len(cls._fields)])


def _distance_features(points: Tensor, as_rows: bool) -> Tensor:
    norm = points.square().sum(1, keepdim=True)
    one = torch.ones_like(norm)
    return torch.cat([-2 * points, norm, one] if as_rows else [points, one, norm], 1)


def _times(rows: Tensor, whitener: Tensor) -> Tensor:
    return rows @ whitener if whitener.ndim == 2 else rows * whitener


def _whitener(preconditioner: Tensor | None, x: Tensor) -> Tensor:
    """W with W Wᵀ = P⁻¹, or its diagonal."""
    d = x.shape[-1]
    if preconditioner is None:
        return x.new_ones(d)
    if preconditioner.shape not in ((d,), (d, d)):
        raise ValueError(f"preconditioner has shape {tuple(preconditioner.shape)}, but x has {d} columns")
    matrix = preconditioner.to(x)
    return matrix.rsqrt() if matrix.ndim == 1 else _ops.cholesky(matrix[None], "torch")[0, 1].T


def _products_are_exact(device: torch.device) -> bool:
    """False where torch may cut the operands of a float32 product to TF32 or bfloat16."""
    matrix = torch.full((64, 64), 1 + 2**-16, dtype=torch.float32, device=device)
    with torch.autocast(device.type, enabled=False):
        return bool((matrix @ matrix)[0, 0] > 64)


class RadialEngine(TorchEngine):
    def __init__(self, kernel: Radial, rows: Points, reference: Reference, progress: bool | None) -> None:
        if reference.backend == "native":
            raise RuntimeError("backend='native' is not available: Radial runs on torch operations, so pass 'auto'")
        super().__init__(rows, reference, progress)
        self._profile = UserProfile(kernel.profile, self._x.device)
        self._hidden, self._is_plain = self._profile.parameters, kernel.preconditioner is None
        self._metric = _whitener(kernel.preconditioner, self._x)
        self._bandwidths = checked_bandwidths(kernel._bandwidths(reference), self._x)
        rounding = (2 + math.sqrt(min(self._x.shape[2], 256)) / 2) * (self._profile.sensitivity + 1 / self._x.shape[2])
        self._float64_norm = (_FLOAT64_BUDGET if self._dtype == torch.float64 else _WIDENED_BUDGET) / rounding
        narrow = (
            self._dtype == torch.float32 and _products_are_exact(self._x.device) and self._profile.holds_in_float32()
        )
        self._float32_norm = _FLOAT32_BUDGET / rounding if narrow else -1.0
        self._batch = self._x, self._score
        self._turn_to(0)

    def _turn_to(self, item: int) -> None:
        """Makes this the engine of one problem of the batch."""
        self._x, self._score = (values[item, None] for values in self._batch)
        whitener = self._metric / self._bandwidths[item]
        self._unit = math.sqrt(len(whitener)) / whitener.detach().norm().item()
        self._gain = self._unit**-2
        self._shared, self._centre = (whitener * self._unit,), robust_centre(self._x.detach())

    def discrepancy(self, weights: Tensor | None, statistic: str) -> Tensor:
        values = []
        for item in range(len(self._batch[0])):
            engine = copy.copy(self)
            engine._turn_to(item)
            values.append(engine._discrepancy(None if weights is None else weights[item, None], statistic))
        return torch.cat(values)

    def _features(self, x: Tensor, score: Tensor, as_rows: bool) -> Side:
        (whitener,), s = self._shared, score * self._unit
        w = _times((x - self._centre) / self._unit, whitener)
        p = _times(w, whitener.t())
        # sᵀq + pᵀt = (s + p)ᵀ(t + q) - sᵀt - pᵀq, which saves a product.
        drift = (p * (2 * s + p)).sum(1, keepdim=True) + whitener.square().sum()
        one = torch.ones_like(drift)
        cross = torch.cat([2 * (s + p), -drift, -one] if as_rows else [s + p, one, drift], 1)
        norm = torch.maximum(w.detach().square().sum(1), p.detach().square().sum(1))
        metric = p[:, :0] if self._is_plain else _distance_features(p, as_rows)
        products = _distance_features(w, as_rows), cross, s, metric
        return _Features(x, norm, p, *products, torch.cat(products, 1).detach().float())

    def _tiles(self, rows: Side, columns: Side, window: Window | None) -> Iterator[Tile]:
        (n, d), m = rows[0].shape, len(columns[0])
        norms = [_Features.of(side).norm.cpu().numpy() for side in (rows, columns)]
        largest = max(_Features.of(side).score.detach().abs().max().item() for side in (rows, columns))
        narrow = self._float32_norm if max(largest, norms[0].max(), norms[1].max()) < 1e10 else -1.0
        small = max(1, 2 * self._side // math.isqrt(d) // WORD_ROWS) * WORD_ROWS
        for tile in super()._tiles(rows, columns, window):
            norm = max(norms[0][tile.rows].max(), norms[1][tile.columns].max())
            if n * m > _FEWEST_PAIRS and norm <= self._float64_norm:
                yield tile._replace(method=_FLOAT32 if norm <= narrow else _FLOAT64)
                continue
            for i in slices(tile.rows.stop, small, tile.rows.start):
                yield from (Tile(i, j, _DIRECT) for j in slices(tile.columns.stop, small, tile.columns.start))

    def _differences(self, x: Tensor, y: Tensor, whitener: Tensor) -> tuple[Tensor, Tensor]:
        """r and m, for points that broadcast."""
        delta = _times((x - y) / self._unit, whitener)
        return delta.square().sum(-1), _times(delta, whitener.t())

    def _tile(self, tile: Tile, rows: Side, columns: Side, shared: Side) -> Tensor:
        a, b, (whitener,) = _Features.of(rows), _Features.of(columns), shared
        if tile.method == _DIRECT:
            r, m = self._differences(a.x[:, None], b.x, whitener)
            cross = -2 * (((a.score[:, None] - b.score) * m).sum(-1) + whitener.square().sum())
            scores, metric = a.score @ b.score.T, m.square().sum(-1)
        else:
            # The backward pass differentiates the products, which loses digits that float32 cannot spare.
            narrow = tile.method == _FLOAT32 and not torch.is_grad_enabled()
            factors = zip(a.factors(narrow), b.factors(narrow), strict=True)
            r, cross, scores, *others = (first @ second.T for first, second in factors if first.numel())
            r = r.clamp_(min=0)
            # Without a preconditioner, |m|² is r times the whitener's square, which is 1 but carries h's gradient.
            metric = others[0] if others else r * whitener[0].square() if torch.is_grad_enabled() else r
            cross.add_(scores, alpha=-2).add_(metric)
        derivatives: Any = self._profile.scaled(r)
        value, first, second = derivatives
        u = scores.mul_(value.whole()).addcmul_(first.tensor, cross, value=first.number)
        return u.addcmul_(second.tensor, metric, value=-4 * second.number)

    def _terms(self, x: Tensor, s: Tensor, y: Tensor, t: Tensor) -> Tensor:
        r, m = self._differences(x, y, *self._shared)
        m, trace = m / self._unit, self._shared[0].square().sum() / self._unit**2
        value, first, second = self._profile.derivatives(r)
        drifts = -2 * first * (s * m).sum(-1), 2 * first * (t * m).sum(-1)
        return torch.stack(
            [value, value * (s * t).sum(-1), *drifts, -2 * first * trace - 4 * second * m.square().sum(-1)]
        )

    def _diagonal(self) -> Tensor:
        value, first, _ = self._profile.derivatives(self._x.new_zeros(1))
        return value * self._score.square().sum(-1) - 2 * first * self._shared[0].square().sum() / self._unit**2

    def witness(self, at: Tensor, weights: Tensor | None) -> Tensor:
        def compute(tile: Tile, rows: Side, columns: Side, shared: Side) -> Tensor:
            a, b, w = _Features.of(rows), _Features.of(columns), columns[-1]
            if tile.method == _DIRECT:
                r, m = self._differences(a.x[:, None], b.x, *shared)
            else:
                r = (a.r @ b.r.T).clamp(min=0)
            value, first, _ = self._profile.derivatives(r)
            slope = -2 * w * first
            if tile.method == _DIRECT:
                return (w * value) @ b.score + (slope[..., None] * m).sum(1)
            return (w * value) @ b.score + slope.sum(1, keepdim=True) * a.image - slope @ b.image

        points, x = at[0].double(), self._x[0]
        rows, columns = self._features(points, torch.zeros_like(points), True), self._features(x, self._score[0], False)
        w = torch.ones_like(x[:, 0]) if weights is None else weights[0]
        return self._sweep(compute, rows, (*columns, w), points.shape)[None] / (len(x) * self._unit)

    def witness_terms(self, at: Tensor) -> Tensor:
        r, m = self._differences(at[0].double(), self._x[0, :, None], *self._shared)
        value, first, _ = self._profile.derivatives(r)
        return (value[..., None] * self._score[0, :, None] - 2 * first[..., None] * m / self._unit)[None]
