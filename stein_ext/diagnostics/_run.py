"""A sampler's output in any of its forms, as one checked table."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import BackendName, as_count, as_points
from stein_ext.gof._preamble import as_chains, check_size
from stein_ext.models import is_model, scores_at
from stein_ext.readers.draws import Draws


class Run(NamedTuple):
    x: Tensor  # (n, d) on the CPU, with the chains end to end
    scores: Tensor
    lengths: list[int]
    names: tuple[str, ...]
    divergences: tuple[int, ...] | None

    @property
    def ends(self) -> list[int]:
        return list(itertools.accumulate(self.lengths))

    def columns(self, kept: list[int]) -> "Run":
        return self._replace(x=self.x[:, kept], scores=self.scores[:, kept], names=tuple(self.names[k] for k in kept))

    def rows(self, kept: Tensor) -> "Run":
        lengths = [int(chain.sum()) for chain in kept.split(self.lengths)]
        return self._replace(x=self.x[kept], scores=self.scores[kept], lengths=lengths)


def _is_list_of_chains(x: Any) -> bool:
    """Arrays of (n, d), or of (n,) with unequal lengths. Equal vectors are rows, as everywhere else."""
    if not isinstance(x, list | tuple) or not x:
        return False
    dimensions = getattr(x[0], "ndim", None) or np.ndim(x[0])
    return dimensions == 2 or (dimensions == 1 and len({len(chain) for chain in x if hasattr(chain, "__len__")}) > 1)


def _separate_chains(x: Sequence[Any], score: Any, backend: BackendName) -> tuple[Tensor, Tensor, list[int]]:
    chains = [as_points(chain, f"chain {index}").detach() for index, chain in enumerate(x)]
    if len(widths := {chain.shape[1] for chain in chains}) > 1:
        raise ValueError(f"the chains must have the same columns, but have {' and '.join(map(str, sorted(widths)))}")
    if not is_model(score) and (not hasattr(score, "__len__") or len(score) != len(chains)):
        raise ValueError(f"x is a list of {len(chains)} chains, so score must be a model or a list of as many arrays")
    scores = []
    for index, chain in enumerate(chains):
        check_finite(chain[None], f"chain {index}")
        name = f"the score of chain {index}"
        scores.append(scores_at(chain, score if is_model(score) else score[index], backend, name).detach())
        check_finite(scores[-1][None], name)
    return torch.cat(chains), torch.cat(scores), [len(chain) for chain in chains]


def _as_names(names: Any, d: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"x[{k}]" for k in range(d))
    names = tuple(map(str, [names] if isinstance(names, str) else names))
    if len(names) != d:
        raise ValueError(f"there are {len(names)} names, but x has {d} columns")
    return names


def as_run(x: Any, score: Any, names: Any, divergences: Any, backend: BackendName) -> Run:
    if isinstance(x, Draws):
        divergences = x.divergences if divergences is None else divergences
        names = x.names if names is None else names
        x, score = x.x, x.score if score is None else score
    elif score is None:
        raise TypeError(
            "check needs the scores: pass `score`, or the Draws from a reader or an adapter such as from_pymc"
        )
    if names is None and hasattr(x, "columns"):
        names = x.columns
        if list(getattr(score, "columns", names)) != list(names) and set(score.columns) == set(names):
            score = score[list(names)]
    if _is_list_of_chains(x):
        points, scores, lengths = _separate_chains(x, score, backend)
    else:
        chains, scores = as_chains(x, score, backend)
        points, lengths = chains.flatten(0, 1), [chains.shape[1]] * len(chains)
    check_size(len(points), 4)
    if divergences is not None:
        divergences = tuple(as_count(count, "divergences", 0) for count in divergences)
        if len(divergences) != len(lengths):
            raise ValueError(f"divergences must have a count for each of the {len(lengths)} chains")
    return Run(points.cpu(), scores.cpu(), lengths, _as_names(names, points.shape[1]), divergences)
