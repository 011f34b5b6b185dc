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
from stein_ext.intake import as_draws, in_the_tables_order
from stein_ext.intake.bounded import on_the_whole_space
from stein_ext.kernels import Kernel, Whitened
from stein_ext.kernels.default import ScalingWarning
from stein_ext.selection._objective import Objective
from stein_ext.selection._swaps import Swaps
from stein_ext.types import Sample, Score

_FEWEST_CANDIDATES, _CANDIDATES_EACH = 5000, 100  # the second for each row that is chosen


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
    the indices count through them; in a table, they count its rows. By default the choice also keeps the sample's
    spread and its modes' shares, and a sharp edge is taken for a bound. From a long sample it takes evenly spaced
    candidates, at least 100 m and 5,000. With a `kernel`, it lowers that KSD alone.

    Each of `passes` swaps every chosen row for the best in its place; the indices then come back sorted.

    `log_prob`, an `(n,)` array or a function, regularises the choice towards heavy modes (Bénard et al. 2023), with
    the strength `regularisation`, by default 1 / m. `laplacian` keeps rows off the saddles between modes. It gives
    Σ max(0, ∂² log p / ∂xₗ²) in the same way, or is `True`, to differentiate a `score` that is a model.

    >>> thin([-3.0, -1.0, 0.0, 1.0], lambda x: -x, 3, IMQ(1.0))
    tensor([2, 1, 3])
    """
    run, m, passes = Run.of(backend, progress), as_size(m), as_count(passes, "passes", 0)
    given = in_the_tables_order(as_draws(x, score))
    strength, is_regularised = _strength(regularisation, log_prob, m), log_prob is not None or laplacian is not None
    if not is_concrete(given.rows) or (given._scores is not None and not is_concrete(given._scores)):
        if kernel is not None and not (is_regularised or passes):
            draws = on_the_whole_space(given, run, "score", False)
            return Pairs(draws.rows.detach(), draws.scores.detach(), kernel, run).thin(m)
        if not torch.compiler.is_compiling():
            raise ValueError(
                "under vmap, thin cannot see the sample: name a kernel, such as IMQ(), and no other option"
            )
        options = {"passes": passes, "log_prob": log_prob, "laplacian": laplacian, "regularisation": regularisation}
        return torch.compiler.disable(thin)(x, score, m, kernel, backend=backend, progress=progress, **options)
    step = len(given.rows) // max(_FEWEST_CANDIDATES, _CANDIDATES_EACH * m)
    if kernel is None and not is_regularised and step > 1 and given.weights is None:
        # More candidates would gain next to nothing. The whole is checked first, so that an error names its own row.
        given._check_finite(given.rows, "x")
        if given._scores is not None:
            given._check_finite(given._scores, "score")
        return step * thin(given.take(slice(None, None, step)), m=m, passes=passes, backend=backend, progress=progress)
    objective, points = Objective(given, kernel, m, run, is_plain=is_regularised, is_greedy=not passes), given.rows
    if not is_regularised:
        chosen = objective.thin(m)
        with run.bar("swapping") as bar:
            return (
                chosen.new_tensor(Swaps(objective.columns()).swapped(chosen.tolist(), passes, bar)[0])
                if passes
                else chosen
            )

    def per_row(values: Any, name: str) -> Tensor:
        given._check_finite(values := given._per_row(values, x, name).detach(), name)
        return log_densities(values, points, name)

    offset: Tensor | float = 0.0
    if laplacian is True:
        offset = _positive_curvature(objective.draws, objective.kernel, backend)
    elif laplacian is not None and laplacian is not False:
        offset = per_row(laplacian, "laplacian")
        if kernel is None and isinstance(objective.kernel, Whitened):
            message = "the sample is badly scaled, so the kernel is whitened, but laplacian is in the units of x"
            warn(f"{message}. Pass laplacian=True, or name a kernel.", ScalingWarning)
    drift = 0.0 if log_prob is None else strength * (values := per_row(log_prob, "log_prob")).sub(values.max())
    swaps = Swaps(objective.columns(), offset, drift)
    with Progress("thinning", progress) as bar:
        rows = swaps.u.greedy(m, bar, offset, drift)[0].tolist()
        return torch.tensor(swaps.swapped(rows, passes, bar)[0] if passes else rows, device=points.device)


def as_size(m: Any) -> int:
    if m is None:
        raise TypeError("m, the number of rows to choose, is missing: after Draws, pass it by name, as m=100")
    return as_count(m, "m")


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
