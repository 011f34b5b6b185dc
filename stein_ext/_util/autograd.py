"""Differentiating a user's function, whatever mode torch is in."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")


def with_autograd(function: Callable[..., _Result], x: Tensor, *more: Tensor) -> _Result:
    """Calls a function that differentiates with torch.func, which inference mode would defeat."""
    points = x, *more
    if torch.compiler.is_compiling() or not (
        torch.is_inference_mode_enabled() or any(each.is_inference() for each in points)
    ):
        return function(*points)
    keep_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(keep_graph):
        return function(*(each.clone() for each in points))


def _nodes_of(tensor: Tensor) -> list[Any]:
    nodes: list[Any] = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        earlier = dict.fromkeys(each for each, _ in node.next_functions if each is not None and each not in seen)
        seen.update(earlier)
        nodes += earlier
    return nodes


def leaves_of(tensor: Tensor) -> list[Tensor]:
    """The leaves of autograd from which it was computed."""
    return [node.variable for node in _nodes_of(tensor) if hasattr(node, "variable")]


def share_a_step(a: Tensor, b: Tensor) -> bool:
    """Whether both were computed from some tensor that is no leaf."""
    return any(not hasattr(node, "variable") for node in set(_nodes_of(a)) & set(_nodes_of(b)))
