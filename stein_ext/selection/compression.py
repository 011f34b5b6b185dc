"""A few weighted rows that stand for the model."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.inputs import check_choice
from stein_ext._util.memory import check_fits
from stein_ext._util.progress import Progress
from stein_ext._util.run import BackendName, Run
from stein_ext.intake import as_draws, in_the_tables_order
from stein_ext.kernels import Kernel
from stein_ext.selection import _weighted
from stein_ext.selection._objective import Objective
from stein_ext.selection._swaps import Swaps, halved
from stein_ext.selection.thinning import as_size
from stein_ext.types import Sample, Score

WeightsName = Literal["equal", "simplex", "signed"]
_MOST_PASSES, _MOST_HALVINGS, _MOST_HALVED_ROWS = 10, 7, 8192
_GOOD_SHARE = 0.05  # of the squared KSD that independent rows with the same diagonal would have


class Compression(NamedTuple):
    """Rows of a sample, in ascending order, and their weights, which add up to 1."""

    indices: Tensor
    weights: Tensor


def compress(
    x: Sample,
    score: Score | None = None,
    m: int | None = None,
    kernel: Kernel | None = None,
    *,
    weights: WeightsName = "simplex",
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Compression:
    """At most `m` rows, and weights that give them a small KSD. Use `weights @ f(x[indices])` for an expectation.

    `weights` is `"simplex"` for positive ones, `"signed"` for any, or `"equal"`, where a row may repeat. The first
    two hold m columns of u, and take O(nm²) time. Nothing is random. The other arguments are as in `thin`.

    >>> chosen = compress([-3.0, -1.0, 0.0, 1.0], lambda x: -x, 3, IMQ(1.0))
    >>> chosen.indices, chosen.weights
    (tensor([1, 2, 3]), tensor([0.2948, 0.4104, 0.2948], dtype=torch.float64))
    """
    check_choice(weights, "weights", ("equal", "simplex", "signed"))
    m, run, given = as_size(m), Run.of(backend, progress), in_the_tables_order(as_draws(x, score))
    objective, x = Objective(given, kernel, m, run.quiet()), given.rows.detach()
    with torch.no_grad(), run.bar("compression") as bar:
        if weights == "equal":
            rows, values = _equal(objective, m, bar), np.full(m, 1 / m)
        else:
            m = min(m, len(x))
            check_fits(16 * m * len(x), x.device, f"m={m:,} columns of {len(x):,} rows", '; use weights="equal"')
            rows, values = getattr(_weighted, weights)(objective.columns(), m, bar)
    order = np.argsort(rows, kind="stable")
    return Compression(torch.tensor(rows, device=x.device)[order], torch.from_numpy(values[order]).to(x))


def _equal(objective: Objective, m: int, progress: Progress) -> list[int]:
    """Greedy thinning and swaps. If those gain little on random rows, a long thinning is halved too, and swapped."""
    swaps = Swaps(objective.columns())
    chosen, value = swaps.swapped(objective.thin(m).tolist(), _MOST_PASSES, progress)
    halvings = min(_MOST_HALVINGS, max(1, _MOST_HALVED_ROWS // m).bit_length() - 1)
    if not halvings or value <= _GOOD_SHARE * swaps.u.diagonal[chosen].sum():
        return chosen
    start = halved(objective.gram, objective.thin(m << halvings), m, progress)
    other, other_value = swaps.swapped(start.tolist(), _MOST_PASSES, progress)
    return other if other_value < value else chosen
