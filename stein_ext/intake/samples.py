"""From a call's `x` and `score` to `Draws`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from stein_ext._util import trees
from stein_ext._util.checks import is_concrete
from stein_ext._util.inputs import EVENTS_ADVICE, as_points, points_like
from stein_ext._util.labels import aligned, check_columns
from stein_ext._util.run import Run
from stein_ext._util.warn import recorded, warn
from stein_ext.draws import Draws
from stein_ext.draws.form import Form, library_of
from stein_ext.draws.functions import Scorer
from stein_ext.draws.parsing import Reading
from stein_ext.intake.bounded import mappable_support, on_the_whole_space, said_of
from stein_ext.models.scores import is_distribution, is_model
from stein_ext.models.unconstraining import inside, mapped
from stein_ext.readers.files import read_files
from stein_ext.readers.samplers.arviz import draws_in

_CHANNELS, _NARROWEST_IMAGE = (1, 3), 4


def _are_files(value: Any) -> bool:
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    return isinstance(first, (str, os.PathLike))


def as_draws(
    x: Any, score: Any = None, reading: Reading | None = None, *, needs_scores: bool = True, **known: Any
) -> Draws:
    """Of their own, with the model not yet evaluated. `known` are the call's `weights`, `names` and the like."""
    given, places = x, None
    if not isinstance(x, (Tensor, Draws)):
        if _are_files(x):
            files, score = (score, None) if _are_files(score) else (None, score)
            x = read_files(
                x, files, score, needs_scores=needs_scores and score is None and known.get("log_prob") is None
            )
            if (places := x._places) is not None and score is not None and not is_model(score):
                score = x._per_row(score, None, "score")
        elif hasattr(x, "posterior") and not hasattr(x, "columns"):
            x, score = draws_in(x, score, needs_scores), None
    draws = object.__new__(Draws)
    draws._read(x, score, reading or Reading())
    if places is not None:
        draws._places = places
    draws._learn(given, **known)
    return draws


def in_the_tables_order(draws: Draws) -> Draws:
    return draws if draws._places is None else draws.take(draws._places.argsort())._with(_places=None)


def scored(
    x: Any,
    score: Any,
    run: Run,
    reading: Reading | None = None,
    *,
    keeps_graph: bool = True,
    unconstrains: bool = False,
    **known: Any,
) -> Draws:
    """For a method that pools the chains, so that its result for each row is in the user's order."""
    draws = in_the_tables_order(as_draws(x, score, reading, **known))
    if unconstrains and draws.model is not None and mappable_support(draws.model) is not None:
        warn(f"{said_of(draws.model)}.")
        return on_the_whole_space(draws, run, "score", keeps_graph)
    if draws._scores is None:
        draws._scores = draws._evaluated(run, reading.score_name if reading else "score", keeps_graph)
    return draws


def checked(x: Any, score: Any, run: Run, name: str = "score", *, unconstrains: Any = False, **known: Any) -> Draws:
    """For a method that is not differentiable: finite, and detached. It goes chain by chain.

    It `unconstrains` by its model's support, or by that of the model given there.
    """
    draws = as_draws(x, score, Reading(score_name=name), **known)
    draws._check_finite(draws.rows, "x")
    if unconstrains is not False:
        draws = on_the_whole_space(draws, run, name, False, None if unconstrains is True else unconstrains)
    elif draws._scores is None:
        draws._scores = draws._evaluated(run, name, False)
    draws._check_finite(draws.scores, name)
    return draws._mapped(Tensor.detach, ("rows", "_scores", "weights"))


def _in_the_order_of(draws: Draws, given: Any, value: Any, name: str) -> Any:
    """With its variables in the order of x's."""
    check_columns(value, given, name)
    if isinstance(value, Mapping) and draws._form.is_tree:
        return trees.filled(draws._form.skeleton, trees.leaves_like(draws._form.skeleton, value, name))
    return value


def other_points(draws: Draws, given: Any, value: Any, name: str) -> Tensor:
    """The rows of more points of the same model, in any form. `given` is the user's `x`."""
    if draws._space is not None:
        return draws._space.image(other_points(draws._space.own, given, value, name))[0].to(draws.rows.dtype)
    value = _in_the_order_of(draws, given, value, name)
    if isinstance(value, (Draws, Mapping)) or hasattr(value, "columns") or _are_files(value):
        reading = Reading(False if isinstance(value, Mapping) else None, name=name)
        value = in_the_tables_order(as_draws(value, None, reading, needs_scores=False)).rows
    return points_like(draws.rows, value, name)


def unscored(x: Any) -> Draws:
    """As `scored`, for a method that needs no model."""
    return in_the_tables_order(as_draws(x, needs_scores=False))


def other_draws(draws: Draws, given: Any, value: Any, name: str) -> Draws:
    """A second sample, with the columns of `draws`. It may have chains and weights."""
    others = as_draws(_in_the_order_of(draws, given, value, name), None, Reading(name=name), needs_scores=False)
    return others._with(rows=points_like(draws.rows, others.rows, name))


def relative_weights(draws: Draws) -> Tensor | None:
    """With a mean of 1."""
    if draws.weights is None:
        return None
    if is_concrete(draws.weights):
        draws._check_finite(draws.weights, "weights")
        if not draws.weights.sum():
            raise ValueError("weights must not add up to zero")
    return draws.weights / draws.weights.mean()


def refuse_weights(draws: Draws, method: str) -> None:
    if draws.weights is not None and (draws.weights != draws.weights[0]).any():
        raise ValueError(f"x has weights, which {method} cannot take, and without them it is another sample")


def is_batch(x: Any, score: Any = None) -> bool:
    """Whether `x` is a bare array of more dimensions than rows have, which some functions take for many problems."""
    event_dims = max(1, len(score.event_shape)) if is_distribution(score) else 1
    if isinstance(x, (list, tuple)):
        kinds = {getattr(each, "shape", None) or len(each) for each in x if hasattr(each, "__len__")}
        is_nested = len(kinds) == 1 and not hasattr(x, "_fields") and not hasattr(x[0], "columns")
        return is_nested and (getattr(x[0], "ndim", None) or np.ndim(x[0])) > event_dims
    return getattr(x, "ndim", 0) > 1 + event_dims and "chain" not in getattr(x, "dims", ())


def points_of(x: Any) -> Tensor:
    """Detached rows, or a batch of them, for what needs no model."""
    is_bare = isinstance(x, Tensor) or is_batch(x)
    return (as_points(x, batched=True) if is_bare else as_draws(x, needs_scores=False).rows).detach()


def batch_of(x: Any, score: Any, run: Run) -> tuple[Tensor, Tensor]:
    """(..., n, d) points, and their scores."""
    points, form = as_points(x, batched=True), Form(library_of(x))
    if is_distribution(score) and len(shape := tuple(score.event_shape)) > 1:
        points, form = points.flatten(-len(shape)), Form(form.library, {"": tuple(points.shape[-len(shape) :])})
    elif _are_images(points.shape):
        raise ValueError(
            f"x has shape {tuple(points.shape)}, which seems to be of images{EVENTS_ADVICE}. If it is a batch of "
            "problems, give it one batch dimension"
        )
    if score is None:
        raise TypeError("x holds no scores: pass `score`")
    if not is_model(score):
        return points, form.rows_like(points, aligned(score, x, "score"), "score")
    scorer = Scorer(score, form, run.backend)
    if (support := mappable_support(score)) is None:
        return points, (scorer.checked if run.check_finite else scorer)(points)
    warn(f"{said_of(score)}.")
    with recorded(silently=True):  # of the bounds
        shaped = inside(score, support, form.points(points))
        scores = form.points(scorer(shaped.reshape(points.shape)))
    z, scores = (
        each.flatten(points.ndim - 1).to(points.dtype) for each in mapped(support, shaped.double(), scores.double())
    )
    return z, scores


def _are_images(shape: tuple[int, ...]) -> bool:
    """With the channels first, or last."""
    if len(shape) != 4:
        return False
    _, first, second, last = shape
    is_first = first in _CHANNELS and _NARROWEST_IMAGE <= second <= 2 * last and _NARROWEST_IMAGE <= last <= 2 * second
    return is_first or (last in _CHANNELS and first == second >= _NARROWEST_IMAGE)
