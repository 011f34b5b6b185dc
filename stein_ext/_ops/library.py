"""Registers a Python function as a torch op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_library = torch.library.Library("stein_ext", "DEF")

_PLAIN_CPU = (
    torch.DispatchKeySet(torch.DispatchKey.CPU) | torch.DispatchKeySet(torch.DispatchKey.AutogradCPU)
).raw_repr()

Op = Callable[..., Tensor]
# Maps the output's gradient and the op's arguments to the gradients of its leading arguments.
Backward = Callable[..., tuple[Tensor | None, ...]]

KERNEL = "Tensor bandwidth, Tensor? preconditioner, str profile, float c, float beta"
OPTIONS = "str backend='auto', bool? progress=None"


def _function_for(name: str, op: Op, backward: Backward | None) -> Any:
    """Left alone, torch would drop an op's derivatives silently. This gives the right ones, or raises."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(*arguments: Any) -> Tensor:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*arguments)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
            if backward is not None:
                ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
            if backward is None:
                raise NotImplementedError(f"stein_ext::{name} is not differentiable")
            saved = zip(ctx.saved_tensors, ctx.constants, strict=True)
            gradients = backward(*upstream, *(constant if value is None else value for value, constant in saved))
            return *gradients, *[None] * (len(ctx.constants) - len(gradients))

    Function.__name__ = Function.__qualname__ = name
    return Function


def define(signature: str, *, fake: Op, backward: Backward | None = None) -> Callable[[Op], Op]:
    """Decorates the implementation of `stein_ext::signature`, and returns the op in its place."""
    name = signature.split("(")[0]

    def register(implementation: Op) -> Op:
        _library.define(f"{signature} -> Tensor")
        _library.impl(name, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"stein_ext::{name}", fake, lib=_library)
        op: Op = getattr(torch.ops.stein_ext, name).default
        function = _function_for(name, op, backward)

        def with_autograd(keys: Any, *arguments: Any) -> Tensor:
            if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
                return function.apply(*arguments)
            with torch._C._AutoDispatchBelowAutograd():
                # With no mode or subclass to serve, a second trip through the dispatcher would only cost time.
                return (implementation if keys.raw_repr() == _PLAIN_CPU else op)(*arguments)

        _library.impl(name, with_autograd, "Autograd", with_keyset=True)
        return op

    return register
