"""The radial profiles at unit bandwidth: the twin of csrc/common/profiles.h."""

from typing import NamedTuple

from torch import Tensor


class Derivatives(NamedTuple):
    value: Tensor  # φ
    slope: Tensor  # -2φ′
    curvature: Tensor  # -4φ″


def derivatives(profile: str, beta: float, r: Tensor) -> Derivatives:
    if profile == "rbf":
        value = (-0.5 * r).exp()
        return Derivatives(value, value, -value)
    if profile == "imq":
        inverse = (1 + r).reciprocal()
        value = inverse**-beta
        slope = -2 * beta * value * inverse
        return Derivatives(value, slope, (2 * beta - 2) * slope * inverse)
    z = (5 * r).sqrt()
    decay = (-z).exp()
    return Derivatives((1 + z + 5 / 3 * r) * decay, 5 / 3 * (1 + z) * decay, -25 / 3 * decay)


def twist(profile: str, beta: float, r: Tensor) -> Tensor | float:
    """2φ‴ / φ″. Matérn's is infinite at 0, where it only ever multiplies a squared distance."""
    if profile == "rbf":
        return -1.0
    return (2 * beta - 4) / (1 + r) if profile == "imq" else -5 * (5 * r).clamp(min=1e-36).rsqrt()
