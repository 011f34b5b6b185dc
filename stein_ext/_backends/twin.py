"""The pure-torch backend: the specification of the native kernels, their stand-in, and the engine of any other profile.

It works tile by tile in float64, which neither TF32 nor autocast can touch, unless the profile holds in float32.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._backends import direct
from stein_ext._backends.problem import Problem, Pull, RowGradients, Summand
from stein_ext._backends.profiles import Derivatives, stein_value
from stein_ext._backends.sweeps import Place, Sweep, places
from stein_ext._backends.tiles import Tile
from stein_ext._util.greedy import Columns
from stein_ext._util.packing import WORD_ROWS, unpack, unpack_block
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import block_labels, blocks_of, slices
from stein_ext._util.windows import TRIANGLE, Window, within_lags

_FORM_DRAWS = 1024  # held at once
Draws = Callable[[slice, slice], Tensor]  # the multipliers of some items and rows, as (items, rows, draws)
Members = Callable[[slice, slice, range], Tensor]  # likewise each row's weight in each of some blocks


class Twin:
    """The reference for each kernel. Sums come back in float64."""

    def tile(self, problem: Problem, place: Place, for_vectors: bool = False) -> Any:
        return Tile(problem, *place.units(problem), for_vectors)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def paired(self, problem: Problem) -> Tensor:
        return direct.paired(problem)

    def diagonal(self, problem: Problem) -> Tensor:
        return direct.diagonal(problem, problem.rows.score)

    def witness_terms(self, problem: Problem) -> Tensor:
        return direct.witness_terms(problem)

    def _times_u(self, problem: Problem, place: Place, v: Tensor | None, window: Window | None = None) -> Tensor:
        """For one tile, short of the amplitude."""
        u = within_lags(self.tile(problem, place).values(), place.rows, place.columns, window)
        return u.sum(2, keepdim=True) if v is None else self.product(u, v.to(u.dtype))

    def row_sums(
        self, problem: Problem, weights: Tensor | None, progress: Progress, window: Window = TRIANGLE
    ) -> tuple[Tensor, Tensor]:
        """Σ_{j<i} wⱼuᵢⱼ and uᵢᵢ, each (batch, n)."""
        operand = None if weights is None else weights[..., None]
        sweep = Sweep(partial(self._times_u, window=window), problem, operand, window)
        lower = sweep.run((problem.batch, problem.rows.n, 1), progress) * problem.amplitude
        return lower[..., 0], self.diagonal(problem)

    @torch.no_grad()
    def block_sums(
        self,
        problem: Problem,
        weights: Tensor | None,
        ends: Sequence[int],
        progress: Progress,
        window: Window = TRIANGLE,
    ) -> Tensor:
        """(batch, blocks, blocks): Σ wᵢwⱼuᵢⱼ over j < i, for i in one block and j in another, or in the same."""
        sums = problem.bandwidth.new_zeros(problem.batch, len(ends), len(ends))
        labels = block_labels(ends, sums.device)

        def members(items: slice, rows: slice, blocks: range) -> Tensor:
            marks = (labels[rows, None] == torch.arange(blocks.start, blocks.stop, device=sums.device)).double()[None]
            return marks if weights is None else marks * weights[items, rows, None]

        with torch.autocast(sums.device.type, enabled=False):
            for items, rows, among, products in self._block_products(problem, members, ends, window, progress):
                own = blocks_of(ends, rows)
                part = self.product(members(items, rows, own).mT, products.double())
                sums[items, own.start : own.stop, among.start : among.stop] += part
        return sums * problem.amplitude

    def _block_products(
        self, problem: Problem, members: Members, ends: Sequence[int], window: Window, progress: Progress
    ) -> Iterator[tuple[slice, slice, range, Tensor]]:
        """Some items, rows and blocks, and each row's Σⱼ wⱼuᵢⱼ over each of those blocks, short of the amplitude."""
        for place in places(problem, progress, window):
            marks = members(place.items, place.columns, among := blocks_of(ends, place.columns))
            yield place.items, place.rows, among, self._times_u(problem.part(*place[:3]), place, marks, window)

    def matvec(self, problem: Problem, v: Tensor, progress: Progress) -> Tensor:
        return Sweep(self._times_u, problem, v).run((len(v), problem.rows.n, v.shape[2]), progress) * problem.amplitude

    def dense(self, problem: Problem, separate: bool, progress: Progress) -> Tensor:
        """(batch, n, m), or with `separate` the base kernel and u's summands as (batch, 5, n, m). In x's dtype."""

        def term(part: Problem, place: Place, _: None) -> Tensor:
            if not separate:
                return self.tile(part, place).values() * part.amplitude
            k, *summands = self.tile(part, place, for_vectors=True).terms()
            return torch.stack([part.gain * k, *(part.amplitude * each for each in summands)], 1)

        shape = (problem.batch, *([5] if separate else []), problem.rows.n, problem.columns.n)
        return Sweep(term, problem, is_dense=True).run(shape, progress)

    @torch.no_grad()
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
        for part in slices(multipliers.shape[1], _FORM_DRAWS):

            def draws(items: slice, rows: slice, part: slice = part) -> Tensor:
                block = unpack_block(multipliers, rows, part)
                return block[None] if factor is None else block * factor[items, rows, None]

            with torch.autocast(forms.device.type, enabled=False):
                for items, rows, products in self._lower_products(problem, draws, window, progress):
                    forms[items, part] += (products * draws(items, rows)).sum(1)
        # A matrix product may round equal draws differently, but one that equals the first must tie with it.
        differs = multipliers[:-1].ne(multipliers[:-1, :1]).transpose(0, 1).flatten(1).any(1)
        last = unpack(multipliers[-1:], (problem.rows.n - 1) % WORD_ROWS + 1, torch.int8)
        return forms.where(differs | last.ne(last[:, :1]).any(0), forms[:, :1]) * problem.amplitude[:, 0]

    def _lower_products(
        self, problem: Problem, draws: Draws, window: Window, progress: Progress
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Some items and rows, and their Σⱼ uᵢⱼ drawsⱼ within the window, short of the amplitude."""
        pending: Any = None
        for place in places(problem, progress, window):
            products = self._times_u(problem.part(*place[:3]), place, draws(place.items, place.columns), window)
            if pending and pending[:2] == place[:2]:
                pending[2].add_(products)
                continue
            yield from [pending] if pending else []
            pending = place.items, place.rows, products.double()
        yield from [pending] if pending else []

    def witness(self, problem: Problem, progress: Progress, weights: Tensor | None = None) -> Tensor:
        """Σⱼ wⱼ [k(yⱼ, x) tⱼ + ∇ k(yⱼ, x)] at each row x, whose own score is ignored."""

        def term(part: Problem, place: Place, w: Tensor | None) -> Tensor:
            tile = self.tile(part, place, for_vectors=True)
            value, slope, _ = part.profile.derivatives(tile.r)
            if w is not None:
                value, slope = value * w.mT, slope * w.mT
            return tile.times_m(slope).baddbmm(value, tile.y.s)

        sweep = Sweep(term, problem, None if weights is None else weights[..., None])
        return sweep.run(problem.rows.x.shape, progress) * (problem.gain / problem.length)

    @torch.no_grad()
    def pullback(self, problem: Problem, weights: Tensor | None, pull: Pull, progress: Progress) -> RowGradients:
        """In the product form of csrc/common/pullback_forms.h.

        The weights are those of the columns, (batch, m), or of the pairs, transposed: (batch, m, n).
        """
        sums, (off_diagonal, a, b, _) = RowGradients.zeros(problem), pull
        for place in places(problem, progress):
            (items, rows, columns, *_), tile = place, self.tile(problem.part(*place[:3]), place, for_vectors=True)
            r, scores, cross, metric, s, t = tile.r, tile.scores(), tile.cross(a, b), tile.metric, tile.x.s, tile.y.s
            weight = torch.ones_like(r)
            if weights is not None:
                block = weights[items, columns]
                weight *= block[:, None] if block.ndim == 2 else block[..., rows].mT
            if off_diagonal and rows == columns:
                weight.diagonal(0, 1, 2).zero_()
            phi = value, slope, curvature = Derivatives(*(weight * each for each in problem.profile.derivatives(r)))
            bend = a * b * curvature * metric
            radial = curvature * cross - slope * scores + bend * problem.profile.twist(r)
            inner = torch.baddbmm(slope.sum(2, keepdim=True) * s, slope, t, beta=int(b), alpha=-a)
            if problem.metric:
                in_x = tile.times_m(radial) + problem.times_precision(inner + 2 * a * b * tile.times_m(curvature))
            else:
                in_x = tile.times_m(radial + 2 * a * b * curvature) + inner
            sums.x[items, rows] += in_x
            sums.score[items, rows] += tile.times_m(slope).baddbmm(value, t, beta=int(b))
            sums.value[items, rows] += stein_value(phi, scores, cross, a * b * metric).sum(2)
            sums.bandwidth[items, rows] -= (radial * r + 2 * slope * cross + 4 * bend).sum(2)
        length, scale = problem.length, problem.amplitude
        x, score = sums.x.mul_(scale).div_(length), sums.score.mul_(scale).mul_(length)
        return RowGradients(x, score, sums.value.mul_(scale[:, 0]), sums.bandwidth.mul_(scale[:, 0]))

    def thin(
        self, summands: Sequence[Summand], m: int, progress: Progress, features: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Greedy thinning's (batch, m) indices for the sum, and its objective before the last pick.

        For a batch of one, the inner products of (p, n) `features` may be added to the sum.
        """
        items = slices(summands[0].problem.batch, 1)
        chosen = [
            self.columns([each.part(item) for each in summands]).plus(features).greedy(m, progress) for item in items
        ]
        return torch.stack([indices for indices, _ in chosen]), torch.stack([cost for _, cost in chosen])

    def columns(self, summands: Sequence[Summand]) -> Columns:
        """Of the sum, for a batch of one."""

        @torch.no_grad()
        def column(row: int | None) -> Tensor:
            others, total = slice(None) if row is None else slice(row, row + 1), torch.zeros(())
            for problem, factor in summands:
                values = (problem.profile.twin or self).paired(replace(problem, columns=problem.rows.part(others)))
                total = total + (values if factor is None else values * factor * factor[:, others])
            return total[0]

        # Torch's exp and pow may round equal rows differently, so each defers to its first copy.
        rows = torch.cat([values[0].detach() for summand in summands for values in summand.problem.rows], 1)
        _, first, inverse = np.unique(rows.cpu().numpy(), return_index=True, return_inverse=True, axis=0)
        return Columns(column(None), column, torch.from_numpy(first[inverse.ravel()]))

    def squared_distances(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """(batch, n (n - 1) / 2), in any order, from direct differences of float64 rows; rounded to `dtype`."""
        if len(x) == 1:
            return torch.pdist(x[0]).square_()[None].to(dtype)
        i, j = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
        return torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")[:, i, j].square_().to(dtype)

    def sift(self, values: np.ndarray, low: float, high: float) -> tuple[int, np.ndarray]:
        """How many of these floats lie below [low, high], and the places of those in it."""
        below = values < values.dtype.type(low)
        return int(np.count_nonzero(below)), np.flatnonzero((values <= values.dtype.type(high)) > below)

    def fourier_sums(self, x: Tensor, values: Tensor, frequencies: Tensor) -> Tensor:
        """(batch, 2, frequencies, columns): Σᵢ valuesᵢ cos 2πfᵀxᵢ, and the same with sines."""
        rates, step = 2 * torch.pi * frequencies.double(), 2 ** (24 if x.is_cuda else 18) // frequencies[..., 0].numel()
        sums = rates.new_zeros(len(x), 2, rates.shape[1], values.shape[2])
        for points, own in zip(x.split(max(1, step), 1), values.split(max(1, step), 1), strict=True):
            angles, own = rates @ points.double().mT, own.double()
            sums[:, 0] += angles.cos() @ own
            sums[:, 1] += angles.sin_() @ own
        return sums

    def rbm_score(self, x: Tensor, weight: Tensor, b: Tensor, c: Tensor, coupling: float) -> Tensor:
        score = x.new_empty(x.shape)
        weight, b, c = coupling * weight.double(), b.double()[:, None], c.double()[:, None]
        step = max(1, 2 ** (24 if x.is_cuda else 18) // (len(x) * sum(weight.shape[1:])))
        for points, out in zip(x.split(step, 1), score.split(step, 1), strict=True):
            points = points.double()
            out.copy_(torch.baddbmm(b - points, torch.baddbmm(c, points, weight).tanh_(), weight.mT))
        return score
