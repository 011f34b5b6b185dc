"""From each form of a sample to its rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util import trees
from stein_ext._util.inputs import EVENTS_ADVICE, as_points, as_real_tensor
from stein_ext._util.labels import aligned, check_columns
from stein_ext.draws.form import Form, library_of
from stein_ext.draws.tables import grouping_of, is_frame, split_frame

MOST_LIKELY_CHAINS, _FEWEST_LIKELY_DRAWS = 16, 10


class Parsed(NamedTuple):
    rows: Tensor  # (n, d), with the chains end to end
    scores: Tensor | None
    lengths: list[int] | None  # of the chains, if there are such
    form: Form
    names: Sequence[Any] | None = None
    dropped: tuple[str, ...] = ()
    divergences: tuple[int, ...] | None = None
    order: Tensor | None = None  # each row's place in the table that it came from, if that is another


class Reading(NamedTuple):
    """What is known of a sample before it is read."""

    chains: bool | None = None  # whether its arrays begin with an axis of chains
    event_dims: int = 1  # that a point takes up
    name: str = "x"
    score_name: str = "score"


def parse(x: Any, scores: Any, reading: Reading) -> Parsed:
    """`scores` are values in the form of `x`, or None."""
    if isinstance(x, Tensor):
        return _of_array(x, scores, reading)
    if is_frame(x):
        return _of_frame(x, scores, reading)
    if reading.event_dims == 1 and is_list_of_chains(x):
        return _of_chains(x, scores, reading)
    is_sequence = type(x) in (list, tuple) and all(hasattr(each, "shape") for each in x)
    if trees.is_tree(x) and not (is_sequence and len({each.shape for each in x}) == 1):
        return _of_tree(x, scores, reading)
    return _of_array(x, scores, reading)


def is_list_of_chains(x: Any) -> bool:
    """Arrays of (n, d), or of (n,) with unequal lengths, or dicts of one kind. Equal vectors are rows."""
    if type(x) not in (list, tuple) or not x:
        return False
    if isinstance(x[0], dict):
        kinds = [{key: np.shape(leaf)[1:] for key, leaf in trees.taken_apart(each)[1].items()} for each in x]
        return isinstance(x, list) and kinds.count(kinds[0]) == len(x)
    shapes = {getattr(each, "shape", None) or np.shape(each[:1]) for each in x if hasattr(each, "__len__")}
    lengths = {len(each) for each in x if hasattr(each, "__len__")}
    if isinstance(x, tuple) and len(lengths) == 1 and len(shapes) > 1:
        return False  # the variables of a tree
    dimensions = getattr(x[0], "ndim", None) or np.ndim(x[0])
    is_ragged = len(lengths) > 2 or (len(lengths) == 2 and 2 * len(x) < max(lengths))  # and not one short row
    return dimensions == 2 or (dimensions == 1 and is_ragged)


def by_chain(array: Any) -> Any:
    """xarray's, with its chains and draws first."""
    return array.transpose("chain", "draw", ...) if _names_its_chains(array) else array


def _names_its_chains(array: Any) -> bool:
    return hasattr(array, "coords") and {"chain", "draw"} <= set(array.dims)


def _of_array(x: Any, scores: Any, reading: Reading) -> Parsed:
    form, chains, event_dims = Form(library_of(x)), reading.chains, reading.event_dims
    if form.library:
        x, chains = by_chain(x), chains or _names_its_chains(x) or chains
        scores = aligned(scores, x, reading.score_name)
    points = as_points(x, reading.name, batched=True)
    if chains and points.ndim == 2 and np.ndim(x) == 2:
        points = points[..., None]
    if chains is not None:
        event_dims = points.ndim - 1 - chains
    if not 1 <= points.ndim - event_dims <= 2 or not event_dims:
        expected = "(n, d) or (chains, n, d)" if event_dims < 2 else f"(n, ...), with points of {event_dims} dimensions"
        raise ValueError(f"{reading.name} must have shape {expected}, not {tuple(points.shape)}{EVENTS_ADVICE}")
    if event_dims > 1:
        form, points = Form(form.library, {"": tuple(points.shape[-event_dims:])}), points.flatten(-event_dims)
    return _pooled(points, None if scores is None else form.rows_like(points, scores, reading.score_name), form)


def _pooled(points: Tensor, scores: Tensor | None, form: Form) -> Parsed:
    if points.ndim == 2:
        return Parsed(points, scores, None, form, form.names())
    lengths = [points.shape[1]] * points.shape[0]
    return Parsed(points.flatten(0, 1), None if scores is None else scores.flatten(0, 1), lengths, form, form.names())


def _of_tree(x: Any, scores: Any, reading: Reading) -> Parsed:
    skeleton, given = trees.taken_apart(x)
    if not given:
        raise ValueError(f"{reading.name} is an empty {type(x).__name__}")
    leaves = {f"{reading.name}[{key!r}]": leaf for key, leaf in given.items()}
    leaves = {title: as_real_tensor(by_chain(leaf), title) for title, leaf in leaves.items()}
    chains = reading.chains
    if chains is None:
        chains = all(map(_names_its_chains, given.values())) or _are_chains(list(leaves.values()), reading.name)
    (first, like), axes = next(iter(leaves.items())), 1 + chains
    for title, leaf in leaves.items():
        if leaf.ndim < axes or not leaf.numel():
            raise ValueError(f"{title} must be non-empty, with a row for each draw, not of shape {tuple(leaf.shape)}")
        if leaf.shape[:axes] != like.shape[:axes]:
            counts = [" × ".join(map(str, each.shape[:axes])) for each in (leaf, like)]
            raise ValueError(f"{title} has {counts[0]} draws, but {first} has {counts[1]}")
        if leaf.device != like.device:
            raise ValueError(f"{title} is on the device {leaf.device}, but {first} is on {like.device}")
    shapes = {key: tuple(leaf.shape[axes:]) for key, leaf in zip(given, leaves.values(), strict=True)}
    form = Form(library_of(next(iter(given.values()))), shapes, skeleton)
    points = torch.cat([leaf.reshape(*leaf.shape[:axes], -1) for leaf in leaves.values()], -1)
    if scores is not None:
        parts = trees.leaves_like(skeleton, scores, reading.score_name)
        parts = {key: aligned(part, by_chain(given[key]), reading.score_name) for key, part in parts.items()}
        scores = form.rows_like(points, trees.filled(skeleton, parts), reading.score_name)
    return _pooled(points, scores, form)


def _are_chains(leaves: list[Tensor], name: str) -> bool:
    """Whether the leaves are (chains, n, ...) rather than (n, ...)."""
    if any(leaf.ndim < 2 or leaf.shape[:2] != leaves[0].shape[:2] for leaf in leaves):
        return False
    first, second = leaves[0].shape[:2]
    if second < _FEWEST_LIKELY_DRAWS or first >= 2 * second:
        return False
    if first <= MOST_LIKELY_CHAINS and second >= 4 * first:
        return True
    raise ValueError(
        f"{name} is ambiguous: it may hold {first:,} chains of {second:,} draws, or {first:,} draws of variables with "
        f"{second:,} entries. Pass Draws(x, score, chains=True), or chains=False"
    )


def _of_frame(x: Any, scores: Any, reading: Reading) -> Parsed:
    (parameters, others), name = split_frame(x), reading.score_name
    grouping, order = grouping_of(others), None
    rows = as_points(parameters, reading.name)
    if grouping and grouping.order is not None:
        order = torch.from_numpy(grouping.order)
    if scores is not None:
        scores, own = _frame_of_scores(scores, parameters, grouping, name)
        scores = Form().rows_like(rows, scores, name)
        scores = scores[own] if own is not None else scores
    dropped = tuple(title for title in others if title in x.columns)
    chains = (grouping.lengths, grouping.divergences(others)) if grouping else (None, None)
    rows = rows if order is None else rows[order]
    return Parsed(rows, scores, chains[0], Form("numpy"), list(parameters.columns), dropped, chains[1], order)


def _frame_of_scores(scores: Any, parameters: Any, grouping: Any, name: str) -> tuple[Any, np.ndarray | None]:
    """And the order that pairs its rows with the grouped points: by chain and draw, if both have those."""
    scores, others = split_frame(scores) if is_frame(scores) else (scores, {})
    if not (grouping and (own := grouping_of(others))) or own.keys.shape[1] + grouping.keys.shape[1] < 4:
        return aligned(scores, parameters, name), grouping.order if grouping else None
    if not np.array_equal(own.keys, grouping.keys):
        raise ValueError(f"{name} has other chains or draws than the points have")
    return aligned(scores, parameters, name, rows=False), own.order


def _of_chains(x: Sequence[Any], scores: Any, reading: Reading) -> Parsed:
    if scores is not None and (not hasattr(scores, "__len__") or len(scores) != len(x)):
        raise ValueError(
            f"x is a list of {len(x)} chains, so {reading.score_name} must be a model or a list of as many arrays"
        )
    parts = []
    for index, chain in enumerate(x):
        check_columns(chain, x[0], title := f"chain {index}")
        each = Reading(False if isinstance(chain, dict) else None, 1, title, f"the {reading.score_name} of {title}")
        if isinstance(chain, dict) and not isinstance(x[0], dict):
            raise TypeError(f"{title} is a dict, but chain 0 is not")
        chain = {key: chain[key] for key in x[0]} if isinstance(chain, dict) else chain
        parts.append(parse(chain, None if scores is None else scores[index], each))
    if len(widths := {part.rows.shape[1] for part in parts}) > 1:
        raise ValueError(f"the chains must have the same columns, but have {' and '.join(map(str, sorted(widths)))}")
    return parts[0]._replace(
        rows=torch.cat([part.rows for part in parts]),
        scores=None if scores is None else torch.cat([part.scores for part in parts if part.scores is not None]),
        lengths=[length for part in parts for length in part.lengths or [len(part.rows)]],
        divergences=None,
        order=None,
    )
