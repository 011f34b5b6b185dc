"""Pairs files of points with their scores, in whichever format."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from stein_ext.draws import Draws
from stein_ext.draws.form import Form
from stein_ext.readers import stan
from stein_ext.readers.arrays import read_named
from stein_ext.readers.chains import check_pair, join
from stein_ext.readers.samplers.arviz import draws_in
from stein_ext.readers.table import read_table
from stein_ext.readers.text import Coordinates, coordinates
from stein_ext.types import File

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
    return read_files(paths, scores, None, array, scores_array, index, **layout)


def read_files(
    paths: File | Sequence[File],
    scores: Any,
    model: Any = None,
    array: str | None = None,
    scores_array: str | None = None,
    index: bool | None = None,
    *,
    needs_scores: bool = True,
    **layout: Any,
) -> Draws:
    """The same, where the scores may come later. A `model` to come is for the posterior in a NetCDF file."""
    files, score_files = _as_list(paths), _as_list(scores or [])
    if score_files and len(score_files) != len(files):
        raise ValueError(f"there are {len(files)} files of points, but {len(score_files)} of scores")

    def read(path: File, score_path: File | None) -> Draws:
        text = None
        if Path(path).suffix.lower() in (".nc", ".nc4", ".netcdf"):
            given = score_path and read_named(score_path, scores_array, _SCORE_NAMES, True, "give their name")
            return draws_in(path, model if given is None else given, needs_scores)._with(model=None)
        if _is_numpy(path):
            x = read_named(path, array, _POINT_NAMES, True, "call it 'x', or give its name as the array")
        elif not stan.is_stan(table := read_table(path, **layout)):
            x = (text := coordinates(table, index)).values
        elif stan.is_ordinary_output(table) and (score_path or not needs_scores):
            x = (text := coordinates(stan.without_warm_up(table), index)).values
        else:
            draws = stan.stan_draws(table)
            if score_path is not None:
                raise ValueError(f"{path} is a diagnostic file, which has its own scores: leave out {score_path}")
            return draws
        score = None
        if score_path or (needs_scores and Path(path).suffix.lower() == ".npz"):
            text, score = paired(path, _as_chains(x), text, score_path or path)
        elif needs_scores:
            raise ValueError(f"{path} holds no scores: give a file of them with --scores, or as `scores`")
        if text is None:
            return Draws(_as_chains(x), score)
        draws = text.draws(score)
        if "lp__" not in text.others:
            return draws
        marks = text.others.get("divergent__")
        counts = draws.divergences or (None if marks is None else (int((marks == 1).sum()),))
        return draws._with(from_stan=True, divergences=counts)

    def paired(path: File, x: Tensor, text: Coordinates | None, source: File) -> tuple[Coordinates | None, Tensor]:
        is_apart, score_text = not os.path.samefile(source, path), None
        if _is_numpy(source):
            advice = "call the scores 'score', give their name as the scores' array, or give a file of --scores"
            score = _as_chains(read_named(source, scores_array, _SCORE_NAMES, is_apart, advice))
        else:
            if stan.is_stan(table := read_table(source, **layout)):
                raise ValueError(f"{source} is Stan's, whose gradients are not on the scale of the points in {path}")
            score = _as_chains((score_text := coordinates(table, index)).values)
        if text and score_text and "lp__" in text.others:  # which holds generated quantities too
            x = _as_chains((text := text.named_in(score_text)).values)
        check_pair(path, x.shape, source, score.shape, not is_apart and x.equal(score))
        if text and score_text:
            if cause := text.mismatch(score_text):
                raise ValueError(f"{path} and {source} do not pair up: {cause}")
            text = text._replace(
                others=text.others | {k: v for k, v in score_text.others.items() if k not in text.others}
            )
        return text, score

    parts = [read(path, score_files[i] if score_files else None) for i, path in enumerate(files)]
    return join(files, parts)._with(_form=Form("numpy"))


def _as_list(paths: File | Sequence[File]) -> list[File]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _is_numpy(path: File) -> bool:
    return Path(path).suffix.lower() in (".npy", ".npz")


def _as_chains(values: Tensor) -> Tensor:
    return values if values.ndim == 3 else values[None]
