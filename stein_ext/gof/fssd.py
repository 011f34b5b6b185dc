"""The finite set Stein discrepancy test, which looks at the witness in a few places."""

import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util import random as _random
from stein_ext._util.checks import ResultOverflowError, is_finite
from stein_ext._util.inputs import as_count, as_level, as_number
from stein_ext._util.memory import check_fits
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut, slices
from stein_ext._util.run import BackendName, Run
from stein_ext.gof._preamble import (
    carries_warnings,
    draws_to_test,
    kernel_to_test,
    warn_if_native,
    warn_of_rows,
)
from stein_ext.gof._resampling.draws import USUAL_DRAWS, draws_for
from stein_ext.gof.results import FSSDResult
from stein_ext.intake import other_points
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.kernels.base import follows_the_median, widened
from stein_ext.types import Sample, Score

_FEWEST_POINTS = 10
_VALUES_AT_ONCE = 2**19
_TRAINING_VALUES = 2**21  # of the features, which the optimisation holds whole
_STEPS, _RATE = 40, 0.2
_FIRST_FACTOR = 1 / 8  # at the median itself, all the locations see much the same


@carries_warnings
def fssd_test(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    locations: Any = 10,
    optimise: bool | None = None,
    train_fraction: float = 0.2,
    n_resamples: int = USUAL_DRAWS,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> FSSDResult:
    """The linear-time test of Jitkrittum et al. (2017), on the witness at J locations.

    With τᵢ the dJ terms of row i in the witness, over √(dJ), the statistic is n times the mean of τᵢᵀτⱼ
    over i ≠ j. Its null is Σ λ(Z² - 1), over the eigenvalues λ of τ's covariance.

    `locations` is a `(J, d)` array, or how many to draw from a Gaussian fitted to `x`. With `optimise`,
    the default for drawn ones, they and a `"median"` bandwidth are tuned for power on `train_fraction` of
    the rows, which the test then leaves out. The result's `locations` show where the model is wrong.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> fssd_test(x, lambda x: 1 - x).reject
    True
    """
    resamples, alpha = draws_for(n_resamples, alpha), as_level(alpha)
    draws = draws_to_test(x, score, Run.of(backend, progress), generator, least=_FEWEST_POINTS)
    warn_of_rows(draws)
    warn_if_native(backend, "fssd_test")
    original, x, scores = x, draws.rows, draws.scores
    (n, d), tune_bandwidth = x.shape, follows_the_median(as_kernel(kernel))
    drawn = isinstance(locations, numbers.Number) or getattr(locations, "ndim", None) == 0
    locations = locations if drawn else other_points(draws, original, locations, "locations").detach()
    count = as_count(locations, "locations") if drawn else len(locations)
    check_fits(
        8 * (4 * d * count * min(n, d * count) + resamples), x.device, f"{count:,} locations in {d:,} dimensions"
    )
    kernel = kernel_to_test(kernel, draws, backend)
    with torch.inference_mode(False), torch.no_grad(), Progress("FSSD test", progress, n) as bar:
        at = _gaussian_draws(x, count, generator) if drawn else locations
        if drawn if optimise is None else optimise:
            held_out = _training_size(n, train_fraction, d * count)
            training, test = _random.permutation(n, x, generator).tensor_split([held_out])
            at, factor = _optimised(x[training], scores[training], at, kernel, tune_bandwidth, backend)
            kernel = widened(kernel, factor, x)
            x, scores, at = x[test], scores[test], at.to(x.dtype)
            bar.advance(held_out)
        parts, eigenvalues = _summarise(x, scores, at, kernel, backend, bar)
        null = torch.cat(
            [
                (_random.normal((len(part), len(eigenvalues)), eigenvalues, generator).square_() - 1) @ eigenvalues
                for part in cut(resamples, max(1, _VALUES_AT_ONCE // len(eigenvalues)))
            ]
        )
    ranked = at[parts.argsort(descending=True, stable=True)]
    return FSSDResult.of(
        parts.sum(),
        null,
        method=f"FSSD test ({count} locations)",
        alpha=alpha,
        n=n,
        kernel=kernel,
        locations=ranked,
    )


def _training_size(n: int, fraction: Any, features: int) -> int:
    if not 0 < (fraction := as_number(fraction, "train_fraction")) < 1:
        raise ValueError(f"train_fraction must lie strictly between 0 and 1, not {fraction}")
    size = min(round(fraction * n), max(200, _TRAINING_VALUES // features))
    if min(size, n - size) < _FEWEST_POINTS:
        raise ValueError(
            f"x has too few points to optimise the locations: {n} give {size} for training and {n - size} for "
            f"testing, and each needs {_FEWEST_POINTS}. Use another test, or optimise=False"
        )
    return size


def _gaussian_draws(x: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """A normal mixture of centred rows has their covariance, which is then never formed."""
    rows = x[:: -(-len(x) // 10_000)].double()
    mean = rows.mean(0)
    return (mean + _random.normal((count, len(rows)), rows, generator) @ (rows - mean) / math.sqrt(len(rows))).to(x)


def _features(pairs: Pairs, at: Tensor) -> Tensor:
    """τ as (n, J, d)."""
    return pairs.witness_terms(at) / at.numel() ** 0.5


def _optimised(
    x: Tensor, scores: Tensor, start: Tensor, kernel: Kernel, tune_bandwidth: bool, backend: BackendName
) -> tuple[Tensor, float]:
    """The locations and the bandwidth's factor that raise FSSD² over its standard deviation."""
    start, n, moves = start.double(), len(x), Pairs(x, scores, kernel, Run(backend), wide=True).moves
    shift = torch.zeros_like(start, requires_grad=True)
    log_factor = start.new_full((), math.log(_FIRST_FACTOR) if tune_bandwidth else 0, requires_grad=True)
    tuned = [shift, log_factor] if tune_bandwidth else [shift]
    optimiser = torch.optim.Adam(tuned, _RATE, maximize=True)
    for step in range(_STEPS):
        optimiser.param_groups[0]["lr"] = _RATE * min(1, 3 * (_STEPS - step) / _STEPS)
        with torch.enable_grad():
            pairs = Pairs(x, scores, widened(kernel, log_factor.exp(), x), Run(backend), wide=True)
            tau = _features(pairs, start + moves(shift)).flatten(1)
            mean, size = tau.mean(0), tau.square().sum() / n
            # The second term keeps the ratio finite under the model, where the first vanishes.
            variance = 4 * (tau @ mean).var() + 1e-3 * size**2 / n
            optimiser.zero_grad()
            # Only these, since the kernel may have parameters of the user's.
            ((n * mean @ mean - size) / (n - 1) / variance.sqrt()).backward(inputs=tuned)
        if not all(is_finite(value.grad) for value in tuned if value.grad is not None):
            break  # the kernel reaches no point
        optimiser.step()
    return start + moves(shift), math.exp(log_factor.item())


def _summarise(
    x: Tensor, scores: Tensor, at: Tensor, kernel: Kernel, backend: BackendName, progress: Progress
) -> tuple[Tensor, Tensor]:
    """Each location's part of the statistic, and the eigenvalues of τ's covariance."""
    n, size = len(x), at.numel()

    def chunks() -> Iterator[Tensor]:
        for rows in slices(n, n if n <= size else max(256, _VALUES_AT_ONCE // size)):
            yield _features(Pairs(x[rows], scores[rows], kernel, Run(backend)), at)
            progress.advance(rows.stop - rows.start)

    sums = squares = products = shift = x.new_zeros((), dtype=torch.float64)
    for index, tau in enumerate(chunks()):
        sums, squares = sums + tau.sum(0), squares + tau.square().sum((0, 2))
        shift = shift if index else tau.mean(0)  # near the mean, so that the covariance does not cancel
        centred = (tau - shift).flatten(1)
        products = products + (centred @ centred.T if n <= size else centred.T @ centred)
    if n > size:
        offset = (sums / n - shift).flatten()
        products -= n * torch.outer(offset, offset)
    if not is_finite(products):
        raise ResultOverflowError("the witness overflows torch.float64: rescale the points and scores")
    if not products.any():
        raise ValueError("the witness has no variance at these locations: move them, or widen the bandwidth")
    return (sums.square().sum(1) - squares) / (n - 1), torch.linalg.eigvalsh(products / n).clamp_(min=0)
