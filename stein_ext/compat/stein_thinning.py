"""Stands in for `stein_thinning.thinning`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import BackendName, as_companion, as_count, as_points, as_positive
from stein_ext.kernels import IMQ, median_bandwidth


def _kernel(x: Tensor, preconditioner: Any, backend: BackendName) -> IMQ:
    if preconditioner == "id":
        return IMQ(1.0)
    if preconditioner in ("med", "sclmed"):
        shrinkage = math.log(min(1000, len(x))) if preconditioner == "sclmed" else 1
        return IMQ(median_bandwidth(x, backend=backend).item() / math.sqrt(shrinkage))
    if preconditioner == "smpcov":
        if len(x) < 2:
            raise ValueError("the preconditioner 'smpcov' needs at least 2 points")
        return IMQ(1.0, preconditioner=torch.atleast_2d(x.T.cov()))
    try:
        squared_length = float(preconditioner)
    except (TypeError, ValueError):
        raise ValueError(
            f"preconditioner must be 'id', 'med', 'sclmed', 'smpcov' or a number, not {preconditioner!r}"
        ) from None
    return IMQ(math.sqrt(as_positive(squared_length, "preconditioner")))


def thin(
    sample: Any,
    gradient: Any,
    n_points: int,
    standardize: bool = True,
    preconditioner: str = "id",
    *,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> np.ndarray:
    """The uint32 indices of `n_points` rows. `standardize` divides each column by its mean absolute deviation."""
    x = as_points(sample, "sample").detach().double()
    scores = as_points(as_companion(gradient, "gradient", x), "gradient").detach()
    if scores.shape != x.shape:
        raise ValueError(f"gradient has shape {tuple(scores.shape)}, but sample has shape {tuple(x.shape)}")
    check_finite(x[None], "sample")
    check_finite(scores[None], "gradient")
    if standardize:
        columns = x.T.clone(memory_format=torch.contiguous_format)  # reductions across short rows are slow
        if (constant := columns.amin(1) == columns.amax(1)).any():
            raise ValueError(f"column {int(constant.nonzero()[0])} of sample is constant, so it cannot be standardized")
        scale = columns.sub_(columns.mean(1, keepdim=True)).abs_().mean(1)
        x, scores = x / scale, scores * scale
    kernel, m = _kernel(x, preconditioner, backend), as_count(n_points, "n_points")
    return Pairs.of(x, scores, kernel, backend, progress).thin(m).cpu().numpy().astype(np.uint32)
