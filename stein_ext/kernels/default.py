"""The kernel of a test or a selection, which badly scaled scores must not blind.

u's leading term is sᵀt k, so the directions with the largest scores make its noise. With λ the eigenvalues of the
scores' covariance, a fault in the weakest direction needs about rms(λ) / min(λ) times as many rows to show as it
would in a round sample. That is the imbalance.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._util.checks import check_finite
from stein_ext._util.fixed import fixed_columns, left_out
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import reference_rows
from stein_ext._util.warn import warn
from stein_ext.kernels.base import Kernel, Reference
from stein_ext.kernels.radial import IMQ, as_kernel
from stein_ext.kernels.whitened import Whitened

_MOST_IMBALANCE = 4.0  # docs/kernels.md has the measured power on either side
_JUDGED_ROWS, _ROWS_PER_COLUMN = 2000, 8
_MOST_SCREENED_COLUMNS, _MOST_PLAIN_SQUARE = 100, 36
_MOST_CORRELATED_COLUMNS = 512  # beyond these, the eigenvalues could cost more than the test


class ScalingWarning(UserWarning):
    """The kernel cannot see every coordinate of this sample."""


def imbalance(scores: Tensor, backend: BackendName) -> float:
    """A lower bound that allows for the noise in its estimate. Constant columns do not count."""
    d = scores.shape[1]
    rows = scores[:: max(1, len(scores) // max(_JUDGED_ROWS, _ROWS_PER_COLUMN * d))]
    if d == 1 or _is_plainly_round(rows):
        return 1.0
    diagonal = d > _MOST_CORRELATED_COLUMNS or not _ops.has_correlations(*rows.shape)
    largest = rows.abs().max().double().clamp(min=1e-300)
    covariance, effective_rows = _ops.estimate(rows.double() / largest, diagonal, backend)
    values = covariance if diagonal else np.diagonal(covariance)
    varies, noise = values > 0, math.exp((math.sqrt(2 * math.log(d)) + 1.5) * math.sqrt(2 / effective_rows))
    values = values[varies]
    if np.count_nonzero(covariance) > len(values):
        values = _ops.eigenvalues(covariance[np.ix_(varies, varies)])
        noise = max(noise, (1 - min(0.9, math.sqrt(d / effective_rows))) ** -2)
    if len(values) < 2:
        return 1.0
    values = (values / values.max()).clip(min=1e-15)
    return float(math.sqrt(np.square(values).mean()) / values.min() / noise)


def _is_plainly_round(rows: Tensor) -> bool:
    """With no outlier, and far from the limit. That is the usual case, and spares the robust estimate."""
    if rows.shape[1] > _MOST_SCREENED_COLUMNS or not rows.is_cpu:
        return False
    centred = rows.double() - rows.mean(0)
    covariance = centred.T @ centred / len(rows)
    if not 0 < centred.square_().max() < _MOST_PLAIN_SQUARE * covariance.diagonal().min() < math.inf:
        return False
    values = torch.linalg.eigvalsh(covariance)
    return bool(values[-1] < _MOST_IMBALANCE / 1.5 * values[0])


def _is_whitened(kernel: Kernel) -> bool:
    return any(isinstance(each, Whitened) for each in kernel._tree())


def _whitened_default(reference: Reference, scores: Tensor) -> Kernel:
    """A column that stands still against a force is stuck, and stays in, for a test to reject."""
    kernel: Any = Whitened(IMQ(1.0))._resolved(reference)
    variances = kernel.covariance if kernel._is_diagonal else kernel.covariance.diagonal()
    forces = {column: scores[:, column].double().abs().max().item() for column in kernel.constant_columns}
    for column, force in forces.items():
        variances[column] = min(max(force, 1e-100), 1e100) ** -2 if force else 1
    return kernel._with(constant_columns=tuple(column for column, force in forces.items() if not force)).with_bandwidth(
        "median"
    )


def _without(kernel: Kernel, columns: list[int], x: Tensor) -> Kernel:
    """A kernel that does not see these columns."""
    if isinstance(kernel, Whitened):
        return kernel._with(constant_columns=tuple(columns))
    if _is_whitened(kernel):  # a sum or a multiple of such, which find the columns themselves
        return kernel
    kept = sorted(set(range(x.shape[1])) - set(columns))

    def narrower(leaf: Kernel) -> Kernel:
        if (metric := leaf.preconditioner) is None or len(metric) != x.shape[1]:
            return leaf
        return leaf._with(preconditioner=metric[kept] if metric.ndim == 1 else metric[kept][:, kept])

    units = x.new_ones(x.shape[1], dtype=torch.float64)
    return Whitened(kernel._mapped(narrower), covariance=units)._with(constant_columns=tuple(columns))


def choose_kernel(kernel: Any, reference: Reference, scores: Tensor, *, is_for_a_test: bool = False) -> Kernel:
    """The kernel as named, or else IMQ, whitened if need be. Its bandwidths are left open. The input is finite.

    Stein's identity fails in a fixed column, so a test leaves that out.
    """
    chosen = _scaled(kernel, reference, scores)
    if is_for_a_test and (columns := fixed_columns(reference.x, scores)):
        return _without(chosen, columns, reference.x)
    return chosen


def _scaled(kernel: Any, reference: Reference, scores: Tensor) -> Kernel:
    chosen = as_kernel(kernel)
    if _is_whitened(chosen):
        return chosen
    scores = scores[reference_rows(*scores.shape)]
    if (factor := imbalance(scores, reference.run.backend)) <= _MOST_IMBALANCE:
        return chosen
    if kernel is None and (reference.x != reference.x[0]).any():
        return _whitened_default(reference, scores)
    warn(
        f"the sample is badly scaled: its scores spread at least {math.sqrt(factor):.2g} times less in one direction "
        "than on average, and this kernel may miss a fault there. Whiten it, with Whitened(...) or --whiten.",
        ScalingWarning,
    )
    return chosen


def resolve_kernel(kernel: Kernel, reference: Reference) -> Kernel:
    """Resolves a chosen kernel, and says what it leaves out."""
    kernel = kernel._resolved(reference)
    if columns := sorted({k for each in kernel._tree() if isinstance(each, Whitened) for k in each.constant_columns}):
        warn(left_out(list(map(str, columns))), ScalingWarning)
    return kernel


def kernel_for(kernel: Any, x: Tensor, scores: Tensor, backend: BackendName) -> Kernel:
    """Both steps, for (n, d) points and scores."""
    x, scores = x.detach(), scores.detach()
    check_finite(x[None], "x")
    check_finite(scores[None], "score")
    reference = Reference(x, x.dtype, Run(backend))
    return resolve_kernel(choose_kernel(kernel, reference, scores), reference)
