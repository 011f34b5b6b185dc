"""Weighting the points of a sample so that they represent the model better."""

import torch
from torch import Tensor

from stein_ext._util.inputs import as_count, as_positive
from stein_ext._util.progress import Progress
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import warn
from stein_ext.intake import as_draws, in_the_tables_order
from stein_ext.kernels import Kernel
from stein_ext.selection import _simplex
from stein_ext.selection._objective import Objective
from stein_ext.types import Sample, Score

_LANDMARKS = 256


def stein_weights(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    tolerance: float | None = None,
    max_steps: int = 500,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The `(n,)` non-negative weights, adding up to 1, that give the sample the least KSD.

    Each step costs one float64 `stein_matvec`. `tolerance=0.01`, the default, stops when the squared KSD is within
    about 1% of the least possible, or within 1% of what n independent draws from the model would have, whichever comes
    first. Up to 1,000 points, the default goes on towards 1e-8. It warns if `max_steps` are too few.

    Chains are put end to end. The default kernel keeps the sample's spread and its modes' shares, as in `thin`.

    >>> stein_weights([-1.0, 1.0, 9.0], torch.neg, IMQ(1.0)).round(decimals=1)
    tensor([0.5000, 0.5000, 0.0000], dtype=torch.float64)
    """
    max_steps, run, given = (
        as_count(max_steps, "max_steps"),
        Run.of(backend, progress),
        in_the_tables_order(as_draws(x, score)),
    )
    x, n, by_default = given.rows, len(given.rows), tolerance is None
    tolerance = 0.01 if tolerance is None else as_positive(tolerance, "tolerance")
    aim = 1e-8 if by_default and n <= 1000 else tolerance
    objective = Objective(given, kernel, n, run.quiet(), wide=True)
    with torch.no_grad(), Progress("Stein weights", progress, max_steps) as bar:
        landmarks = torch.linspace(0, n - 1, min(n, _LANDMARKS), dtype=torch.float64, device=x.device).round().long()
        columns = objective.gram(slice(None), landmarks)
        weights, excess = _simplex.minimise(
            objective.times, objective.diagonal(), columns, landmarks, aim, max_steps, bar
        )
    if excess > tolerance:
        warn(
            f"stein_weights stopped after max_steps={max_steps} with a gap of {excess:.1e}, above "
            f"tolerance={tolerance:g}",
            RuntimeWarning,
        )
    return weights.to(x.dtype)
