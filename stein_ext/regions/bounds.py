"""A sample on the whole space, whether its model states its bounds or only a sharp edge shows them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext._util.run import Run
from stein_ext.draws import Draws
from stein_ext.gof._edges import Edges, stretched
from stein_ext.intake.bounded import bounded_support, has_no_map, on_the_whole_space

_NEIGHBOURS = 3  # of the outermost row, whose spacing places the bound beyond it
_PLAIN_ERRORS = 4  # by which Stein's identity must fail in a column, for a doubtful edge to count


class Unbounded(NamedTuple):
    draws: Draws  # with the same rows, in the same order
    edge_rows: list[int]  # the outermost at each bound that was estimated

    @classmethod
    def of(cls, given: Draws, run: Run, *, finds_edges: bool) -> "Unbounded":
        """With finite scores, and detached."""
        given._check_finite(given.rows, "x")
        if has_no_map(given.model):
            raise ValueError(f"the support {bounded_support(given.model)} has no map to the whole space: unconstrain x")
        draws = on_the_whole_space(given, run, "score", False)
        draws._check_finite(draws.scores, "score")
        draws = draws._mapped(Tensor.detach, ("rows", "_scores", "weights"))
        if not finds_edges or (edges := Edges.of(draws)) is None:
            return cls(draws, [])
        draws, is_edge = edges.change(draws), edges.found(draws.rows.device)
        x, scores = draws.rows.double(), draws.scores.double()
        if not edges.is_sure:
            is_edge = is_edge & _identity_fails(x, scores)
        if not is_edge.any():
            return cls(draws, [])
        bounds, rows = x.new_tensor([[-math.inf], [math.inf]]).repeat(1, x.shape[1]), []
        for end, k in is_edge.nonzero().tolist():
            values = (depths := x[:, k] * (1 - 2 * end)).topk(min(len(x), 1000), largest=False).values.unique()
            gap = values[: _NEIGHBOURS + 1].diff().mean() if len(values) > 1 else depths.std() / len(x)
            bounds[end, k] = (values[0] - gap) * (1 - 2 * end)
            rows.append(int(depths.argmin()))
        z, scores = stretched(x, scores, *bounds)
        return cls(draws._with(rows=z.to(draws.rows.dtype), _scores=scores.to(draws.rows.dtype), model=None), rows)


def _identity_fails(x: Tensor, scores: Tensor) -> Tensor:
    terms = torch.stack([scores, scores * (x - x.mean(0)) + 1])
    return (terms.mean(1).abs() * len(x) ** 0.5 > _PLAIN_ERRORS * terms.std(1)).any(0)
