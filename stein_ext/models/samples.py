"""The one way in for a sample and its scores, in whatever form the user has them."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import EVENTS_ADVICE, as_companion, as_count, as_points, as_real_tensor
from stein_ext._util.labels import aligned, check_columns
from stein_ext._util.run import BackendName
from stein_ext.models.log_densities import LogDensityScore
from stein_ext.models.scores import evaluate, in_either_precision, is_model, scores_at
from stein_ext.types import Points, Score


class _OnArrays:
    """A function that gets tensors if it takes them, and otherwise arrays of the kind that the points came in."""

    def __init__(self, on_tensors: Callable[[Tensor], Any], function: Any, points: Any, name: str) -> None:
        self._on_tensors, self._function, self._name, self._wants_arrays = on_tensors, function, name, False
        self._library = points.__array_namespace__() if hasattr(points, "__array_namespace__") else np

    def __call__(self, x: Tensor) -> Any:
        if self._wants_arrays:
            return self._on_array(x)
        try:
            with warnings.catch_warnings():  # NumPy's complaint about tensors, which its user never passed
                warnings.filterwarnings("ignore", "__array_wrap__", DeprecationWarning)
                return self._on_tensors(x)
        except Exception as error:
            try:
                values, self._wants_arrays = self._on_array(x), True
            except Exception as with_arrays:
                raise error from with_arrays
        return values

    def _on_array(self, x: Tensor) -> Tensor:
        values = self._function(self._library.asarray(x.detach().cpu().numpy().copy()))
        return as_real_tensor(values, self._name).to(x.device)


def on_tensors(function: Any, points: Any, name: str) -> Callable[[Tensor], Tensor]:
    """A user's function of `points`, or a model's `log_prob`, as a function from tensors to tensors."""
    function = getattr(function, "log_prob", function)
    if not callable(function):
        raise TypeError(f"{name} must be a function of the points, not {type(function).__name__}")

    def call(x: Tensor) -> Tensor:
        return as_real_tensor(in_either_precision(function, x), name).to(x.device, copy=True)

    is_torch = isinstance(points[0] if is_list_of_chains(points) else points, Tensor)
    return call if is_torch else _OnArrays(call, function, points, name)


def log_densities(function: Callable[[Tensor], Tensor], x: Tensor, name: str) -> Tensor:
    """(n,), in float64. Those of independent coordinates are added up."""
    values = function(x).double()
    if values.shape not in (x.shape[:1], (len(x), 1), x.shape):
        raise ValueError(
            f"{name} must give one value per point, but has shape {tuple(values.shape)} for {len(x)} points"
        )
    return values if values.ndim == 1 else values.sum(1)


def row_values(values: Any, given: Any, chains: "Joined", name: str) -> Tensor:
    """(n, ...), in float64: an array with the rows of `given`, in chains or not, or a function of the points."""
    x, _, lengths = chains
    if callable(values) or hasattr(values, "log_prob"):
        values = on_tensors(values, given, name)(x.detach())
    elif is_list_of_chains(given) and isinstance(values, list | tuple) and len(values) == len(lengths):
        values = torch.cat([as_companion(each, name, x, torch.float64) for each in values])
    values = as_companion(aligned(values, given, name, columns=False), name, x, torch.float64).detach()
    if len(set(lengths)) == 1 and values.shape[:2] == (len(lengths), lengths[0]):
        values = values.flatten(0, 1)
    if values.shape[:1] != x.shape[:1] or not values.numel():
        raise ValueError(
            f"{name} must have a row for each of the {len(x):,} points, but has shape {tuple(values.shape)}"
        )
    check_finite(values[None], name)
    return values


class _OnEvents:
    """A model of points that have a shape, as one of rows."""

    def __init__(self, model: Any, shape: torch.Size) -> None:
        self._model, self._shape = model, shape

    def __call__(self, x: Tensor) -> Tensor:
        points = x.unflatten(-1, self._shape) if isinstance(self._model, Distribution) else x.reshape(-1, *self._shape)
        values = evaluate(self._model, points, "auto", "score", len(self._shape))
        return _checked_like(values, points).reshape(x.shape)


def _checked_like(scores: Tensor, points: Tensor) -> Tensor:
    if scores.shape != points.shape:
        raise ValueError(f"score has shape {tuple(scores.shape)}, but its points have shape {tuple(points.shape)}")
    return scores


def flatten_events(x: Points, score: Score, *, event_dims: int | None = None) -> tuple[Tensor, Any]:
    """Points that have a shape, such as images, as rows; and their score, in a form that takes and gives such rows.

    Pass the pair on to any function. Each point takes up the last `event_dims` dimensions of `x`: by default all
    but the first. A `Distribution` with such an `event_shape` needs none of this.

    >>> images = torch.ones(200, 1, 8, 8)
    >>> x, score = flatten_events(images, lambda images: -images)
    >>> x.shape, ksd(x, score, IMQ(1.0)).shape
    (torch.Size([200, 64]), torch.Size([]))
    """
    score, x = _for_the_kind_of(x, score), as_real_tensor(x, "x")
    event_dims = max(1, x.ndim - 1) if event_dims is None else as_count(event_dims, "event_dims")
    if event_dims >= x.ndim:
        raise ValueError(f"x must have a dimension of rows before each point's {event_dims}, not {tuple(x.shape)}")
    if is_model(score):
        return x.flatten(-event_dims), _OnEvents(score, x.shape[-event_dims:])
    return x.flatten(-event_dims), _checked_like(as_companion(score, "score", x), x).flatten(-event_dims)


def _for_the_kind_of(x: Any, score: Any, name: str = "score") -> Any:
    if isinstance(x, Tensor) or isinstance(score, (Tensor, nn.Module, Distribution, LogDensityScore, _OnArrays)):
        return score
    if not is_model(score):
        return aligned(score, x, name)
    function = score.score if callable(getattr(score, "score", None)) else score
    return _OnArrays(lambda points: evaluate(score, points, "auto", name), function, x, name)


def adapted(x: Any, score: Any, name: str = "score") -> tuple[Any, Any]:
    """Settles what depends on the form in which `x` came, before it becomes a tensor: its labels, kind and shape."""
    if isinstance(score, Distribution) and len(score.event_shape) > 1:
        return flatten_events(x, score, event_dims=len(score.event_shape))
    return x, _for_the_kind_of(x, score, name)


def take_sample(x: Any, score: Any, backend: BackendName, *, batched: bool = False) -> tuple[Tensor, Tensor]:
    """(n, d) points and their scores, or (..., n, d) if `batched`."""
    x, score = adapted(x, score)
    x = as_points(x, batched=batched)
    return x, scores_at(x, score, backend)


class Joined(NamedTuple):
    x: Tensor  # (n, d), with the chains end to end
    scores: Tensor
    lengths: list[int]


def is_list_of_chains(x: Any) -> bool:
    """Arrays of (n, d), or of (n,) with unequal lengths. Equal vectors are rows, as everywhere else."""
    if not isinstance(x, (list, tuple)) or not x:
        return False
    dimensions = getattr(x[0], "ndim", None) or np.ndim(x[0])
    return dimensions == 2 or (dimensions == 1 and len({len(chain) for chain in x if hasattr(chain, "__len__")}) > 1)


def chain_rows(x: Any) -> tuple[Tensor, list[int]]:
    """The points alone, end to end, and the chains' lengths."""
    if is_list_of_chains(x):
        return _joined([as_points(chain, f"chain {index}") for index, chain in enumerate(x)])
    x = _at_most_chains(x)
    return x.flatten(0, -2), [x.shape[-2]] * x.shape[:-2].numel()


def _at_most_chains(x: Any) -> Tensor:
    if (x := as_points(x, batched=True)).ndim > 3:
        raise ValueError(f"x must have shape (n, d) or (chains, n, d), not {tuple(x.shape)}{EVENTS_ADVICE}")
    return x


def _joined(chains: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    if len(widths := {chain.shape[1] for chain in chains}) > 1:
        raise ValueError(f"the chains must have the same columns, but have {' and '.join(map(str, sorted(widths)))}")
    return torch.cat(list(chains)), [len(chain) for chain in chains]


def take_chains(x: Any, score: Any, backend: BackendName, *, finite: bool = False, name: str = "score") -> Joined:
    """`x` is (n, d), (chains, n, d) or a list of chains. With `finite`, the values are checked, and detached."""
    scored = finite_scores if finite else lambda x, score, backend, _, name: scores_at(x, score, backend, name)
    if is_list_of_chains(x) and not (isinstance(score, Distribution) and len(score.event_shape) > 1):
        if not is_model(score) and (not hasattr(score, "__len__") or len(score) != len(x)):
            raise ValueError(f"x is a list of {len(x)} chains, so {name} must be a model or a list of as many arrays")
        chains, scores = [], []
        for index, chain in enumerate(x):
            title, model = f"the {name} of chain {index}", score if is_model(score) else score[index]
            model = _for_the_kind_of(chain, model, title)
            check_columns(chain, x[0], f"chain {index}")
            chains.append(as_points(chain, f"chain {index}"))
            _joined([chains[0][:0], chains[-1][:0]])
            scores.append(scored(chains[-1], model, backend, f"chain {index}", title))
        (points, lengths), values = _joined(chains), torch.cat(scores)
    else:
        x, score = adapted(x, score, name)
        x = _at_most_chains(x)
        if not is_model(score):
            score = scores_at(x, score, backend, name).flatten(0, -2)
        points, lengths = chain_rows(x)
        values = scored(points, score, backend, "x", name)
    return Joined(points.detach() if finite else points, values, lengths)


def finite_scores(x: Tensor, score: Any, backend: BackendName, title: str = "x", name: str = "score") -> Tensor:
    check_finite(x.detach()[None], title)
    scores = scores_at(x, score, backend, name).detach()
    check_finite(scores[None], name)
    return scores
