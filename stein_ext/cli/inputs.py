"""The files that a command is given."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from stein_ext import Draws, read_draws


def read_sample(options: argparse.Namespace, outputs: Sequence[Path | None]) -> tuple[Draws, torch.Tensor]:
    """The chains after their burn-in, and each row's place in the files."""
    files, scores = paths_of(options, outputs)
    layout = {
        name: getattr(options, name) for name in ("array", "scores_array", "delimiter", "decimal", "header", "index")
    }
    draws = read_draws(files, scores, **layout)
    if dropped := draws.dropped_columns:
        print(f"stein-ext: dropped, as the rows' names: {', '.join(map(repr, dropped))}", file=sys.stderr)
    check_burn_in(options, min(draws.lengths))
    places = torch.arange(len(draws.rows)) if draws._places is None else draws._places
    if not options.burn_in:
        return draws, places
    is_kept = torch.cat([torch.arange(length) >= options.burn_in for length in draws.lengths])
    return draws._where(is_kept)._with(divergences=None), places[is_kept]


def check_burn_in(options: argparse.Namespace, length: int) -> None:
    if options.burn_in >= length:
        raise ValueError(f"--burn-in {options.burn_in} leaves none of the {length:,} draws")


def paths_of(options: argparse.Namespace, outputs: Sequence[Path | None]) -> tuple[list[Path], list[Path]]:
    """Of the points and of their scores, none of which may be an output."""
    files, scores = options.files, options.scores or []
    if not files and len(scores) == 2:  # --scores FILE FILE
        files, scores = scores[1:], scores[:1]
    if not files:
        raise ValueError("no FILE was given")
    if len({path.resolve() for path in outputs if path}) < len(list(filter(None, outputs))):
        raise ValueError("two outputs are the same file")
    for output in filter(None, outputs):
        if output.exists() and any(output.samefile(path) for path in [*files, *scores]):
            raise ValueError(f"{output} is an input, and would be overwritten")
    return files, scores
