"""Choosing the rows that best represent the model."""

from typing import Any

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.checks import is_concrete
from stein_ext._util.inputs import as_count, as_number
from stein_ext._util.progress import Progress
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import warn
from stein_ext.draws import Draws
from stein_ext.draws.functions import log_densities
from stein_ext.intake import scored
from stein_ext.kernels import Kernel, Whitened
from stein_ext.kernels.default import ScalingWarning, kernel_for
from stein_ext.selection._swaps import Objective
from stein_ext.types import Sample, Score


def thin(
    x: Sample,
    score: Score | None = None,
    m: int | None = None,
    kernel: Kernel | None = None,
    *,
    passes: int = 0,
    log_prob: Any = None,
    laplacian: Any = None,
    regularisation: float | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """Greedy Stein thinning: `m` row indices, each lowering the KSD of those chosen as far as one can.

    It takes O(nm) time. A row may be chosen again, and a tie goes to the first index. Chains are put end to end, and
    the indices count through them; in a table, they count its rows. The default kernel is `IMQ()`, which is whitened if
    the sample is badly scaled.

    Each of `passes` swaps every chosen row for the best in its place; the indices then come back sorted.

    `log_prob`, an `(n,)` array or a function, regularises the choice towards heavy modes (Bénard et al. 2023), with
    the strength `regularisation`, by default 1 / m. `laplacian` keeps rows off the saddles between modes. It gives
    Σ max(0, ∂² log p / ∂xₗ²) in the same way, or is `True`, to differentiate a `score` that is a model.

    >>> thin([-3.0, -1.0, 0.0, 1.0], lambda x: -x, 3, IMQ(1.0))
    tensor([2, 1, 3])
    """
    run, m, passes = Run.of(backend, progress), as_size(m), as_count(passes, "passes", 0)
    draws = scored(x, score, run, keeps_graph=False)
    points, scores, is_default = draws.rows.detach(), draws.scores.detach(), kernel is None
    if is_concrete(points) and is_concrete(scores):  # under torch.compile or vmap, the default is plain IMQ
        kernel = kernel_for(kernel, points, scores, backend)
    pairs, strength = Pairs(points, scores, kernel, run), _strength(regularisation, log_prob, m)
    if log_prob is None and laplacian is None:
        return _thinned(pairs, m, passes, progress)

    def per_row(values: Any, name: str) -> Tensor:
        draws._check_finite(values := draws._per_row(values, x, name).detach(), name)
        return log_densities(values, points, name)

    offset: Tensor | float = 0.0
    if laplacian is True:
        offset = _positive_curvature(draws, kernel, backend)
    elif laplacian is not None and laplacian is not False:
        offset = per_row(laplacian, "laplacian")
        if is_default and isinstance(kernel, Whitened):
            message = "the sample is badly scaled, so the kernel is whitened, but laplacian is in the units of x"
            warn(f"{message}. Pass laplacian=True, or name a kernel.", ScalingWarning)
    drift = 0.0 if log_prob is None else strength * (values := per_row(log_prob, "log_prob")).sub(values.max())
    objective = Objective(pairs.columns(), offset, drift)
    with Progress("thinning", progress) as bar:
        chosen = objective.u.greedy(m, bar, offset, drift)[0].tolist()
        return torch.tensor(objective.swapped(chosen, passes, bar)[0] if passes else chosen, device=points.device)


def as_size(m: Any) -> int:
    if m is None:
        raise TypeError("m, the number of rows to choose, is missing: after Draws, pass it by name, as m=100")
    return as_count(m, "m")


def _thinned(pairs: Pairs, m: int, passes: int, progress: bool | None) -> Tensor:
    chosen = pairs.thin(m)
    if not passes:
        return chosen
    with Progress("swapping", progress) as bar:
        return chosen.new_tensor(Objective(pairs.columns()).swapped(chosen.tolist(), passes, bar)[0])


def _strength(regularisation: Any, log_prob: Any, m: int) -> float:
    if regularisation is None:
        return 1 / m
    if log_prob is None:
        raise ValueError("regularisation needs log_prob")
    if (strength := as_number(regularisation, "regularisation")) < 0:
        raise ValueError(f"regularisation must not be negative, but is {strength}")
    return strength


def _positive_curvature(draws: Draws, kernel: Any, backend: BackendName) -> Tensor:
    """Along the kernel's own axes."""
    x = draws.rows.detach()
    if draws.model is None:
        raise TypeError("laplacian=True needs score to be a callable or a model, not an array")
    axes = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    if isinstance(kernel, Whitened):
        covariance = torch.as_tensor(kernel.covariance).to(x.device, torch.float64)
        axes = torch.linalg.cholesky(covariance.diag() if covariance.ndim == 1 else covariance).T.to(x.dtype)
    with torch.inference_mode(False), torch.enable_grad():
        scores = draws._scorer(backend)(points := x.clone().requires_grad_())
        if not scores.requires_grad:
            raise ValueError("laplacian=True needs a score that is computed by differentiable torch operations")
        slopes = (
            torch.autograd.grad((scores @ axis).sum(), points, retain_graph=True)[0] @ axis for axis in axes.clone()
        )
        return sum((slope.double().clamp(min=0) for slope in slopes), x.new_zeros((), dtype=torch.float64))
