"""The ops that move or choose points."""

import torch
from torch import Tensor

from stein_ext._backends import select
from stein_ext._backends.problem import Problem
from stein_ext._ops.checks import make_problem, make_witness_problem, without_overflow
from stein_ext._ops.gradients import witness_gradients
from stein_ext._ops.library import KERNEL, OPTIONS, KernelArguments, define
from stein_ext._util.checks import ResultOverflowError, check_fits, is_finite
from stein_ext._util.progress import Progress


@define(
    f"witness(Tensor x, Tensor score, Tensor at, {KERNEL}, {OPTIONS})",
    fake=lambda x, score, at, *_: at.new_empty(at.shape),
    backward=witness_gradients,
)
def witness(
    x: Tensor, score: Tensor, at: Tensor, kernel: KernelArguments, backend: str, progress: bool | None
) -> Tensor:
    """(batch, m, d): meanⱼ [k(xⱼ, z) sⱼ + ∇ k(xⱼ, z)] at each row z of `at`."""
    problem = make_witness_problem(x, score, at, kernel)

    def compute(problem: Problem) -> Tensor:
        with Progress("witness", progress) as bar:
            return select(backend, x.device).witness(problem, bar).div_(x.shape[1])

    return without_overflow(compute, problem, x.dtype).clone(memory_format=torch.contiguous_format)


@define(
    f"thin(Tensor x, Tensor score, int m, {KERNEL}, {OPTIONS})",
    fake=lambda x, score, m, *_: x.new_empty(x.shape[0], m, dtype=torch.int64),
)
def thin(x: Tensor, score: Tensor, m: int, kernel: KernelArguments, backend: str, progress: bool | None) -> Tensor:
    """(batch, m): the indices of greedy Stein thinning."""
    problem = make_problem(x, score, kernel)
    if m < 1:
        raise ValueError(f"m must be at least 1, not {m}")
    check_fits(8 * len(x) * m, x.device, f"m={m:,}")
    with Progress("thinning", progress) as bar:
        indices, objective = select(backend, x.device).thin(problem, m, bar)
    if not is_finite(objective):
        raise ResultOverflowError("the Stein kernel overflows torch.float64: rescale the points and scores")
    return indices
