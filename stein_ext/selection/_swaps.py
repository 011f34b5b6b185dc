"""Choosing m rows of equal weight, a column of u at a time."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.greedy import Columns
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut

_PAIRS_AT_ONCE, _MOST_CACHED_VALUES = 128, 2**24


class Swaps(NamedTuple):
    """On the objective of `Columns.greedy`."""

    u: Columns
    offset: Tensor | float = 0.0
    drift: Tensor | float = 0.0

    def swapped(self, start: list[int], passes: int, progress: Progress) -> tuple[list[int], float]:
        """The sorted rows after at most so many passes, and the sum of u over their pairs.

        A pass takes each row out in turn, and puts the cheapest in its place.
        """
        u, chosen, m = self.u, sorted(start), len(start)
        own, sums = u.diagonal + self.offset - m * self.drift, torch.zeros_like(u.diagonal)
        column = lru_cache(min(2 * m, _MOST_CACHED_VALUES // len(sums)))(u.column)
        for row in chosen:
            sums += column(row)
        for _ in range(passes):
            before = chosen.copy()
            progress.total += m
            for place, row in enumerate(before):
                others = sums - column(row)
                cost = torch.add(own, others, alpha=2)
                if (best := u.least(cost)) != row and cost[best] < cost[row]:
                    chosen[place], sums = best, others.add_(column(best))
                progress.advance(1)
            if chosen == before:
                break
            chosen.sort()
        return chosen, float(sums[chosen].sum())


def halved(gram: Callable[[Tensor, Tensor], Tensor], rows: Tensor, m: int, progress: Progress) -> Tensor:
    """m of the `rows`, whose number is m times a power of two. `gram` gives u between two sets of rows.

    This is kernel halving (Dwivedi and Mackey 2024) without its coin: of each two rows, it keeps the one that leaves
    the kept and the dropped rows closer.
    """
    progress.total += len(rows) - m
    while len(rows) > m:
        lead, is_second = np.zeros(len(rows) // 2), np.zeros(len(rows) // 2, int)
        for part in cut(len(lead), _PAIRS_AT_ONCE):
            block = gram(rows[2 * part.start : 2 * part.stop], rows[2 * part.start :])
            block = block[::2] - block[1::2]
            for pair, effect in zip(part, (block[:, ::2] - block[:, 1::2]).cpu().numpy(), strict=True):
                is_second[pair] = lead[pair] > 0
                lead[part.start :] += -effect if is_second[pair] else effect
            progress.advance(len(part))
        rows = rows[2 * np.arange(len(lead)) + is_second]
    return rows
