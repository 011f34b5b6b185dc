"""Tests that visit only some of the pairs, for samples beyond quadratic time."""

import math
from typing import Any

import torch
from torch import Tensor

from stein_ext import _multipliers, _random
from stein_ext._backends import direct, select
from stein_ext._backends.problem import ROW_ALIGNMENT, Window, cut
from stein_ext._backends.twin import unpack
from stein_ext._inputs import BackendName, as_count, as_level, check_generator, check_run_options
from stein_ext._ops.checks import check_fits, make_problem, without_overflow
from stein_ext._progress import Progress
from stein_ext._resampling import independent_sample, resampled_result
from stein_ext.discrepancies import stein_gram, stein_matvec
from stein_ext.kernels import Kernel, as_kernel, kernel_arguments
from stein_ext.ksd_tests import window_forms
from stein_ext.lsd_tests import upper_tail
from stein_ext.results import SteinTestResult

_SCRATCH_BYTES = 2**25  # roughly, for the rows in hand and for their signs
_DEFAULT_PAIRS = 2 * 10**8


def _rows_at_once(x: Tensor, bytes_per_row: float) -> int:
    rows = _SCRATCH_BYTES * (1 if x.is_cpu else 16) / (bytes_per_row + 32 * x.shape[1])
    return max(1, int(rows) // ROW_ALIGNMENT) * ROW_ALIGNMENT


def linear_ksd_test(
    x: Any, score: Any, kernel: Kernel | None = None, *, alpha: float = 0.05, backend: BackendName = "auto"
) -> SteinTestResult:
    """The linear-time test of Liu, Lee and Jordan (2016), which pairs row i with row n // 2 + i.

    The statistic is the mean of u over those m pairs. Under the model, √m · mean(u) / √mean(u²) is
    standard normal.
    """
    check_run_options(backend)
    alpha = as_level(alpha)
    x, scores = independent_sample(x, score, backend)
    select(backend, x.device)
    kernel, m = as_kernel(kernel).resolved(x, backend=backend), len(x) // 2
    first, second = (None, slice(m)), (None, slice(m, 2 * m))
    with torch.no_grad():
        problem = make_problem(
            x[first], scores[first], x[second], scores[second], *kernel_arguments(kernel, x, backend)
        )
        values = without_overflow(direct.paired_values, problem, torch.float64)[0]
    statistic, largest = values.mean().item(), values.abs().max()
    if largest == 0:
        raise ValueError("u is zero on every pair, so the test is undefined: widen the bandwidth")
    pvalue = upper_tail(float(values.div_(largest).sum() / values.norm()))
    return SteinTestResult(
        method="Linear-time KSD test", statistic=statistic, pvalue=pvalue, alpha=alpha, n=len(x), kernel=kernel
    )


def incomplete_ksd_test(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    subdiagonals: int | None = None,
    n_resamples: int = 1000,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> SteinTestResult:
    """The incomplete U-statistic test of Schrab et al. (2022), on pairs at most `subdiagonals` rows apart.

    The statistic is the mean of u over those pairs, and the null is the Rademacher bootstrap.
    `subdiagonals` defaults to the paper's 200, and falls to 20 as n grows from 10⁶ to 10⁷.
    """
    check_run_options(backend, progress)
    check_generator(generator)
    draws, alpha = as_count(n_resamples, "n_resamples"), as_level(alpha)
    x, scores = independent_sample(x, score, backend)
    n, kernel = len(x), as_kernel(kernel).resolved(x, backend=backend)
    default = min(200, max(20, _DEFAULT_PAIRS // n))
    band = min(n - 1, default if subdiagonals is None else as_count(subdiagonals, "subdiagonals"))
    overlap = -(-band // ROW_ALIGNMENT) * ROW_ALIGNMENT
    step = max(overlap, _rows_at_once(x, draws / 4))
    check_fits(draws * (min(n, overlap + step) // 8 + 64), x.device, f"n_resamples={draws:,}")
    seed, sums = _random.draw_seed(generator), x.new_zeros(1 + draws, dtype=torch.float64)
    with Progress("incomplete test", progress, n) as bar:
        for rows in cut(n, step):
            first = max(0, rows.start - overlap)
            signs = _multipliers.rademacher_signs(seed, range(first, rows.stop), draws, x.device)
            window, part = Window(first_row=rows.start - first, most_lag=band), slice(first, rows.stop)
            sums += window_forms(signs, x[part], scores[part], kernel, window, backend, False)
            bar.advance(len(rows))
    means = sums / (band * (2 * n - band - 1))
    method = f"Incomplete KSD test ({band:,} subdiagonals)"
    return resampled_result(method, means[0], means[1:], alpha, n, kernel=kernel)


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
) -> SteinTestResult:
    """The Nyström test of Kalinke et al. (2025), on the witness's projection onto a few landmark rows.

    The statistic is βᵀK⁺β, where K is the landmarks' Gram matrix and β their mean u over the sample.
    A draw gives the sample Rademacher signs. `landmarks` is a list of rows, or how many to draw at
    random: by default 4√n, and at most 1,000.
    """
    check_run_options(backend, progress)
    check_generator(generator)
    draws, alpha = as_count(n_resamples, "n_resamples"), as_level(alpha)
    x, scores = independent_sample(x, score, backend)
    n, kernel = len(x), as_kernel(kernel).resolved(x, backend=backend)
    chosen = _landmark_rows(landmarks, x, generator)
    m, step = len(chosen), _rows_at_once(x, 12 * draws)
    check_fits(8 * (4 * m * m + 2 * draws * (m + min(n, step))), x.device, f"{m:,} landmarks with {draws:,} resamples")
    z, z_scores = x[chosen], scores[chosen]
    seed, sums = _random.draw_seed(generator), x.new_zeros(m, 1 + draws, dtype=torch.float64)
    options: dict[str, Any] = {"backend": backend, "progress": False}
    with torch.no_grad(), Progress("Nyström test", progress, n) as bar:
        whitener = _whitener(stein_gram(z.double(), z_scores.double(), kernel, **options), x.dtype)
        same_signs = torch.ones(1 + draws, dtype=torch.bool, device=x.device)
        for rows in cut(n, step):
            signs = unpack(_multipliers.rademacher_signs(seed, rows, draws, x.device), len(rows), x.dtype)
            part = slice(rows.start, rows.stop)
            sums += stein_matvec(z, z_scores, signs, kernel, y=x[part], score_y=scores[part], **options)
            same_signs &= signs.amin(0) > 0
            bar.advance(len(rows))
    values = (whitener @ (sums / n)).square().sum(0)
    values[same_signs] = values[0].item()  # a matrix product's rounding could break their tie
    return resampled_result(f"Nyström KSD test ({m:,} landmarks)", values[0], values[1:], alpha, n, kernel=kernel)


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
