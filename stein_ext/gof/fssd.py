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
from stein_ext._util.inputs import as_count, as_number
from stein_ext._util.memory import check_fits
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut, slices
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import evenly_spaced
from stein_ext._util.sums import pair_mass
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.gof._preamble import (
    draws_to_test,
    kernel_to_test,
    warn_if_native,
)
from stein_ext.gof._resampling.bootstrap import Bootstrap, ByBlocks
from stein_ext.gof._resampling.draws import USUAL_DRAWS
from stein_ext.gof._verdict import carries_warnings, judged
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
    over i ≠ j. Its null is Σ λ(Z² - 1), over the eigenvalues λ of τ's covariance. If the rows are not independent,
    it comes from a sign for each block, as in `ksd_test`.

    `locations` is a `(J, d)` array, or how many to draw from a Gaussian fitted to `x`. With `optimise`,
    the default for drawn ones, they and a `"median"` bandwidth are tuned for power on `train_fraction` of
    the rows, which the test then leaves out. The result's `locations` show where the model is wrong.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> fssd_test(x, lambda x: 1 - x).reject
    True
    """
    options, run = Bootstrap("auto", n_resamples, alpha), Run.of(backend, progress)
    given = draws_to_test(x, score, run, generator, least=_FEWEST_POINTS)
    warn_if_native(backend, "fssd_test")
    drawn = isinstance(locations, numbers.Number) or getattr(locations, "ndim", None) == 0
    locations = locations if drawn else other_points(given, x, locations, "locations").detach()
    count, (n, d) = as_count(locations, "locations") if drawn else len(locations), given.rows.shape
    size = 8 * (4 * d * count * min(n, d * count) + options.resamples)
    check_fits(size, given.rows.device, f"{count:,} locations in {d:,} dimensions")

    def test(draws: Draws) -> FSSDResult:
        blocks, chosen = Blocks.of(draws), kernel_to_test(kernel, draws, backend)
        x, scores, rows = blocks.draws.rows, blocks.draws.scores, None
        at = _gaussian_draws(draws.rows, count, generator) if drawn else locations
        if drawn if optimise is None else optimise:
            held_out = _training_size(len(draws.rows), train_fraction, d * count)
            if blocks.are_rows_independent:
                training, rows = _random.permutation(len(x), x, generator).tensor_split([held_out])
            else:
                training, rows = blocks.split([train_fraction, 1 - train_fraction])
                training = blocks.equally_weighted(training, generator)
                training = training[evenly_spaced(len(training), held_out)]
            if len(training) > 1:
                tunes = follows_the_median(as_kernel(kernel))
                at, factor = _optimised(x[training], scores[training], at, chosen, tunes, backend)
                chosen, at = widened(chosen, factor, x), at.to(x.dtype)
            x, scores = x[rows], scores[rows]
        with run.bar("FSSD test", len(x)) as bar:
            chunks = _chunks(x, scores, at, chosen, backend, bar)
            if blocks.are_rows_independent:
                parts, null = _by_eigenvalues(chunks, len(x), options.resamples, generator)
                fields = {"alpha": options.alpha, "n": len(draws.rows)}
            else:
                resampling = ByBlocks(options, blocks, len(draws.rows), generator)
                (parts, null), fields = _by_blocks(chunks, resampling, rows), resampling.fields
        ranked = at[parts.argsort(descending=True, stable=True)]
        ranked = ranked if draws._space is None else draws._space.constrain(ranked)
        method = f"FSSD test ({count} locations)"
        return FSSDResult.of(parts.sum(), null, method=method, kernel=chosen, locations=ranked, **fields)

    with torch.inference_mode(False), torch.no_grad():
        return judged(test, given, generator=generator)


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


def _chunks(
    x: Tensor, scores: Tensor, at: Tensor, kernel: Kernel, backend: BackendName, bar: Progress
) -> Iterator[Tensor]:
    for rows in slices(len(x), len(x) if len(x) <= at.numel() else max(256, _VALUES_AT_ONCE // at.numel())):
        yield _features(Pairs(x[rows], scores[rows], kernel, Run(backend)), at)
        bar.advance(rows.stop - rows.start)


def _by_blocks(chunks: Iterator[Tensor], resampling: ByBlocks, rows: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each location's part of the statistic, and draws from its null distribution. The chunks are of these rows."""
    blocks, weights, start = resampling.blocks, resampling.draws.weights, 0
    rows = torch.arange(blocks.ends[-1], device=blocks.labels.device) if rows is None else rows
    weights = torch.ones_like(blocks.labels, dtype=torch.float64) if weights is None else weights
    sums = squares = weights.new_zeros(())
    for tau in chunks:
        own, start = rows[start : start + len(tau)], start + len(tau)
        sums, squares = sums + blocks.sums(tau, own), squares + weights[own].square() @ tau.square().sum(2)
    _check_witness(gram := sums.flatten(1) @ sums.flatten(1).T)
    scale, forms = len(rows) / pair_mass(weights[rows], "u").clamp(min=1e-300), resampling.forms(2 * gram.tril(-1))
    parts = (sums.sum(0).square().sum(1) - squares) * scale
    return parts, parts.sum() + (forms[1:] - forms[0]) * scale


def _by_eigenvalues(
    chunks: Iterator[Tensor], n: int, resamples: int, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Likewise, from the eigenvalues of τ's covariance."""
    sums = squares = products = shift = torch.zeros((), dtype=torch.float64)
    for index, tau in enumerate(chunks):
        size = tau[0].numel()
        sums, squares = sums + tau.sum(0), squares + tau.square().sum((0, 2))
        shift = shift if index else tau.mean(0)  # near the mean, so that the covariance does not cancel
        centred = (tau - shift).flatten(1)
        products = products + (centred @ centred.T if n <= size else centred.T @ centred)
    if n > size:
        offset = (sums / n - shift).flatten()
        products -= n * torch.outer(offset, offset)
    _check_witness(products)
    values = torch.linalg.eigvalsh(products / n).clamp_(min=0)
    null = [
        (_random.normal((len(part), len(values)), values, generator).square_() - 1) @ values
        for part in cut(resamples, max(1, _VALUES_AT_ONCE // len(values)))
    ]
    return (sums.square().sum(1) - squares) / (n - 1), torch.cat(null)


def _check_witness(products: Tensor) -> None:
    if not is_finite(products):
        raise ResultOverflowError("the witness overflows torch.float64: rescale the points and scores")
    if not products.any():
        raise ValueError("the witness has no variance at these locations: move them, or widen the bandwidth")
