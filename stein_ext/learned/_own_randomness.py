"""A user's critic whose dropout draws from a generator of its own. Threads would share the global one."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_TAKE_A_GENERATOR = (torch.rand, torch.randn, torch.bernoulli, torch.normal, Tensor.bernoulli, Tensor.bernoulli_)
_TAKE_A_GENERATOR += (Tensor.uniform_, Tensor.normal_, Tensor.exponential_)  # type: ignore[assignment]
# With the dimensions that share one draw.
_DROPOUTS = {functional.dropout: 0, functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}
_SELU_FLOOR = -1.7580993408473766


class _Drawing(TorchFunctionMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _TAKE_A_GENERATOR and kwargs.get("generator") is None:
            return func(*args, **kwargs | {"generator": self._generator})
        if func in (torch.rand_like, torch.randn_like):
            empty = torch.empty_like(*args, **kwargs)
            return (empty.uniform_ if func is torch.rand_like else empty.normal_)(generator=self._generator)
        if (func in _DROPOUTS or func is functional.alpha_dropout) and kwargs["training"] and 0 < kwargs["p"] < 1:
            x, p, shared = args[0], kwargs["p"], _DROPOUTS.get(func, 0)
            shape = (*x.shape[: x.ndim - shared], *[1] * shared)
            kept = torch.empty(shape, dtype=x.dtype, device=x.device).bernoulli_(1 - p, generator=self._generator)
            if func in _DROPOUTS:
                return x * kept.div_(1 - p)
            return (x * kept + _SELU_FLOOR * (1 - kept - p)) * ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
        return func(*args, **kwargs)


class WithOwnRandomness(nn.Module):
    def __init__(self, critic: nn.Module, seed: int, device: torch.device) -> None:
        super().__init__()
        self.critic, self._generator = critic, torch.Generator(device).manual_seed(seed)

    def forward(self, x: Tensor) -> Tensor:
        with _Drawing(self._generator):
            return self.critic(x)
