"""The statistics and the test, as sums over the ranks' blocks."""

from typing import Any, Literal

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util import random as _random
from stein_ext._util.checks import narrowed
from stein_ext._util.inputs import check_choice, check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext._util.sums import finished, pair_mass, pair_total, total
from stein_ext._util.windows import Window
from stein_ext.distributed import _blocks
from stein_ext.distributed._sample import Facts, SharedSample
from stein_ext.gof import SteinTestResult
from stein_ext.gof._dependence import warn_if_dependent, warn_if_misarranged
from stein_ext.gof._preamble import carries_warnings, check_size
from stein_ext.gof._resampling.bootstrap import Bootstrap, BootstrapName
from stein_ext.gof._resampling.draws import USUAL_DRAWS
from stein_ext.kernels import Kernel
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
    return narrowed(*_ksd_squared((x, score, weights), kernel, statistic, group, backend, progress))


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
    value, dtype = _ksd_squared((x, score, weights), kernel, "v", group, backend, progress)
    return narrowed(finished(value, "root"), dtype)


def _ksd_squared(
    given: tuple[Any, Any, Any], kernel: Any, statistic: str, group: Any, backend: BackendName, progress: bool | None
) -> tuple[Tensor, torch.dtype]:
    def check_options() -> Facts:
        Run.of(backend, progress)
        check_choice(statistic, "statistic", ("u", "v"))
        return {"the statistic": statistic}

    unbiased = statistic == "u"
    sample = SharedSample(given, kernel, check_options, group, backend, signed=not unbiased)
    largest, mass = _normalisers(sample, unbiased)
    run = Run(backend, progress if sample.ranks.rank == 0 else False)

    @torch.no_grad()
    def block_sum(block: _blocks.Block, window: Window, x: Tensor, scores: Tensor, *weights: Tensor) -> Tensor:
        w = weights[0] / largest if weights else None
        lower, diagonal = Pairs(x, scores, sample.kernel, run).row_sums(w, window)
        return pair_total(lower, diagonal, w, statistic if block.columns is None else "u")

    value = narrowed(sample.sum_over_pairs(block_sum) / mass, torch.float64)
    return finished(value, statistic), sample.x.dtype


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

    For the Markov bootstrap, shards of `(n, d)` are the pieces of one chain, and shards of
    `(chains, n, d)` hold whole chains of one length.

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
        return {"the bootstrap": Bootstrap(bootstrap, n_resamples, alpha, flip_probability)}

    sample = SharedSample((x, score, None), kernel, check_options, group, backend, is_test=True)
    test, n, device = sample.facts["the bootstrap"], sample.n, sample.x.device
    chain_length = sample.facts.get("the length of the chains") or n
    test.settle(chain_length < n)
    lengths = [chain_length] * (n // chain_length) if test.name == "markov" else [n]
    check_size(lengths[0])

    def prepare() -> int:
        test.check_fits(min(n, 2 * n // sample.ranks.count), device)
        if test.name == "markov":
            warn_if_misarranged(sample.x, sample.scores, lengths[: max(1, len(sample.x) // chain_length)])
        else:
            warn_if_dependent(sample.x, sample.scores)
        return _random.draw_seed(generator)

    seed, run = sample.ranks.gather(prepare)[0], Run(backend, progress if sample.ranks.rank == 0 else False)
    test.adapt_to((sample.everywhere(column) for column in sample.x.T), lengths)

    def block_forms(block: _blocks.Block, window: Window, x: Tensor, scores: Tensor) -> Tensor:
        multipliers = torch.cat([test.multipliers(seed, rows, lengths, device) for rows in block.ranges])
        return Pairs(x, scores, sample.kernel, run).forms(multipliers, window)

    def block_total(_: _blocks.Block, window: Window, x: Tensor, scores: Tensor) -> Tensor:
        return Pairs(x, scores, sample.kernel, Run(backend)).total(window)

    return test.result(
        lambda lags: sample.sum_over_pairs(block_forms, lags),
        lambda lags: sample.sum_over_pairs(block_total, lags),
        n,
        sample.kernel,
    )
