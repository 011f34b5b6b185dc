"""Draws that were stored with so few digits that the rounding itself shows as a fault."""

import math

import numpy as np
import torch

from stein_ext._util.spacing import evenly_spaced
from stein_ext.draws import Draws
from stein_ext.gof._edges import Doubt

_ROWS, _FEWEST_ROWS, _STAN_DIGITS = 256, 20, 6
# A grid of g standard deviations adds g² / 12 to a variance, which n rows show as g² √(n / 2) / 12 standard errors.
_MOST_ERRORS = 0.25


def rounding_of(draws: Draws) -> Doubt | None:
    n, every = len(draws.rows), slice(None, None, -(-len(draws.rows) // _ROWS))
    values = np.sort(draws.rows[every].T.cpu().numpy())
    gaps = np.diff(values.astype(float))
    columns = np.flatnonzero((gaps == 0).mean(1) > 0.5)
    if not len(columns) or n < _FEWEST_ROWS:
        return None
    steps = np.array([_step(values[k], gaps[k], draws.from_stan) for k in columns])
    grids = steps * draws.scores[every].double().std(0).cpu().numpy()[columns]
    harmless = 2 * (12 * _MOST_ERRORS) ** 2 / max(min(grids.max(), 1e50), 1e-50) ** 4
    if harmless >= n:
        return None
    worst = int(grids.argmax())
    advice = "run Stan with a higher sig_figs" if draws.from_stan else "store more digits, as Stan's sig_figs does"
    reason = (
        f"{draws._labels[columns[worst]]} is rounded to steps of {steps[worst]:.2g}, which is {grids[worst]:.2g} "
        f"of its standard deviation, and too coarse for {n:,} rows: {advice}."
    )
    rows = torch.from_numpy(evenly_spaced(n, int(harmless)))
    return Doubt(reason, (lambda each: each.take(rows)) if harmless >= _FEWEST_ROWS else None)


def _step(values: np.ndarray, gaps: np.ndarray, from_stan: bool) -> float:
    """Of the decimal or binary grid that these sorted values lie on, or 0."""
    size = float(np.abs(values).max())
    last_bit = float(np.spacing(np.abs(values).max()))
    if not gaps.any():
        is_printed = from_stan and size > 0 and float(f"{size:.{_STAN_DIGITS}g}") == size
        return 10.0 ** (math.floor(math.log10(size)) + 1 - _STAN_DIGITS) if is_printed else last_bit
    least = gaps[gaps > 0].min()
    if least <= last_bit:
        return last_bit
    for base in 10.0, 2.0:
        step = base ** round(math.log(least, base))
        places = values.astype(float) / step
        if abs(least - step) <= last_bit and np.abs(places - places.round()).max() * step <= last_bit:
            return step
    return 0.0
