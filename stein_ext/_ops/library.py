"""Registers a Python function as a torch op, with its derivatives and its rule for vmap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

_library = torch.library.Library("stein_ext", "DEF")

_PLAIN_CPU = (
    torch.DispatchKeySet(torch.DispatchKey.CPU) | torch.DispatchKeySet(torch.DispatchKey.AutogradCPU)
).raw_repr()
_SHARED_BY_THE_BATCH = ("preconditioner", "multipliers")

Op = Callable[..., Tensor]
Gradients = dict[str, Tensor]
# Maps the names of the arguments that want a gradient, the output's gradient and the arguments to those gradients.
Backward = Callable[..., Gradients]

KERNEL = "Tensor bandwidth, Tensor? preconditioner, str profile, float c, float beta"
SAMPLES = f"Tensor x, Tensor score, Tensor? y, Tensor? score_y, {KERNEL}"
OPTIONS = "str backend='auto', bool? progress=None"


def _any_requires_grad(arguments: tuple[Any, ...]) -> bool:
    """torch._C has its own, which fails on our arguments in torch 2.6."""
    return any(getattr(argument, "requires_grad", False) for argument in arguments)


def _function_for(op: Any, backward: Backward | None) -> Any:
    """Left alone, torch would drop an op's derivatives silently. This gives the right ones, or raises.

    It serves one level of torch.func, as the derivative of a built-in op does.
    """
    names = [argument.name for argument in op._schema.arguments]

    class Function(_SingleLevelFunction):
        @staticmethod
        def forward(*arguments: Any) -> Tensor:
            # A Function switches both modes off, which would hide the op from the levels below.
            with (
                torch.set_grad_enabled(arguments[-1]),
                forward_ad._set_fwd_grad_enabled(True),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return op(*arguments[:-1])

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs[:-1]]
            ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs[:-1]))

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
            saved = zip(ctx.saved_tensors, ctx.constants, strict=True)
            arguments = [constant if value is None else value for value, constant in saved]
            wanted = {
                name: value for name, value, on in zip(names, arguments, ctx.needs_input_grad, strict=False) if on
            }
            gradients = backward(set(wanted), *upstream, *arguments) if backward else {}
            for name in wanted.keys() - gradients.keys():
                gradients[name] = _refuse(*upstream, wanted[name], f"{op._schema.name} is not differentiable in {name}")
            return *(gradients[name] if name in wanted else None for name in names), None

    Function.__name__ = Function.__qualname__ = op._schema.name.split("::")[1]
    return Function


def _vmap_rule(op: Any) -> Callable[..., tuple[Tensor, int]]:
    names = [argument.name for argument in op._schema.arguments]

    def rule(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
        size, given = info.batch_size, list(zip(names, arguments, axes, strict=False))
        if any(name in _SHARED_BY_THE_BATCH and axis is not None for name, _, axis in given):
            each = (
                [value.select(axis, i) if isinstance(axis, int) else value for _, value, axis in given]
                for i in range(size)
            )
            return torch.stack([op(*one) for one in each]), 0

        def folded(name: str, value: Any, axis: Any) -> Any:
            if not isinstance(value, Tensor) or name in _SHARED_BY_THE_BATCH:
                return value
            return (value.expand(size, *value.shape) if axis is None else value.movedim(axis, 0)).flatten(0, 1)

        return op(*(folded(*argument) for argument in given)).unflatten(0, (size, -1)), 0

    return rule


def define(signature: str, *, fake: Op, backward: Backward | None = None) -> Callable[[Op], Op]:
    """Decorates the implementation of `stein_ext::signature`, and returns the op in its place."""
    name = signature.split("(")[0]

    def register(implementation: Op) -> Op:
        _library.define(f"{signature} -> Tensor")
        op = getattr(torch.ops.stein_ext, name).default
        defaults = tuple(argument.default_value for argument in op._schema.arguments)  # torch leaves them out
        _library.impl(name, lambda *given: implementation(*given, *defaults[len(given) :]), "CompositeExplicitAutograd")
        torch.library.register_fake(f"stein_ext::{name}", fake, lib=_library)
        torch.library.register_vmap(f"stein_ext::{name}", _vmap_rule(op), lib=_library)
        function = _function_for(op, backward)

        def with_autograd(keys: Any, *arguments: Any) -> Tensor:
            arguments += defaults[len(arguments) :]
            if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and _any_requires_grad(arguments)):
                with enable_single_level_autograd_function():
                    return function.apply(*arguments, torch.is_grad_enabled())
            with torch._C._AutoDispatchBelowAutograd():
                # With no mode or subclass to serve, a second trip through the dispatcher would only cost time.
                return (implementation if keys.raw_repr() == _PLAIN_CPU else op)(*arguments)

        _library.impl(name, with_autograd, "Autograd", with_keyset=True)
        return op

    return register


@define("_refuse(Tensor upstream, Tensor like, str message)", fake=lambda _, like, __: torch.empty_like(like))
def _refuse(upstream: Tensor, like: Tensor, message: str) -> Tensor:
    """An op, so that a compiled graph fails only if its backward pass is run."""
    raise NotImplementedError(message)
