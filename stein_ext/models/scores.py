"""The forms in which a model's score may be given."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from stein_ext._util.autograd import with_autograd
from stein_ext._util.inputs import EVENTS_ADVICE, as_companion
from stein_ext._util.run import BackendName
from stein_ext._util.warn import warn
from stein_ext.models.log_densities import COUPLED_ROWS, couples_rows, gradients, score_from_log_prob
from stein_ext.models.rbm import GaussBernRBM
from stein_ext.models.supports import is_whole_space, support_of

__all__ = ["in_either_precision", "is_model", "score_from_log_prob", "scores_at", "with_autograd"]

_MIXED_DTYPES = re.compile(r"(?=.*(double|float64))(?=.*float(?!64))", re.IGNORECASE | re.DOTALL)


def is_model(score: Any) -> bool:
    """Whether `score` can be evaluated anywhere, unlike an array of scores."""
    return callable(score) or _method(score, "score") is not None or _method(score, "log_prob") is not None


def _method(model: Any, name: str) -> Any:
    method = getattr(model, name, None)
    return method if callable(method) else None


def scores_at(x: Tensor, score: Any, backend: BackendName, name: str = "score") -> Tensor:
    """Evaluate any form of `score` at `x`, which is (..., n, d)."""
    if not isinstance(score, Tensor) and is_model(score):
        score = evaluate(score, x, backend, name)
    values = as_companion(score, name, x)
    if values.shape == x.shape:
        return values
    if values.ndim == 1 and x.shape == (len(values), 1):
        return values[:, None]
    advice = "; if that is a log density, use score_from_log_prob" if values.numel() * x.shape[-1] == x.numel() else ""
    raise ValueError(f"{name} has shape {tuple(values.shape)}, but its points have shape {tuple(x.shape)}{advice}")


def evaluate(model: Any, x: Tensor, backend: BackendName, name: str, event_dims: int = 1) -> Tensor:
    """A model's scores, in a tensor of their own. Each point takes up the last `event_dims` dimensions of `x`."""
    if type(model) is GaussBernRBM:
        return model.score(x, backend=backend)
    if isinstance(model, Distribution):
        check_distribution(model, x, name, event_dims)
        return distribution_scores(model, x)
    function = _method(model, "score") or (model if callable(model) else score_from_log_prob(model.log_prob))
    if function is model and _method(model, "log_prob"):
        warn(
            f"{name} is a {type(model).__name__} that can be called and also has log_prob. Its call is taken for the "
            "score, which is wrong for a flow. Pass score_from_log_prob(model.log_prob), or model.forward if that "
            "is the score."
        )
    if not torch.compiler.is_compiling() and couples_rows(function):
        warn(COUPLED_ROWS)
    values = in_either_precision(function, x)
    if isinstance(values, Distribution):
        raise TypeError(f"{name} returned a distribution, not scores: pass that distribution, such as flow()")
    return as_companion(values, name, x).clone()  # it may be a buffer that the next call reuses


def distribution_scores(model: Distribution, x: Tensor) -> Tensor:
    return in_either_precision(lambda points: gradients(lambda at: model.log_prob(at).sum(), points)[0], x)


def in_either_precision(function: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Calls a user's function on a copy of `x`, in the other precision if it is a network that refuses x's."""
    if torch.compiler.is_compiling():
        return function(x.clone())
    try:
        # Torch itself guards a leaf from a function that works in place, and the function may want its .grad.
        return function(x if x.requires_grad and x.is_leaf and torch.is_grad_enabled() else x.clone())
    except RuntimeError as error:
        if not _MIXED_DTYPES.match(str(error)):
            raise
    return function(x.float() if x.dtype == torch.float64 else x.double())


def check_distribution(model: Distribution, x: Tensor, name: str, event_dims: int = 1, *, warns: bool = True) -> None:
    title, support = type(model).__name__, support_of(model)
    if support is not None and support.is_discrete:
        raise ValueError(f"{name} is the discrete distribution {title}, which has no score")
    if warns and support is not None and not is_whole_space(support):
        warn(
            f"{title} has bounded support. Stein's identity fails where the density does not vanish at the "
            "boundary, and a correct sample is then rejected. Map the sample and its scores to the "
            "whole space first, with `unconstrain`."
        )
    shape, event = (*model.batch_shape, *model.event_shape), tuple(model.event_shape)
    broadcasts = len(shape) <= x.ndim and all(a in (1, b) for a, b in zip(shape[::-1], x.shape[::-1], strict=False))
    is_of_points = len(event) <= event_dims and event == tuple(x.shape[x.ndim - len(event) :])
    if not broadcasts or not is_of_points or (len(shape) > event_dims and shape[-event_dims - 1] != 1):
        raise ValueError(
            f"{name} has batch shape {tuple(model.batch_shape)} and event shape {event}, which do not "
            f"describe one model for the rows of x, of shape {tuple(x.shape)}{EVENTS_ADVICE * (x.ndim > 2)}"
        )
