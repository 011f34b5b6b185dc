"""Greedy Stein thinning, for any way of computing a column of u."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._util.progress import Progress


class Columns(NamedTuple):
    """One problem's matrix u, in float64 and a column at a time."""

    diagonal: Tensor
    column: Callable[[int], Tensor]
    first_copies: Tensor | None = None  # of each row, unless equal rows are sure to get equal bits

    def plus(self, features: Tensor | None) -> "Columns":
        """With the inner products of the rows' (p, n) features added."""
        if features is None:
            return self
        diagonal = self.diagonal + features.double().square().sum(0)
        return Columns(diagonal, lambda row: self.column(row) + features[:, row] @ features, self.first_copies)

    def least(self, objective: Tensor) -> int:
        """The first row with the least objective."""
        row = int(objective.numpy().argmin() if objective.is_cpu else objective.argmin())  # NumPy's is vectorised
        return row if self.first_copies is None else int(self.first_copies[row])

    def greedy(
        self, m: int, progress: Progress, offset: Tensor | float = 0.0, drift: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The m rows, and the costs before the last pick, short of the drift.

        At step t, row i costs uᵢᵢ + offsetᵢ - t driftᵢ + 2 Σ uᵢⱼ over the rows j already chosen.
        """
        cost, chosen = self.diagonal + offset, list[int]()
        progress.total += m
        for step in range(1, m + 1):
            if chosen:
                cost.add_(self.column(chosen[-1]), alpha=2)
            chosen.append(self.least(cost - step * drift))
            progress.advance(1)
        return torch.tensor(chosen, device=cost.device), cost
