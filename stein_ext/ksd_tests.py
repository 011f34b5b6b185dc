"""The quadratic-time goodness-of-fit tests."""

from typing import Any

import torch
from torch import Tensor

from stein_ext import _ops, _random
from stein_ext._backends.problem import Window
from stein_ext._inputs import BackendName, as_points, as_real_tensor, check_generator, check_run_options
from stein_ext._ops.weights import total
from stein_ext._progress import Progress
from stein_ext._resampling import (
    Bootstrap,
    BootstrapName,
    check_size,
    finite_scores,
    independent_sample,
    resampled_result,
)
from stein_ext.kernels import Kernel, as_kernel, kernel_arguments
from stein_ext.results import SteinTestResult
from stein_ext.scores import is_model, scores_at

# Any narrower, and in few dimensions the closest pairs decide, which makes the bootstrap conservative.
_BANDWIDTH_FACTORS = [16 ** (power / 9 - 1) for power in range(10)]


@torch.no_grad()
def window_forms(
    multipliers: Tensor, x: Tensor, scores: Tensor, kernel: Kernel, window: Window, *options: Any
) -> Tensor:
    """Σ_{i≠j} wᵢwⱼuᵢⱼ within the window, for each draw. `options` are the backend and the progress."""
    arguments = kernel_arguments(kernel, x, options[0])
    return _ops.quadratic_forms(multipliers, x[None], scores[None], *arguments, *options, window)[0]


@torch.no_grad()
def window_total(x: Tensor, scores: Tensor, kernel: Kernel, window: Window, backend: BackendName) -> Tensor:
    """Σ_{i≠j} uᵢⱼ within the window."""
    sums = _ops.row_sums(x[None], scores[None], None, *kernel_arguments(kernel, x, backend), backend, False, window)
    return sums.new_tensor(2 * total(sums[0, 0]))


def as_chains(x: Any, score: Any, backend: BackendName) -> tuple[Tensor, Tensor]:
    """`(chains, n, d)` points, and the scores of all their rows."""
    x = as_points(x, batched=True)
    if x.ndim > 3:
        raise ValueError(f"x must have shape (n, d) or (chains, n, d), not {tuple(x.shape)}")
    if not is_model(score):
        score = scores_at(x, score, backend).flatten(0, -2)
    return x.detach().reshape(-1, *x.shape[-2:]), finite_scores(x.flatten(0, -2), score, backend)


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
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> SteinTestResult:
    """Test whether the rows of `x` come from the model whose score is `score`.

    The statistic is the U-statistic of KSD², and the p-value is (1 + #{draw ≥ statistic}) / (1 + n_resamples).
    A Rademacher draw is Σ_{i≠j} wᵢwⱼuᵢⱼ / (n(n - 1)) with w = ±1; a multinomial one is Σ_{i≠j} wᵢwⱼuᵢⱼ
    with w = (counts - 1) / n. Both need independent rows.

    `bootstrap="markov"` is for MCMC output, as `(n, d)` or `(chains, n, d)`. Its signs change from one
    row to the next with `flip_probability`, which by default follows from the chains' autocorrelation.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> ksd_test(x, lambda x: 1 - x).reject
    True
    """
    check_run_options(backend, progress)
    check_generator(generator)
    test = Bootstrap(bootstrap, n_resamples, alpha, flip_probability)
    if bootstrap == "markov":
        chains, scores = as_chains(x, score, backend)
        check_size(chains.shape[1])
        x, chain_length = chains.flatten(0, 1), chains.shape[1]
        test.adapt_to(chains.unbind(2), len(x))
    else:
        if getattr(x, "ndim", 0) == 3:
            raise ValueError(f"x must have shape (n, d), not {tuple(x.shape)}; chains need bootstrap='markov'")
        x, scores = independent_sample(x, score, backend)
        chain_length = len(x)
    n = len(x)
    test.check_fits(n, x.device)
    resolved = as_kernel(kernel).resolved(x, backend=backend)
    multipliers = test.multipliers(_random.draw_seed(generator), range(n), n, chain_length, x.device)
    return test.result(
        lambda window: window_forms(multipliers, x, scores, resolved, window, backend, progress),
        lambda window: window_total(x, scores, resolved, window, backend),
        n,
        resolved,
    )


def aggregated_ksd_test(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    bandwidths: Any = None,
    n_resamples: int = 1000,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> SteinTestResult:
    """KSDAgg (Schrab et al. 2022): `ksd_test` at many bandwidths, with one verdict of level `alpha`.

    `bandwidths` default to the kernel's own times ten factors from 1/16 to 1. All share their Rademacher signs. The
    statistic is -log of the least single p-value, and each draw is treated likewise, which is the joint
    correction. The result's `kernel` has the most significant bandwidth, and `singles` has every one.
    """
    check_run_options(backend, progress)
    check_generator(generator)
    test, kernel = Bootstrap("rademacher", n_resamples, alpha, None), as_kernel(kernel)
    x, scores = independent_sample(x, score, backend)
    n = len(x)
    test.check_fits(n, x.device)
    if bandwidths is None:
        middle = kernel_arguments(kernel.resolved(x, backend=backend), x, backend)[0].item()
        bandwidths = [middle * factor for factor in _BANDWIDTH_FACTORS]
    bandwidths = as_real_tensor(bandwidths, "bandwidths")
    if bandwidths.ndim != 1 or len(bandwidths) == 0:
        raise ValueError(f"bandwidths must be a non-empty list of numbers, but has shape {tuple(bandwidths.shape)}")
    kernels = [kernel.with_bandwidth(bandwidth) for bandwidth in bandwidths.tolist()]
    signs = test.multipliers(_random.draw_seed(generator), range(n), n, n, x.device)
    rows = []
    with Progress("aggregated test", progress, len(kernels)) as bar:
        for single in kernels:
            rows.append(window_forms(signs, x, scores, single, Window(), backend, False) / (n * (n - 1)))
            bar.advance(1)
    singles = tuple(
        resampled_result("KSD test (rademacher bootstrap)", row[0], row[1:], test.alpha, n, kernel=single)
        for row, single in zip(rows, kernels, strict=True)
    )
    evidence = _evidence(torch.stack(rows))
    joint, best = evidence.amax(0), kernels[int(evidence[:, 0].argmax())]
    return resampled_result("Aggregated KSD test", joint[0], joint[1:], test.alpha, n, kernel=best, singles=singles)


def _evidence(values: Tensor) -> Tensor:
    """-log of each value's p-value within its row. The top draws of all the rows would tie, so size breaks ties."""
    count = values.shape[1]
    at_least = count - torch.searchsorted(values.sort().values, values)
    sizes = (values / values.abs().mean(1, keepdim=True)).nan_to_num_()
    return -((at_least - 0.01 * sizes / (1 + sizes.abs())) / count).log()
