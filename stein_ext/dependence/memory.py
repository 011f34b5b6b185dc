"""How long blocks of rows must be for their sums to be nearly independent.

The variance of a sum over L rows, times the number of blocks, misses a share of about memory / L of the whole sum's
variance. For an AR(1) series, the memory is half of the autocorrelation time. It is read from the correlation of
neighbouring blocks at every scale, which oscillating chains cannot hide.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.ranges import slices
from stein_ext.dependence.features import Features

MOST_CENTRED_CHAINS = 16
_MOST_STRETCHES, _VALUES_AT_ONCE = 512, 2**19
_FEWEST_BLOCKS, _FEWEST_ROWS = 24, 10
# In standard errors: for a pooled correlation at the first scale, at a later one, and after one at the scale before.
_AT_FIRST, _AFRESH, _CONTINUED = 2.7, 4.0, 2.2


class Memory(NamedTuple):
    """In rows, for series of several kinds."""

    own: np.ndarray  # (kinds, columns)
    pooled: np.ndarray  # (kinds,)
    noise: np.ndarray  # (kinds,): the variance of one product of neighbours, pooled

    @classmethod
    def of_sums(cls, blocks: np.ndarray, size: int, floor: np.ndarray, margin: float = 0) -> "Memory":
        """From (kinds, columns, blocks) centred sums of `size` rows. Squares below `floor` are rounding errors.

        A `margin` asks for so many more standard errors, before any memory is believed.
        """
        kinds, columns, _ = blocks.shape
        chance = math.sqrt(2 * math.log(8 * kinds * columns))  # the largest that so many series show
        # The last column stands for the pooled ones.
        memory, noise = np.zeros((kinds, columns + 1)), np.ones(kinds)
        first, afresh, continued = (
            np.append([chance + own] * columns, pooled)
            for own, pooled in (
                (1.2 + margin / 2, _AT_FIRST + margin),
                (1.2 + margin / 2, _AFRESH + margin / 2),
                (0, _CONTINUED),
            )
        )
        bars, fewest = first, _FEWEST_ROWS if size == 1 else _FEWEST_BLOCKS
        while (count := blocks.shape[2]) >= fewest:
            terms = np.empty((kinds, columns + 1, count - 1), blocks.dtype)
            np.multiply(blocks[..., 1:], blocks[..., :-1], terms[:, :-1])
            terms[:, :-1] /= (np.einsum("kcm,kcm->kc", blocks, blocks) / count + floor + 1e-30)[..., None]
            terms[:, :-1].mean(1, out=terms[:, -1])
            total, squares = terms.sum(2), np.einsum("kcm,kcm->kc", terms, terms)
            noise = squares[:, -1] / (count - 1) if bars is first else noise
            found = total > bars * np.sqrt(squares)
            memory = np.maximum(memory, size * _in_blocks(found * total / count))
            bars = np.where(found, continued, afresh)
            blocks, size, fewest = blocks[..., : count - 1 : 2] + blocks[..., 1::2], 2 * size, _FEWEST_BLOCKS
        return cls(memory[:, :-1], memory[:, -1], noise)

    @classmethod
    def of_rows(cls, features: Features, lengths: Sequence[int], weights: Tensor | None, margin: float) -> "Memory":
        """About each chain's own mean, so that a wrong chain is evidence and not memory. Not where chains are many."""
        n = sum(lengths)
        size = 1 if n <= 2 * _MOST_STRETCHES else -(-n // _MOST_STRETCHES)
        n -= n % size
        parts, pooled = [], []
        for rows in slices(n, size * max(1, _VALUES_AT_ONCE // (size * features.columns))):
            values = features.of(rows)
            if size > 1 and weights is None:
                pooled.append(_with_the_next(values.flatten(1)))
            parts.append(
                (values if weights is None else values * weights[rows].float()).unflatten(2, (-1, size)).sum(3)
            )
        sums = torch.cat(parts, 2).cpu().numpy()
        masses = np.full(n // size, size) if weights is None else weights[:n].view(-1, size).sum(1).cpu().numpy()
        floor, means = 1e-12 * np.einsum("kcm,kcm->kc", sums, sums) / sums.shape[2], sums.sum(2) / masses.sum()
        start, masses = 0, masses.astype(sums.dtype)
        for end in np.cumsum(lengths) if len(lengths) <= MOST_CENTRED_CHAINS else [n]:
            own = slice(start, max(start, min(end, n) // size))
            sums[..., own] -= sums[..., own].sum(2, keepdims=True) / (masses[own].sum() + 1e-30) * masses[own]
            start = -(-end // size)
            sums[..., own.stop : start] = 0  # a stretch of two chains
        memory = cls.of_sums(sums, size, floor, margin)
        if size == 1 or weights is not None:
            return memory
        # A stretch hides a weak correlation of single rows, which would mislead the tests that take them singly.
        offsets = n * np.square(means).sum(1)
        products, squares = torch.stack(pooled).double().sum(0).T.cpu().numpy() - offsets
        correlations = np.abs(products) / np.maximum(squares, 1e-3 * offsets + 1e-30)
        is_found = correlations > (_AT_FIRST + 0.3 + margin) * np.sqrt(
            np.maximum(memory.noise, 1 / features.columns) / n
        )
        short = (
            2 * correlations / np.maximum(1 - correlations**2, min(1, 8 / size))
        )  # the stretches show any longer one
        return memory._replace(pooled=np.maximum(memory.pooled, short * is_found))

    @property
    def longest(self) -> float:
        return float(max(self.own.max(), self.pooled.max()))


def _in_blocks(correlation: np.ndarray) -> np.ndarray:
    """The memory of an AR(1) series whose neighbouring blocks have this correlation, to within a tenth."""
    return correlation * np.maximum(2 - 3 * correlation, (1.2 - 0.55 * correlation) / (1.001 - correlation))


def _with_the_next(series: Tensor) -> Tensor:
    """(kinds, 2): the sums of the products of neighbours, and of the squares."""
    return torch.stack([(series[:, 1:] * series[:, :-1]).sum(1), torch.linalg.vector_norm(series, dim=1).square()], 1)


def time_of(memory: float) -> float:
    """How many rows are worth one independent draw, in an AR(1) series with this memory."""
    return memory + math.hypot(1, memory)
