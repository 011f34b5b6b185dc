"""Tries the compact routine. It takes only arguments that are plainly right; None leaves the call to the tiles."""

import torch
from torch import Tensor

from stein_ext._backends.compact import Task
from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Call
from stein_ext._backends.profiles import shape_of
from stein_ext._ops.checks import metric_for
from stein_ext._ops.library import KernelArguments
from stein_ext._util import waits
from stein_ext._util.run import Run

_DTYPES = torch.float32, torch.float64


def _is_like(tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> bool:
    is_beside = tensor.is_cpu if x.is_cpu else tensor.device == x.device
    return is_beside and tensor.shape == shape and tensor.dtype is x.dtype


def compactly(
    goal: str,
    x: Tensor,
    score: Tensor,
    kernel: KernelArguments,
    run: Run,
    statistic: str = "v",
    upstream: Tensor | None = None,
    at: Tensor | None = None,
    weights: Tensor | None = None,
    value: Tensor | None = None,
    at_score: Tensor | None = None,
    operand: Tensor | None = None,
) -> Tensor | None:
    """For an `x` of (batch, n, d), or of (n, d) with a number for the bandwidth."""
    (bandwidth, preconditioner, name, c, beta), shape = kernel, x.shape
    if not 2 <= len(shape) <= 3 or 0 in shape or x.dtype not in _DTYPES or not _is_like(score, x, shape):
        return None
    (profile, length, gain), bandwidths, m = shape_of(name, c, beta), None, None
    if at is not None:
        if at.ndim != x.ndim or not (m := at.shape[-2]) or not _is_like(at, x, others := (*shape[:-2], m, shape[-1])):
            return None
        if at_score is not None and not _is_like(at_score, x, others):
            return None
        if operand is not None and not (
            operand.numel()
            and operand.ndim in (1, x.ndim)
            and _is_like(operand, x, others[:-1] + operand.shape[x.ndim - 1 :][:1])
        ):
            return None
    axes = 0 if preconditioner is None else preconditioner.ndim
    operation = "small " + goal if value is None else "small gradient with its value"
    compact = plan(Call(operation, x, run.backend, profile, axes, weights is not None, m))
    if compact is None or statistic not in ("u", "v", "root"):
        return None
    if weights is not None:
        if weights.shape != shape[:-1] or weights.dtype not in _DTYPES or weights.device != x.device:
            return None
        weights = weights.double().contiguous()
    if upstream is not None and not _is_like(upstream := upstream.contiguous(), x, shape[:-2]):
        return None
    if isinstance(bandwidth, float):
        length *= bandwidth
    elif x.ndim == 2 or bandwidth.shape != shape[:1] or bandwidth.dtype not in _DTYPES:
        return None
    elif not waits.is_remote(bandwidth) and len(values := set(bandwidth.tolist())) == 1:
        length *= values.pop()
    else:
        bandwidths = bandwidth.to(x.device)
    if metric := None if preconditioner is None else metric_for(preconditioner, x, run.backend):
        length *= metric.stretch
    if at is not None:
        at, at_score, operand = (None if each is None else each.contiguous() for each in (at, at_score, operand))
    task = Task(
        goal,
        x.contiguous(),
        score.contiguous(),
        profile,
        gain,
        length,
        bandwidths,
        statistic,
        upstream,
        at,
        weights,
        value,
        metric,
        at_score,
        operand,
    )
    return compact.run(task, run.progress)
