"""Where an approximation's rows come from. Files and ranks have sources of their own."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from stein_ext._pairs import Pairs, in_one_wait
from stein_ext._util.checks import check_finite, check_weights
from stein_ext._util.run import Run
from stein_ext.kernels import Kernel
from stein_ext.kernels.base import resolved_on_some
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

        def mean() -> Tensor:
            return (
                torch.stack([each.x.detach().sum(0, True, dtype=torch.float64) for each in self.chunks()]).sum(0)
                / self.n
            )

        return resolved_on_some(
            kernel, (self.n, self.like.shape[1]), lambda rows: self.at(rows).x, mean, self.run.backend
        )

    def total(self, compute: Callable[[], Tensor]) -> Tensor:
        """Over all the processes."""
        return compute()

    def gathered(self, compute: Callable[[], _Value]) -> list[_Value]:
        """Each process's small result."""
        return [compute()]


class InMemory(Source):
    def __init__(self, rows: Rows, run: Run) -> None:
        self._given, self.n, self.like, self.run = rows, rows.x.shape[-2], rows.x, run

    def _checked(self) -> Rows:
        """Only once it is needed, since the exact sum has checks of its own."""
        if not hasattr(self, "_rows"):
            x, scores, weights = self._given
            check_finite(x.detach()[None], "x")
            check_finite(scores.detach()[None], "score")
            if weights is not None:
                check_weights(weights.detach()[None], x[None], signed=True)
                weights = weights / (weights.detach().abs().max().item() or 1)
            self._rows = Rows(x, scores, weights)
        return self._rows

    def chunks(self) -> Iterator[Rows]:
        return self._checked().chunks()

    @torch.no_grad()
    def at(self, rows: np.ndarray) -> Rows:
        return self._checked().at(torch.from_numpy(rows).to(self.like.device))

    def exact(self, kernel: Kernel) -> Tensor:
        x, scores, weights = self._given
        return in_one_wait(Pairs.discrepancy, x, scores, kernel, self.run, weights, "root")
