"""A bandwidth, and the median heuristic."""

from typing import Any, Literal

from torch import Tensor

from stein_ext import _ops
from stein_ext._util.checks import check_bandwidth
from stein_ext._util.inputs import as_batch, as_count, as_number, as_real_tensor
from stein_ext._util.run import BackendName, Run
from stein_ext._util.spacing import MEDIAN_POINTS
from stein_ext.intake import points_of
from stein_ext.types import Sample

Bandwidth = float | Tensor | Literal["median"]


def median_bandwidth(
    x: Sample, *, max_points: int = MEDIAN_POINTS, preconditioner: Any = None, backend: BackendName = "auto"
) -> Tensor:
    """The median distance between the rows of `x`, per problem of a batch.

    At most `max_points` evenly spaced rows are used. If the median is zero, the result is the
    median of the positive distances. It is a constant to autograd.

    With a `preconditioner`, as in `Kernel`, the distances are in its metric.

    >>> median_bandwidth([0.0, 1.0, 3.0])
    tensor(2., dtype=torch.float64)
    """
    Run.of(backend)
    x = points_of(x)
    metric = None if preconditioner is None else as_real_tensor(preconditioner, "preconditioner").detach()
    median = _ops.median_bandwidth(as_batch(x), metric, as_count(max_points, "max_points", 2), backend)
    return median.view(x.shape[:-2])


def as_bandwidth(bandwidth: Any) -> Bandwidth:
    if isinstance(bandwidth, str):
        if bandwidth != "median":
            raise ValueError(f"bandwidth must be a positive number or 'median', not {bandwidth!r}")
        return "median"
    if isinstance(bandwidth, (Tensor, list, tuple)) or getattr(bandwidth, "ndim", 0) > 0:
        return as_real_tensor(bandwidth, "bandwidth")
    bandwidth = as_number(bandwidth, "bandwidth")
    check_bandwidth(bandwidth)
    return bandwidth


def bandwidths_for(bandwidth: Bandwidth, preconditioner: Tensor | None, x: Tensor, run: Run) -> Tensor | float:
    """A number, or one for each problem of `x`, which is (..., n, d), in a flat tensor."""
    if isinstance(bandwidth, str):
        metric = (
            preconditioner.detach() if preconditioner is not None and preconditioner.requires_grad else preconditioner
        )
        return _ops.median_bandwidth(as_batch(x.detach()), metric, MEDIAN_POINTS, run.backend, run.check_finite)
    if isinstance(bandwidth, float):
        return bandwidth
    batch, sizes = x.shape[:-2] or (1,), bandwidth.shape
    if len(sizes) > len(batch) or any(sizes[i] not in (1, batch[i]) for i in range(-len(sizes), 0)):
        raise ValueError(
            f"bandwidth has shape {tuple(bandwidth.shape)}, but the batch of x has shape {tuple(x.shape[:-2])}; "
            "for a scale per coordinate, pass a preconditioner"
        )
    return bandwidth.expand(batch).reshape(-1)
