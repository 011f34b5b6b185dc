"""The chains of several files, as one sample."""

from collections.abc import Sequence

import torch

from stein_ext.draws import Draws
from stein_ext.draws.export import Recorded
from stein_ext.types import File


def join(paths: Sequence[File], parts: Sequence[Draws]) -> Draws:
    """The files must be different chains of one model."""
    if not parts:
        raise ValueError("no file was given")
    first, named = parts[0], next((part for part in parts if part.names), parts[0])
    for index, (path, part) in enumerate(zip(paths, parts, strict=True)):
        if part.from_stan != first.from_stan or (part.names and part.names != named.names):
            raise ValueError(f"{path} and {paths[0]} have different columns, so they are not chains of one model")
        check_columns(path, part.rows.shape, paths[0], first.rows.shape)
        if (part._scores is None) != (first._scores is None):
            raise ValueError(f"only one of {path} and {paths[0]} holds scores")
        for other, earlier in zip(paths, parts[:index], strict=False):
            if torch.equal(part.rows, earlier.rows):
                raise ValueError(f"{path} holds the same draws as {other}")
    if len(parts) == 1:
        return first
    lengths = tuple(length for part in parts for length in part.lengths)
    counts = tuple(count for part in parts for count in part.divergences or ())
    places, start = [], 0
    for part in parts:
        places.append(start + (torch.arange(len(part.rows)) if part._places is None else part._places))
        start += len(part.rows)
    rows, recorded = torch.cat([part.rows for part in parts]), [part._variables() for part in parts if part.constrain]
    shapes = [{name: values.shape[1:] for name, values in each.items()} for each in recorded]
    are_alike = len(shapes) == len(parts) and all(each == shapes[0] for each in shapes)
    variables = {name: torch.cat([each[name] for each in recorded]) for name in shapes[0]} if are_alike else None
    return named._with(
        rows=rows,
        constrain=Recorded(rows, variables) if variables else None,
        _scores=None if first._scores is None else torch.cat([part.scores for part in parts]),
        lengths=lengths,
        divergences=counts if len(counts) == len(lengths) else None,
        dropped_columns=tuple(dict.fromkeys(name for part in parts for name in part.dropped_columns)),
        _places=torch.cat(places) if any(part._places is not None for part in parts) else None,
    )


def check_columns(path: File, shape: Sequence[int], first: File, first_shape: Sequence[int]) -> None:
    if shape[-1] != first_shape[-1]:
        raise ValueError(
            f"chains must have the same columns, but {path} has {_described(shape)} and {first} has "
            f"{_described(first_shape)}"
        )


def check_pair(path: File, shape: Sequence[int], source: File, score_shape: Sequence[int], are_one: bool) -> None:
    """Of points and their scores."""
    if shape != score_shape:
        raise ValueError(f"{path} has {_described(shape)}, but the scores in {source} have {_described(score_shape)}")
    if are_one:
        raise ValueError(f"one array in {path} is given as both the points and their scores")


def _described(shape: Sequence[int]) -> str:
    chains = f"{shape[0]:,} chains of " if len(shape) == 3 and shape[0] > 1 else ""
    return f"{chains}{shape[-2]:,} rows and {shape[-1]:,} columns"
