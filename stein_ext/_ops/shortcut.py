"""Tries the compact routine. It takes only arguments that are plainly right; None leaves the call to the tiles."""

import torch
from torch import Tensor

from stein_ext._backends import select
from stein_ext._backends.compact import Task
from stein_ext._backends.profiles import is_steep, shape_of
from stein_ext._ops.internals import PRIVATE
from stein_ext._ops.library import KernelArguments
from stein_ext._util import waits

_DTYPES = torch.float32, torch.float64


def _is_like(tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.shape == shape and tensor.dtype == x.dtype and tensor.device == x.device


def compactly(
    goal: str,
    x: Tensor,
    score: Tensor,
    kernel: KernelArguments | tuple[float, None, str, float, float],
    backend: str,
    progress: bool | None,
    statistic: str = "v",
    upstream: Tensor | None = None,
    at: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor | None:
    (bandwidth, preconditioner, profile, c, beta), shape = kernel, x.shape
    if preconditioner is not None or len(shape) != 3 or 0 in shape or x.dtype not in _DTYPES:
        return None
    batch, n, d = shape
    compact = select(backend, x.device).compact
    if at is not None and not (at.ndim == 3 and at.numel() and _is_like(at, x, (batch, at.shape[1], d))):
        return None
    if compact is None or not compact.serves(
        goal, batch, n, None if at is None else at.shape[1], d, weights is not None
    ):
        return None
    if weights is not None:
        if weights.shape != (batch, n) or weights.dtype not in _DTYPES or weights.device != x.device:
            return None
        weights = weights.double().contiguous()
    if not _is_like(score, x, shape) or statistic not in ("u", "v", "root"):
        return None
    if upstream is not None and not _is_like(upstream := upstream.contiguous(), x, (batch,)):
        return None
    (length, beta), bandwidths = shape_of(profile, c, beta), None
    gain = length ** (2 * beta)
    if isinstance(bandwidth, float):
        length *= bandwidth
    elif bandwidth.shape != (batch,) or bandwidth.dtype not in _DTYPES:
        return None
    elif not waits.is_remote(bandwidth) and len(values := set(bandwidth.tolist())) == 1:
        length *= values.pop()
    else:
        bandwidths = bandwidth.to(x.device)
    if is_steep(beta, x.dtype):
        return None
    x, score, at = x.contiguous(), score.contiguous(), None if at is None else at.contiguous()
    return compact.run(
        Task(goal, x, score, profile, beta, gain, length, bandwidths, statistic, upstream, at, weights), progress
    )


def directly(
    goal: str,
    x: Tensor,
    score: Tensor,
    kernel: tuple[float, None, str, float, float],
    backend: str,
    progress: bool | None,
    statistic: str,
    check_finite: bool,
) -> Tensor | None:
    """The same for (n, d) arrays, past the dispatcher, where nothing of torch's is there to see the op."""
    if PRIVATE is None or not PRIVATE.is_unobserved(x, score):
        return None
    if check_finite:
        return compactly(goal, x[None], score[None], kernel, backend, progress, statistic)
    return waits.waiting_once(
        lambda: compactly(goal, x[None], score[None], kernel, backend, progress, statistic), x, check_finite
    )
