"""What the readers of whole samples, and the samplers' adapters, return."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

File = str | os.PathLike[str]


class Draws(NamedTuple):
    x: Tensor  # (chains, n, d)
    score: Tensor
    names: tuple[str, ...] | None  # of the coordinates, where the file has them
    from_stan: bool = False

    @property
    def divergences(self) -> tuple[int, ...] | None:
        """How many each chain had, where the source says. It is no field, since programs unpack the four."""
        return getattr(self, "_divergences", None)

    def with_divergences(self, counts: Iterable[int] | None) -> "Draws":
        draws = _DrawsWithRoom(*self)
        vars(draws)["_divergences"] = None if counts is None else tuple(map(int, counts))
        return draws


class _DrawsWithRoom(Draws):
    """Unlike a named tuple, it takes attributes."""

    def __repr__(self) -> str:
        return repr(Draws(*self))


def check_agreement(paths: Sequence[File], parts: Sequence[Draws]) -> None:
    """The files must be different chains of one model."""
    for index, (path, part) in enumerate(zip(paths, parts, strict=True)):
        first = parts[0]
        if part.from_stan != first.from_stan or (part.names and first.names and part.names != first.names):
            raise ValueError(f"{path} and {paths[0]} have different columns, so they are not chains of one model")
        for other, earlier in zip(paths, parts[:index], strict=False):
            if torch.equal(part.x, earlier.x):
                raise ValueError(f"{path} holds the same draws as {other}")


def join(paths: Sequence[File], parts: Sequence[Draws]) -> Draws:
    """The chains of several files."""
    if not parts:
        raise ValueError("no file was given")
    check_agreement(paths, parts)
    first = parts[0]
    for path, part in zip(paths, parts, strict=True):
        if part.x.shape[1:] != first.x.shape[1:]:
            raise ValueError(
                f"chains must have one shape, but {path} has {describe(part.x[0])} and {paths[0]} has "
                f"{describe(first.x[0])}"
            )
    if len(parts) == 1:
        return first
    draws = first._replace(x=torch.cat([part.x for part in parts]), score=torch.cat([part.score for part in parts]))
    counts = [count for part in parts for count in part.divergences or ()]
    return draws.with_divergences(counts) if len(counts) == len(draws.x) else draws


def describe(array: Tensor) -> str:
    chains = f"{len(array):,} chains of " if array.ndim == 3 and len(array) > 1 else ""
    return f"{chains}{array.shape[-2]:,} rows and {array.shape[-1]:,} columns"
