"""The checks that stand between the ops' arguments and the kernels."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem, Sample
from stein_ext._backends.profiles import profile_named
from stein_ext._ops.library import KernelArguments
from stein_ext._util.checks import check_bandwidth, check_finite, check_imq, check_tensor, is_finite, overflow_error
from stein_ext._util.metric import Metric, factorise


def metric_for(preconditioner: Tensor | None, x: Tensor) -> Metric | None:
    if preconditioner is None:
        return None
    d = x.shape[-1]
    if preconditioner.shape not in ((d,), (d, d)):
        raise ValueError(f"preconditioner has shape {tuple(preconditioner.shape)}, but x has {d} columns")
    return factorise(preconditioner, x.device)


def _sample(x: Tensor, score: Tensor, names: tuple[str, str]) -> Sample:
    check_tensor(score, names[1], x.shape, x)
    sample = Sample(x.contiguous(), score.contiguous())
    check_finite(sample.x, names[0])
    check_finite(sample.score, names[1])
    return sample


def make_problem(
    x: Tensor, score: Tensor, kernel: KernelArguments, y: Tensor | None = None, score_y: Tensor | None = None
) -> Problem:
    bandwidth, preconditioner, profile, c, beta = kernel
    check_tensor(x, "x", ("batch", "n", "d"))
    rows = columns = _sample(x, score, ("x", "score"))
    if y is not None and score_y is not None:
        check_tensor(y, "y", (len(x), "m", x.shape[2]), x)
        columns = _sample(y, score_y, ("y", "score_y"))
    elif y is not None or score_y is not None:
        raise ValueError("y and score_y must be given together")
    check_tensor(bandwidth, "bandwidth", x.shape[:1])
    for value in bandwidth.tolist():
        check_bandwidth(value)
    if profile_named(profile).has_shape:
        check_imq(c, beta)
    else:
        c, beta = 1.0, 0.0
    metric = metric_for(preconditioner, x)
    bandwidth = (bandwidth if bandwidth.device == x.device else bandwidth.to(x.device)).double().contiguous()
    stretch = c * (metric.stretch if metric else 1)
    return Problem(rows, columns, bandwidth, profile, beta, c ** (2 * beta), stretch, metric)


def make_witness_problem(x: Tensor, score: Tensor, at: Tensor, kernel: KernelArguments) -> Problem:
    """The rows are the points `at`, with a stand-in for the scores that they lack."""
    problem = make_problem(x, score, kernel)
    check_tensor(at, "at", (len(x), "m", x.shape[2]), x)
    check_finite(at, "at")
    at = at.contiguous()
    return replace(problem, rows=Sample(at, at))


def without_overflow(compute: Callable[[Problem], Tensor], problem: Problem, dtype: torch.dtype) -> Tensor:
    """The result as `dtype`. Float32 tiles can overflow where the result does not, so float64 gets a try."""
    result = compute(problem)
    result = result.float() if dtype == torch.float32 else result
    if is_finite(result):
        return result
    if problem.rows.x.dtype == torch.float32:
        del result
        return without_overflow(compute, problem.widened(), dtype)
    raise overflow_error(dtype)
