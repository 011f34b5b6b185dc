"""The radial profiles at unit bandwidth, u in their terms, and when products may stand in for differences.

This is the twin of csrc/common/profiles.h and pair.h.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stein_ext._util.checks import check_imq

_STEEPEST_FLOAT32_BETA = -2.0
# For `trusted_norm`: a promised tolerance over a unit roundoff, with a margin.
FLOAT32_PRODUCTS, FLOAT32_POINTS = 48.0, 17_000.0
FLOAT64_PRODUCTS = {torch.float32: 3e6, torch.float64: 3e2}  # by the dtype whose promise is to be kept


Factors = tuple[float, float]  # of the slope and the curvature


class Derivatives(NamedTuple):
    value: Tensor  # φ
    slope: Tensor  # -2φ′
    curvature: Tensor  # -4φ″


def stein_value(phi: Derivatives, scores: Tensor, cross: Tensor, metric: Tensor, factors: Factors = (1, 1)) -> Tensor:
    """u, from scores = sᵀt, cross = (s - t)ᵀm + tr(precision) and metric = |m|², where m = precision (x - y)."""
    return (
        (phi.value * scores)
        .addcmul_(phi.slope, cross, value=factors[0])
        .addcmul_(phi.curvature, metric, value=factors[1])
    )


class Profile:
    name = ""  # to the compiled kernels, if they have it. Only those have closed forms for their gradients
    beta = 0.0
    sensitivity: float  # the relative change of u per unit of error in r
    parameters: Sequence[Tensor] = ()  # tensors of its own that want gradients
    holds_in_float32 = False  # whether the twin may work there. Not for a profile whose kernels it specifies
    twin: Any = None  # in place of the usual one

    def derivatives(self, r: Tensor) -> Derivatives:
        raise NotImplementedError

    def value(self, r: Tensor) -> Tensor:
        return self.derivatives(r).value

    def factored(self, r: Tensor) -> tuple[Derivatives, Factors]:
        """The same, short of any factors that would cost a pass over a tile."""
        return self.derivatives(r), (1, 1)

    def twist(self, r: Tensor) -> Tensor | float:
        """2φ‴ / φ″."""
        raise NotImplementedError

    def trusted_norm(self, budget: float, d: int) -> float:
        """The squared distance from the centre within which rounding errors in a point's d coordinates are harmless."""
        return budget / ((2 + math.sqrt(min(d, 256)) / 2) * (self.sensitivity + 1 / d))

    def is_steep(self, dtype: torch.dtype) -> bool:
        """Whether the power would magnify the rounding of 1 + r, and a GPU's error in its logarithm, too much."""
        return dtype == torch.float32 and self.beta < _STEEPEST_FLOAT32_BETA


class Rbf(Profile):
    name, sensitivity = "rbf", 0.5

    def derivatives(self, r: Tensor) -> Derivatives:
        value = (-0.5 * r).exp()
        return Derivatives(value, value, -value)

    def twist(self, r: Tensor) -> float:
        return -1.0


class Imq(Profile):
    def __init__(self, beta: float) -> None:
        self.name = "imq_half" if beta == -0.5 else "imq"  # the default power has code of its own
        self.beta, self.sensitivity = beta, 1 - beta

    def value(self, r: Tensor) -> Tensor:
        return (1 + r) ** self.beta

    def derivatives(self, r: Tensor) -> Derivatives:
        inverse = (1 + r).reciprocal()
        value = inverse**-self.beta
        slope = -2 * self.beta * value * inverse
        return Derivatives(value, slope, (2 * self.beta - 2) * slope * inverse)

    def twist(self, r: Tensor) -> Tensor:
        return (2 * self.beta - 4) / (1 + r)


class Matern52(Profile):
    name, sensitivity = "matern52", 2.5

    def derivatives(self, r: Tensor) -> Derivatives:
        z = (5 * r).sqrt()
        decay = (-z).exp()
        return Derivatives((1 + z + 5 / 3 * r) * decay, 5 / 3 * (1 + z) * decay, -25 / 3 * decay)

    def twist(self, r: Tensor) -> Tensor:
        """Infinite at 0, where it only ever multiplies a squared distance."""
        return -5 * (5 * r).clamp(min=1e-36).rsqrt()


RBF = Rbf()
# By the names that the kernels know. IMQ's general power is here at one value, which stands for all.
PROFILES: dict[str, Profile] = {each.name: each for each in (RBF, Imq(-0.5), Imq(-0.7), Matern52())}


class Shape(NamedTuple):
    """k = gain · profile(r / stretch²)."""

    profile: Profile
    stretch: float = 1.0
    gain: float = 1.0


def shape_of(profile: str | Profile, c: float, beta: float) -> Shape:
    """From an op's arguments."""
    return _built_in(profile, c, beta) if isinstance(profile, str) else Shape(profile)


@lru_cache
def _built_in(name: str, c: float, beta: float) -> Shape:
    if name == "imq":
        check_imq(c, beta)
        return Shape(Imq(beta), c, c ** (2 * beta))
    if name not in (names := [each for each in PROFILES if each != "imq_half"]):
        raise ValueError(f"profile must be one of {', '.join(map(repr, names))}, not {name!r}")
    return Shape(PROFILES[name])
