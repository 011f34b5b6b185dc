"""The pairs of a sample that every rank holds whole, with the work shared among them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.packing import WORD_ROWS
from stein_ext._util.ranges import block_labels
from stein_ext._util.run import Run
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.distributed._blocks import schedule
from stein_ext.distributed._shards import Ranks
from stein_ext.draws import Draws
from stein_ext.kernels import Kernel


class SharedPairs:
    """The sums of `Pairs` that a test needs."""

    def __init__(self, ranks: Ranks, draws: Draws, kernel: Kernel, run: Run) -> None:
        self._ranks, self._x, self._scores, self._kernel, self._run = ranks, draws.rows, draws.scores, kernel, run

    def diagonal(self) -> Tensor:
        return Pairs(self._x, self._scores, self._kernel, self._run.quiet()).diagonal()

    def total(self, window: Window) -> Tensor:
        return self._sum(lambda pairs, _, within: pairs.total(within), window)

    def forms(self, multipliers: Tensor, window: Window) -> Tensor:
        return self._sum(
            lambda pairs, rows, within: pairs.forms(multipliers[rows[::WORD_ROWS] // WORD_ROWS], within), window
        )

    def block_sums(self, ends: list[int], weights: Tensor | None) -> Tensor:
        labels = block_labels(ends, self._x.device)

        def part(pairs: Pairs, rows: Tensor, within: Window) -> Tensor:
            own, counts = labels[rows].unique_consecutive(return_counts=True)
            sums = pairs.block_sums(counts.cumsum(0).tolist(), None if weights is None else weights[rows], within)
            return sums.new_zeros(len(ends), len(ends)).index_put_((own[:, None], own), sums)

        return self._sum(part, TRIANGLE)

    def _sum(self, compute: Callable[[Pairs, Tensor, Window], Tensor], lags: Window) -> Tensor:
        """Of compute(some rows' pairs, those rows, their window), over all the ranks' shares of the triangle."""

        def own_sum() -> np.ndarray:
            value = np.zeros(())
            for step in schedule(len(self._x), self._ranks.count):
                if (block := step[self._ranks.rank]).ranges and (window := block.window(lags)):
                    rows = torch.cat([torch.arange(part.start, part.stop) for part in block.ranges]).to(self._x.device)
                    pairs = Pairs(self._x[rows], self._scores[rows], self._kernel, self._run)
                    value = value + compute(pairs, rows, window).cpu().numpy()
            return value

        return torch.as_tensor(sum(self._ranks.gather(own_sum)), device=self._x.device)
