"""The part of the torch backend that takes a few pairs for each point, and subtracts the points as given."""

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem, Sample
from stein_ext._backends.profiles import Derivatives, stein_value
from stein_ext._backends.tiles import dot
from stein_ext._util.ranges import slices


def _differences(problem: Problem, first: Sample, second: Sample) -> tuple[Tensor, Tensor, Tensor, Derivatives]:
    """At unit bandwidth, for two samples that broadcast: m = precision (x - y), the two scores and the profile."""
    length = problem.length.view(-1, *[1] * (first.x.ndim - 1))
    delta = (first.x.double() - second.x) / length
    m = problem.times_precision(delta)
    return m, first.score * length, second.score * length, problem.profile.derivatives(dot(delta, m).clamp(min=0))


def witness_terms(problem: Problem) -> Tensor:
    """The summands of the witness, as (batch, columns, rows, d), in differentiable float64 operations."""
    at, sample = problem.rows.x[:, None], Sample(*(values[:, :, None] for values in problem.columns))
    m, _, t, phi = _differences(problem, Sample(at, at), sample)
    return (phi.value * t + phi.slope * m) * (problem.gain / problem.length[..., None])


def paired(problem: Problem) -> Tensor:
    """u(xᵢ, yᵢ), as (batch, n). A single column is paired with every row."""
    batch, n, d = problem.rows.x.shape
    values = problem.bandwidth.new_empty(batch, n, 1)
    for rows in slices(n, max(1, 2 ** (18 if values.is_cpu else 24) // (batch * d))):
        second = problem.columns.part(rows if problem.columns.n > 1 else slice(1))
        m, s, t, phi = _differences(problem, problem.rows.part(rows), second)
        values[:, rows] = stein_value(phi, dot(s, t), dot(s - t, m) + problem.trace, dot(m, m))
    return (values * problem.amplitude)[..., 0]


def diagonal(problem: Problem, scores: Tensor) -> Tensor:
    """u(x, x) for these scores, as (batch, n)."""
    s, zero = scores * problem.length, torch.zeros_like(problem.length)
    if problem.is_base:
        return (problem.profile.value(zero) * problem.amplitude)[..., 0].expand(scores.shape[:2])
    return (stein_value(problem.profile.derivatives(zero), dot(s, s), zero + problem.trace, zero) * problem.amplitude)[
        ..., 0
    ]
