"""The forms in which a model's score may be given."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from stein_ext._util.inputs import EVENTS_ADVICE
from stein_ext._util.run import BackendName
from stein_ext._util.warn import warn
from stein_ext.models.log_densities import COUPLED_ROWS, LogDensityScore, couples_rows, gradients
from stein_ext.models.rbm import GaussBernRBM
from stein_ext.models.supports import is_whole_space, support_of

# As torch's errors name them.
_PRECISIONS = {
    torch.bfloat16: re.compile("bfloat16", re.IGNORECASE),
    torch.float16: re.compile("half|(?<!b)float16", re.IGNORECASE),
    torch.float32: re.compile("(?<!b)float(?!16|64)", re.IGNORECASE),
    torch.float64: re.compile("double|float64", re.IGNORECASE),
}
_MPS = re.compile(r"\bmps\b", re.IGNORECASE)


def is_model(score: Any) -> bool:
    """Whether `score` can be evaluated anywhere, unlike an array of scores."""
    if score is None or isinstance(score, Tensor):
        return False
    return callable(score) or _method(score, "score") is not None or _method(score, "log_prob") is not None


def is_distribution(model: Any) -> bool:
    """Torch's, NumPyro's, or one like them."""
    if isinstance(model, (Distribution, Tensor)):
        return isinstance(model, Distribution)
    return hasattr(model, "event_shape") and hasattr(model, "batch_shape") and _method(model, "log_prob") is not None


def _method(model: Any, name: str) -> Any:
    method = getattr(model, name, None)
    return method if callable(method) else None


def score_function(model: Any, backend: BackendName) -> tuple[Any, Any]:
    """The model's score on tensors; and its log density, if that is where the score comes from.

    A flow can be called too, but that gives no score. So a call is the last choice.
    """
    if type(model) is GaussBernRBM:
        return partial(model.score, backend=backend), None
    if is_distribution(model):
        return partial(_distribution_scores, model), model.log_prob
    if _method(model, "score") is None and _method(model, "log_prob") is not None:
        model = LogDensityScore(model.log_prob)
    if isinstance(model, LogDensityScore):
        return model.at_once, model.fn
    function = _method(model, "score") or model
    if not torch.compiler.is_compiling() and couples_rows(function):
        raise ValueError(COUPLED_ROWS)
    return function, None


def _distribution_scores(model: Distribution, x: Tensor) -> Tensor:
    return gradients(lambda at: model.log_prob(at).sum(), x)[0]


def in_any_precision(function: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Calls a user's function on a copy of `x`: in a network's own precision or on MPS, if it asks for that."""
    if torch.compiler.is_compiling():
        return function(x.clone())
    try:
        # Torch itself guards a leaf from a function that works in place, and the function may want its .grad.
        return function(x if x.requires_grad and x.is_leaf and torch.is_grad_enabled() else x.clone())
    except RuntimeError as error:
        if x.is_cpu and _MPS.search(str(error)):
            return in_any_precision(function, x.float().to("mps"))
        named = [dtype for dtype, word in _PRECISIONS.items() if word.search(str(error))]
        if x.dtype not in named or len(named) < 2:
            raise
    named.remove(x.dtype)
    return function(x.to(named[0]))


def check_distribution(model: Any, x: Tensor, name: str, event_dims: int = 1) -> None:
    title, support = type(model).__name__, support_of(model)
    if support is not None and support.is_discrete:
        raise ValueError(f"{name} is the discrete distribution {title}, which has no score")
    if support is not None and not is_whole_space(support):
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
