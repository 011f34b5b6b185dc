"""Rows that are copies of others, as after resampling or a rejected move."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from stein_ext._util.copies import row_keys
from stein_ext._util.spacing import evenly_spaced

_MOST_COLUMNS, _MOST_ROWS = 16, 4096  # from which chance is judged
_CHANCE_MARGIN, _HARMLESS_PAIRS = 3, 0.003  # the latter for each row
LONGEST_INNOCENT_STAY = 25


def originals_of(x: Tensor, lengths: Sequence[int], is_sure: bool) -> np.ndarray | None:
    """For each row, the first that equals it. Unless one `is_sure`, None if the values' rounding explains them."""
    heads = np.ascontiguousarray(x[:, : 8 // x.element_size()].cpu().numpy())  # which mostly tell the rows apart
    if np.diff(np.sort(heads.view(f"u{heads[0].nbytes}")[:, 0])).all():
        return None
    rows = x.cpu().numpy()
    keys = row_keys(rows)
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))  # a stay is sorted as one row
    _, first, inverse = np.unique(keys[starts], return_index=True, return_inverse=True)
    originals = starts[first][inverse].repeat(np.diff(starts, append=len(rows)))
    counts = np.bincount(originals)
    if len(first) in (1, len(rows)):
        return None
    excess = (counts * (counts - 1)).sum() / 2 - 1 - _HARMLESS_PAIRS * len(rows)
    if not is_sure and excess <= _CHANCE_MARGIN * _by_chance(rows, starts[first]):
        return None
    if len(lengths) > 1 and counts.max() > max(LONGEST_INNOCENT_STAY, min(lengths) / 2):
        # A chain that is frozen while others move is evidence. As one heavy row, it would hide itself.
        is_frozen = (counts[originals] > np.repeat(lengths, lengths) / 2) & (counts[originals] <= max(lengths))
        originals = np.where(is_frozen & (counts[originals] > LONGEST_INNOCENT_STAY), np.arange(len(rows)), originals)
    return originals


def _by_chance(rows: np.ndarray, distinct: np.ndarray) -> float:
    """The equal pairs to expect. Distinct rows are neighbours on a column's grid about as often as rows would tie."""
    pairs, some = float(math.comb(len(rows), 2)), rows[distinct[:_MOST_ROWS]]
    for column in np.sort(some[:, evenly_spaced(rows.shape[1], _MOST_COLUMNS)].T):
        gaps = np.diff(column)
        step = np.maximum(gaps[gaps > 0].min(), np.spacing(np.abs(column))) if gaps.any() else 0
        near = np.searchsorted(column, column + 1.5 * step, "right") - np.arange(1, len(column) + 1)
        # Continuous values have one closest pair, however many they are.
        pairs *= (near.sum() - 1) / math.comb(len(column), 2)
    return pairs
