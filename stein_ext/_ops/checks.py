"""The checks that stand between the ops' arguments and the kernels."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Problem, Sample
from stein_ext._backends.profiles import shape_of
from stein_ext._ops.algebra import factorise
from stein_ext._ops.library import KernelArguments
from stein_ext._util.checks import check_bandwidths, check_finite, check_tensor, is_finite, overflow_error
from stein_ext._util.memory import check_fits
from stein_ext._util.metric import Metric
from stein_ext._util.run import Run

# By a preconditioner that is still alive: a copy of its values, where they were factorised, and the result.
_metrics = WeakTensorKeyDictionary()


def metric_for(preconditioner: Tensor | None, x: Tensor, backend: str, *, is_constant: bool = True) -> Metric | None:
    """A constant one is factorised once. Its values are compared, since NumPy can change them unseen."""
    if preconditioner is None:
        return None
    d = x.shape[-1]
    if preconditioner.shape not in ((d,), (d, d)):
        raise ValueError(f"preconditioner has shape {tuple(preconditioner.shape)}, but x has {d} columns")
    if not is_constant:
        return factorise(preconditioner, x.device, backend)
    values, place, metric = _metrics.get(preconditioner, (None, None, None))
    if place != (here := (x.device, preconditioner.device, backend)) or not torch.equal(values, preconditioner):
        values = preconditioner.detach().clone()
        metric = factorise(values, x.device, backend)
        _metrics[preconditioner] = values, here, metric
    return metric


def _sample(x: Tensor, score: Tensor, names: tuple[str, str]) -> Sample:
    check_tensor(score, names[1], x.shape, x)
    sample = Sample(x.contiguous(), score.contiguous())
    check_finite(sample.x, names[0])
    check_finite(sample.score, names[1])
    return sample


def _bandwidths(bandwidth: Tensor | float, x: Tensor, is_constant: bool = True) -> Tensor:
    """Checked, and in float64 beside `x`."""
    if not isinstance(bandwidth, Tensor):
        return x.new_full(x.shape[:1], bandwidth, dtype=torch.float64)
    check_tensor(bandwidth, "bandwidth", x.shape[:1])
    check_bandwidths(bandwidth, x)
    if bandwidth.is_cpu and not x.is_cpu and is_constant and len(values := set(bandwidth.tolist())) == 1:
        return _bandwidths(values.pop(), x)  # a copy would wait for the card
    return bandwidth.to(x.device, torch.float64).contiguous()


def is_same(a: Tensor, b: Tensor, kernel: KernelArguments) -> bool:
    """Where autograd follows the torch operations, two views of one array may differ in their gradients."""
    if a is b or not isinstance(kernel.profile, str):
        return a is b
    return (a.data_ptr(), a.shape, a.stride(), a.dtype) == (b.data_ptr(), b.shape, b.stride(), b.dtype)


def make_problem(
    x: Tensor, score: Tensor, kernel: KernelArguments, run: Run, y: Tensor | None = None, score_y: Tensor | None = None
) -> Problem:
    bandwidth, preconditioner, profile, c, beta = kernel
    check_tensor(x, "x", ("batch", "n", "d"))
    rows = columns = _sample(x, score, ("x", "score"))
    if y is not None and score_y is not None:
        check_tensor(y, "y", (len(x), "m", x.shape[2]), x)
        columns = _sample(y, score_y, ("y", "score_y"))
    elif y is not None or score_y is not None:
        raise ValueError("y and score_y must be given together")
    is_built_in = isinstance(profile, str)  # its gradients are then other ops' work
    bandwidths, (shape, stretch, gain) = _bandwidths(bandwidth, x, is_built_in), shape_of(profile, c, beta)
    metric = metric_for(preconditioner, x, run.backend, is_constant=is_built_in)
    return Problem(rows, columns, bandwidths, shape, gain, stretch * (metric.stretch if metric else 1), metric)


def make_witness_problem(x: Tensor, score: Tensor, at: Tensor, kernel: KernelArguments, run: Run) -> Problem:
    """The rows are the points `at`, whose scores it ignores."""
    problem = make_problem(x, score, kernel, run)
    if is_same(at, x, kernel):
        return problem
    check_tensor(at, "at", (len(x), "m", x.shape[2]), x)
    check_finite(at, "at")
    at = at.contiguous()
    return replace(problem, rows=Sample(at, torch.zeros_like(at)))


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


def checked_product(problem: Problem, v: Tensor, x: Tensor, label: str, run: Run) -> Tensor:
    """The problem's matrix times `v`, in the dtype of `x`."""
    m = problem.columns.n
    if v.ndim == 3 and v.shape[1] != m:
        raise ValueError(f"v has {v.shape[1]} rows, but the matrix has {m} columns")
    check_tensor(v, "v", (len(x), m, "b"), x)
    check_finite(v, "v")
    check_fits(12 * len(x) * problem.rows.n * v.shape[2], x.device, f"a product of {problem.rows.n} × {v.shape[2]}")
    # Each column is brought near 1 by a power of two, so that its products neither overflow nor vanish.
    tiny = torch.finfo(v.dtype).tiny
    scale = v.detach().abs().amax(1, keepdim=True).clamp(min=tiny).log2_().floor_().sub_(1).exp2_().clamp(min=tiny)

    def compute(problem: Problem) -> Tensor:
        with run.bar(label) as bar:
            return plan(problem.call("product", run.backend)).matvec(problem, v / scale, bar).mul_(scale)

    return without_overflow(compute, problem, x.dtype)
