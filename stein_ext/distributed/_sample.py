"""The ranks' shards as one checked sample, with one kernel."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.checks import check_weights
from stein_ext._util.inputs import BackendName, as_companion, as_points, as_real_tensor
from stein_ext._util.windows import TRIANGLE, Window
from stein_ext.distributed import _blocks
from stein_ext.distributed._shards import Ranks, Shards
from stein_ext.gof._preamble import as_chains, finite_scores
from stein_ext.kernels import MEDIAN_POINTS, as_kernel

Facts = dict[str, Any]  # what all the ranks must agree on


class SharedSample:
    """The checked shards, and the kernel resolved on all of them. `check_options` runs on each rank."""

    x: Tensor
    scores: Tensor
    weights: Tensor | None

    def __init__(
        self,
        given: tuple[Any, Any, Any],
        kernel: Any,
        check_options: Callable[[], Facts],
        group: Any,
        backend: BackendName,
        chains: bool = False,
    ) -> None:
        self.ranks, self._backend = Ranks(group), backend
        reports = self.ranks.gather(lambda: self._check(*given, chains, _kernel_facts(kernel) | check_options()))
        sizes, self.facts = [size for size, _ in reports], _agreed([facts for _, facts in reports])
        if not any(sizes):
            raise ValueError("x is empty on every rank")
        if not sizes[self.ranks.rank]:
            self.x = self.scores = self.x.new_empty(0, self.facts["x's columns"], dtype=self.facts["x's dtype"])
            self.weights = self.x.new_empty(0, dtype=torch.float64) if self.facts["whether there are weights"] else None
        arrays = [self.x, self.scores] if self.weights is None else [self.x, self.scores, self.weights]
        self.shards = Shards(self.ranks, arrays, sizes)
        self.n, self.kernel = self.shards.n, as_kernel(kernel)
        if isinstance(self.kernel.bandwidth, str):
            picks, rows = np.linspace(0, self.n - 1, min(self.n, MEDIAN_POINTS)).astype(np.int64), self.shards.rows
            points = self.everywhere(self.x[picks[(picks >= rows.start) & (picks < rows.stop)] - rows.start])
            self.kernel = self.kernel.with_bandwidth(
                self.ranks.gather(lambda: self.kernel.resolved(points, backend=backend).bandwidth)[0]
            )

    def _check(self, x: Any, score: Any, weights: Any, chains: bool, facts: Facts) -> tuple[int, Facts]:
        self.x, self.weights = as_real_tensor(x, "x").detach(), None
        if self.x.ndim and not len(self.x):
            return 0, facts
        if chains:
            x, self.scores = as_chains(self.x, score, self._backend)
            facts["the length of the chains"] = x.shape[1] if self.x.ndim == 3 else None
            self.x = x.flatten(0, 1)
        else:
            self.x = as_points(self.x)
            self.scores = finite_scores(self.x, score, self._backend)
        if weights is not None:
            self.weights = as_companion(weights, "weights", self.x, torch.float64).detach()
            check_weights(self.weights[None], self.x[None])
        shape = {"x's columns": self.x.shape[1], "x's dtype": self.x.dtype, "x's device type": self.x.device.type}
        return len(self.x), facts | shape | {"whether there are weights": weights is not None}

    def everywhere(self, values: Tensor) -> Tensor:
        """All the ranks' `values`, end to end. Only for small ones."""
        return torch.cat([torch.from_numpy(part) for part in self.ranks.gather(lambda: values.cpu().numpy())])

    def sum_over_pairs(self, compute: Callable[..., Tensor], lags: Window = TRIANGLE) -> Tensor:
        """Adds up compute(block, window, *arrays) over all the ranks' blocks, in float64."""
        steps = _blocks.schedule(self.n, self.ranks.count)
        wanted = [[block.ranges if block.ranges and block.window(lags) else [] for block in step] for step in steps]
        stream = self.shards.stream(wanted)

        def own_sum() -> np.ndarray:
            value = np.zeros(())
            try:
                for step, arrays in zip(steps, stream, strict=True):
                    if len(arrays[0]):
                        block = step[self.ranks.rank]
                        value = value + compute(block, block.window(lags), *arrays).cpu().numpy()
            finally:
                for _ in stream:  # the other ranks still need this one's rows
                    pass
            return value

        return torch.as_tensor(sum(self.ranks.gather(own_sum)), device=self.x.device)


def _kernel_facts(kernel: Any) -> Facts:
    kernel = as_kernel(kernel)
    bandwidth, metric = kernel.bandwidth, kernel.preconditioner
    return {
        "the kernel": repr(kernel.with_bandwidth("median")),
        "the bandwidth": bandwidth.tolist() if isinstance(bandwidth, Tensor) else bandwidth,
        "the preconditioner's checksum": metric is not None
        and hashlib.sha256(metric.detach().cpu().numpy().tobytes()).hexdigest()[:16],
    }


def _agreed(each: list[Facts]) -> Facts:
    first: dict[str, tuple[int, Any]] = {}
    for rank, facts in enumerate(each):
        for name, value in facts.items():
            source, known = first.setdefault(name, (rank, value))
            if value != known:
                raise ValueError(f"the ranks differ in {name}: {known} on rank {source}, but {value} on rank {rank}")
    return {name: value for name, (_, value) in first.items()}
