"""The statistics and the test, as sums over the ranks' blocks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.checks import narrowed
from stein_ext._util.inputs import as_positive, check_choice, check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext._util.sums import finished, pair_mass, pair_total, total
from stein_ext._util.warn import warn
from stein_ext._util.windows import Window
from stein_ext.distributed import _blocks
from stein_ext.distributed._pairs import SharedPairs
from stein_ext.distributed._sample import Facts, SharedSample
from stein_ext.distributed._source import Sharded
from stein_ext.draws import Draws
from stein_ext.gof import SteinTestResult
from stein_ext.gof._preamble import kernel_to_test, testable
from stein_ext.gof._resampling.bootstrap import Bootstrap, BootstrapName
from stein_ext.gof._resampling.draws import USUAL_DRAWS
from stein_ext.gof._verdict import carries_warnings, judged
from stein_ext.kernels import Kernel
from stein_ext.sketching.approximation import approximate
from stein_ext.sketching.features import Estimate, sketchable
from stein_ext.types import Sample, Score


def ksd_squared(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    statistic: Literal["u", "v"] = "u",
    weights: Any = None,
    group: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """`se.ksd_squared` of all the ranks' rows. `x`, `weights` and an array of scores are this rank's.

    `statistic` is `"u"` or `"v"`.

    >>> import torch.distributed as dist
    >>> from stein_ext import distributed
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # torchrun sets up more ranks
    >>> distributed.ksd_squared([[0.0]], torch.neg, RBF(0.5), statistic="v").item()
    4.0
    >>> dist.destroy_process_group()
    """
    return narrowed(*_statistic((x, score, weights), kernel, statistic, group, backend, progress))


def ksd(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    weights: Any = None,
    group: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """`se.ksd` of all the ranks' rows.

    `x`, `weights` and an array of scores are this rank's.

    >>> import torch.distributed as dist
    >>> from stein_ext import distributed
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # torchrun sets up more ranks
    >>> distributed.ksd([[0.0]], torch.neg, RBF(0.5)).item()
    2.0
    >>> dist.destroy_process_group()
    """
    value, dtype = _statistic((x, score, weights), kernel, "v", group, backend, progress)
    return narrowed(finished(value, "root"), dtype)


def approximate_ksd(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    rtol: float = 0.01,
    weights: Any = None,
    generator: torch.Generator | None = None,
    group: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Estimate:
    """`se.approximate_ksd` of all the ranks' rows, to `rtol`, with the features that rank 0's `generator` would draw.

    `x`, `weights` and an array of scores are this rank's. The ranks share a pilot of a few thousand rows. Then each
    sketches its own, and one all-reduce adds the sketches.

    >>> import torch.distributed as dist
    >>> from stein_ext import distributed
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # torchrun sets up more ranks
    >>> print(distributed.approximate_ksd([[0.0]], torch.neg, RBF(0.5)))
    2 ± 0
    >>> dist.destroy_process_group()
    """

    def check_options() -> Facts:
        check_generator(generator)
        sketchable(kernel)
        return {"rtol": as_positive(rtol, "rtol")}

    sample, run = _shared((x, score, weights), kernel, check_options, group, backend, progress, signed=True)

    def exact(kernel: Kernel) -> Tensor:
        return narrowed(finished(_ksd_squared(sample, run, kernel, "v"), "root"), sample.x.dtype)

    with torch.no_grad():
        source = Sharded(sample, _normalisers(sample, False)[0], exact, run)
        return approximate(source, sketchable(kernel), sample.facts["rtol"], generator)


def _shared(
    given: tuple[Any, Any, Any],
    kernel: Any,
    check_options: Callable[[], Facts],
    group: Any,
    backend: BackendName,
    progress: bool | None,
    signed: bool,
) -> tuple[SharedSample, Run]:
    def check() -> Facts:
        Run.of(backend, progress)
        return check_options()

    sample = SharedSample(given, kernel, check, group, backend, signed=signed)
    if scale := sample.facts["the scale"]:
        warn(f"{scale}.")
    return sample, Run(backend, progress if sample.ranks.rank == 0 else False)


def _statistic(
    given: tuple[Any, Any, Any], kernel: Any, statistic: str, group: Any, backend: BackendName, progress: bool | None
) -> tuple[Tensor, torch.dtype]:
    def check_options() -> Facts:
        check_choice(statistic, "statistic", ("u", "v"))
        return {"the statistic": statistic}

    sample, run = _shared(given, kernel, check_options, group, backend, progress, signed=statistic != "u")
    return _ksd_squared(sample, run, kernel, statistic), sample.x.dtype


def _ksd_squared(sample: SharedSample, run: Run, kernel: Any, statistic: str) -> Tensor:
    kernel, (largest, mass) = sample.resolved(kernel), _normalisers(sample, statistic == "u")

    @torch.no_grad()
    def block_sum(block: _blocks.Block, window: Window, x: Tensor, scores: Tensor, *weights: Tensor) -> Tensor:
        w = weights[0] / largest if weights else None
        lower, diagonal = Pairs(x, scores, kernel, run).row_sums(w, window)
        return pair_total(lower, diagonal, w, statistic if block.columns is None else "u")

    value = narrowed(sample.sum_over_pairs(block_sum) / mass, torch.float64)
    return finished(value, statistic)


def _normalisers(sample: SharedSample, unbiased: bool) -> tuple[float, float]:
    """The largest weight, and Σ wᵢwⱼ over the statistic's pairs once the weights are divided by it."""
    n, weights = sample.n, sample.weights
    largest, mass = 1.0, float(n * (n - 1) if unbiased else n * n)
    if weights is not None:
        largest = max(sample.ranks.gather(lambda: weights.abs().max().item() if len(weights) else 0.0))
        if largest == 0:
            raise ValueError("weights must not all be zero")
        scaled = weights / largest
        sums, within = sample.everywhere(torch.stack([total(scaled), pair_mass(scaled, "u")])[None]).T
        mass = float(within.sum() + pair_mass(sums, "u") if unbiased else pair_mass(sums, "v"))
    if mass == 0:
        cause = "the U-statistic needs at least 2 points with positive weights"
        raise ValueError(cause if unbiased else "weights must not add up to zero")
    return largest, mass


@carries_warnings
def ksd_test(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    weights: Any = None,
    n_resamples: int = USUAL_DRAWS,
    bootstrap: BootstrapName = "auto",
    flip_probability: float | None = None,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    group: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> SteinTestResult:
    """`se.ksd_test` of all the ranks' rows, with the draws that rank 0's `generator` would give it.

    Shards of `(n, d)` are the pieces of one chain, and shards of `(chains, n, d)` hold whole chains. `weights` are this
    rank's. Rows on any two ranks may move together, so each rank gathers the whole sample, and they share the pairs.

    >>> import torch.distributed as dist
    >>> from stein_ext import distributed
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # torchrun sets up more ranks
    >>> distributed.ksd_test(torch.randn(200, 2), lambda x: 2 - x).reject
    True
    >>> dist.destroy_process_group()
    """

    def check_options() -> Facts:
        Run.of(backend, progress)
        check_generator(generator)
        options = Bootstrap(bootstrap, n_resamples, alpha, flip_probability)
        return {"the bootstrap": options, "whether a kernel is named": kernel is not None}

    sample = SharedSample((x, score, weights), kernel, check_options, group, backend)
    ranks, whole = sample.ranks, sample.whole()

    def test(draws: Draws) -> SteinTestResult:
        prepared: list[Any] = []

        def prepare() -> int:
            prepared.extend(
                [sample.facts["the bootstrap"].on(draws, generator), kernel_to_test(kernel, draws, backend)]
            )
            return prepared[0].seed

        seed, (resampling, chosen) = ranks.gather(prepare)[0], prepared
        resampling.seed, run = seed, Run(backend, progress if ranks.rank == 0 else False)
        return resampling.result(SharedPairs(ranks, resampling.draws, chosen, run), chosen)

    result, scale = judged(test, testable(whole, whole, 2), generator=generator), sample.facts["the scale"]
    return replace(result, notes=(scale, *result.notes)) if scale else result
