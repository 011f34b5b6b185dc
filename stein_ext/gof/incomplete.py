"""The KSD test on a band of pairs."""

import torch

from stein_ext._pairs import Pairs
from stein_ext._util import random as _random
from stein_ext._util.inputs import as_count, as_level
from stein_ext._util.memory import check_fits
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut
from stein_ext._util.run import BackendName, Run
from stein_ext._util.windows import Window, whole_tiles
from stein_ext.gof._preamble import (
    carries_warnings,
    draws_to_test,
    kernel_to_test,
    warn_of_rows,
)
from stein_ext.gof._resampling import multipliers as _multipliers
from stein_ext.gof._resampling.draws import USUAL_DRAWS, draws_for, warn_if_powerless
from stein_ext.gof._streaming import rows_at_once
from stein_ext.gof.results import ResampledResult
from stein_ext.kernels import Kernel
from stein_ext.types import Sample, Score

_DEFAULT_PAIRS = 2 * 10**8


@carries_warnings
def incomplete_ksd_test(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    subdiagonals: int | None = None,
    n_resamples: int = USUAL_DRAWS,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> ResampledResult:
    """The incomplete U-statistic test of Schrab et al. (2022), on pairs at most `subdiagonals` rows apart.

    The statistic is the mean of u over those pairs, and the null is the Rademacher bootstrap.
    `subdiagonals` defaults to the paper's 200, and falls to 20 as n grows from 10⁶ to 10⁷.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> incomplete_ksd_test(x, lambda x: 1 - x).reject
    True
    """
    resamples, alpha = draws_for(n_resamples, alpha), as_level(alpha)
    chosen = None if subdiagonals is None else as_count(subdiagonals, "subdiagonals")
    draws = draws_to_test(x, score, Run.of(backend, progress), generator)
    x, scores, n = draws.rows, draws.scores, len(draws.rows)
    band = min(n - 1, chosen or min(200, max(20, _DEFAULT_PAIRS // n)))
    warn_of_rows(draws, band=band)
    kernel = kernel_to_test(kernel, draws, backend)
    warn_if_powerless(0.5 ** (n - 1), alpha, n)
    overlap = whole_tiles(band)
    step = max(overlap, rows_at_once(x, resamples / 4))
    check_fits(resamples * (min(n, overlap + step) // 8 + 64), x.device, f"n_resamples={resamples:,}")
    seed, sums = _random.draw_seed(generator), x.new_zeros(1 + resamples, dtype=torch.float64)
    with Progress("incomplete test", progress, n) as bar:
        for rows in cut(n, step):
            first = max(0, rows.start - overlap)
            signs = _multipliers.rademacher_signs(seed, range(first, rows.stop), resamples, x.device)
            window, part = Window(first_row=rows.start - first, most_lag=band), slice(first, rows.stop)
            sums += Pairs(x[part], scores[part], kernel, Run(backend)).forms(signs, window)
            bar.advance(len(rows))
    means = sums / (band * (2 * n - band - 1))
    method = f"Incomplete KSD test ({band:,} subdiagonals)"
    return ResampledResult.of(means[0], means[1:], method=method, alpha=alpha, n=n, kernel=kernel)
