"""A sample cut into blocks of rows, whose sums are nearly independent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stein_ext._util import random as _random
from stein_ext._util.ranges import block_labels
from stein_ext._util.spacing import evenly_spaced
from stein_ext._util.sums import pair_mass
from stein_ext.dependence.arrangement import MOST_COLUMNS, Arrangement
from stein_ext.dependence.features import Features
from stein_ext.dependence.memory import MOST_CENTRED_CHAINS, Memory, time_of
from stein_ext.draws import Draws

_MOST_BLOCKS, _FEWEST_BLOCKS = 96, 8
_TILE_ROWS = 32  # the kernels are fastest on blocks of whole tiles
LEAST_WORTH, _LEAST_WORTH_PER_CHAIN = 15, 5


@dataclass(frozen=True)
class Blocks:
    draws: Draws  # the distinct rows in their new order, with their weights
    arrangement: Arrangement
    ends: list[int]
    has_memory: bool  # so neighbouring blocks are not independent
    inflation: float  # the variance of a whole sum, over that which independent blocks would give
    most_inflation: float  # the same for the slowest series, and not for a typical one
    time: float  # the longest autocorrelation time, in distinct rows
    worth: float  # in independent draws
    notes: tuple[str, ...]
    doubts: tuple[str, ...]  # why the sample cannot be judged

    @classmethod
    def of(cls, given: Draws, *, has_copies: bool | None = None, margin: float = 0) -> "Blocks":
        features = Features(given.rows, given.scores, MOST_COLUMNS)
        arrangement = Arrangement.of(given, features, has_copies=has_copies)
        lengths, weights, notes = arrangement.lengths, arrangement.weights, list(arrangement.notes)
        draws = given._mapped(arrangement.taken)._with(lengths=lengths, weights=weights)
        if arrangement.rows is not None:
            features = Features(draws.rows, draws.scores, MOST_COLUMNS)
        memory, n = Memory.of_rows(features, lengths, weights, margin), len(draws.rows)
        squares = None if weights is None else weights.square().cumsum(0).cpu().numpy()
        rows = n if weights is None or squares is None else weights.sum().item() ** 2 / squares[-1]
        time, chains = time_of(memory.longest), _chains_worth(lengths, weights)
        worth = rows / time
        # Longer blocks hide more of the dependence, and more blocks give a steadier variance.
        wanted = min(2.2 * (n / time) ** (2 / 3), n / time / 2) if memory.longest else n
        count = int(min(_MOST_BLOCKS, max(_FEWEST_BLOCKS, wanted)))
        are_chains = chains > MOST_CENTRED_CHAINS and chains >= count and memory.longest > 0
        if are_chains:
            ends, worth = _cut(n, _MOST_BLOCKS, squares, np.cumsum(lengths)), max(worth, chains)
            notes.append(f"each of the {len(lengths):,} chains moves as a whole")
        else:
            ends = _cut(n, count, squares)
            if memory.longest:
                notes.append(f"neighbouring rows move together, with an autocorrelation time of about {time:.3g}")
        if given.weights is not None:
            notes.append(f"the weights leave {rows:,.0f} effective rows")
        typical = float(np.maximum(memory.own.mean(1), memory.pooled).max())
        missed = (0.0 if are_chains else min(1.0, each * len(ends) / n) for each in (typical, memory.longest))
        inflation, most = (1 + share + share**2 for share in missed)
        least = max(LEAST_WORTH, _LEAST_WORTH_PER_CHAIN * len(lengths) * (len(lengths) <= MOST_CENTRED_CHAINS))
        doubts = []
        if worth < min(least, len(given.rows) / 2):
            doubts.append(_too_little(given, memory, features.step, rows, worth))
        has_memory = bool(memory.longest) and not are_chains
        return cls(draws, arrangement, ends, has_memory, inflation, most, time, worth, tuple(notes), tuple(doubts))

    @property
    def are_rows_independent(self) -> bool:
        """As they were given."""
        return self.time == 1 and self.arrangement.rows is None and self.arrangement.weights is None

    @property
    def mass(self) -> float:
        """Σ wᵢwⱼ over the pairs i ≠ j of the given rows."""
        if (weights := self.draws.weights) is None:
            return len(self.draws.rows) * (len(self.draws.rows) - 1)
        return pair_mass(weights, "u").item() + (0 if (own := self.among_copies) is None else own.sum().item())

    @property
    def among_copies(self) -> Tensor | None:
        """The part of that which lies within each row's copies."""
        weights, squares = self.arrangement.weights, self.arrangement.squares
        return None if weights is None or squares is None else weights.square() - squares

    @cached_property
    def labels(self) -> Tensor:
        """Each row's block."""
        return block_labels(self.ends, self.draws.rows.device)

    def thinned(self, count: int) -> "Blocks":
        """Evenly spaced rows, in the same blocks, and without their copies."""
        rows = evenly_spaced(self.ends[-1], max(count, len(self.ends)))
        draws = self.draws.take(torch.from_numpy(rows))
        ends = np.unique(np.searchsorted(rows, self.ends)).tolist()
        return replace(self, draws=draws, ends=ends, arrangement=self.arrangement._replace(squares=None))

    def split(self, shares: Sequence[float]) -> list[Tensor]:
        """The rows of each share of the blocks. Each has a stretch of every chain, unless the chains are many."""
        ends, lengths = np.array(self.ends), self.draws.lengths
        if len(lengths) > MOST_CENTRED_CHAINS or len(ends) < 4 * len(lengths):
            lengths = (self.ends[-1],)
        middles, chain_ends = (ends + np.append(0, ends[:-1])) / 2, np.cumsum(lengths)
        chains = np.searchsorted(chain_ends, middles)
        places = 1 - (chain_ends[chains] - middles) / np.array(lengths)[chains]
        parts = torch.from_numpy(np.searchsorted(np.cumsum(shares[:-1]), places, "right")).to(self.labels.device)
        return [(parts[self.labels] == part).nonzero()[:, 0] for part in range(len(shares))]

    def equally_weighted(self, rows: Tensor, generator: torch.Generator | None) -> Tensor:
        """As many, drawn by their weights."""
        if (weights := self.draws.weights) is None or not len(rows):
            return rows
        totals = weights[rows].cumsum(0)
        picks = torch.searchsorted(totals, _random.uniform((len(rows),), totals, generator) * totals[-1])
        return rows[picks.clamp_(max=len(rows) - 1)]

    def sums(self, values: Tensor, rows: slice | Tensor = slice(None)) -> Tensor:
        """(blocks, ...), in float64: the weighted sums of the values of these rows."""
        labels, values = self.labels[rows], values.double()
        if (weights := self.draws.weights) is not None:
            values = values * weights[rows].view(-1, *[1] * (values.ndim - 1))
        return values.new_zeros(len(self.ends), *values.shape[1:]).index_add_(0, labels, values)


def _chains_worth(lengths: tuple[int, ...], weights: Tensor | None) -> float:
    """Were each chain a single draw."""
    masses = np.array(lengths, float)
    if weights is not None:
        masses = np.add.reduceat(weights.cpu().numpy(), np.cumsum([0, *lengths[:-1]]))
    return float(masses.sum() ** 2 / np.square(masses).sum())


def _cut(n: int, count: int, squares: np.ndarray | None, allowed: np.ndarray | None = None) -> list[int]:
    """Into about `count` blocks of like variance. `squares` is the running total of the squared weights."""
    shares = np.arange(1, count + 1) / count
    ends = np.ceil(n * shares).astype(int) if squares is None else 1 + np.searchsorted(squares, squares[-1] * shares)
    if allowed is not None:
        ends = allowed if len(allowed) <= count else allowed[np.searchsorted(allowed, ends.clip(max=n))]
    elif squares is None and n >= _TILE_ROWS * count:
        ends = (ends + _TILE_ROWS // 2) // _TILE_ROWS * _TILE_ROWS
    return [*np.unique(ends[ends < n]).tolist(), n]


def _too_little(given: Draws, memory: Memory, step: int, rows: float, worth: float) -> str:
    n = len(given.rows)
    if rows < 2 * LEAST_WORTH and rows < n / 2:
        cause = "has so many copies" if given.weights is None else "has such uneven weights"
        return (
            f"x {cause} that its {n:,} rows are worth about {worth:.0f} independent draws. Take more, or better ones."
        )
    name = given._labels[step * int(memory.own.max(0).argmax())]
    return (
        f"the chains are too short: for {name}, their {n:,} rows are worth about {worth:.0f} independent draws. Drop "
        "any warm-up, and run them for longer. If the rows are independent, but in some order, shuffle them."
    )
