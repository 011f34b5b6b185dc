"""Tries the compact routine, after the few checks that it needs. None leaves the call to the tiles."""

import torch
from torch import Tensor

from stein_ext._backends import select
from stein_ext._backends.compact import serves
from stein_ext._backends.profiles import profile_named
from stein_ext._ops.library import KernelArguments
from stein_ext._util.checks import check_imq

_DTYPES = torch.float32, torch.float64


def compactly(
    goal: str,
    x: Tensor,
    score: Tensor,
    kernel: KernelArguments,
    backend: str,
    progress: bool | None,
    statistic: str = "v",
    upstream: float = 1.0,
) -> Tensor | None:
    (bandwidth, preconditioner, profile, c, beta), shape = kernel, x.shape
    if preconditioner is not None or len(shape) != 3 or shape[0] != 1 or not shape[2] or not serves(goal, *shape[1:]):
        return None
    if not (x.is_cpu and score.is_cpu and score.shape == shape and score.dtype == x.dtype and x.dtype in _DTYPES):
        return None
    if bandwidth.shape != (1,) or bandwidth.dtype not in _DTYPES or statistic not in ("u", "v", "root"):
        return None
    if profile_named(profile).has_shape:
        check_imq(c, beta)
    else:
        c, beta = 1.0, 0.0
    length, compact = bandwidth.item() * c, select(backend, x.device).compact
    if compact is None or not 1e-15 < length < 1e15:
        return None
    return compact.run(
        goal, x.contiguous(), score.contiguous(), profile, beta, c ** (2 * beta), length, progress, statistic, upstream
    )
