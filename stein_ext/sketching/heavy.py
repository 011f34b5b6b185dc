"""The few rows whose terms dwarf the others', as a burn-in's do. They are taken exactly, against all."""

from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext.sketching.features import Estimate, Features, Rows
from stein_ext.sketching.sources import Source

_MOST_ROWS = 512
_LEAST_RATIO, _LEAST_SHARE = 8, 0.1  # of a size to the typical one; and of all the squared sizes


class Heavy(NamedTuple):
    rows: Rows
    places: Tensor  # among this process's rows

    @classmethod
    def of(cls, source: Source, features: Features) -> "Heavy | None":
        def candidates() -> tuple[list[tuple[Rows, Tensor, Tensor]], list[float], float]:
            kept, typical, squares, first = list[tuple[Rows, Tensor, Tensor]](), [], 0.0, 0
            for chunk in source.chunks():
                sizes, places = (own := features.sizes(chunk)).topk(min(_MOST_ROWS, len(chunk.x)))
                kept = [_largest([*kept, (chunk.at(places), sizes, places + first)], torch.device("cpu"))]
                typical += [own[:: -(-len(own) // 256)].median().item()]
                squares, first = squares + own.square().sum().item(), first + len(own)
            return kept, typical, squares

        kept, typical, squares = zip(*source.gathered(candidates), strict=True)
        rows, sizes, places = _largest([each for own in kept for each in own], source.like.device)
        is_heavy = sizes > _LEAST_RATIO * torch.tensor([each for own in typical for each in own]).median().item()
        if not sizes[is_heavy].square().sum() > _LEAST_SHARE * sum(squares):
            return None
        return cls(rows.at(is_heavy), places[is_heavy])

    def against(self, chunk: Rows, features: Features, source: Source) -> Tensor:
        """Each one's Σ wⱼuᵢⱼ over the chunk. In float64, since the terms are large and may cancel."""
        pairs = Pairs(self.rows.x, self.rows.scores, features.kernel, source.run.quiet(), wide=True)
        weights = torch.ones_like(chunk.x[:, 0], dtype=torch.float64) if chunk.weights is None else chunk.weights
        return pairs.matvec(weights[:, None], chunk[:2])[:, 0]

    def estimate(self, features: Features, sums: Tensor, against_all: Tensor, source: Source) -> Estimate:
        """From the sums over all the rows, these too."""
        terms = 2 * against_all - self.against(self.rows, features, source)
        known = terms.sum() if self.rows.weights is None else terms @ self.rows.weights
        return features.estimate(features.without(sums, self.rows), source.like.dtype, known)


def _largest(parts: list[tuple[Rows, Tensor, Tensor]], device: torch.device) -> tuple[Rows, Tensor, Tensor]:
    rows, sizes, places = zip(*([each.to(device) for each in part] for part in parts), strict=True)
    largest, order = torch.cat(sizes).topk(min(_MOST_ROWS, sum(map(len, sizes))))
    return Rows.joined(list(rows)).at(order), largest, torch.cat(places)[order]
