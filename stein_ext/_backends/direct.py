"""The part of the torch backend that subtracts the points as given: the twin of csrc/common/pullback.h."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem, Pull, RowGradients, Sample, Summand
from stein_ext._backends.profiles import Derivatives
from stein_ext._util.greedy import greedy, rows_of
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut
from stein_ext._util.waits import settle


class Differences(NamedTuple):
    """At unit bandwidth: m = precision (x - y), the two scores, r and the profile. Scalars keep a last axis of 1."""

    m: Tensor
    s: Tensor
    t: Tensor
    r: Tensor
    phi: Derivatives

    @classmethod
    def of(cls, problem: Problem, first: Sample, second: Sample) -> "Differences":
        """The two samples broadcast against each other."""
        length = problem.length.view(-1, *[1] * (first.x.ndim - 1))
        delta = (first.x.double() - second.x) / length
        m = _precision(problem, delta)
        r = _dot(delta, m).clamp(min=0)
        return cls(m, first.score * length, second.score * length, r, problem.derivatives(r))

    def witness(self) -> Tensor:
        return self.phi.value * self.t + self.phi.slope * self.m


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _precision(problem: Problem, rows: Tensor) -> Tensor:
    return problem.metric.apply(problem.metric.precision, rows) if problem.metric else rows


def _values_at_once(problem: Problem) -> int:
    return 2**24 if problem.rows.x.is_cuda else 2**18


def _tiles(problem: Problem, progress: Progress) -> Iterator[tuple[slice, slice, slice, Problem, Differences]]:
    (batch, n, d), m = problem.rows.x.shape, problem.columns.n
    side = math.isqrt(_values_at_once(problem) // d) + 1
    progress.total += batch * n * m
    settle()
    for items in cut(batch, max(1, side * side // (min(n, side) * min(m, side)))):
        part = problem.items(items.start, len(items))
        for rows in cut(n, side):
            for columns in cut(m, side):
                i, j = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
                first = Sample(*(values[:, i, None] for values in part.rows))
                second = Sample(*(values[:, None, j] for values in part.columns))
                yield slice(items.start, items.stop), i, j, part, Differences.of(part, first, second)
                progress.advance(len(items) * len(rows) * len(columns))


def witness(problem: Problem, progress: Progress, weights: Tensor | None = None) -> Tensor:
    """Σⱼ wⱼ [k(yⱼ, x) tⱼ + ∇ k(yⱼ, x)] at each row x, whose own score is ignored."""
    sums = problem.bandwidth.new_zeros(problem.rows.x.shape)
    for items, rows, columns, _, pairs in _tiles(problem, progress):
        terms = pairs.witness()
        sums[items, rows] += (terms if weights is None else terms * weights[items, None, columns, None]).sum(2)
    return sums.mul_(problem.gain / problem.length)


def witness_terms(problem: Problem) -> Tensor:
    """The summands of the witness, as (batch, columns, rows, d), in differentiable float64 operations."""
    at, sample = problem.rows.x[:, None], Sample(*(values[:, :, None] for values in problem.columns))
    return Differences.of(problem, Sample(at, at), sample).witness() * (problem.gain / problem.length[..., None])


def pullback(problem: Problem, weights: Tensor | None, pull: Pull, progress: Progress) -> RowGradients:
    """The weights are those of the columns, (batch, m), or of the pairs, transposed: (batch, m, n)."""
    (batch, n, d), (off_diagonal, a, b, _) = problem.rows.x.shape, pull
    sums = RowGradients(*(problem.bandwidth.new_zeros(batch, n, size) for size in (d, d, 1, 1)))
    for items, rows, columns, part, (m, s, t, r, phi) in _tiles(problem, progress):
        weight = torch.ones_like(r)
        if weights is not None:
            block = weights[items, columns]
            weight *= (block[:, None] if block.ndim == 2 else block[..., rows].mT)[..., None]
        if off_diagonal and rows == columns:
            weight.diagonal(0, 1, 2).zero_()
        value, slope, curvature = (weight * derivative for derivative in phi)
        scores, lead = _dot(s, t), b * s - a * t
        cross, bend = _dot(lead, m) + a * b * d, a * b * curvature * _dot(m, m)
        radial = curvature * cross - slope * scores + bend * problem.twist(r)
        inner = (slope * lead + 2 * a * b * curvature * m).sum(2)
        sums.x[items, rows] += (radial * m).sum(2) + _precision(part, inner)
        sums.score[items, rows] += (value * t + b * slope * m).sum(2)
        sums.value[items, rows] += (value * scores + slope * cross + bend).sum(2)
        sums.bandwidth[items, rows] -= (radial * r + 2 * slope * cross + 4 * bend).sum(2)
    length = problem.length
    x, score, value, bandwidth = (total.mul_(problem.gain / length**2) for total in sums)
    return RowGradients(x.div_(length), score.mul_(length), value[..., 0], bandwidth[..., 0])


def paired_values(problem: Problem) -> Tensor:
    """u(xᵢ, yᵢ), as (batch, n). A single column is paired with every row."""
    batch, n, d = problem.rows.x.shape
    values = problem.bandwidth.new_empty(batch, n, 1)
    for part in cut(n, max(1, _values_at_once(problem) // (batch * d))):
        rows = slice(part.start, part.stop)
        second = problem.columns.part(rows if problem.columns.n > 1 else slice(1))
        m, s, t, _, phi = Differences.of(problem, problem.rows.part(rows), second)
        values[:, rows] = phi.value * _dot(s, t) + phi.slope * (_dot(s - t, m) + d) + phi.curvature * _dot(m, m)
    return values.mul_(problem.gain / problem.length**2)[..., 0]


def thin(summands: Sequence[Summand], m: int, progress: Progress) -> tuple[Tensor, Tensor]:
    """Greedy thinning's (batch, m) indices for the sum, and its objective before the last pick."""

    def column(summand: Summand, chosen: Tensor | None) -> Tensor:
        problem, factor = summand
        if chosen is not None:
            problem = replace(problem, columns=Sample(*(rows_of(values, chosen) for values in problem.rows)))
        values = paired_values(problem)
        return values if factor is None else values * factor * (factor if chosen is None else rows_of(factor, chosen))

    rows = torch.cat([values for summand in summands for values in summand.problem.rows], 2)
    return greedy(lambda chosen: torch.stack([column(each, chosen) for each in summands]).sum(0), rows, m, progress)
