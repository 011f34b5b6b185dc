"""The ops that move or choose points."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from stein_ext._backends import select
from stein_ext._backends.problem import Problem, Summand
from stein_ext._ops.checks import is_same, make_problem, make_witness_problem, without_overflow
from stein_ext._ops.gradients import witness_gradients
from stein_ext._ops.library import CHECK, KERNEL, OPTIONS, KernelArguments, define
from stein_ext._ops.shortcut import compactly
from stein_ext._ops.weights import with_relative_weights
from stein_ext._util.checks import ResultOverflowError, is_finite
from stein_ext._util.greedy import Columns
from stein_ext._util.memory import check_fits
from stein_ext._util.progress import Progress


@define(
    f"witness(Tensor x, Tensor score, Tensor at, {KERNEL}, {OPTIONS}, Tensor? weights=None, {CHECK})",
    fake=lambda x, score, at, *_: at.new_empty(at.shape),
    backward=witness_gradients,
)
def witness(
    x: Tensor,
    score: Tensor,
    at: Tensor,
    kernel: KernelArguments,
    backend: str,
    progress: bool | None,
    weights: Tensor | None,
) -> Tensor:
    """(batch, m, d): meanⱼ wⱼ [k(xⱼ, z) sⱼ + ∇ k(xⱼ, z)] at each row z of `at`."""
    others = None if weights is None and is_same(at, x) else at
    if (field := compactly("witness", x, score, kernel, backend, progress, at=others, weights=weights)) is not None:
        return field
    problem, weights, largest = with_relative_weights(make_witness_problem(x, score, at, kernel), weights, "weights")

    def compute(problem: Problem) -> Tensor:
        with Progress("witness", progress) as bar:
            sums = select(backend, x.device).witness(problem, bar, weights).div_(x.shape[1])
        return sums if weights is None else sums.mul_(largest[..., None])

    return without_overflow(compute, problem, x.dtype).clone(memory_format=torch.contiguous_format)


@define(
    f"thin(Tensor x, Tensor score, int m, {KERNEL}, {OPTIONS})",
    fake=lambda x, score, m, *_: x.new_empty(x.shape[0], m, dtype=torch.int64),
    defers=False,
)
def thin(x: Tensor, score: Tensor, m: int, kernel: KernelArguments, backend: str, progress: bool | None) -> Tensor:
    """(batch, m): the indices of greedy Stein thinning."""
    return thin_sum([(x, score, kernel, None)], m, backend, progress)


# A sum of Stein kernels. Each has its points, scores, kernel, and float64 factor for each row.
Terms = Sequence[tuple[Tensor, Tensor, KernelArguments, Tensor | None]]


def _summands(terms: Terms) -> list[Summand]:
    return [Summand(make_problem(x, score, kernel), factor) for x, score, kernel, factor in terms]


def thin_sum(terms: Terms, m: int, backend: str, progress: bool | None) -> Tensor:
    x = terms[0][0]
    return thinned(partial(select(backend, x.device).thin, _summands(terms)), x, m, progress)


def columns_of_sum(terms: Terms, backend: str) -> Columns:
    return select(backend, terms[0][0].device).columns(_summands(terms))


def thinned(run: Callable[[int, Progress], tuple[Tensor, Tensor]], x: Tensor, m: int, progress: bool | None) -> Tensor:
    """The indices from `run`, between the checks of `m` and of its objective."""
    if m < 1:
        raise ValueError(f"m must be at least 1, not {m}")
    check_fits(8 * len(x) * m, x.device, f"m={m:,}")
    with Progress("thinning", progress) as bar:
        indices, objective = run(m, bar)
    if not is_finite(objective):
        raise ResultOverflowError("the Stein kernel overflows torch.float64: rescale the points and scores")
    return indices
