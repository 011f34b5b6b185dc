"""The forms in which a model's score may be given."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from stein_ext._util.autograd import with_autograd
from stein_ext._util.inputs import BackendName, as_companion, as_real_tensor
from stein_ext._util.warn import warn
from stein_ext.models.rbm import GaussBernRBM


def score_from_log_prob(fn: Callable[[Any], Tensor]) -> Callable[[Any], Any]:
    """Make a score function from an unnormalised log density, by autograd.

    `fn` maps `(n, d)` points to `(n,)` log densities, or to `(n, d)` for independent coordinates.
    Negate an energy. For `svgd`, it may also map a dict of `(n, ...)` tensors to `(n,)`.

    >>> score_from_log_prob(lambda x: -0.5 * x.square().sum(-1))(torch.tensor([[1.0, -2.0]]))
    tensor([[-1.,  2.]])
    """
    if not callable(fn):
        raise TypeError(f"fn must be a callable log density, not {type(fn).__name__}")

    def total(given: Any) -> Tensor:
        log_prob, x = fn(given), next(iter(given.values())) if isinstance(given, dict) else given
        shapes = [x.shape[:1], (len(x), 1)] if isinstance(given, dict) else [x.shape[:-1], (*x.shape[:-1], 1), x.shape]
        if not isinstance(log_prob, Tensor) or not log_prob.requires_grad:
            raise ValueError("the log density must be a tensor computed from x by differentiable torch operations")
        # A single number might be a mean over the points, whose gradient is not the score.
        if log_prob.shape not in shapes or log_prob.ndim == 0:
            raise ValueError(
                f"the log density must give one value per point, but has shape {tuple(log_prob.shape)} "
                f"for x of shape {tuple(x.shape)}"
            )
        return log_prob.sum()

    def score(x: Any) -> Any:
        if not isinstance(x, Mapping):
            return _gradient(total, as_real_tensor(x, "x"))
        names, parts = list(x), [as_real_tensor(value, f"x[{name!r}]") for name, value in x.items()]
        return with_autograd(lambda *values: torch.func.grad(total)(dict(zip(names, values, strict=True))), *parts)

    return score


def _gradient(total: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # torch.func keeps a graph only if x or the model's parameters need one.
    return with_autograd(torch.func.grad(total), x)


def _is_unbounded(support: Any) -> bool:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return isinstance(support, type(constraints.real))


def _distribution_score(model: Distribution, x: Tensor, name: str) -> Tensor:
    title = type(model).__name__
    try:
        support = model.support
    except NotImplementedError:
        support = None
    if support is not None and support.is_discrete:
        raise ValueError(f"{name} is the discrete distribution {title}, which has no score")
    if support is not None and not _is_unbounded(support):
        warn(
            f"{title} has bounded support. Stein's identity fails where the density does not vanish at the "
            "boundary, and a correct sample is then rejected. Transform the sample and the model to the "
            "whole space first, with a logarithm for example."
        )
    shape, event = (*model.batch_shape, *model.event_shape), tuple(model.event_shape)
    broadcasts = len(shape) <= x.ndim and all(a in (1, b) for a, b in zip(shape[::-1], x.shape[::-1], strict=False))
    if not broadcasts or event not in ((), (x.shape[-1],)) or (len(shape) > 1 and shape[-2] != 1):
        raise ValueError(
            f"{name} has batch shape {tuple(model.batch_shape)} and event shape {event}, which do not "
            f"describe one model for the rows of x, of shape {tuple(x.shape)}"
        )
    return _gradient(lambda points: model.log_prob(points).sum(), x)


def is_model(score: Any) -> bool:
    """Whether `score` can be evaluated anywhere, unlike an array of scores."""
    return callable(score) or isinstance(score, Distribution) or callable(getattr(score, "score", None))


def scores_at(x: Tensor, score: Any, backend: BackendName, name: str = "score") -> Tensor:
    """Evaluate any form of `score` at `x`, which is (..., n, d)."""
    if isinstance(score, Tensor):
        values = score
    elif isinstance(score, Distribution):
        values = _distribution_score(score, x, name)
    elif type(score) is GaussBernRBM:
        values = score.score(x, backend=backend)
    elif callable(getattr(score, "score", None)):
        values = score.score(x)
    else:
        values = score(x) if callable(score) else score
    values = as_companion(values, name, x)
    if values.shape == x.shape:
        return values
    if values.ndim == 1 and x.shape == (len(values), 1):
        return values[:, None]
    raise ValueError(f"{name} has shape {tuple(values.shape)}, but its points have shape {tuple(x.shape)}")
