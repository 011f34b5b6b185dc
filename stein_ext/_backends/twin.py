"""The pure-torch backend: the specification of the native kernels, and their stand-in.

It works tile by tile in float64, which neither TF32 nor autocast can touch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._backends import direct
from stein_ext._backends.problem import Problem, Sample
from stein_ext._util.packing import unpack_block
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut
from stein_ext._util.spacing import robust_centre
from stein_ext._util.waits import settle
from stein_ext._util.windows import TRIANGLE, Window, pairs_in, tiles_in, within_lags


class _Unit(NamedTuple):
    """Points at unit bandwidth around the centre: as given, whitened, times the precision, and their scores."""

    given: Tensor
    w: Tensor
    p: Tensor
    s: Tensor


class _PairSums(NamedTuple):
    """With m = precision (x - y): r, |m|², sᵀt, sᵀm and tᵀm."""

    r: Tensor
    metric: Tensor
    scores: Tensor
    row_drift: Tensor
    column_drift: Tensor


class _Tile(NamedTuple):
    items: slice
    rows: slice
    columns: slice
    values: Tensor


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _unit(problem: Problem, sample: Sample, part: slice, centre: Tensor, length: Tensor) -> _Unit:
    given = sample.x[:, part].double()
    w = p = centred = (given - centre) / length
    if metric := problem.metric:
        w, p = metric.apply(metric.whitener, centred), metric.apply(metric.precision, centred)
    return _Unit(given, w, p, sample.score[:, part] * length)


def _pair_sums(problem: Problem, x: _Unit, y: _Unit, length: Tensor) -> _PairSums:
    def distances(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        norms = _dot(a, a)[:, :, None] + _dot(b, b)[:, None]
        return torch.baddbmm(norms, a, b.mT, alpha=-2).clamp_(min=0), norms

    r, norms = distances(x.w, y.w)
    sums = _PairSums(
        r,
        distances(x.p, y.p)[0] if problem.metric else r,
        x.s @ y.s.mT,
        torch.baddbmm(_dot(x.s, x.p)[:, :, None], x.s, y.p.mT, alpha=-1),
        torch.baddbmm(-_dot(y.s, y.p)[:, None], x.p, y.s.mT),
    )
    # Products lose digits in proportion to the norms, so close pairs far out subtract the inputs as given.
    reach = (1e2 if problem.rows.x.dtype == torch.float64 else 1e6) / (1 - min(problem.beta, 0))
    if norms.max() <= reach:
        return sums
    far = (norms <= reach * (1 + r)).logical_not_().nonzero()
    for part in cut(len(far), max(1, r.numel() // x.s.shape[-1])):
        item, i, j = far[part.start : part.stop].unbind(1)
        delta = (x.given[item, i] - y.given[item, j]) / length[item, 0]
        m = problem.metric.apply(problem.metric.precision, delta) if problem.metric else delta
        sums.metric[item, i, j] = _dot(m, m)
        sums.r[item, i, j] = _dot(delta, m).clamp_(min=0)
        sums.row_drift[item, i, j] = _dot(x.s[item, i], m)
        sums.column_drift[item, i, j] = _dot(y.s[item, j], m)
    return sums


def _values(problem: Problem, sums: _PairSums, length: Tensor, separate: bool) -> Tensor:
    """u, or with `separate` the base kernel and u's four summands along dimension 1."""
    phi, d = problem.derivatives(sums.r), problem.rows.x.shape[-1]
    amplitude = problem.gain / length**2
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
) -> Iterator[_Tile]:
    """All tiles of u; with a window, those that meet it, zero outside it."""
    batch, n, m = problem.batch, problem.rows.n, problem.columns.n
    side = 2048 if problem.rows.x.is_cuda else 256
    first_row, m = (window.first_row, min(m, window.columns)) if window else (0, m)
    settle()
    progress.total += batch * pairs_in(range(first_row, n), range(m), window)
    for items in cut(batch, max(1, side * side // (min(n, side) * min(m, side)))):
        part = problem.items(items.start, len(items))
        centre, length = robust_centre(part.rows.x)[:, None].double(), part.length
        for i, blocks in tiles_in(n, m, side, window):
            x = _unit(part, part.rows, i, centre, length)
            for j in blocks:
                y = _unit(part, part.columns, j, centre, length)
                u = _values(part, _pair_sums(part, x, y, length), length, separate)
                yield _Tile(slice(items.start, items.stop), i, j, within_lags(u, i, j, window))
                progress.advance(len(items) * pairs_in(range(n)[i], range(m)[j], window))


class Twin:
    """The reference for each kernel. Sums come back in float64."""

    compact = None  # a short cut of the native kernels, to results that the methods here specify
    witness = staticmethod(direct.witness)
    pullback = staticmethod(direct.pullback)
    thin = staticmethod(direct.thin)

    def row_sums(
        self, problem: Problem, weights: Tensor | None, progress: Progress, window: Window = TRIANGLE
    ) -> tuple[Tensor, Tensor]:
        """Σ_{j<i} wⱼuᵢⱼ and uᵢᵢ, each (batch, n)."""
        lower = problem.bandwidth.new_zeros(problem.rows.x.shape[:2])
        for items, rows, columns, u in _tiles(problem, progress, window):
            lower[items, rows] += u.sum(-1) if weights is None else _dot(u, weights[items, None, columns])
        length = problem.length
        s, zero = problem.rows.score * length, torch.zeros_like(length)
        diagonal = _values(problem, _PairSums(zero, zero, _dot(s, s)[..., None], zero, zero), length, False)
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
