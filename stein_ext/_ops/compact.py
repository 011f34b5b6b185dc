"""Tries the compact routine. It takes only arguments that are plainly right; None leaves the call to the tiles."""

import torch
from torch import Tensor

from stein_ext._backends.compact import Task
from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Call
from stein_ext._backends.profiles import shape_of
from stein_ext._ops.library import KernelArguments
from stein_ext._util import waits
from stein_ext._util.run import Run

_DTYPES = torch.float32, torch.float64


def _is_like(tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> bool:
    is_beside = tensor.is_cpu if x.is_cpu else tensor.device == x.device
    return is_beside and tensor.shape == shape and tensor.dtype == x.dtype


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
) -> Tensor | None:
    (bandwidth, preconditioner, name, c, beta), shape = kernel, x.shape
    if len(shape) != 3 or 0 in shape or x.dtype not in _DTYPES:
        return None
    (batch, n, d), (profile, length, gain), bandwidths = shape, shape_of(name, c, beta), None
    if at is not None and not (at.ndim == 3 and at.numel() and _is_like(at, x, (batch, at.shape[1], d))):
        return None
    details = preconditioner is not None, weights is not None, None if at is None else at.shape[1]
    if (compact := plan(Call(f"small {goal}", x, run.backend, profile, *details))) is None:
        return None
    if weights is not None:
        if weights.shape != (batch, n) or weights.dtype not in _DTYPES or weights.device != x.device:
            return None
        weights = weights.double().contiguous()
    if not _is_like(score, x, shape) or statistic not in ("u", "v", "root"):
        return None
    if upstream is not None and not _is_like(upstream := upstream.contiguous(), x, (batch,)):
        return None
    if not isinstance(bandwidth, Tensor):
        length *= bandwidth
    elif bandwidth.shape != (batch,) or bandwidth.dtype not in _DTYPES:
        return None
    elif not waits.is_remote(bandwidth) and len(values := set(bandwidth.tolist())) == 1:
        length *= values.pop()
    else:
        bandwidths = bandwidth.to(x.device)
    x, score, at = x.contiguous(), score.contiguous(), None if at is None else at.contiguous()
    task = Task(goal, x, score, profile, gain, length, bandwidths, statistic, upstream, at, weights, value)
    return compact.run(task, run.progress)
