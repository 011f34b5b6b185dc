"""What the readers of whole samples, and the samplers' adapters, return."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

File = str | os.PathLike[str]


class Draws(NamedTuple):
    """A sampler's draws and their scores, as `check` takes them."""

    x: Any  # a (chains, n, d) tensor, or a list of (n, d) tensors if the chains differ in length
    score: Any
    names: tuple[str, ...] | None  # of the coordinates, where the file has them
    from_stan: bool = False

    @property
    def divergences(self) -> tuple[int, ...] | None:
        """How many each chain had, where the source says. It is no field, since programs unpack the four."""
        return getattr(self, "_divergences", None)

    @property
    def dropped_columns(self) -> tuple[str, ...]:
        """Those of a text file that were taken to name its rows."""
        return getattr(self, "_dropped_columns", ())

    def with_divergences(self, counts: Iterable[int] | None) -> "Draws":
        return self._with(_divergences=None if counts is None else tuple(map(int, counts)))

    def with_dropped_columns(self, names: Iterable[str]) -> "Draws":
        return self._with(_dropped_columns=tuple(dict.fromkeys(names)))

    def _with(self, **attributes: Any) -> "Draws":
        draws = _DrawsWithRoom(*self)
        vars(draws).update(getattr(self, "__dict__", {}) | attributes)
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
        if part.x.shape[2] != first.x.shape[2]:
            raise ValueError(
                f"chains must have the same columns, but {path} has {describe(part.x[0])} and {paths[0]} has "
                f"{describe(first.x[0])}"
            )
    if len(parts) == 1:
        return first
    x, score = ([chain for part in parts for chain in getattr(part, name)] for name in ("x", "score"))
    gather = torch.stack if len(set(map(len, x))) == 1 else list
    draws = first._replace(x=gather(x), score=gather(score))
    draws = draws.with_dropped_columns(name for part in parts for name in part.dropped_columns)
    counts = [count for part in parts for count in part.divergences or ()]
    return draws.with_divergences(counts) if len(counts) == len(draws.x) else draws


def describe(array: Tensor) -> str:
    chains = f"{len(array):,} chains of " if array.ndim == 3 and len(array) > 1 else ""
    return f"{chains}{array.shape[-2]:,} rows and {array.shape[-1]:,} columns"
