"""The quadratic-time goodness-of-fit test."""

from typing import Any, Literal

import torch

from stein_ext import _multipliers, _ops, _random
from stein_ext._inputs import (
    BackendName,
    as_count,
    as_level,
    as_points,
    check_choice,
    check_generator,
    check_run_options,
)
from stein_ext._ops.checks import check_fits
from stein_ext.kernels import Kernel, as_kernel, kernel_arguments
from stein_ext.results import SteinTestResult
from stein_ext.scores import scores_at


def ksd_test(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    n_resamples: int = 1000,
    bootstrap: Literal["rademacher", "multinomial"] = "rademacher",
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> SteinTestResult:
    """Test whether the independent rows of `x` come from the model whose score is `score`.

    The statistic is the U-statistic of KSD². A Rademacher draw is Σ_{i≠j} wᵢwⱼuᵢⱼ / (n(n - 1)) with
    w = ±1; a multinomial one is Σ_{i≠j} wᵢwⱼuᵢⱼ with w = (counts - 1) / n. The p-value is
    (1 + #{draw ≥ statistic}) / (1 + n_resamples).

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> ksd_test(x, lambda x: 1 - x).reject
    True
    """
    check_run_options(backend, progress)
    check_choice(bootstrap, "bootstrap", ("rademacher", "multinomial"))
    check_generator(generator)
    draws, alpha = as_count(n_resamples, "n_resamples"), as_level(alpha)
    x = as_points(x)
    n, signs = len(x), bootstrap == "rademacher"
    if n < 2:
        raise ValueError("the test needs at least 2 points, but x has 1")
    check_fits(draws * (n // 8 if signs else n) + draws * 64, x.device, f"n_resamples={draws:,} with {n:,} points")
    scores = scores_at(x, score, backend).detach()
    x = x.detach()
    kernel = as_kernel(kernel).resolved(x, backend=backend)

    draw = _multipliers.rademacher_signs if signs else _multipliers.multinomial_counts
    multipliers = draw(_random.draw_seed(generator), n, draws, x.device)
    with torch.no_grad():
        arguments = kernel_arguments(kernel, x, backend)
        forms = _ops.quadratic_forms(multipliers, x[None], scores[None], *arguments, backend, progress)[0]
    statistic = forms[:1] / (n * (n - 1))
    null = forms[1:] / (n * (n - 1) if signs else n * n)
    return SteinTestResult(
        method=f"KSD test ({bootstrap} bootstrap)",
        statistic=statistic.item(),
        pvalue=(1 + int((null >= statistic).sum())) / (1 + draws),
        alpha=alpha,
        n=n,
        kernel=kernel,
        null_distribution=null,
    )
