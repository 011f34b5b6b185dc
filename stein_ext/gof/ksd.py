"""The quadratic-time goodness-of-fit test."""

from functools import partial

import torch

from stein_ext._pairs import Pairs
from stein_ext._util import random as _random
from stein_ext._util.run import BackendName, Run
from stein_ext.gof._preamble import (
    carries_warnings,
    draws_to_test,
    kernel_to_test,
)
from stein_ext.gof._resampling.bootstrap import Bootstrap, BootstrapName
from stein_ext.gof._resampling.draws import USUAL_DRAWS
from stein_ext.gof.results import ResampledResult
from stein_ext.kernels import Kernel
from stein_ext.types import Sample, Score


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
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> ResampledResult:
    """Test whether the rows of `x` come from the model whose score is `score`.

    The statistic is the U-statistic of KSD², and the p-value is (1 + #{draw ≥ statistic}) / (1 + n_resamples).
    A Rademacher draw is Σ_{i≠j} wᵢwⱼuᵢⱼ / (n(n - 1)) with w = ±1; a multinomial one is Σ_{i≠j} wᵢwⱼuᵢⱼ
    with w = (counts - 1) / n. Both need independent rows.

    `bootstrap="markov"` is for MCMC output, as `(n, d)` or `(chains, n, d)`. Its signs change from one
    row to the next with `flip_probability`, which by default follows from the chains' autocorrelation.

    The default kernel is `IMQ()`, which is whitened if the sample is badly scaled; the result shows which.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> ksd_test(x, lambda x: 1 - x).reject
    True
    """
    test = Bootstrap(bootstrap, n_resamples, alpha, flip_probability)
    draws = draws_to_test(x, score, Run.of(backend, progress), generator)
    test.prepare(draws)
    n, device = len(draws.rows), draws.rows.device
    test.check_fits(n, device)
    kernel = kernel_to_test(kernel, draws, backend)
    pairs = Pairs(draws.rows, draws.scores, kernel, Run(backend, progress))
    multipliers = test.multipliers(_random.draw_seed(generator), range(n), draws.lengths, device)
    return test.result(partial(pairs.forms, multipliers), pairs.total, n, kernel)
