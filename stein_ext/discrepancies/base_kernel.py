"""Products with the base kernel's matrix, and the maximum mean discrepancy."""

from typing import Any, Literal

import torch
from torch import Tensor

from stein_ext._pairs import BasePairs
from stein_ext._util.checks import check_weights, is_concrete
from stein_ext._util.inputs import check_choice
from stein_ext._util.run import BackendName, Run
from stein_ext._util.sums import finished, pair_mass, total
from stein_ext.discrepancies.exact import times_operand
from stein_ext.draws import Draws
from stein_ext.intake import other_draws, other_points, unscored
from stein_ext.kernels import Kernel
from stein_ext.types import Sample


def kernel_matvec(
    x: Sample,
    v: Any,
    kernel: Kernel | None = None,
    *,
    y: Sample | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """K v for the base kernel Kᵢⱼ = k(xᵢ, yⱼ) and `v` of `(m,)` or `(m, b)`, without forming K. It is differentiable.

    A median bandwidth is that of `x`.

    >>> kernel_matvec([0.0, 1.0], [0.0, 1.0], RBF(1.0))
    tensor([0.6065, 1.0000], dtype=torch.float64)
    """
    draws, run = unscored(x), Run.of(backend, progress)
    pairs, columns = BasePairs(draws.rows, kernel, run), None if y is None else other_points(draws, x, y, "y")
    return times_operand(lambda v: pairs.matvec(v, columns), v, x if y is None else y, draws.rows)


def mmd_squared(
    x: Sample,
    y: Sample,
    kernel: Kernel | None = None,
    *,
    statistic: Literal["u", "v"] = "u",
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The squared maximum mean discrepancy: mean k(x, x′) + mean k(y, y′) − 2 mean k(x, y). It is differentiable.

    `statistic="u"` leaves out each row's pair with itself: it is unbiased, and may be negative. `"v"` keeps those. A
    median bandwidth is that of both samples together. `Draws` bring their weights.

    - `y`: The other sample, in any form of `x` and of any length.

    >>> mmd_squared([0.0], [1.0], RBF(1.0), statistic="v")
    tensor(0.7869, dtype=torch.float64)
    """
    check_choice(statistic, "statistic", ("u", "v"))
    first, run = unscored(x), Run.of(backend, progress)
    second = other_draws(first, x, y, "y")
    a, b = _weights(first, "x", statistic), _weights(second, "y", statistic)
    for name, each in ("x", first), ("y", second):
        if is_concrete(each.rows):
            each._check_finite(each.rows.detach(), name)
    pooled = BasePairs(torch.cat([first.rows, second.rows]).detach(), kernel, run)
    pairs, others = pooled.on(first.rows, "x"), pooled.on(second.rows, "y")
    within = (each.total(w, statistic == "v") / pair_mass(w, statistic) for each, w in ((pairs, a), (others, b)))
    square = sum(within) - 2 * pairs.total(a, y=second.rows, weights_y=b) / (total(a) * total(b))
    return finished(square, statistic).to(first.rows.dtype)


def _weights(draws: Draws, name: str, statistic: str) -> Tensor:
    if (weights := draws.weights) is None:
        if statistic == "u" and len(draws.rows) < 2:
            raise ValueError(f"the U-statistic needs at least 2 points, but {name} has 1; use statistic='v'")
        return torch.ones(len(draws.rows), dtype=torch.float64, device=draws.rows.device)
    check_weights(weights.detach()[None], draws.rows[None], f"{name}'s weights", signed=statistic == "v")
    weights = weights / weights.detach().abs().max()
    if not (total(weights) > 0 and pair_mass(weights, statistic) > 0):
        raise ValueError(f"{name}'s weights must add up to more than zero, over 2 points or more for the U-statistic")
    return weights
