"""The KSD test on a projection onto a few rows."""

import math
from typing import Any

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util import random as _random
from stein_ext._util.checks import check_fits
from stein_ext._util.inputs import BackendName, as_count
from stein_ext._util.packing import unpack
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut
from stein_ext.gof._preamble import take_input
from stein_ext.gof._resampling import multipliers as _multipliers
from stein_ext.gof._streaming import rows_at_once
from stein_ext.gof.results import ResampledResult
from stein_ext.kernels import Kernel


def nystrom_ksd_test(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    landmarks: Any = None,
    n_resamples: int = 500,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> ResampledResult:
    """The Nyström test of Kalinke et al. (2025), on the witness's projection onto a few landmark rows.

    The statistic is βᵀK⁺β, where K is the landmarks' Gram matrix and β their mean u over the sample.
    A draw gives the sample Rademacher signs. `landmarks` is a list of rows, or how many to draw at
    random: by default 4√n, and at most 1,000.
    """
    draws = as_count(n_resamples, "n_resamples")
    given = take_input(x, score, alpha=alpha, backend=backend, generator=generator, progress=progress)
    x, scores, n, kernel = given.x, given.scores, given.n, given.kernel(kernel)
    chosen = _landmark_rows(landmarks, x, generator)
    m, step = len(chosen), rows_at_once(x, 12 * draws)
    check_fits(8 * (4 * m * m + 2 * draws * (m + min(n, step))), x.device, f"{m:,} landmarks with {draws:,} resamples")
    z, z_scores = x[chosen], scores[chosen]
    seed, sums = _random.draw_seed(generator), x.new_zeros(m, 1 + draws, dtype=torch.float64)
    with torch.no_grad(), Progress("Nyström test", progress, n) as bar:
        whitener = _whitener(Pairs(z, z_scores, kernel, backend, wide=True).gram(), x.dtype)
        pairs = Pairs(z, z_scores, kernel, backend)
        same_signs = torch.ones(1 + draws, dtype=torch.bool, device=x.device)
        for rows in cut(n, step):
            signs = unpack(_multipliers.rademacher_signs(seed, rows, draws, x.device), len(rows), x.dtype)
            part = slice(rows.start, rows.stop)
            sums += pairs.matvec(signs, (x[part], scores[part]))
            same_signs &= signs.amin(0) > 0
            bar.advance(len(rows))
    values = (whitener @ (sums / n)).square().sum(0)
    values[same_signs] = values[0].item()  # a matrix product's rounding could break their tie
    method = f"Nyström KSD test ({m:,} landmarks)"
    return ResampledResult.of(values[0], values[1:], method=method, alpha=given.alpha, n=n, kernel=kernel)


def _landmark_rows(landmarks: Any, x: Tensor, generator: torch.Generator | None) -> Tensor:
    n = len(x)
    if landmarks is None:
        landmarks = min(1000, math.ceil(4 * math.sqrt(n)))
    if not isinstance(landmarks, list | tuple | range) and getattr(landmarks, "ndim", 0) == 0:
        return _random.permutation(n, x, generator)[: as_count(landmarks, "landmarks")].clone()
    rows = torch.as_tensor(landmarks, device=x.device)
    if rows.dtype not in (torch.int32, torch.int64) or rows.ndim != 1 or not 0 <= rows.min() <= rows.max() < n:
        raise ValueError(f"landmarks must be a count, or a non-empty list of integer rows from 0 to {n - 1}")
    return rows.unique()


def _whitener(gram: Tensor, dtype: torch.dtype) -> Tensor:
    """W with WᵀW = K⁺, less the directions that the rounding errors of `dtype` would dominate."""
    scale = gram.diagonal().rsqrt()
    values, vectors = torch.linalg.eigh(gram * scale * scale[:, None])
    kept = values > (1e-6 if dtype == torch.float32 else 1e-13) * values[-1]
    return (vectors[:, kept] / values[kept].sqrt()).T * scale
