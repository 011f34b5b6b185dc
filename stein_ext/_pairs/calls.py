"""The calls that a training loop makes, with the least Python and the fewest waits for a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs.pairs import Pairs
from stein_ext._util.inputs import BackendName
from stein_ext._util.waits import waiting_once
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.kernels.radial import BuiltIn


def directly(
    goal: str,
    x: Any,
    score: Any,
    kernel: Any,
    backend: BackendName,
    progress: bool | None,
    check_finite: bool,
    statistic: str = "v",
) -> Tensor | None:
    """The "value" or the "witness" of a small, plain call, as a batch of one. None for any other call."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or type(score) is not Tensor:
        return None
    if not isinstance(kernel, BuiltIn) or kernel._own_methods:
        return None
    if type(kernel.bandwidth) is not float or kernel.preconditioner is not None:
        return None
    arguments = kernel.bandwidth, None, kernel._profile, *kernel._shape()
    return _ops.directly(goal, x, score, arguments, backend, progress, statistic, check_finite)


def through_pairs(
    use: Callable[[Pairs], Tensor],
    x: Tensor,
    scores: Tensor,
    kernel: Kernel | None,
    backend: BackendName,
    progress: bool | None,
    check_finite: bool,
) -> Tensor:
    """The median and the op then share one wait."""

    def compute() -> Tensor:
        return use(Pairs(x, scores, kernel, backend, progress, check_finite=check_finite))

    if torch.compiler.is_compiling() or (check_finite and not isinstance(as_kernel(kernel), BuiltIn)):
        return compute()
    return waiting_once(compute, x, check_finite)
