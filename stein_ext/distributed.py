"""`ksd`, `ksd_squared` and `ksd_test` over a `torch.distributed` group.

Every rank calls the same function with its own shard of rows, which may be empty, and gets the result
for all the shards in rank order. An error on one rank is raised on all. Nothing here is differentiable.
"""

import hashlib
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from stein_ext import _blocks, _ops, _random
from stein_ext._autocorrelation import warn_if_autocorrelated
from stein_ext._backends.problem import TRIANGLE, Window
from stein_ext._inputs import (
    BackendName,
    as_companion,
    as_points,
    as_real_tensor,
    check_choice,
    check_generator,
    check_run_options,
)
from stein_ext._ops.checks import narrowed
from stein_ext._ops.weights import check_weights, pair_mass, total
from stein_ext._resampling import Bootstrap, BootstrapName, check_size, finite_scores
from stein_ext._shards import Ranks, Shards
from stein_ext.kernels import MEDIAN_POINTS, Kernel, as_kernel, kernel_arguments
from stein_ext.ksd_tests import as_chains, window_forms, window_total
from stein_ext.results import SteinTestResult

_Facts = dict[str, Any]  # what all the ranks must agree on


class _Sample:
    """The checked shards, and the kernel resolved on all of them. `check_options` runs on each rank."""

    x: Tensor
    scores: Tensor
    weights: Tensor | None

    def __init__(
        self,
        given: tuple[Any, Any, Any],
        kernel: Any,
        check_options: Callable[[], _Facts],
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

    def _check(self, x: Any, score: Any, weights: Any, chains: bool, facts: _Facts) -> tuple[int, _Facts]:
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


def _kernel_facts(kernel: Any) -> _Facts:
    kernel = as_kernel(kernel)
    bandwidth, metric = kernel.bandwidth, kernel.preconditioner
    return {
        "the kernel": repr(kernel.with_bandwidth("median")),
        "the bandwidth": bandwidth.tolist() if isinstance(bandwidth, Tensor) else bandwidth,
        "the preconditioner's checksum": metric is not None
        and hashlib.sha256(metric.detach().cpu().numpy().tobytes()).hexdigest()[:16],
    }


def _agreed(each: list[_Facts]) -> _Facts:
    first: dict[str, tuple[int, Any]] = {}
    for rank, facts in enumerate(each):
        for name, value in facts.items():
            source, known = first.setdefault(name, (rank, value))
            if value != known:
                raise ValueError(f"the ranks differ in {name}: {known} on rank {source}, but {value} on rank {rank}")
    return {name: value for name, (_, value) in first.items()}


def ksd_squared(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    statistic: Literal["u", "v"] = "u",
    weights: Any = None,
    group: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """`se.ksd_squared` of all the ranks' rows. `x`, `weights` and an array of scores are this rank's."""
    return narrowed(*_ksd_squared((x, score, weights), kernel, statistic, group, backend, progress))


def ksd(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    weights: Any = None,
    group: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """`se.ksd` of all the ranks' rows."""
    value, dtype = _ksd_squared((x, score, weights), kernel, "v", group, backend, progress)
    return narrowed(value.sqrt(), dtype)


def _ksd_squared(
    given: tuple[Any, Any, Any], kernel: Any, statistic: str, group: Any, backend: BackendName, progress: bool | None
) -> tuple[Tensor, torch.dtype]:
    def check_options() -> _Facts:
        check_run_options(backend, progress)
        check_choice(statistic, "statistic", ("u", "v"))
        return {"the statistic": statistic}

    sample, unbiased = _Sample(given, kernel, check_options, group, backend), statistic == "u"
    largest, mass = _normalisers(sample, unbiased)
    options = backend, progress if sample.ranks.rank == 0 else False

    @torch.no_grad()
    def block_sum(block: _blocks.Block, window: Window, x: Tensor, scores: Tensor, *weights: Tensor) -> Tensor:
        w = weights[0][None] / largest if weights else None
        arguments = x[None], scores[None], w, *kernel_arguments(sample.kernel, x, backend), *options, window
        lower, diagonal = _ops.row_sums(*arguments).unbind(1)
        if block.columns is None and not unbiased:
            lower += (diagonal if w is None else diagonal * w) / 2
        return torch.from_numpy(2 * total(lower if w is None else lower * w))[0]

    value = narrowed(sample.sum_over_pairs(block_sum) / mass, torch.float64)
    return value if unbiased else value.clamp(min=0), sample.x.dtype


def _normalisers(sample: _Sample, unbiased: bool) -> tuple[float, float]:
    """The largest weight, and Σ wᵢwⱼ over the statistic's pairs once the weights are divided by it."""
    n, weights = sample.n, sample.weights
    largest, mass = 1.0, float(n * (n - 1) if unbiased else n * n)
    if weights is not None:
        largest = max(sample.ranks.gather(lambda: weights.max().item() if len(weights) else 0.0))
        if largest == 0:
            raise ValueError("weights must not all be zero")
        scaled = weights[None] / largest
        sums, within = sample.everywhere(torch.tensor([[total(scaled)[0], pair_mass(scaled)[0]]])).T
        mass = float(within.sum() + pair_mass(sums[None])[0] if unbiased else sums.sum() ** 2)
    if mass == 0:
        raise ValueError("the U-statistic needs at least 2 points with positive weights")
    return largest, mass


def ksd_test(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    n_resamples: int = 1000,
    bootstrap: BootstrapName = "rademacher",
    flip_probability: float | None = None,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    group: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> SteinTestResult:
    """`se.ksd_test` of all the ranks' rows, with the draws that rank 0's `generator` would give it.

    For `bootstrap="markov"`, shards of `(n, d)` are the pieces of one chain, and shards of
    `(chains, n, d)` hold whole chains of one length.
    """

    def check_options() -> _Facts:
        check_run_options(backend, progress)
        check_generator(generator)
        return {"the bootstrap": Bootstrap(bootstrap, n_resamples, alpha, flip_probability)}

    sample = _Sample((x, score, None), kernel, check_options, group, backend, bootstrap == "markov")
    test, n, device = sample.facts["the bootstrap"], sample.n, sample.x.device
    chain_length = sample.facts.get("the length of the chains") or n
    check_size(chain_length)

    def prepare() -> int:
        test.check_fits(min(n, 2 * n // sample.ranks.count), device)
        if bootstrap != "markov" and len(sample.x) > 1:
            warn_if_autocorrelated(sample.x)
        return _random.draw_seed(generator)

    seed, options = sample.ranks.gather(prepare)[0], (backend, progress if sample.ranks.rank == 0 else False)
    if bootstrap == "markov":
        test.adapt_to((sample.everywhere(column).view(-1, chain_length) for column in sample.x.T), n)

    def block_forms(block: _blocks.Block, window: Window, x: Tensor, scores: Tensor) -> Tensor:
        multipliers = torch.cat([test.multipliers(seed, rows, n, chain_length, device) for rows in block.ranges])
        return window_forms(multipliers, x, scores, sample.kernel, window, *options)

    def block_total(_: _blocks.Block, window: Window, x: Tensor, scores: Tensor) -> Tensor:
        return window_total(x, scores, sample.kernel, window, backend)

    return test.result(
        lambda lags: sample.sum_over_pairs(block_forms, lags),
        lambda lags: sample.sum_over_pairs(block_total, lags),
        n,
        sample.kernel,
    )
