"""What the readers of whole samples return."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

File = str | os.PathLike[str]


class Draws(NamedTuple):
    x: Tensor  # (chains, n, d)
    score: Tensor
    names: tuple[str, ...] | None  # of the coordinates, where the file has them
    from_stan: bool = False


def join(paths: Sequence[File], parts: Sequence[Draws]) -> Draws:
    """The chains of several files."""
    if not parts:
        raise ValueError("no file was given")
    first = parts[0]
    for index, (path, part) in enumerate(zip(paths, parts, strict=True)):
        if part.from_stan != first.from_stan or (part.names and first.names and part.names != first.names):
            raise ValueError(f"{path} and {paths[0]} have different columns, so they are not chains of one model")
        if part.x.shape[1:] != first.x.shape[1:]:
            raise ValueError(
                f"chains must have one shape, but {path} has {describe(part.x[0])} and {paths[0]} has "
                f"{describe(first.x[0])}"
            )
        for other, earlier in zip(paths, parts[:index], strict=False):
            if torch.equal(part.x, earlier.x):
                raise ValueError(f"{path} holds the same draws as {other}")
    if len(parts) == 1:
        return first
    return first._replace(x=torch.cat([part.x for part in parts]), score=torch.cat([part.score for part in parts]))


def describe(array: Tensor) -> str:
    chains = f"{len(array):,} chains of " if array.ndim == 3 and len(array) > 1 else ""
    return f"{chains}{array.shape[-2]:,} rows and {array.shape[-1]:,} columns"
