"""Where a torch distribution's points really lie."""

import math
import re
from typing import Any

import numpy as np
import torch
from torch import distributions
from torch.distributions import Distribution, constraints

from stein_ext._util.inputs import off_mps

_RANGES = constraints.interval, constraints.half_open_interval, constraints.greater_than, constraints.greater_than_eq


def innermost(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def is_whole_space(support: Any) -> bool:
    return isinstance(innermost(support), type(constraints.real))


def support_of(model: Any) -> Any:
    """None if it does not say. A transformed distribution names only its last transform's range, which may be wider."""
    if not isinstance(model, Distribution):
        return _as_torchs(getattr(model, "support", None))
    if isinstance(model, distributions.VonMises):
        return constraints.interval(-math.pi, math.pi)
    if isinstance(model, distributions.Independent):
        return support_of(model.base_dist)
    if isinstance(model, distributions.MixtureSameFamily):
        return _of_mixture(model)
    if getattr(type(model), "support", None) is distributions.TransformedDistribution.support:
        return _transformed(model)
    try:
        support = model.support
    except NotImplementedError:
        return None
    ends = ends_of(support) if isinstance(innermost(support), _RANGES) else None
    return _between(*map(off_mps, ends)) if ends and any(end.is_mps for end in ends) else support


def _as_torchs(support: Any) -> Any:
    """NumPyro's constraints go by torch's names."""
    if support is None or (support := innermost(support)).is_discrete:
        return support
    ends = [getattr(support, f"{end}_bound", far) for end, far in (("lower", -math.inf), ("upper", math.inf))]
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", type(support).__name__.strip("_")).lower()
    if name in ("real", "real_vector") or hasattr(support, "lower_bound") or hasattr(support, "upper_bound"):
        return _between(*(torch.tensor(np.array(end, float)) for end in ends))
    return getattr(constraints, name, constraints.dependent(is_discrete=False, event_dim=support.event_dim))


def ends_of(support: Any) -> list[torch.Tensor] | None:
    """Of a range of single numbers."""
    support = innermost(support)
    if not (is_whole_space(support) or hasattr(support, "lower_bound") or hasattr(support, "upper_bound")):
        return None
    ends = getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)
    return [end if isinstance(end, torch.Tensor) else torch.tensor(float(end), dtype=torch.float64) for end in ends]


def _between(low: torch.Tensor, high: torch.Tensor) -> Any:
    if low.isinf().all():
        return constraints.real if high.isinf().all() else constraints.less_than(high)
    return constraints.greater_than(low) if high.isinf().all() else constraints.interval(low, high)


def _of_mixture(model: Any) -> Any:
    support = support_of(model.component_distribution)
    if support is None or support.is_discrete or is_whole_space(support) or (ends := ends_of(support)) is None:
        return support
    axis = -1 - len(model.event_shape)
    low, high = (end.expand(*model.component_distribution.batch_shape, *model.event_shape) for end in ends)
    return _between(low.amin(axis), high.amax(axis))


def _transformed(model: Any) -> Any:
    support = support_of(model.base_dist)
    for outer in model.transforms:
        for transform in getattr(outer, "parts", [outer]):
            if support is None or support.is_discrete:
                return support
            ends, domain = ends_of(support), ends_of(transform.domain)
            if ends is None or domain is None:
                support = support if is_whole_space(transform.domain) else transform.codomain
            elif all((end.cpu() == limit.cpu()).all() for end, limit in zip(ends, domain, strict=True)):
                support = transform.codomain
            else:
                support = _image(transform, support, ends)
    return support


def _image(transform: Any, support: Any, ends: list[torch.Tensor]) -> Any:
    """Of part of the transform's domain. Only an elementwise transform shows where that goes."""
    elementwise = isinstance(transform, distributions.AffineTransform) or transform.domain.event_dim == 0
    if not elementwise:
        return constraints.dependent(is_discrete=False, event_dim=transform.codomain.event_dim)
    first, second = (transform(end).detach() for end in ends)
    return _between(first.minimum(second), first.maximum(second))
