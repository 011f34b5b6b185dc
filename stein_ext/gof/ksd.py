"""The quadratic-time goodness-of-fit test."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.run import BackendName, Run
from stein_ext.draws import Draws
from stein_ext.gof._fitted import Remainder, fitted_parameters, mendable_part, moved_samples
from stein_ext.gof._preamble import (
    draws_to_test,
    kernel_to_test,
)
from stein_ext.gof._resampling.bootstrap import Bootstrap, BootstrapName
from stein_ext.gof._resampling.draws import USUAL_DRAWS
from stein_ext.gof._verdict import carries_warnings, judged
from stein_ext.gof.results import ResampledResult
from stein_ext.intake import as_draws
from stein_ext.kernels import Kernel
from stein_ext.types import Sample, Score


@carries_warnings
def ksd_test(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    weights: Any = None,
    fitted: bool | Tensor | Iterable[Tensor] = False,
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
    By default the test finds the rows that move together, such as a chain's neighbours or a row's copies, and a draw
    gives each block of them a random sign. It takes importance `weights`, one for each row. The result's `notes` say
    what was found, and it is `inconclusive` if the sample cannot be judged.

    The named bootstraps give each row a multiplier, and cost several times as much. A Rademacher draw is
    Σ_{i≠j} wᵢwⱼuᵢⱼ / (n(n - 1)) with w = ±1; a multinomial one is Σ_{i≠j} wᵢwⱼuᵢⱼ with w = (counts - 1) / n. Both need
    independent rows. The Markov bootstrap's signs change from one row to the next with `flip_probability`.

    Pass `fitted=True` if the model's trainable parameters were estimated, from these rows or from others, or list the
    tensors that were. The test is then of the model's family. It takes up to 1,000 parameters, each at the price of
    about five KSDs.

    The default kernel is `IMQ()`, which is whitened if the sample is badly scaled; the result shows which.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> ksd_test(x, lambda x: 1 - x).reject
    True
    """
    options, run = Bootstrap(bootstrap, n_resamples, alpha, flip_probability), Run.of(backend, progress)

    def test(draws: Draws, *moved: Draws) -> ResampledResult:
        resampling, chosen = options.on(draws, generator), kernel_to_test(kernel, draws, backend)
        pairs = Pairs(resampling.draws.rows, resampling.draws.scores, chosen, run)
        if not moved:
            return resampling.result(pairs, chosen)
        with torch.no_grad():
            remainder = Remainder(pairs, resampling.taken(mendable_part(draws, list(moved), chosen, run)))
        return resampling.result(
            remainder, chosen, "KSD test of a fitted model", remainder.bias(resampling.draws.weights)
        )

    if fitted is False:
        return judged(test, draws_to_test(x, score, run, generator, weights=weights), generator=generator)
    parameters = fitted_parameters(fitted, given := as_draws(x, score), run)
    draws = draws_to_test(x, score, run, generator, weights=weights)
    return judged(test, draws, *moved_samples(draws, parameters, given, run), generator=generator)
