"""The parts' statistics under shared random signs, and their one p-value. Row 0 of each array is the sample's own."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util import random as _random
from stein_ext._util.packing import unpack
from stein_ext.gof._resampling.multipliers import rademacher_signs
from stein_ext.gof._resampling.signs import unskewed

_VALUES_AT_ONCE = 2**21
_NOTABLE_SKEW = 0.1  # times the sum
_BODY, _TAIL = 0.2, 0.02  # two tail probabilities, through which a part's log p-value is taken to be linear


def draw_signs(draws: int, blocks: int, generator: torch.Generator | None) -> Tensor:
    return unpack(
        rademacher_signs(_random.draw_seed(generator), range(blocks), draws, torch.device("cpu")), blocks, torch.float32
    ).T


def largest_squares(sums: Tensor, signs: Tensor, inflation: Tensor) -> tuple[Tensor, Tensor]:
    """For (blocks, kinds, d): each equation's standardised sum, and each row of signs' largest square of them.

    `inflation` is the variance that the sample's own sums have, over that which independent blocks would give.
    """
    scaled = (sums / sums.abs().amax(0)).nan_to_num_(0, 0, 0)
    unit = (scaled / scaled.norm(dim=0)).nan_to_num_(0, 0, 0)
    t, skews = unit.sum(0) / inflation.sqrt(), unit.pow(3).sum(0)
    # Signs make every sum symmetric, which a skewed one far in its tail is not.
    # A sum is large when it has missed its rare terms, and then shows no skew. Its kind's other sums still do.
    own, pooled = unskewed(t, skews), unskewed(t, skews.mean(1, keepdim=True))
    own = torch.where(
        skews.mean(1, keepdim=True) * t < -_NOTABLE_SKEW, pooled.where(pooled.abs() < own.abs(), own), own
    )
    largest = signs.new_zeros(len(signs))
    for part in unit.flatten(1).float().split(max(1, _VALUES_AT_ONCE // len(signs)), 1):
        largest = largest.maximum(unskewed(signs @ part, signs @ part.pow(3)).abs_().amax(1))
    largest = largest.double()
    largest[0] = own.abs().max()
    return own, largest.square()


def quadratic(gram: Tensor, signs: Tensor, inflation: float, is_dependent: bool) -> Tensor:
    """The forms over pairs of blocks that are independent."""
    apart = gram.tril(-2 if is_dependent else -1)
    apart = (apart / apart.abs().max()).nan_to_num_(0, 0, 0).float()
    values = (signs @ apart).mul_(signs).sum(1).double()
    values[0] /= inflation
    return values


class Scale(NamedTuple):
    """Turns a part's statistic into evidence: about log(weight / its own p-value), without the draws' floor."""

    offset: float
    slope: float

    @classmethod
    def of(cls, values: Tensor, weight: float) -> "Scale":
        body, tail = np.quantile(values.numpy(), [1 - _BODY, 1 - _TAIL])
        slope = math.log(_BODY / _TAIL) / (tail - body) if tail > body + 1e-6 * abs(tail) else 0.0
        return cls(math.log(weight / _BODY) - slope * body, slope)

    def __call__(self, values: Tensor) -> Tensor:
        return self.offset + self.slope * values


class Joint:
    """The weighted harmonic mean of the parts' p-values, calibrated by its own draws."""

    def __init__(self, parts: Mapping[str, Tensor], weights: Mapping[str, float]) -> None:
        self.scales = {name: Scale.of(values, weights[name]) for name, values in parts.items()}
        evidence = torch.stack([self.scales[name](values) for name, values in parts.items()])
        total = evidence.logsumexp(0)
        self._draws = total[1:].sort().values
        self.pvalue = self.pvalues(total[:1]).item()
        self.part_pvalues = dict(zip(parts, self.pvalues(evidence[:, 0].contiguous()).tolist(), strict=True))

    def pvalues(self, evidence: Tensor) -> Tensor:
        """Of evidence that stands alone, so corrected for everything else that was looked at."""
        return (1 + len(self._draws) - torch.searchsorted(self._draws, evidence - 1e-6).double()) / (
            1 + len(self._draws)
        )

    def needed(self, name: str, alpha: float) -> float:
        """The statistic at which this part alone rejects."""
        scale = self.scales[name]
        return (self._draws.quantile(1 - alpha).item() - scale.offset) / scale.slope if scale.slope else math.inf
