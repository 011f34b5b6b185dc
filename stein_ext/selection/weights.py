"""Weighting the points of a sample so that they represent the model better."""

from typing import Any

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.inputs import BackendName, as_count, as_positive, check_run_options
from stein_ext._util.progress import Progress
from stein_ext._util.warn import warn
from stein_ext.kernels import Kernel
from stein_ext.kernels.default import kernel_for
from stein_ext.models import take_chains
from stein_ext.selection import _simplex

_LANDMARKS = 256


def stein_weights(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    tolerance: float | None = None,
    max_steps: int = 500,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The `(n,)` weights on the simplex that minimise the KSD, at one float64 `stein_matvec` a step.

    The error allowed in wᵀUw is `tolerance` times the larger of itself and 1 / Σ(1 / uᵢᵢ), which is about the
    squared KSD of n independent draws from the model. It stops once the duality gap is within that, or 30 steps
    have gained under a twentieth of it, and warns if `max_steps` do not get there. The default is 0.01; up to
    1,000 points, the steps then go on towards 1e-8.

    The default kernel is `IMQ()`, which is whitened if the sample is badly scaled. Chains are put end to end.
    """
    check_run_options(backend, progress)
    max_steps, (given, scores, _) = as_count(max_steps, "max_steps"), take_chains(x, score, backend)
    n, by_default = len(given), tolerance is None
    tolerance = 0.01 if tolerance is None else as_positive(tolerance, "tolerance")
    aim = 1e-8 if by_default and n <= 1000 else tolerance
    scores = scores.detach()
    kernel, x = kernel_for(kernel, given, scores, backend), given.detach()
    with torch.no_grad(), Progress("Stein weights", progress, max_steps) as bar:
        pairs = Pairs(x, scores, kernel, backend, wide=True)
        landmarks = torch.linspace(0, n - 1, min(n, _LANDMARKS), dtype=torch.float64, device=x.device).round().long()
        columns = pairs.gram((x[landmarks], scores[landmarks]))
        weights, excess = _simplex.minimise(
            lambda w: pairs.matvec(w[:, None])[:, 0], pairs.diagonal(), columns, landmarks, aim, max_steps, bar
        )
    if excess > tolerance:
        warn(
            f"stein_weights stopped after max_steps={max_steps} with a gap of {excess:.1e}, above "
            f"tolerance={tolerance:g}",
            RuntimeWarning,
        )
    return weights.to(given.dtype)
