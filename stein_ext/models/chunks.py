"""Evaluating a model on a few thousand rows at a time, which is right only if it treats each row alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stein_ext._util.autograd import leaves_of, share_a_step
from stein_ext._util.checks import is_concrete

RowFunction = Callable[[Tensor], Tensor]  # (..., n, d) to the same

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES, _GPU_FACTOR = 4096, 64, 2**20, 16
_MOST_KEPT_GRAPHS = 4
_PROBED_ROWS, _REPEATS = 4, 16
_AGREEMENT = 0.05  # of the largest score. Half precision and adaptive solvers stay far below it


def in_chunks(function: RowFunction, x: Tensor, keeps_graph: bool = True) -> Tensor:
    """Past a few chunks, no chunk's graph is kept: a backward pass evaluates each again."""
    if torch.compiler.is_compiling():
        return function(x) if keeps_graph else function(x).detach()
    size = max(_FEWEST_ROWS, min(_MOST_ROWS, _MOST_VALUES // x.shape[-1])) * (1 if x.is_cpu else _GPU_FACTOR)
    chunks = x.split(size, -2) if x.shape[-2] > size else []
    if not chunks or (first := _or_none(function, chunks[0])) is None:
        return function(x) if keeps_graph else function(x).detach()
    if keeps_graph and first.requires_grad and (len(chunks) <= _MOST_KEPT_GRAPHS or not _repeats(function, x)):
        return torch.cat([first, *map(function, chunks[1:])], -2)
    if not is_concrete(first) or torch.autograd.forward_ad.unpack_dual(first).tangent is not None:
        return torch.cat([first, *map(function, chunks[1:])], -2)
    scores, leaves = torch.empty_like(x, requires_grad=False), dict[Tensor, None]()
    del first
    for chunk, place in zip(x.detach().split(size, -2), scores.split(size, -2), strict=True):
        place.copy_((values := function(chunk)).detach())
        leaves |= dict.fromkeys(leaves_of(values) if keeps_graph else ())
        del values
    if not (keeps_graph and torch.is_grad_enabled() and (leaves or x.requires_grad)):
        return scores
    return _Recomputed.apply(function, size, scores, x, *leaves)


def _or_none(function: RowFunction, x: Tensor) -> Tensor | None:
    """A function that holds an array with a row for each point takes only all of them."""
    try:
        return function(x)
    except Exception:
        return None


def _differ(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() > _AGREEMENT * a.abs().max().maximum(b.abs().max()))


def _repeats(function: RowFunction, x: Tensor) -> bool:
    """Whether it can be evaluated again later: it is not random, and no transform of torch.func is at work.

    Nor may it hold a tensor computed from its parameters, since the gradients would then bypass that tensor.
    """
    try:
        rows = x[..., :_FEWEST_ROWS, :].detach().requires_grad_()
    except RuntimeError:
        return False
    first, second = function(rows), function(rows)
    return torch.equal(first, second) and not share_a_step(first, second)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: RowFunction, size: int, scores: Tensor, *inputs: Tensor) -> Tensor:
        context.function, context.size = function, size
        context.mark_dirty(scores)
        context.save_for_backward(scores, *inputs)
        return scores

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scores, x, *leaves = context.saved_tensors
        if (keeps_graph := torch.is_grad_enabled()) and x.requires_grad:
            raise RuntimeError("a model's scores at so many points have no second derivative in x: pass an array")
        totals, parts = [torch.zeros_like(leaf) for leaf in leaves], list[Tensor]()
        for chunk, before, weights in zip(
            *(each.split(context.size, -2) for each in (x, scores, upstream)), strict=True
        ):
            with torch.enable_grad():
                values = context.function(chunk := chunk.detach().requires_grad_(x.requires_grad))
            if _differ(values, before):
                raise RuntimeError("the model has changed since its scores were taken, so their gradient is lost")
            inputs = [*leaves, chunk] if x.requires_grad else leaves
            if values.requires_grad:
                gradients = torch.autograd.grad(values, inputs, weights, True, keeps_graph, materialize_grads=True)
            else:
                gradients = tuple(map(torch.zeros_like, inputs))
            totals = [total + gradient for total, gradient in zip(totals, gradients, strict=False)]
            parts += gradients[len(leaves) :]
        return None, None, None, torch.cat(parts, -2) if parts else None, *totals


def check_rows_apart(function: RowFunction, x: Tensor, scores: Tensor, name: str) -> bool:
    """The last rows, scored by themselves and in reverse, must get the scores that they had among all.

    Returns whether that has shown anything.
    """
    n, d = x.shape[-2:]
    # A function of one point may index as many rows as there are columns.
    for count in min(_PROBED_ROWS, n // 2), min(d, n - 1):
        rows = x.detach()[..., n - count :, :].flip(-2)
        if count and (alone := _or_none(function, rows)) is not None:
            expected = scores.detach()[..., n - count :, :].flip(-2)
            if not _differ(alone.detach(), expected):
                return count >= _PROBED_ROWS and _differ(expected, expected.flip(-2))
            if all(torch.equal(alone, function(rows)) for _ in range(_REPEATS)):  # a random score cannot be judged
                raise ValueError(
                    f"{name} gives a row another value alone than among the others, so it is no score of each row. "
                    "If it is written for one point, as torch.func.grad(log_prob) is, wrap it in vmap"
                )
            break
    return False
