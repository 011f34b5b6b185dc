"""The ranks' shards, as a sketch reads them."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch.distributed as dist
from torch import Tensor

from stein_ext._util.run import Run
from stein_ext.distributed._sample import SharedSample
from stein_ext.kernels import Kernel
from stein_ext.sketching.features import Rows
from stein_ext.sketching.sources import Source

_Value = TypeVar("_Value")


class Sharded(Source):
    def __init__(self, sample: SharedSample, largest: float, exact: Callable[[Kernel], Tensor], run: Run) -> None:
        """`largest` is the largest weight on any rank."""
        self._sample, self._exact, self.n, self.like, self.run = sample, exact, sample.n, sample.x, run
        self._rows = Rows(sample.x, sample.scores, None if sample.weights is None else sample.weights / largest)

    @property
    def own_n(self) -> int:
        return len(self.like)

    def chunks(self) -> Iterator[Rows]:
        return self._rows.chunks() if self.own_n else iter(())

    def at(self, rows: np.ndarray) -> Rows:
        x, scores, *weights = (self._sample.rows_of(each, rows) for each in self._rows if each is not None)
        return Rows(x, scores, weights[0] if weights else None).to(self.like.device)

    def exact(self, kernel: Kernel) -> Tensor:
        return self._exact(kernel)

    def resolved(self, kernel: Kernel) -> Kernel:
        return self._sample.resolved(kernel)

    def total(self, compute: Callable[[], Tensor]) -> Tensor:
        ranks = self._sample.ranks
        sums = ranks.own(lambda: compute().to(ranks.message_device(self.like.device)))
        dist.all_reduce(sums, group=ranks.group)
        return sums.to(self.like.device)

    def gathered(self, compute: Callable[[], _Value]) -> list[_Value]:
        return self._sample.ranks.gather(compute)
