"""Draws where the model has next to no mass. They swamp a test's variance, and so blind it."""

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.spacing import robust_centre
from stein_ext.draws import Draws

_DEEPEST = 150.0  # a normal coordinate at 12 standard deviations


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


def wild_draws(draws: Draws, is_wild: Tensor) -> list[str]:
    rows = is_wild.nonzero()[:, 0].tolist()
    if not rows:
        return []
    chain = int(np.searchsorted(draws._ends, rows[0], "right"))
    first = rows[0] - draws._ends[chain] + draws.lengths[chain]
    cause = "warm-up seems to be left in: " if first == 0 else ""
    return [
        f"{cause}the model has almost no mass at {len(rows):,} of the draws, from draw {first:,} of chain {chain} on. "
        "Drop any warm-up and initial points, and pass the chains separately."
    ]
