"""Draws for a tensor on any device, from a generator on any other."""

from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators of the CPU and the device, and restores them afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
