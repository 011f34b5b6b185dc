"""Where an approximation's rows come from. Files and ranks have sources of their own."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from stein_ext._pairs import Pairs, in_one_wait
from stein_ext._util.checks import check_finite, check_weights
from stein_ext._util.run import Run
from stein_ext.kernels import Kernel
from stein_ext.kernels.base import Reference, rows_to_resolve, takes_from_sample
from stein_ext.sketching.features import Rows

_Value = TypeVar("_Value")


class Source:
    """Rows that can be read again and again."""

    n: int
    like: Tensor  # with their columns, dtype and device
    run: Run

    @property
    def own_n(self) -> int:
        return self.n

    def chunks(self) -> Iterator[Rows]:
        """This process's rows, checked, and with weights of at most 1."""
        raise NotImplementedError

    def at(self, rows: np.ndarray) -> Rows:
        """A few of all the rows, in ascending order, and detached."""
        raise NotImplementedError

    def exact(self, kernel: Kernel) -> Tensor:
        raise NotImplementedError

    def resolved(self, kernel: Kernel) -> Kernel:
        """As on all the rows."""
        if not kernel._is_open():
            return kernel
        x, mean = self.at(rows_to_resolve(kernel, self.n, self.like.shape[1])).x, None
        if takes_from_sample(kernel, "centre"):
            sums = [each.x.detach().sum(0, True, dtype=torch.float64) for each in self.chunks()]
            mean = torch.stack(sums).sum(0) / self.n
        return kernel._resolved(Reference(x, x.dtype, Run(self.run.backend), mean))

    def total(self, compute: Callable[[], Tensor]) -> Tensor:
        """Over all the processes."""
        return compute()

    def gathered(self, compute: Callable[[], _Value]) -> list[_Value]:
        """Each process's small result."""
        return [compute()]


class InMemory(Source):
    def __init__(self, rows: Rows, run: Run) -> None:
        self._given, self.n, self.like, self.run = rows, rows.x.shape[-2], rows.x, run

    @cached_property
    def _largest_weight(self) -> float:
        """This checks the rows: only once they are needed, since the exact sum has checks of its own."""
        x, scores, weights = self._given
        check_finite(x.detach()[None], "x")
        check_finite(scores.detach()[None], "score")
        if weights is None:
            return 1.0
        check_weights(weights.detach()[None], x[None], signed=True)
        if not (weights.detach() / (largest := weights.detach().abs().max().item())).sum() > 0:
            raise ValueError("weights must add up to more than zero")
        return largest

    def _scaled(self, rows: Rows) -> Rows:
        largest = self._largest_weight
        return rows if rows.weights is None else rows._replace(weights=rows.weights / largest)

    def chunks(self) -> Iterator[Rows]:
        return map(self._scaled, self._given.chunks())

    @torch.no_grad()
    def at(self, rows: np.ndarray) -> Rows:
        return self._scaled(self._given.at(torch.from_numpy(rows).to(self.like.device)))

    def exact(self, kernel: Kernel) -> Tensor:
        x, scores, weights = self._given
        return in_one_wait(Pairs.discrepancy, x, scores, kernel, self.run, weights, "root")
