"""The shortest ways to the compact routine, for eager calls on a CPU that nothing but autograd observes.

Each takes (n, d) points with a number for the bandwidth, and leaves to the ops whatever the routine declines.
"""

from typing import Any

import torch
from torch import Tensor

from stein_ext._ops import sums
from stein_ext._ops.compact import compactly
from stein_ext._ops.gradients import discrepancy_gradients
from stein_ext._ops.internals import PRIVATE
from stein_ext._ops.library import KernelArguments
from stein_ext._util import waits
from stein_ext._util.checks import is_concrete
from stein_ext._util.run import Run

_MOST_VALUES = 2**16  # beyond these, the ops' own overhead does not show, and they would try the routine again


def _is_eager(x: Tensor, kernel: KernelArguments, constants: tuple[Any, ...], leaves: tuple[Tensor, ...] = ()) -> bool:
    if torch.compiler.is_compiling() or not PRIVATE or not isinstance(kernel.profile, str) or waits.is_remote(x):
        return False
    return PRIVATE.is_unobserved(constants + kernel[:2], leaves)


def at_once(goal: str, x: Tensor, score: Tensor, kernel: KernelArguments, run: Run, **arrays: Any) -> Tensor | None:
    if _is_eager(x, kernel, (x, score, *arrays.values())) and x.numel() <= _MOST_VALUES:
        return compactly(goal, x, score, kernel, run, **arrays)
    return None


class _KnownGradients(torch.autograd.Function):
    """A discrepancy whose gradients came from the same pass over the pairs as its value."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, score: Tensor, known: tuple[Any, ...]) -> Tensor:
        value, gradients, weights, kernel, *ctx.options = known
        # Saved, so that autograd sees a change in place.
        parts = [each if isinstance(each, Tensor) else None for each in kernel[:2]]
        ctx.save_for_backward(x, score, gradients, weights, *parts)
        ctx.kernel = kernel
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, score, gradients, weights, *_ = ctx.saved_tensors
        if not torch.is_grad_enabled() and is_concrete(upstream):
            is_single = upstream.numel() == 1
            found = gradients * (upstream if is_single else upstream.view(-1, *[1] * (gradients.ndim - 1)))
            if (is_single and abs(upstream.item()) <= 1) or waits.is_finite(found):
                return (*found.unbind(-3), None) if ctx.needs_input_grad[0] else (None, found, None)
        # For a second derivative, a batch of upstream gradients, or the error that names a bad one.
        wanted = {name for name, is_wanted in zip(("x", "score"), ctx.needs_input_grad, strict=False) if is_wanted}
        pull, rows, scores = (each[None] if x.ndim == 2 else each for each in (upstream, x, score))
        kernel = ctx.kernel._replace(
            bandwidth=torch.as_tensor(ctx.kernel.bandwidth, dtype=torch.float64, device=x.device).expand(len(rows))
        )
        each = discrepancy_gradients(wanted, pull, rows, scores, weights, kernel, *ctx.options)
        return *(each[name].view(x.shape) if name in wanted else None for name in ("x", "score")), None


def discrepancy(
    x: Tensor, score: Tensor, weights: Tensor | None, kernel: KernelArguments, statistic: str, run: Run
) -> Tensor:
    """The op of that name. With `weights`, or a tensor for the bandwidth, `x` has a batch."""
    if torch.is_grad_enabled() and (x.requires_grad or score.requires_grad):
        if _is_eager(x, kernel, (weights,), (x, score)):
            goal, value = "gradient" if x.requires_grad else "scores", x.new_empty(x.shape[:-2])
            gradients = compactly(goal, x, score, kernel, run, statistic, weights=weights, value=value)
            if gradients is not None:
                return _KnownGradients.apply(x, score, (value, gradients, weights, kernel, statistic, run))
    elif x.ndim == 2 and (found := at_once("value", x, score, kernel, run, statistic=statistic)) is not None:
        return found
    if x.ndim == 2:
        return sums.discrepancy(x[None], score[None], weights, kernel, statistic, run).view(())
    return sums.discrepancy(x, score, weights, kernel, statistic, run)
