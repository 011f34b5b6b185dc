"""A sample's covariance, estimated so that it survives what chains hold. docs/kernels.md gives the method."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._ops.algebra import eigenvalues, factors, host_product
from stein_ext._ops.library import define
from stein_ext._util.checks import ResultOverflowError, check_finite, check_tensor
from stein_ext._util.memory import check_fits
from stein_ext._util.spacing import reference_rows

# Typical values are medians over blocks of consecutive rows. A burn-in spoils only its own blocks, and a rare outlier
# few, whereas a mode of a tenth of the mass is in most.
_BLOCK_ROWS, _MOST_BLOCKS = 8, 127
_FARTHEST = 8.0  # a coordinate's typical deviations, beyond which the diagonal estimate drops a value
_ROUNDS, _PROBED_ROWS = 5, 1000
_NEGLIGIBLE = 0.02  # of the total variance
_LEAST_SHRINKAGE = 1e-12  # times d: keeps collinear columns factorisable


class Estimate(NamedTuple):
    covariance: np.ndarray  # (d, d), or its (d,) diagonal. A constant column has zeros
    effective_rows: float


def has_correlations(n: int, d: int) -> bool:
    """Whether there are rows enough to estimate any."""
    return 1 < d < n / 2


def _median(values: np.ndarray) -> np.ndarray:
    return np.sort(values)[:, (values.shape[1] - 1) // 2, None]


def _standardised(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each of the (d, n) columns about its typical value, in its typical deviations, in place; and those."""
    d, n = columns.shape
    size = max(1, min(_BLOCK_ROWS, n // _BLOCK_ROWS))
    step = -(-(n // size) // _MOST_BLOCKS)
    columns -= _median(columns[:, :: step * size] if size == _BLOCK_ROWS else columns)
    blocks = columns[:, : n - n % size].reshape(d, -1, size)[:, ::step]
    spread = np.sqrt(_median(np.einsum("abk,abk->ab", blocks, blocks)) / size)
    if size < _BLOCK_ROWS:  # so few rows can put a median anywhere
        spread = np.maximum(spread, np.sort(np.abs(columns))[:, -1 - n // 8, None] / 2)
    if (ties := spread[:, 0] == 0).any():
        spread[ties] = np.sqrt(np.square(columns[ties]).mean(1, keepdims=True))
    columns *= 1 / np.where(spread > 0, spread, 1)
    return columns, spread


def _ordinary_rows(standardised: np.ndarray) -> np.ndarray:
    """Those within twice the squared length that one normal row in a million exceeds, or all if the rest add little."""
    d, n = standardised.shape
    lengths = np.einsum("an,an->n", standardised, standardised)
    typical = _median(lengths[None, :: -(-n // _PROBED_ROWS)]).item()
    kept = lengths <= 2 * max(d + 2 * math.sqrt(14 * d) + 28, typical)
    return kept | (lengths[~kept].sum() < _NEGLIGIBLE * n * d)


def _effective_rows(columns: np.ndarray, variances: np.ndarray, means: np.ndarray | float = 0.0) -> float:
    """For estimating covariances, were the columns AR(1) series."""
    n = columns.shape[1]
    lagged = np.einsum("an,an->a", columns[:, 1:], columns[:, :-1]) / n - np.square(means)
    memory = np.square(lagged / variances).mean()
    return n if memory < 0.1 else max(1.0, n * (1 - memory) / (1 + memory))


def _variances(standardised: np.ndarray) -> Estimate:
    kept = np.abs(standardised) <= _FARTHEST
    counts = np.count_nonzero(kept, 1)
    centred = (standardised - ((standardised * kept).sum(1) / counts)[:, None]) * kept
    variances = np.einsum("an,an->a", centred, centred) / np.maximum(counts - 1, 1)
    variances[variances < 1e-12] = 1  # only the dropped values vary
    return Estimate(variances, _effective_rows(centred, variances))


def _shrunk(correlations: np.ndarray, effective_rows: float) -> np.ndarray:
    d = len(correlations)
    shrinkage = min(1.0, max((2 * d / effective_rows) ** 3, d * _LEAST_SHRINKAGE))
    return (1 - shrinkage) * correlations + shrinkage * np.eye(d)


def _is_noise(correlations: np.ndarray, effective_rows: float) -> bool:
    """Whitening by noise biases a test, by about d^1.5 / n of its null deviation. So where that matters, are the
    eigenvalues near the range of Marchenko and Pastur, which independent columns give?"""
    d = len(correlations)
    if d**1.5 < effective_rows / 20:
        return False
    values, reach = eigenvalues(correlations), math.sqrt(d / effective_rows)
    return (1 - min(reach, 1)) ** 2 < 1.5 * values[0] and values[-1] < 1.5 * (1 + reach) ** 2


def _covariances(standardised: np.ndarray, backend: str) -> Estimate:
    times, kept = host_product(backend), _ordinary_rows(standardised)
    for _ in range(_ROUNDS):
        rows = standardised if kept.all() else standardised.compress(kept, 1)
        n, means = rows.shape[1], rows.mean(1)  # which are small, so nothing cancels
        covariance = (times(rows, rows.T) - n * means * means[:, None]) / (n - 1)
        spread = np.sqrt(np.where(np.diagonal(covariance) < 1e-12, 1, np.diagonal(covariance)))
        correlations, effective_rows = covariance / spread / spread[:, None], _effective_rows(rows, spread**2, means)
        np.fill_diagonal(correlations, 1)
        if _is_noise(correlations, effective_rows):
            return Estimate(np.diag(spread**2), effective_rows)
        correlations = _shrunk(correlations, effective_rows)
        if np.abs(correlations).sum(1).max() < 1.5:  # whitening would then show nothing new
            break
        # Whitened, the rows are judged afresh: a burn-in can hide within every column's range, and a long ridge can
        # put ordinary rows far out in all the columns at once.
        inverse, probes = factors(correlations, times)[1] / spread, rows[:, :: -(-n // _PROBED_ROWS)]
        if n == len(kept) and _ordinary_rows(_standardised(times(inverse, probes))[0]).all():
            break
        before, kept = kept, _ordinary_rows(_standardised(times(inverse, standardised))[0])
        if np.array_equal(before, kept):
            break
    return Estimate(correlations * spread * spread[:, None], effective_rows)


def estimate(rows: Tensor, diagonal: bool, backend: str) -> Estimate:
    """From finite (n, d) rows."""
    columns = np.array(rows.detach().cpu().numpy().T, np.float64, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        standardised, spread = _standardised(columns)
        varies, spread = spread[:, 0] > 0, spread[:, 0]
        if not (spread < 1e150).all():
            raise ResultOverflowError("the variances overflow torch.float64: rescale the points and scores")
        result = np.zeros((len(spread),) * (1 if diagonal else 2))
        if not varies.any():
            return Estimate(result, len(rows))
        standardised = standardised if varies.all() else standardised[varies]
        if diagonal:
            variances, effective_rows = _variances(standardised)
            result[varies] = variances
            return Estimate(result * spread**2, effective_rows)
        matrix, effective_rows = _covariances(standardised, backend)
        result[np.ix_(varies, varies)] = matrix
    return Estimate(result * spread * spread[:, None], effective_rows)


def _is_diagonal(x: Tensor, diagonal: bool) -> bool:
    return diagonal or not has_correlations(*x.shape[1:])


def _fake(x: Tensor, diagonal: bool, *_: Any) -> Tensor:
    batch, d = x.shape[0], x.shape[2]
    return x.new_empty([batch, d] if _is_diagonal(x, diagonal) else [batch, d, d], dtype=torch.float64)


@define("_covariance(Tensor x, bool diagonal, bool allow_constant, str backend='auto')", fake=_fake)
def covariance(x: Tensor, diagonal: bool, allow_constant: bool, backend: str) -> Tensor:
    """In float64, (batch, d, d); or (batch, d) with `diagonal`, or if the rows are too few for more."""
    check_tensor(x, "x", ("batch", "n", "d"))
    check_finite(x, "x")
    (batch, n, d), diagonal = x.shape, _is_diagonal(x, diagonal)
    if not diagonal:
        check_fits(
            8 * (6 + 3 * batch) * d * d,
            torch.device("cpu"),
            f"a covariance of {d:,} columns",
            '; use covariance="diagonal"',
        )
    rows = reference_rows(n, d)
    results = np.array([estimate(each, diagonal, backend).covariance for each in (x if len(rows) == n else x[:, rows])])
    constant = (results if diagonal else np.diagonal(results, 0, 1, 2)) == 0
    if constant.all(1).any():
        raise ValueError("the covariance is undefined: all the rows of x are equal; pass one as `covariance`")
    if constant.any() and not (allow_constant and (constant == constant[0]).all()):
        raise ValueError(
            f"column {constant.any(0).argmax()} of x is constant. Whitened cannot leave it out under torch.compile or "
            "vmap, nor from only some problems of a batch: drop it, or pass a `covariance`"
        )
    return torch.from_numpy(results).to(x.device)
