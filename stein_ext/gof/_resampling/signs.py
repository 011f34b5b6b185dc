"""A random sign for each block of rows, from which a statistic's null distribution follows."""

import math
from typing import TypeVar

import numpy as np
import torch
from scipy.special import ndtri, stdtr
from torch import Tensor

from stein_ext._util.ranges import cut
from stein_ext.dependence import Blocks

_DRAWS_AT_ONCE = 4096
_Value = TypeVar("_Value", float, Tensor)


def signed_forms(lower: Tensor, blocks: Blocks, seed: int, draws: int) -> Tensor:
    """(1 + draws,): the sum of the lower triangle of a matrix of the blocks' pairs, as it is and under random signs.

    The pairs of blocks that move together stand as they are, since a flip would lose their positive mean.
    """
    count, matrix = len(lower), lower.cpu()
    apart = matrix.tril(-2 if blocks.has_memory else -1)
    # In whole numbers the sums are exact, so they depend on no order, and equal signs tie with the statistic.
    unit = max(apart.abs().max().item(), 1e-290) * count * count / 2**52
    whole, source = (apart / unit).round_(), np.random.default_rng(seed)
    forms = whole.sum().repeat(1 + draws)
    for part in cut(1 + draws, _DRAWS_AT_ONCE, 1):
        bits = np.unpackbits(source.integers(256, size=(len(part), -(-count // 8)), dtype=np.uint8), 1, count)
        signs = torch.from_numpy(1 - 2 * bits.view(np.int8)).double()
        forms[part.start : part.stop] = (signs @ whole).mul_(signs).sum(1).mul_(blocks.inflation)
    return forms.mul_(unit).add_((matrix.tril() - apart).numpy().sum()).to(lower.device)


def standardised_mean(values: Tensor, blocks: Blocks, part: slice | Tensor = slice(None)) -> float:
    """The mean of the values of some rows, on a scale where it is standard normal if it is truly zero."""
    sums, masses = (blocks.sums(each, part).cpu() for each in (values / values.abs().max(), torch.ones_like(values)))
    sums, masses = sums[masses > 0], masses[masses > 0]
    count, residuals = len(sums), sums - masses * (sums.sum() / masses.sum())
    if count < 2 or not residuals.any():
        return 0.0
    t = (sums.sum() / residuals.norm()).item() * math.sqrt((count - 1) / count / blocks.most_inflation)
    return math.copysign(float(ndtri(max(stdtr(count - 1, -abs(t)), 1e-300))), t)


def unskewed(t: _Value, skew: _Value) -> _Value:
    """Hall's (1992) transformation of a standardised sum, whose own skewness is `skew`, to a nearly normal one."""
    tilt = skew * t / 3
    return ((tilt / 3 + 1) * tilt + 1) * t + skew / 6
