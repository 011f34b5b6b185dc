"""The radial profiles at unit bandwidth: the twin of csrc/common/profiles.h."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._util.checks import check_imq

_STEEPEST_FLOAT32_BETA = -4.0


class Derivatives(NamedTuple):
    value: Tensor  # φ
    slope: Tensor  # -2φ′
    curvature: Tensor  # -4φ″


class Profile(NamedTuple):
    """Functions of r and beta."""

    derivatives: Callable[[Tensor, float], Derivatives]
    twist: Callable[[Tensor, float], Tensor | float]  # 2φ‴ / φ″
    has_shape: bool = False  # whether c and beta apply


def _rbf(r: Tensor, _: float) -> Derivatives:
    value = (-0.5 * r).exp()
    return Derivatives(value, value, -value)


def _imq(r: Tensor, beta: float) -> Derivatives:
    inverse = (1 + r).reciprocal()
    value = inverse**-beta
    slope = -2 * beta * value * inverse
    return Derivatives(value, slope, (2 * beta - 2) * slope * inverse)


def _matern52(r: Tensor, _: float) -> Derivatives:
    z = (5 * r).sqrt()
    decay = (-z).exp()
    return Derivatives((1 + z + 5 / 3 * r) * decay, 5 / 3 * (1 + z) * decay, -25 / 3 * decay)


PROFILES = {
    "rbf": Profile(_rbf, lambda r, beta: -1.0),
    "imq": Profile(_imq, lambda r, beta: (2 * beta - 4) / (1 + r), has_shape=True),
    # This twist is infinite at 0, where it only ever multiplies a squared distance.
    "matern52": Profile(_matern52, lambda r, beta: -5 * (5 * r).clamp(min=1e-36).rsqrt()),
}


def profile_named(name: str) -> Profile:
    if name not in PROFILES:
        raise ValueError(f"profile must be one of {', '.join(map(repr, PROFILES))}, not {name!r}")
    return PROFILES[name]


def shape_of(profile: str, c: float, beta: float) -> tuple[float, float]:
    """The checked c and beta, or neutral ones for a profile without them."""
    if not profile_named(profile).has_shape:
        return 1.0, 0.0
    check_imq(c, beta)
    return c, beta


def is_steep(beta: float, dtype: torch.dtype) -> bool:
    """Whether the power would magnify the rounding of 1 + r, and a GPU's error in its logarithm, past the promise."""
    return dtype == torch.float32 and beta < _STEEPEST_FLOAT32_BETA


def native_name(profile: str, beta: float) -> str:
    """IMQ's default power has code of its own."""
    return "imq_half" if profile == "imq" and beta == -0.5 else profile
