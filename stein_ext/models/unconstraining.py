"""Maps a sample on a bounded support, and its scores, to the whole space, where Stein's identity holds."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints
from torch.nn.functional import softplus

from stein_ext._util.checks import is_concrete
from stein_ext.models.log_densities import gradients
from stein_ext.models.supports import ends_of, innermost

Pair = tuple[Tensor, Tensor]


def checked_support(support: Any) -> Any:
    if not isinstance(support, constraints.Constraint):
        raise TypeError(f"support must be a torch constraint, or a list with one for each column, not {support!r}")
    if constraints.is_dependent(support):
        raise ValueError("the model does not say exactly where its points lie: pass `support`")
    if support.is_discrete:
        raise ValueError(f"the support {support} is discrete, so the model has no score")
    return support


def has_map(support: Any) -> bool:
    if constraints.is_dependent(support):
        return False
    try:
        return ends_of(support) is not None or biject_to(innermost(support)) is not None
    except NotImplementedError:
        return False


def inside(model: Any, support: Any, x: Tensor) -> Tensor:
    """For a range: in float64, with angles wrapped, and the points that were rounded onto an end moved off it."""
    ends, wide = ends_of(support), x.double()
    if ends is None:
        return x  # which a model checks to the tolerance of its dtype
    if type(getattr(model, "base_dist", model)).__name__ == "VonMises":
        wide = wide.where(wide.abs() <= math.pi, (wide + math.pi) % (2 * math.pi) - math.pi)
    for end, inward in zip(ends, (1, -1), strict=True):
        end = end.detach().to(wide)
        grain = (end.abs() * torch.finfo(x.dtype).eps / 4).clamp(min=torch.finfo(x.dtype).tiny)
        depth = (wide.detach() - end) * inward
        wide = wide.where(end.isinf() | (depth > 0) | (depth < -4 * grain), end + inward * 4 * grain)
    return wide


def constrained(support: Any, z: Tensor) -> Pair:
    """The inverse of `mapped`, for a support that `has_map`; and the terms of its Jacobian's log determinant."""
    if (ends := ends_of(support)) is None:
        transform = biject_to(innermost(support))
        return (x := transform(z)), transform.log_abs_det_jacobian(z, x)
    has_low, has_high = (end.isfinite().to(z.device) for end in ends)
    low, high = (end.to(z).nan_to_num(0, far, far) for end, far in zip(ends, (0, 1), strict=True))
    is_both, is_bounded, width = has_low & has_high, has_low | has_high, (high - low).abs().clamp(min=1e-300)
    distance = z.clamp(max=700).exp()
    x = torch.where(is_both, low + width * z.sigmoid(), torch.where(has_low, low + distance, high - distance))
    stretch = torch.where(is_both, width.log() - softplus(z) - softplus(-z), z)
    return x.where(is_bounded, z), stretch * is_bounded


def mapped(support: Any, x: Tensor, scores: Tensor) -> Pair:
    """For rows, in float64."""
    inner = support if isinstance(support, (list, tuple)) else innermost(checked_support(support))
    if isinstance(inner, (list, tuple, constraints.cat, constraints.stack)):
        parts: Any = getattr(inner, "cseq", inner)
        widths = getattr(inner, "lengths", [1] * len(parts))
        if sum(widths) != x.shape[-1] or x.ndim != 2 or getattr(inner, "dim", -1) not in (-1, 0, 1):
            raise ValueError(
                f"support describes {sum(widths)} columns, but the rows of x have shape {tuple(x.shape[1:])}"
            )
        z, values = zip(*map(mapped, parts, x.split(widths, 1), scores.split(widths, 1)), strict=True)
        return torch.cat(z, 1), torch.cat(values, 1)
    if (ends := ends_of(inner)) is not None:
        return _of_ranges(x, scores, *(end.to(x) for end in ends))
    _refuse(~inner.check(x.float()), "outside the support")
    return _of_simplex(x, scores) if isinstance(inner, type(constraints.simplex)) else _by_torch(inner, x, scores)


def _refuse(is_bad: Tensor, place: str) -> None:
    if is_concrete(is_bad) and is_bad.any():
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
