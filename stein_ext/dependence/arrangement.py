"""An order of the rows in which those that move together are neighbours."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext.dependence.copies import originals_of
from stein_ext.dependence.features import Features
from stein_ext.dependence.period import period_of
from stein_ext.draws import Draws

MOST_COLUMNS = 512
_MOST_STRAY_COPIES = 0.01  # of the rows, for a chain's own order to serve


class Arrangement(NamedTuple):
    """The sample as distinct rows with weights. Each array is None where nothing has changed."""

    lengths: tuple[int, ...]  # of the chains, in distinct rows
    rows: Tensor | None = None  # each one's place in the sample
    weights: Tensor | None = None  # summed over its copies. The largest given weight counts as 1
    squares: Tensor | None = None  # likewise their squares, if there are copies
    is_scattered: bool = False  # rows that move together were not neighbours
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, draws: Draws, features: Features, *, has_copies: bool | None = None) -> "Arrangement":
        """Only a discrete model knows whether its sample `has_copies`, beyond the rows that are equal by chance."""
        x, lengths, order, notes = draws.rows, draws.lengths, None, []
        weights = None if draws.weights is None else (draws.weights / draws.weights.max()).cpu().numpy()
        if period := period_of(features, len(x)):
            order, lengths = np.argsort(np.arange(len(x)) % period, kind="stable"), (len(x),)
            notes.append(_of_period(period, draws.lengths))
        elif len(lengths) == 1 and _is_sorted(x, draws.weights):
            order = np.random.default_rng(0).permutation(len(x))
            notes.append("the rows are sorted, so their order says nothing")
        if order is not None:
            x, weights = x[torch.from_numpy(order)], None if weights is None else weights[order]
        originals = None if has_copies is False else originals_of(x, lengths, bool(has_copies))
        squares, is_kept = None, np.ones(len(x), bool) if weights is None else weights > 0
        is_scattered = period is not None
        if originals is not None:
            is_scattered |= bool((np.diff(originals) < 0).mean() > _MOST_STRAY_COPIES)
            each = np.ones(len(x)) if weights is None else weights
            weights, squares = (np.bincount(originals, values, len(x)) for values in (each, each * each))
            notes.append(f"{int(is_kept.sum()):,} rows are repeated copies of {np.count_nonzero(weights):,}")
            is_kept = weights > 0
        if not is_kept.all():
            order = np.flatnonzero(is_kept) if order is None else order[is_kept]
            counts = np.add.reduceat(is_kept, np.cumsum([0, *lengths[:-1]]), dtype=np.int64)
            lengths = tuple(counts[counts > 0].tolist())
            weights, squares = (None if values is None else values[is_kept] for values in (weights, squares))
        rows, sums, sizes = (None if v is None else torch.from_numpy(v).to(x.device) for v in (order, weights, squares))
        return cls(lengths, rows, sums, sizes, is_scattered, tuple(notes))

    def taken(self, values: Tensor) -> Tensor:
        return values if self.rows is None else values[self.rows]


def in_order(draws: Draws) -> tuple[Draws, tuple[str, ...]]:
    """As chains of equally weighted rows, for a method that knows only those; and what was done."""
    arrangement, n = Arrangement.of(draws, Features(draws.rows, draws.scores, MOST_COLUMNS)), len(draws.rows)
    lengths, rows, weights, squares, is_scattered, notes = arrangement
    if draws.weights is None and not is_scattered and (rows is None or squares is not None):
        return draws, ()
    rows, ends = torch.arange(n) if rows is None else rows.cpu(), np.cumsum(lengths)
    if weights is not None:  # systematic resampling, which gives back each copy
        totals = (weights.cpu().cumsum(0) * (n / weights.sum().item())).round_().long()
        rows, ends = rows.repeat_interleave(totals.diff(prepend=totals.new_zeros(1))), totals.numpy()[ends - 1]
        notes += ("the rows are resampled by their weights",) * (draws.weights is not None)
    lengths = tuple(filter(None, np.diff(ends, prepend=0).tolist()))
    return draws._at(rows)._with(lengths=lengths, weights=None, divergences=None), notes


def _is_sorted(x: Tensor, weights: Tensor | None) -> bool:
    """By a column or by the weights. A path to an optimum is sorted in all its columns, and is no such sample."""
    if len(x) < 24:
        return False
    values = x if weights is None else torch.cat([x, weights[:, None].to(x.dtype)], 1)
    some = np.diff(values[:: len(x) // 24].cpu().numpy(), axis=0)
    suspects = np.flatnonzero((some > 0).all(0) | (some < 0).all(0))
    if not 0 < len(suspects) <= 1 + (weights is not None):
        return False
    steps = values[:, suspects[0]].diff()
    return bool((steps >= 0).all() or (steps <= 0).all())


def _of_period(period: int, lengths: tuple[int, ...]) -> str:
    n, count = sum(lengths), len(lengths)
    if count > 1 and period % lengths[0] == 0:
        if count > lengths[0]:
            return f"x's axes may be swapped, since it seems to hold {lengths[0]:,} interleaved chains"
        return f"the {count:,} chains move together, as from one seed, and count as one chain"
    cause = f"{period:,} chains were interleaved" if period * period < n else "chains were interleaved or shared a seed"
    return f"rows that are {period:,} apart move together, as if {cause}"
