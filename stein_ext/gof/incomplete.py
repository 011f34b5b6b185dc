"""The KSD test on a band of pairs."""

import math

import torch

from stein_ext._pairs import Pairs
from stein_ext._util import random as _random
from stein_ext._util.inputs import as_count
from stein_ext._util.memory import check_fits
from stein_ext._util.ranges import cut
from stein_ext._util.run import BackendName, Run
from stein_ext._util.windows import Window, whole_tiles
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.gof._preamble import (
    account_of,
    draws_to_test,
    kernel_to_test,
)
from stein_ext.gof._resampling import multipliers as _multipliers
from stein_ext.gof._resampling.bootstrap import Bootstrap, ByBlocks
from stein_ext.gof._resampling.draws import USUAL_DRAWS, powerless
from stein_ext.gof._streaming import rows_at_once
from stein_ext.gof._verdict import carries_warnings, judged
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

    Near rows of a chain are no fair pairs. So if the rows are not independent, it takes as many pairs among evenly
    spaced rows, as `ksd_test` would.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> incomplete_ksd_test(x, lambda x: 1 - x).reject
    True
    """
    options, run = Bootstrap("auto", n_resamples, alpha), Run.of(backend, progress)
    given = None if subdiagonals is None else as_count(subdiagonals, "subdiagonals")

    def test(draws: Draws) -> ResampledResult:
        n, blocks, chosen = len(draws.rows), Blocks.of(draws), kernel_to_test(kernel, draws, backend)
        band = min(n - 1, given or min(200, max(20, _DEFAULT_PAIRS // n)))
        if blocks.are_rows_independent:
            means, method = _in_a_band(draws, chosen, band, options.resamples, generator, run), f"{band:,} subdiagonals"
            fields = account_of(blocks, powerless(0.5 ** (n - 1), options.alpha, n)) | {"alpha": options.alpha, "n": n}
        else:
            resampling = ByBlocks(options, blocks.thinned(math.isqrt(band * (2 * n - band - 1)) + 1), n, generator)
            rows, fields = resampling.draws.rows, resampling.fields
            means = resampling.values(Pairs(rows, resampling.draws.scores, chosen, run))
            method = f"all pairs of {len(rows):,} rows"
        return ResampledResult.of(
            means[0], means[1:], method=f"Incomplete KSD test ({method})", kernel=chosen, **fields
        )

    return judged(test, draws_to_test(x, score, run, generator), generator=generator)


def _in_a_band(
    draws: Draws, kernel: Kernel, band: int, resamples: int, generator: torch.Generator | None, run: Run
) -> torch.Tensor:
    """The statistic, and then its draws."""
    x, scores, n = draws.rows, draws.scores, len(draws.rows)
    overlap = whole_tiles(band)
    step = max(overlap, rows_at_once(x, resamples / 4))
    check_fits(resamples * (min(n, overlap + step) // 8 + 64), x.device, f"n_resamples={resamples:,}")
    seed, sums = _random.draw_seed(generator), x.new_zeros(1 + resamples, dtype=torch.float64)
    with run.bar("incomplete test", n) as bar:
        for rows in cut(n, step):
            first = max(0, rows.start - overlap)
            signs = _multipliers.rademacher_signs(seed, range(first, rows.stop), resamples, x.device)
            window, part = Window(first_row=rows.start - first, most_lag=band), slice(first, rows.stop)
            sums += Pairs(x[part], scores[part], kernel, run.quiet()).forms(signs, window)
            bar.advance(len(rows))
    return sums / (band * (2 * n - band - 1))
