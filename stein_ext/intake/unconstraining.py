"""A sample on a bounded support, as one on the whole space."""

from typing import Any

import torch

from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import recorded
from stein_ext.draws.parsing import Reading
from stein_ext.intake.samples import as_draws
from stein_ext.models.scores import is_distribution
from stein_ext.models.supports import support_of
from stein_ext.models.unconstraining import checked_support, mapped
from stein_ext.types import Sample, Score


def unconstrain(
    x: Sample, score: Score | None = None, support: Any = None, *, backend: BackendName = "auto"
) -> tuple[Any, Any]:
    """`(z, score_z)`: the points mapped to the whole space, and the model's score there, with the Jacobian's term.

    `support` is any torch constraint that `torch.distributions.biject_to` covers, or a list with one for each column.
    It defaults to that of `score`, if that is a `Distribution`. The map is `biject_to(support).inv`, so a simplex
    loses a column. Chains keep their shape. A point on the boundary is refused.

    >>> unconstrain([[1.0], [4.0]], torch.distributions.Exponential(0.5))[1]
    tensor([[ 0.5000],
            [-1.0000]], dtype=torch.float64)
    """
    run, model = Run.of(backend), getattr(x, "model", None) if score is None else score
    if support is None and (not is_distribution(model) or (support := support_of(model)) is None):
        raise TypeError("unconstrain needs the support, as a torch constraint such as constraints.positive")
    event_dims = 1 if isinstance(support, (list, tuple)) else max(1, checked_support(support).event_dim)
    draws = as_draws(x, score, Reading(event_dims=event_dims))
    draws._check_finite(draws.rows, "x")

    def shaped(rows: torch.Tensor) -> torch.Tensor:
        return (rows if draws._form.is_tree else draws._form.points(rows)).double()

    points = shaped(draws.rows)
    mapped(support, points.detach(), torch.zeros_like(points))  # before a model complains
    with recorded(silently=True):  # of its bounds
        scores = draws._scores if draws._scores is not None else draws._evaluated(run, "score", True)
    draws._check_finite(scores, "score")
    z, scores = (each.flatten(1).to(draws.rows.dtype) for each in mapped(support, points, shaped(scores)))
    if isinstance(x, (list, tuple)) and draws._has_chain_axis:
        return list(z.split(draws.lengths)), list(scores.split(draws.lengths))
    return draws._by_chain(z), draws._by_chain(scores)
