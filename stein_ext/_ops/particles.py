"""The ops that move or choose points."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Problem, Summand
from stein_ext._backends.twin import Twin
from stein_ext._ops.checks import is_same, make_problem, make_witness_problem, without_overflow
from stein_ext._ops.compact import compactly
from stein_ext._ops.gradients import witness_gradients, witness_tangent
from stein_ext._ops.library import CHECK, KERNEL, OPTIONS, KernelArguments, define
from stein_ext._ops.weights import with_relative_weights
from stein_ext._util.checks import ResultOverflowError, is_finite
from stein_ext._util.greedy import Columns
from stein_ext._util.memory import check_fits
from stein_ext._util.run import Run


@define(
    f"witness(Tensor x, Tensor score, Tensor at, {KERNEL}, {OPTIONS}, Tensor? weights=None, {CHECK})",
    fake=lambda x, score, at, *_: at.new_empty(at.shape),
    backward=witness_gradients,
    tangents={"score": witness_tangent},
)
def witness(
    x: Tensor,
    score: Tensor,
    at: Tensor,
    kernel: KernelArguments,
    run: Run,
    weights: Tensor | None,
) -> Tensor:
    """(batch, m, d): meanⱼ wⱼ [k(xⱼ, z) sⱼ + ∇ k(xⱼ, z)] at each row z of `at`."""
    others = None if weights is None and is_same(at, x, kernel) else at
    if (field := compactly("witness", x, score, kernel, run, at=others, weights=weights)) is not None:
        return field
    problem, weights, largest = with_relative_weights(
        make_witness_problem(x, score, at, kernel, run), weights, "weights"
    )

    def compute(problem: Problem) -> Tensor:
        with run.bar("witness") as bar:
            sums = plan(problem.call("witness", run.backend)).witness(problem, bar, weights).div_(x.shape[1])
        return sums if weights is None else sums.mul_(largest[..., None])

    return without_overflow(compute, problem.for_pullbacks(), x.dtype).clone(memory_format=torch.contiguous_format)


@define(
    f"thin(Tensor x, Tensor score, int m, {KERNEL}, {OPTIONS})",
    fake=lambda x, score, m, *_: x.new_empty(x.shape[0], m, dtype=torch.int64),
    defers=False,
)
def thin(x: Tensor, score: Tensor, m: int, kernel: KernelArguments, run: Run) -> Tensor:
    """(batch, m): the indices of greedy Stein thinning."""
    return thin_sum([(x, score, kernel, None)], m, run)


# A sum of Stein kernels. Each has its points, scores, kernel, and float64 factor for each row.
Terms = Sequence[tuple[Tensor, Tensor, KernelArguments, Tensor | None]]


def _planned(terms: Terms, run: Run) -> tuple[Any, list[Summand]]:
    """The twin takes the whole sum if it must take any term."""
    summands = [Summand(make_problem(x, score, kernel, run), factor) for x, score, kernel, factor in terms]
    engines = [plan(summand.problem.call("thinning", run.backend)) for summand in summands]
    return Twin() if any(isinstance(engine, Twin) for engine in engines) else engines[0], summands


def thin_sum(terms: Terms, m: int, run: Run, features: Tensor | None = None) -> Tensor:
    (engine, summands), x = _planned(terms, run), terms[0][0]
    if m < 1:
        raise ValueError(f"m must be at least 1, not {m}")
    check_fits(8 * len(x) * m, x.device, f"m={m:,}")
    with run.bar("thinning") as bar:
        indices, objective = engine.thin(summands, m, bar, features)
    if not is_finite(objective):
        raise ResultOverflowError("the Stein kernel overflows torch.float64: rescale the points and scores")
    return indices


def columns_of_sum(terms: Terms, run: Run) -> Columns:
    engine, summands = _planned(terms, run)
    return engine.columns(summands)
