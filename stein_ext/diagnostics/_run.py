"""A sampler's output in any of its forms, as one checked table."""

import itertools
from typing import Any, NamedTuple

from torch import Tensor

from stein_ext._util.inputs import as_count
from stein_ext._util.run import BackendName
from stein_ext.gof._preamble import check_size
from stein_ext.models import take_chains
from stein_ext.readers.draws import Draws


class Sampled(NamedTuple):
    x: Tensor  # (n, d) on the CPU, with the chains end to end
    scores: Tensor
    lengths: list[int]
    names: tuple[str, ...]
    divergences: tuple[int, ...] | None

    @property
    def ends(self) -> list[int]:
        return list(itertools.accumulate(self.lengths))

    def columns(self, kept: list[int]) -> "Sampled":
        return self._replace(x=self.x[:, kept], scores=self.scores[:, kept], names=tuple(self.names[k] for k in kept))

    def rows(self, kept: Tensor) -> "Sampled":
        lengths = [int(chain.sum()) for chain in kept.split(self.lengths)]
        return self._replace(x=self.x[kept], scores=self.scores[kept], lengths=lengths)


def _as_names(names: Any, d: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"x[{k}]" for k in range(d))
    names = tuple(map(str, [names] if isinstance(names, str) else names))
    if len(names) != d:
        raise ValueError(f"there are {len(names)} names, but x has {d} columns")
    return names


def as_run(x: Any, score: Any, names: Any, divergences: Any, backend: BackendName) -> Sampled:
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
    points, scores, lengths = take_chains(x, score, backend, finite=True)
    check_size(len(points), 4)
    if divergences is not None:
        divergences = tuple(as_count(count, "divergences", 0) for count in divergences)
        if len(divergences) != len(lengths):
            raise ValueError(f"divergences must have a count for each of the {len(lengths)} chains")
    return Sampled(points.cpu(), scores.cpu(), lengths, _as_names(names, points.shape[1]), divergences)
