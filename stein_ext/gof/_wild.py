"""Draws where the model has next to no mass. They swamp a test's variance, and so blind it."""

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.spacing import robust_centre
from stein_ext.draws import Draws

_DEEPEST = 150.0  # a normal coordinate at 12 standard deviations
_MOST_JOINED_CHAINS, _LONG_STRETCH = 16, 3


def wild_rows(draws: Draws) -> Tensor:
    """-sᵀ(x - centre) has the mean d. A right sample makes it huge only at a tight mode, and then in both signs."""
    x, bar = draws.rows, _DEEPEST + 4 * draws.rows.shape[1]
    centre, step = robust_centre(x[None]), max(1, 2**20 // x.shape[1])
    depths = torch.cat(
        [((centre - a) * s).sum(1) for a, s in zip(x.split(step), draws.scores.split(step), strict=True)]
    )
    depths = depths if draws.weights is None else depths * (draws.weights / draws.weights.mean()).clamp(max=1)
    if depths.max() > bar:
        bar = max(bar, -10 * depths.min().item(), 10 * float(np.quantile(depths.cpu().numpy(), 0.7)))
    return depths > bar


def _first_of(draws: Draws, is_wild: Tensor) -> tuple[int, int]:
    """Its chain, and its place there."""
    row = int(is_wild.nonzero()[0])
    chain = int(np.searchsorted(draws._ends, row, "right"))
    return chain, row - draws._ends[chain] + draws.lengths[chain]


def _stretches(is_wild: Tensor) -> int:
    return int(is_wild[0]) + int((is_wild[1:] & ~is_wild[:-1]).sum())


def is_warm_up(draws: Draws, is_wild: Tensor) -> bool:
    """They begin a chain, or come in long stretches, as those of independent draws do not."""
    count = _stretches(is_wild)
    begins = _first_of(draws, is_wild)[1] == 0 and count <= max(_MOST_JOINED_CHAINS, 2 * len(draws.lengths))
    return begins or int(is_wild.sum()) > _LONG_STRETCH * count


def wild_draws(draws: Draws, is_wild: Tensor) -> list[str]:
    if not (count := int(is_wild.sum())):
        return []
    (chain, first), words = _first_of(draws, is_wild), f"the model has almost no mass at {count:,} of the draws"
    words += f", from draw {first:,} of chain {chain} on."
    if not is_warm_up(draws, is_wild):
        return [f"{words} They are scattered, so whatever made them reaches too far, as a fit that is too wide does."]
    cause = "warm-up seems to be left in: " if first == 0 else ""
    return [f"{cause}{words} Drop any warm-up and initial points, and pass the chains separately."]
