"""The part of the torch backend that takes a few pairs for each point, and subtracts the points as given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem, Sample, Summand
from stein_ext._backends.profiles import Derivatives
from stein_ext._util.greedy import Columns, greedy, rows_of
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut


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


def witness_terms(problem: Problem) -> Tensor:
    """The summands of the witness, as (batch, columns, rows, d), in differentiable float64 operations."""
    at, sample = problem.rows.x[:, None], Sample(*(values[:, :, None] for values in problem.columns))
    return Differences.of(problem, Sample(at, at), sample).witness() * (problem.gain / problem.length[..., None])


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
    return greedy(*_by_columns(summands), m, progress)


def columns(summands: Sequence[Summand]) -> Columns:
    """Of the sum, for a batch of one."""
    return Columns.of(*_by_columns(summands))


def _by_columns(summands: Sequence[Summand]) -> tuple[Callable[[Tensor | None], Tensor], Tensor]:
    def column(summand: Summand, chosen: Tensor | None) -> Tensor:
        problem, factor = summand
        if chosen is not None:
            problem = replace(problem, columns=Sample(*(rows_of(values, chosen) for values in problem.rows)))
        values = paired_values(problem)
        return values if factor is None else values * factor * (factor if chosen is None else rows_of(factor, chosen))

    rows = torch.cat([values for summand in summands for values in summand.problem.rows], 2)
    return lambda chosen: torch.stack([column(each, chosen) for each in summands]).sum(0), rows
