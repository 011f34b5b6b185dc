"""Chains that sit in separate modes. Each mode can be judged, but not their weights."""

import numpy as np
import torch

from stein_ext.diagnostics._mistakes import listed
from stein_ext.draws import Draws

_LEAST_GAP, _MOST_MODES, _FEWEST_DRAWS = 5, 8, 20  # the first in standard deviations within a chain


def modes_of(run: Draws) -> tuple[list[Draws], str] | None:
    """The draws of each mode, and a description. A single chain is taken in quarters."""
    lengths = run.lengths if len(run.lengths) > 1 else [len(part) for part in run.rows.tensor_split(4)]
    if min(lengths) < _FEWEST_DRAWS:
        return None
    parts = run.rows.double().split(list(lengths))
    means, spreads = (torch.stack([each(part, 0) for part in parts]).numpy() for each in (torch.mean, torch.std))
    order = means.argsort(0)
    means, spreads = (np.take_along_axis(values, order, 0) for values in (means, spreads))
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.diff(means, axis=0) / ((spreads[1:] + spreads[:-1]) / 2))
    k = int(gaps.max(0).argmax())
    groups = np.split(np.arange(len(parts)), 1 + np.flatnonzero(gaps[:, k] > _LEAST_GAP))
    if not 1 < len(groups) <= _MOST_MODES:
        return None
    modes, places, word = [], [], "chain" if len(run.lengths) > 1 else "quarter"
    for group in groups:
        members = np.sort(order[group, k])
        rows = torch.from_numpy(np.isin(np.arange(len(parts)), members).repeat(lengths))
        modes.append(run._at(rows)._with(lengths=tuple(lengths[each] for each in members), divergences=None))
        places.append(
            f"{means[group, k].mean():.4g} in {word}{'s' * (len(group) > 1)} {listed(list(map(str, members)))}"
        )
    return modes, (
        f"the chains disagree, and sit in {len(modes)} separate modes: {run._labels[k]} is about "
        f"{'; and '.join(places)}. Nothing is wrong within a mode, but scores say nothing of the modes' weights. Use a "
        "sampler that moves between them; or, if they differ only by their labels, constrain the model to one."
    )
