"""Greedy Stein thinning, for any way of computing a column of u."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.progress import Progress


class Columns(NamedTuple):
    """One problem's matrix u, in float64 and a column at a time."""

    diagonal: Tensor
    column: Callable[[int], Tensor]
    first_copies: Tensor | None = None  # of each row, unless equal rows are sure to get equal bits

    @classmethod
    def of(cls, column: Callable[[Tensor | None], Tensor], rows: Tensor) -> "Columns":
        """From the arguments of `greedy`."""
        return cls(
            column(None)[0], lambda i: column(torch.tensor([[i]], device=rows.device))[0], _first_copies(rows[0])
        )

    def least(self, objective: Tensor) -> int:
        """The first row with the least objective."""
        row = int(objective.numpy().argmin() if objective.is_cpu else objective.argmin())  # NumPy's is vectorised
        return row if self.first_copies is None else int(self.first_copies[row])


def rows_of(values: Tensor, indices: Tensor) -> Tensor:
    """Each problem's rows `indices`, which are (batch, count)."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def greedy(
    column: Callable[[Tensor | None], Tensor], rows: Tensor, m: int, progress: Progress
) -> tuple[Tensor, Tensor]:
    """The (batch, m) indices, and the objective before the last pick.

    `column` gives the (batch, n) values of u with each problem's chosen row, or for None the diagonal.
    """
    # Torch's exp and pow may round equal `rows` differently, so each defers to its first copy.
    first_copies = torch.stack([_first_copies(each) for each in rows])
    objective = column(None)
    indices = [rows_of(first_copies, objective.argmin(1, keepdim=True))]
    progress.total += m - 1
    for _ in range(m - 1):
        objective.add_(column(indices[-1]), alpha=2)
        indices.append(rows_of(first_copies, objective.argmin(1, keepdim=True)))
        progress.advance(1)
    return torch.cat(indices, 1), objective


def _first_copies(rows: Tensor) -> Tensor:
    _, first, inverse = np.unique(rows.cpu().numpy(), return_index=True, return_inverse=True, axis=0)
    return torch.from_numpy(first[inverse.ravel()]).to(rows.device)
