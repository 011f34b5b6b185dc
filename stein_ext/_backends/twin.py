"""The pure-torch backend: the specification of the native kernels, and their stand-in.

It works tile by tile in float64, which neither TF32 nor autocast can touch.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from stein_ext._backends import direct, twin_pullbacks
from stein_ext._backends.problem import Problem
from stein_ext._backends.twin_tiles import PairSums, dot, tiles
from stein_ext._util.packing import unpack_block
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut
from stein_ext._util.windows import TRIANGLE, Window, within_lags


def _values(problem: Problem, sums: PairSums, separate: bool) -> Tensor:
    """u, or with `separate` the base kernel and u's four summands along dimension 1."""
    phi, d = problem.derivatives(sums.r), problem.rows.x.shape[-1]
    amplitude = problem.gain / problem.length**2
    if not separate:
        cross = sums.row_drift - sums.column_drift + d
        return amplitude * (phi.value * sums.scores + phi.slope * cross + phi.curvature * sums.metric)
    summands = (
        phi.value * sums.scores,
        phi.slope * sums.row_drift,
        -phi.slope * sums.column_drift,
        phi.slope * d + phi.curvature * sums.metric,
    )
    return torch.stack([problem.gain * phi.value, *(amplitude * summand for summand in summands)], 1)


def _tiles(
    problem: Problem, progress: Progress, window: Window | None = None, *, separate: bool = False
) -> Iterator[tuple[slice, slice, slice, Tensor]]:
    """All tiles of u; with a window, those that meet it, zero outside it."""
    for items, i, j, tile in tiles(problem, progress, window):
        yield items, i, j, within_lags(_values(tile.problem, tile.sums(), separate), i, j, window)


class Twin:
    """The reference for each kernel. Sums come back in float64."""

    compact = None  # a short cut of the native kernels, to results that the methods here specify
    witness = staticmethod(twin_pullbacks.witness)
    pullback = staticmethod(twin_pullbacks.pullback)
    thin = staticmethod(direct.thin)
    columns = staticmethod(direct.columns)

    def row_sums(
        self, problem: Problem, weights: Tensor | None, progress: Progress, window: Window = TRIANGLE
    ) -> tuple[Tensor, Tensor]:
        """Σ_{j<i} wⱼuᵢⱼ and uᵢᵢ, each (batch, n)."""
        lower = problem.bandwidth.new_zeros(problem.rows.x.shape[:2])
        for items, rows, columns, u in _tiles(problem, progress, window):
            lower[items, rows] += u.sum(-1) if weights is None else dot(u, weights[items, None, columns])
        length = problem.length
        s, zero = problem.rows.score * length, torch.zeros_like(length)
        diagonal = _values(problem, PairSums(zero, zero, dot(s, s)[..., None], zero, zero), False)
        return lower, diagonal[..., 0]

    def forms(
        self,
        problem: Problem,
        multipliers: Tensor,
        progress: Progress,
        window: Window = TRIANGLE,
        factor: Tensor | None = None,
    ) -> Tensor:
        """Σ_{j<i} wᵢwⱼuᵢⱼ for each draw w, which `factor` multiplies, as (batch, draws)."""
        forms = problem.bandwidth.new_zeros(problem.batch, multipliers.shape[1])
        for items, rows, columns, u in _tiles(problem, progress, window):
            if factor is not None:
                u = u * factor[items, rows, None] * factor[items, None, columns]
            # On this grid, fine enough to lose under 2^-36 of the tile's sum, every partial sum is exact.
            # So equal draws tie, in whatever order the matrix product adds.
            grid = 2 ** (u.abs().sum((1, 2), keepdim=True).clamp_(min=1e-280).log2().ceil() - 52)
            u = (u / grid).round_() * grid
            for part in cut(multipliers.shape[1], 1024):
                draws = slice(part.start, part.stop)
                products = u @ unpack_block(multipliers, columns, draws)
                forms[items, draws] += products.mul_(unpack_block(multipliers, rows, draws)).sum(1)
        return forms

    def matvec(self, problem: Problem, v: Tensor, progress: Progress) -> Tensor:
        product = problem.bandwidth.new_zeros(len(v), problem.rows.n, v.shape[2])
        for items, rows, columns, u in _tiles(problem, progress):
            product[items, rows] += u @ v[items, columns].double()
        return product

    def dense(self, problem: Problem, separate: bool, progress: Progress) -> Tensor:
        """(batch, n, m), or with `separate` (batch, 5, n, m), in the points' dtype."""
        shape = (problem.batch, *([5] if separate else []), problem.rows.n, problem.columns.n)
        matrix = problem.rows.x.new_empty(shape)
        for items, rows, columns, u in _tiles(problem, progress, separate=separate):
            matrix[items, ..., rows, columns] = u
        return matrix

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a, b)

    def squared_distances(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """(batch, n (n - 1) / 2), in any order, from direct differences of float64 rows; rounded to `dtype`."""
        if len(x) == 1:
            return torch.pdist(x[0]).square_()[None].to(dtype)
        i, j = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
        return torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")[:, i, j].square_().to(dtype)

    def rbm_score(self, x: Tensor, weight: Tensor, b: Tensor, c: Tensor, coupling: float) -> Tensor:
        score = x.new_empty(x.shape)
        weight, b, c = coupling * weight.double(), b.double()[:, None], c.double()[:, None]
        step = max(1, 2 ** (24 if x.is_cuda else 18) // (len(x) * sum(weight.shape[1:])))
        for points, out in zip(x.split(step, 1), score.split(step, 1), strict=True):
            points = points.double()
            out.copy_(torch.baddbmm(b - points, torch.baddbmm(c, points, weight).tanh_(), weight.mT))
        return score
