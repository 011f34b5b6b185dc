"""Draws for a tensor on any device, from a generator on any other."""

import math

import numpy as np
import torch
from torch import Tensor


def _device(like: Tensor, generator: torch.Generator | None) -> torch.device:
    return like.device if generator is None else generator.device


def normal(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=_device(like, generator)).to(like.device)


def uniform(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=like.dtype, device=_device(like, generator)).to(like.device)


def signs(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    return normal(shape, like, generator).ge_(0).mul_(2).sub_(1)


def permutation(n: int, like: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.randperm(n, generator=generator, device=_device(like, generator)).to(like.device)


def draw_seed(generator: torch.Generator | None) -> int:
    return int(
        torch.randint(2**63 - 1, (), generator=generator, device="cpu" if generator is None else generator.device)
    )


class Stream:
    """Many draws like one tensor. For float32 on a CPU, NumPy's raw bits are several times faster than torch's."""

    def __init__(self, like: Tensor, generator: torch.Generator | None) -> None:
        self._like, self._generator = like, generator
        self._bits = np.random.SFC64(draw_seed(generator)) if like.is_cpu and like.dtype == torch.float32 else None

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        if self._bits is None:
            return uniform(shape, self._like, self._generator)
        count = math.prod(shape)
        words = torch.from_numpy(self._bits.random_raw((count + 1) // 2).view(np.int32)[:count])
        from_one_to_two = words.bitwise_and_(2**23 - 1).bitwise_or_(127 << 23).view(torch.float32)
        return from_one_to_two.sub_(1 - 2**-24).view(shape)  # the middles of 2²³ equal parts of (0, 1)

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        if self._bits is None:
            return normal(shape, self._like, self._generator)
        return self.uniform(shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))
