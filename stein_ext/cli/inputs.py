"""The files that a command is given."""

import argparse
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import torch

from stein_ext.readers import Draws, read_draws
from stein_ext.readers.draws import check_agreement, join


def read_files(options: argparse.Namespace, outputs: Sequence[Path | None]) -> list[Draws]:
    """Each file's chains, which may differ in length."""
    files, scores = _paths(options)
    if len({path.resolve() for path in outputs if path}) < len(list(filter(None, outputs))):
        raise ValueError("two outputs are the same file")
    for output in filter(None, outputs):
        if output.exists() and any(output.samefile(path) for path in [*files, *scores]):
            raise ValueError(f"{output} is an input, and would be overwritten")
    if scores and len(scores) != len(files):
        raise ValueError(f"there are {len(files)} files of points, but {len(scores)} of scores")
    layout = {
        name: getattr(options, name) for name in ("array", "scores_array", "delimiter", "decimal", "header", "index")
    }
    parts = [read_draws(path, scores[index : index + 1], **layout) for index, path in enumerate(files)]
    check_agreement(files, parts)
    if dropped := dict.fromkeys(name for part in parts for name in part.dropped_columns):
        print(f"stein-ext: dropped, as the rows' names: {', '.join(map(repr, dropped))}", file=sys.stderr)
    return parts


def without_burn_in(draws: Draws, options: argparse.Namespace) -> Draws:
    if options.burn_in >= draws.x.shape[1]:
        raise ValueError(f"--burn-in {options.burn_in} leaves none of the {draws.x.shape[1]:,} draws")
    if not options.burn_in:
        return draws
    return draws._replace(x=draws.x[:, options.burn_in :], score=draws.score[:, options.burn_in :])


def read_sample(options: argparse.Namespace) -> Draws:
    """The chains, on the device and in the dtype that were asked for."""
    parts = [
        without_burn_in(part, options)
        for part in read_files(options, [options.plot, options.out, getattr(options, "weights_out", None)])
    ]
    dtype = getattr(torch, options.dtype) if options.dtype else reduce(torch.promote_types, (p.x.dtype for p in parts))
    moved = [
        part._replace(x=part.x.to(options.device, dtype), score=part.score.to(options.device, dtype)) for part in parts
    ]
    return join(_paths(options)[0], moved)


def _paths(options: argparse.Namespace) -> tuple[list[Path], list[Path]]:
    files, scores = options.files, options.scores or []
    if not files and len(scores) == 2:  # --scores FILE FILE
        files, scores = scores[1:], scores[:1]
    if not files:
        raise ValueError("no FILE was given")
    return files, scores
