"""Stands in for `stein_thinning.thinning`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import as_companion, as_count, as_points, as_positive
from stein_ext._util.labels import aligned
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import warn
from stein_ext.draws import Draws
from stein_ext.draws.form import Form
from stein_ext.kernels import IMQ, median_bandwidth

_WIDEST_LOG_RATIOS = 10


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
    """The uint32 indices of `n_points` rows. `standardize` divides each column by its mean absolute deviation.

    `sample` and `gradient` are `(n, d)` arrays. `preconditioner` is `"id"`, `"med"`, `"sclmed"`, `"smpcov"` or a
    squared length. `backend` and `progress` are as in `se.thin`.

    >>> from stein_ext.compat import stein_thinning
    >>> sample = torch.tensor([[-3.0], [-1.0], [0.0], [1.0]]).numpy()
    >>> stein_thinning.thin(sample, -sample, 3, standardize=False)
    array([2, 1, 3], dtype=uint32)
    """
    pairs = _pairs(sample, gradient, "gradient", standardize, preconditioner, backend, progress)
    return pairs.thin(as_count(n_points, "n_points")).cpu().numpy().astype(np.uint32)


def thin_gf(
    sample: Any,
    log_p: Any,
    log_q: Any,
    gradient_q: Any,
    n_points: int,
    standardize: bool = True,
    preconditioner: str = "id",
    range_cap: float | None = None,
    *,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> np.ndarray:
    """Gradient-free thinning (Fisher and Oates 2023): by the score of a surrogate q, each row weighted by q / p.

    `log_p` and `log_q` have one value, and `gradient_q` one row, for each row of `sample`. `range_cap` limits log q / p
    to so much above its least. `n_points`, `standardize`, `preconditioner`, `backend` and `progress` are as in `thin`.

    >>> from stein_ext.compat import stein_thinning
    >>> sample = torch.tensor([[-3.0], [-1.0], [0.0], [1.0]]).numpy()
    >>> log_p = -sample[:, 0] ** 2 / 2
    >>> stein_thinning.thin_gf(sample, log_p, log_p, -sample, 3, standardize=False)
    array([2, 1, 3], dtype=uint32)
    """
    pairs = _pairs(sample, gradient_q, "gradient_q", standardize, preconditioner, backend, progress)
    draws, given = Draws(pairs.x)._with(_form=Form("numpy")), {"log_q": log_q, "log_p": log_p}
    logs = [draws._per_row(values, sample, name).detach() for name, values in given.items()]
    for name, values in zip(given, logs, strict=True):
        check_finite(values[None], name)
    if any(values.numel() != len(pairs.x) for values in logs):
        raise ValueError("log_p and log_q must each have one value per point")
    ratios = logs[0].flatten() - logs[1].flatten()
    if (ratios := ratios - ratios.min()).max() > _WIDEST_LOG_RATIOS:
        warn(f"log_q differs from log_p by more than {_WIDEST_LOG_RATIOS}: take a q that is closer to the target")
    # A row beyond the second limit is never chosen either way.
    cap = min(math.inf if range_cap is None else as_positive(range_cap, "range_cap"), 200)
    return pairs.thin(as_count(n_points, "n_points"), ratios.clamp(max=cap).exp()).cpu().numpy().astype(np.uint32)


def _pairs(
    sample: Any,
    gradient: Any,
    name: str,
    standardize: bool,
    preconditioner: str,
    backend: BackendName,
    progress: bool | None,
) -> Pairs:
    x = as_points(sample, "sample").detach().double()
    scores = as_points(as_companion(aligned(gradient, sample, name), name, x), name).detach()
    if scores.shape != x.shape:
        raise ValueError(f"{name} has shape {tuple(scores.shape)}, but sample has shape {tuple(x.shape)}")
    check_finite(x[None], "sample")
    check_finite(scores[None], name)
    if standardize:
        columns = x.T.clone(memory_format=torch.contiguous_format)  # reductions across short rows are slow
        if (constant := columns.amin(1) == columns.amax(1)).any():
            raise ValueError(f"column {int(constant.nonzero()[0])} of sample is constant, so it cannot be standardized")
        scale = columns.sub_(columns.mean(1, keepdim=True)).abs_().mean(1)
        x, scores = x / scale, scores * scale
    return Pairs(x, scores, _kernel(x, preconditioner, backend), Run.of(backend, progress))
