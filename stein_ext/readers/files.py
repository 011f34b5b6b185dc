"""Pairs files of points with their scores, in whichever format."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from stein_ext.readers.arrays import read_named
from stein_ext.readers.draws import Draws, File, describe, join
from stein_ext.readers.samplers.arviz import from_arviz
from stein_ext.readers.stan import is_stan, stan_draws
from stein_ext.readers.table import read_table
from stein_ext.readers.text import coordinates

_POINT_NAMES = "x", "sample", "samples", "draws", "points"
_SCORE_NAMES = "score", "scores"


def read_draws(
    paths: File | Sequence[File],
    scores: File | Sequence[File] | None = None,
    *,
    array: str | None = None,
    scores_array: str | None = None,
    index: bool | None = None,
    **layout: Any,
) -> Draws:
    """Chains and their scores, as the command line reads them: each file is NumPy's, CmdStan's, NetCDF or text.

    `scores` has a file for each of `paths`, unless those are diagnostic files or .npz archives that hold
    both. `array` and `scores_array` name the arrays in an archive. `index` and `**layout` go to `read_text`.

    >>> import numpy as np
    >>> np.savez("run.npz", x=np.eye(3), score=-np.eye(3))
    >>> read_draws(["run.npz"]).score.shape
    torch.Size([1, 3, 3])
    """
    files, score_files = _as_list(paths), _as_list(scores or [])
    if score_files and len(score_files) != len(files):
        raise ValueError(f"there are {len(files)} files of points, but {len(score_files)} of scores")

    def read(path: File, score_path: File | None) -> Draws:
        text = score_text = None
        if Path(path).suffix.lower() in (".nc", ".nc4", ".netcdf"):
            return from_arviz(
                path,
                None
                if score_path is None
                else read_named(score_path, scores_array, _SCORE_NAMES, True, "give their name"),
            )
        if _is_numpy(path):
            x = read_named(path, array, _POINT_NAMES, True, "call it 'x', or give its name as the array")
        elif is_stan(table := read_table(path, **layout)):
            draws = stan_draws(table)
            if score_path is not None:
                raise ValueError(f"{path} is a diagnostic file, which has its own scores: leave out {score_path}")
            return draws
        else:
            x = (text := coordinates(table, index)).values
        if score_path is None and Path(path).suffix.lower() != ".npz":
            raise ValueError(f"{path} holds no scores: give a file of them with --scores, or as `scores`")
        source = score_path or path
        is_apart = not os.path.samefile(source, path)
        if _is_numpy(source):
            advice = "call the scores 'score', give their name as the scores' array, or give a file of --scores"
            score = read_named(source, scores_array, _SCORE_NAMES, is_apart, advice)
        else:
            score = (score_text := coordinates(read_table(source, **layout), index)).values
        x, score = _as_chains(x), _as_chains(score)
        if x.shape != score.shape:
            raise ValueError(f"{path} has {describe(x)}, but the scores in {source} have {describe(score)}")
        if not is_apart and x.equal(score):
            raise ValueError(f"one array in {path} is given as both the points and their scores")
        if text and score_text and (cause := text.mismatch(score_text)):
            raise ValueError(f"{path} and {source} do not pair up: {cause}")
        dropped = [name for each in (text, score_text) if each for name in each.dropped_names]
        return Draws(x, score, text.names if text else None).with_dropped_columns(dropped)

    return join(files, [read(path, score_files[i] if score_files else None) for i, path in enumerate(files)])


def _as_list(paths: File | Sequence[File]) -> list[File]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _is_numpy(path: File) -> bool:
    return Path(path).suffix.lower() in (".npy", ".npz")


def _as_chains(values: Tensor) -> Tensor:
    return values if values.ndim == 3 else values[None]
