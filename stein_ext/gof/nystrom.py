"""The KSD test on a projection onto a few rows."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util import random as _random
from stein_ext._util.gram import orthonormaliser
from stein_ext._util.inputs import as_count, as_rows_of
from stein_ext._util.lags import lagged_products
from stein_ext._util.memory import check_fits
from stein_ext._util.packing import unpack
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import blocks_of, slices
from stein_ext._util.run import BackendName, Run
from stein_ext.draws import Draws
from stein_ext.gof._preamble import (
    draws_to_test,
    kernel_to_test,
)
from stein_ext.gof._resampling.autocorrelation import MarkovPlan
from stein_ext.gof._resampling.bootstrap import Bootstrap, ByBlocks, ByRows
from stein_ext.gof._resampling.draws import AtLeast
from stein_ext.gof._streaming import rows_at_once
from stein_ext.gof._verdict import carries_warnings, judged
from stein_ext.gof.results import ResampledResult
from stein_ext.kernels import Kernel
from stein_ext.types import Sample, Score

_MOST_STRETCHES, _FEWEST_ROWS = 8, 768
_USUAL_DRAWS = AtLeast(500)


@carries_warnings
def nystrom_ksd_test(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    landmarks: Any = None,
    n_resamples: int = _USUAL_DRAWS,
    bootstrap: Literal["auto", "rademacher", "markov"] = "auto",
    flip_probability: float | None = None,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> ResampledResult:
    """The Nyström test of Kalinke et al. (2025), on the witness's projection onto a few landmark rows.

    The statistic is βᵀK⁺β, where K is the landmarks' Gram matrix and β their mean u over the sample.
    A draw gives the sample random signs, as in `ksd_test`. `landmarks` is a list of rows, or how many to draw at
    random: by default 4√n, and at most 1,000.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> nystrom_ksd_test(x, lambda x: 1 - x).reject
    True
    """
    options, run = Bootstrap.of_signs(bootstrap, n_resamples, alpha, flip_probability), Run.of(backend, progress)

    @torch.no_grad()
    def test(draws: Draws) -> ResampledResult:
        resampling, chosen = options.on(draws, generator), kernel_to_test(kernel, draws, backend)
        rows = _landmark_rows(landmarks, draws.rows, generator)
        z, z_scores, m = draws.rows[rows], draws.scores[rows], len(rows)
        check_fits(32 * m * m, z.device, f"{m:,} landmarks")
        whitener = projection(Pairs(z, z_scores, chosen, run.quiet(), wide=True).gram(), z.dtype)
        pairs = Pairs(z, z_scores, chosen, run.quiet())
        with run.bar("Nyström test", len(resampling.draws.rows)) as bar:
            if isinstance(resampling, ByBlocks):
                values = _by_blocks(resampling, pairs, whitener, bar)
            else:
                values = _by_rows(resampling, pairs, whitener, bar)
        method = f"Nyström KSD test ({m:,} landmarks)"
        return ResampledResult.of(values[0], values[1:], method=method, kernel=chosen, **resampling.fields)

    return judged(test, draws_to_test(x, score, run, generator), generator=generator)


def _by_blocks(resampling: ByBlocks, pairs: Pairs, whitener: Tensor, bar: Progress) -> Tensor:
    """The statistic, and then its draws."""
    blocks, x, scores = resampling.blocks, resampling.draws.rows, resampling.draws.scores
    weights, sums = resampling.draws.weights, whitener.new_zeros(len(pairs.x), len(blocks.ends))
    start, most = 0, rows_at_once(x, 0)
    while start < len(x):
        # A few blocks at once, since each costs a column of the product.
        first = blocks_of(blocks.ends, range(start, start + 1)).start
        stop = max(blocks.ends[first], min(len(x), start + _FEWEST_ROWS))
        rows = slice(start, min(stop, start + most))
        among = blocks_of(blocks.ends, rows)
        members = (blocks.labels[rows, None] == torch.arange(among.start, among.stop, device=x.device)).to(x.dtype)
        members = members if weights is None else members * weights[rows, None].to(x.dtype)
        sums[:, among.start : among.stop] += pairs.matvec(members, (x[rows], scores[rows]))
        bar.advance(rows.stop - start)
        start = rows.stop
    features = whitener @ sums / (len(x) if weights is None else weights.sum())
    gram = features.T @ features
    return resampling.forms(2 * gram - gram.diagonal().diag())


def _by_rows(resampling: ByRows, pairs: Pairs, whitener: Tensor, bar: Progress) -> Tensor:
    """Likewise."""
    x, scores, resamples = resampling.draws.rows, resampling.draws.scores, resampling.options.resamples
    n, m, step = len(x), len(pairs.x), rows_at_once(x, 12 * resamples)
    check_fits(16 * resamples * (m + min(n, step)), x.device, f"{m:,} landmarks with {resamples:,} resamples")
    sums = whitener.new_zeros(m, 1 + resamples)
    same_signs = torch.ones(1 + resamples, dtype=torch.bool, device=x.device)
    for rows in slices(n, step):
        signs = unpack(resampling.multipliers(range(rows.start, rows.stop)), rows.stop - rows.start, x.dtype)
        sums += pairs.matvec(signs, (x[rows], scores[rows]))
        same_signs &= signs.amin(0) > 0
        bar.advance(len(signs))
    values = (whitener @ (sums / n)).square().sum(0)
    if resampling.plan:
        values[1:] += _lost_to_flips(
            lambda part: whitener @ pairs.gram((x[part], scores[part])).double(), n, step, resampling.plan
        )
    values[same_signs] = values[0].item()  # a matrix product's rounding could break their tie
    return values


def _lost_to_flips(features: Callable[[slice], Tensor], n: int, step: int, plan: MarkovPlan) -> float:
    """Neighbours in a chain add to the statistic, and flipped signs lose some of that. This is the mean loss.

    `features` gives the projections of some rows. A few stretches stand for all.
    """
    stretches = slices(n, max(step, 8 * plan.near))
    loss, rows = 0.0, 0
    for part in stretches[:: -(-len(stretches) // _MOST_STRETCHES)]:
        series = features(part).cpu()
        products = np.sum([lagged_products(block.numpy())[1 : plan.near + 1] for block in series.split(64)], 0)
        lost_shares = 1 - (1 - 2 * plan.flip_probability) ** np.arange(1, 1 + len(products))
        loss, rows = loss + 2 * float((products * lost_shares).sum()), rows + series.shape[1]
    return loss / (rows * n)


def _landmark_rows(landmarks: Any, x: Tensor, generator: torch.Generator | None) -> Tensor:
    n = len(x)
    if landmarks is None:
        landmarks = min(1000, math.ceil(4 * math.sqrt(n)))
    if not isinstance(landmarks, list | tuple | range) and getattr(landmarks, "ndim", 0) == 0:
        return _random.permutation(n, x, generator)[: as_count(landmarks, "landmarks")].clone()
    return as_rows_of(landmarks, "landmarks", x)


def projection(gram: Tensor, dtype: torch.dtype) -> Tensor:
    """W with WᵀW = K⁺, less the directions that the rounding errors of `dtype` would dominate."""
    scale = gram.diagonal().rsqrt()
    _, mixing = orthonormaliser(gram * scale * scale[:, None], 1e-6 if dtype == torch.float32 else 1e-13)
    return mixing.T * scale
