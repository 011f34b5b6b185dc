"""Maps a sample on a bounded support, and its scores, to the whole space, where Stein's identity holds."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints

from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import as_companion, as_points, as_real_tensor
from stein_ext._util.run import BackendName, Run
from stein_ext.models.log_densities import gradients
from stein_ext.models.samples import adapted, flatten_events, is_list_of_chains
from stein_ext.models.scores import check_distribution, distribution_scores, is_model
from stein_ext.models.supports import ends_of, innermost, support_of
from stein_ext.types import Chains, Points, Score

Pair = tuple[Tensor, Tensor]


def unconstrain(x: Chains, score: Score, support: Any = None, *, backend: BackendName = "auto") -> tuple[Any, Any]:
    """`(z, score_z)`: the points mapped to the whole space, and the model's score there, with the Jacobian's term.

    `support` is any torch constraint that `torch.distributions.biject_to` covers, or a list with one for each column.
    It defaults to that of `score`, if that is a `Distribution`. The map is `biject_to(support).inv`, so a simplex
    loses a column. Chains keep their shape. A point on the boundary is refused.

    >>> unconstrain([[1.0], [4.0]], torch.distributions.Exponential(0.5))[1]
    tensor([[ 0.5000],
            [-1.0000]], dtype=torch.float64)
    """
    Run.of(backend)
    if support is None and (not isinstance(score, Distribution) or (support := support_of(score)) is None):
        raise TypeError("unconstrain needs the support, as a torch constraint such as constraints.positive")
    event_dims = 1 if isinstance(support, list | tuple) else max(1, _checked(support).event_dim)
    event_dims = max(event_dims, len(score.event_shape)) if isinstance(score, Distribution) else event_dims
    if event_dims == 1 and is_list_of_chains(x):
        chains = cast(list[Points], x)
        per_chain = [score] * len(chains) if is_model(score) else cast(list[Score], score)
        pairs = [unconstrain(*each, support, backend=backend) for each in zip(chains, per_chain, strict=True)]
        return [z for z, _ in pairs], [values for _, values in pairs]
    points = as_points(x, batched=True)
    if points.ndim <= event_dims:
        raise ValueError(f"x must have a row of {event_dims} dimensions for each point, not {tuple(points.shape)}")
    rows = points.flatten(0, -event_dims - 1)
    check_finite(rows.detach()[None], "x")
    _mapped(support, rows.detach().double(), torch.zeros_like(rows, dtype=torch.float64))  # before a model complains
    if isinstance(score, Distribution):
        check_distribution(score, rows, "score", event_dims, warns=False)
        scores = distribution_scores(score, rows).to(rows.dtype)
    elif is_model(score):
        flat, model = flatten_events(rows, adapted(x, score)[1])
        scores = model(flat).view_as(rows)
    else:
        scores = as_companion(adapted(x, score)[1], "score", points)
        if scores.shape not in (points.shape, as_real_tensor(x, "x").shape):
            raise ValueError(f"score has shape {tuple(scores.shape)}, but its points have shape {tuple(points.shape)}")
    check_finite((scores := scores.reshape(rows.shape)).detach()[None], "score")
    z, scores = (
        each.reshape(*points.shape[:-event_dims], -1) for each in _mapped(support, rows.double(), scores.double())
    )
    return z.to(points.dtype), scores.to(points.dtype)


def _checked(support: Any) -> Any:
    if not isinstance(support, constraints.Constraint):
        raise TypeError(f"support must be a torch constraint, or a list with one for each column, not {support!r}")
    if constraints.is_dependent(support):
        raise ValueError("the model does not say exactly where its points lie: pass `support`")
    if support.is_discrete:
        raise ValueError(f"the support {support} is discrete, so the model has no score")
    return support


def _mapped(support: Any, x: Tensor, scores: Tensor) -> Pair:
    """For rows, in float64."""
    inner = support if isinstance(support, list | tuple) else innermost(_checked(support))
    if isinstance(inner, list | tuple | constraints.cat | constraints.stack):
        parts: Any = getattr(inner, "cseq", inner)
        widths = getattr(inner, "lengths", [1] * len(parts))
        if sum(widths) != x.shape[-1] or x.ndim != 2 or getattr(inner, "dim", -1) not in (-1, 0, 1):
            raise ValueError(
                f"support describes {sum(widths)} columns, but the rows of x have shape {tuple(x.shape[1:])}"
            )
        z, values = zip(*map(_mapped, parts, x.split(widths, 1), scores.split(widths, 1)), strict=True)
        return torch.cat(z, 1), torch.cat(values, 1)
    if (ends := ends_of(inner)) is not None:
        return _of_ranges(x, scores, *(end.to(x) for end in ends))
    _refuse(~inner.check(x.float()), "outside the support")
    return _of_simplex(x, scores) if isinstance(inner, type(constraints.simplex)) else _by_torch(inner, x, scores)


def _refuse(is_bad: Tensor, place: str) -> None:
    if is_bad.any():
        raise ValueError(f"row {int(is_bad.nonzero()[0, 0])} of x lies {place}, so it has no image in the whole space")


def _of_ranges(x: Tensor, scores: Tensor, low: Tensor, high: Tensor) -> Pair:
    """In closed form, from the distances to the ends, which keep their digits. An end may be infinite."""
    _refuse((x < low) | (x > high), "outside the support")
    _refuse((x == low) | (x == high), "on the boundary of the support")
    has_low, has_high = low.isfinite(), high.isfinite()
    above, below = torch.where(has_low, x - low, 1), torch.where(has_high, high - x, 1)
    is_both = has_low & has_high
    z = torch.where(is_both, above.log() - below.log(), torch.where(has_low | has_high, (above * below).log(), x))
    slope = torch.where(is_both, above * below / (above + below), torch.where(has_high, -below, above))
    return z, scores * slope + torch.where(is_both, (below - above) / (above + below), (has_low | has_high).double())


def _of_simplex(x: Tensor, scores: Tensor) -> Pair:
    """Stick breaking. Sums from the end keep the digits of a small remainder."""
    _refuse(x == 0, "on the boundary of the support")
    pulls = x * scores + 1
    rest, later_pulls = (each.flip(-1).cumsum(-1).flip(-1)[..., 1:] for each in (x, pulls))
    share = x[..., :-1] / (x[..., :-1] + rest)
    z = (x[..., :-1] / rest * torch.arange(x.shape[-1] - 1, 0, -1, device=x.device)).log()
    return z, pulls[..., :-1] * (1 - share) - share * later_pulls


def _by_torch(support: Any, x: Tensor, scores: Tensor) -> Pair:
    try:
        transform = biject_to(support)
    except NotImplementedError:
        raise ValueError(f"torch.distributions.biject_to has no map to the support {support}") from None
    _refuse(~(z := transform.inv(x)).isfinite(), "on the boundary of the support")

    def total(z: Tensor) -> Tensor:
        points = transform(z)
        return (points * scores).sum() + transform.log_abs_det_jacobian(z, points).sum()

    return z, gradients(total, z)[0]
