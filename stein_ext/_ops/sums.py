"""The ops that sum over the triangle of a square problem."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._backends import select
from stein_ext._backends.problem import WORD_ROWS, Problem
from stein_ext._ops.checks import check_device, check_finite, check_tensor, make_problem, without_overflow
from stein_ext._ops.library import KERNEL, OPTIONS, define
from stein_ext._progress import Progress


def _total(values: Tensor) -> np.ndarray:
    """Sums over the last dimension. On a CPU, torch's own change bits with the thread count."""
    return values.numpy().sum(-1) if values.is_cpu else values.sum(-1).cpu().numpy()


def _running_total(values: Tensor) -> Tensor:
    """On a GPU, torch's cumsum changes bits from run to run."""
    return values.cpu().cumsum(-1).to(values.device)


def _relative_weights(weights: Tensor, x: Tensor) -> Tensor:
    """The weights over their largest, in float64."""
    check_tensor(weights, "weights", tuple(x.shape[:2]))
    check_device(weights, "weights", x)
    check_finite(weights, "weights")
    if weights.min() < 0:
        raise ValueError(f"weights must not be negative, but row {int((weights < 0).nonzero()[0, 1])} is")
    largest = weights.amax(1, keepdim=True).double()
    if largest.min() == 0:
        raise ValueError("weights must not all be zero")
    return weights / largest


@define(
    f"discrepancy(Tensor x, Tensor score, Tensor? weights, {KERNEL}, str statistic, {OPTIONS})",
    fake=lambda x, *_: x.new_empty(x.shape[0]),
)
def discrepancy(
    x: Tensor,
    score: Tensor,
    weights: Tensor | None,
    bandwidth: Tensor,
    preconditioner: Tensor | None,
    profile: str,
    c: float,
    beta: float,
    statistic: str,
    backend: str = "auto",
    progress: bool | None = None,
) -> Tensor:
    """(batch,): the U-statistic ('u'), the V-statistic ('v') or its square root ('root')."""
    if statistic not in ("u", "v", "root"):
        raise ValueError(f"statistic must be one of 'u', 'v', 'root', not {statistic!r}")
    problem = make_problem(x, score, None, None, bandwidth, preconditioner, profile, c, beta)
    n, unbiased = problem.rows.n, statistic == "u"
    if unbiased and n < 2:
        raise ValueError("the U-statistic needs at least 2 points, but x has 1; use statistic='v'")
    mass: Any = n * (n - 1) if unbiased else n * n
    if weights is not None:
        weights = _relative_weights(weights, x)
        # Term by term, since (Σw)² - Σw² cancels when one weight dominates.
        mass = 2 * _total(weights[:, 1:] * _running_total(weights)[:, :-1]) if unbiased else _total(weights) ** 2
        if mass.min() == 0:
            raise ValueError("the U-statistic needs at least 2 points with positive weights")
        if mass.min() < 1e-6:
            problem = problem.widened()  # the sum rests on weights that could underflow in float32
    kernels = select(backend, x.device)

    def compute(problem: Problem) -> Tensor:
        with Progress("KSD", progress) as bar:
            lower, diagonal = kernels.row_sums(problem, weights, bar)
        if not unbiased:
            lower.add_(diagonal if weights is None else diagonal * weights, alpha=0.5)
        with np.errstate(over="ignore", invalid="ignore"):
            value = _total(lower if weights is None else lower * weights) / (mass / 2)
            if not unbiased:
                value = _non_negative(value)
            return torch.from_numpy(np.sqrt(value) if statistic == "root" else value)

    result = without_overflow(compute, problem, x.dtype)
    return result if x.is_cpu else result.to(x.device)


def _non_negative(values: Any) -> Any:
    """Clamps rounding errors at 0, but turns an overflow to -inf into a NaN."""
    return values * (values > 0) + 0.0


@define(f"cumulative_ksd(Tensor x, Tensor score, {KERNEL}, {OPTIONS})", fake=lambda x, *_: x.new_empty(x.shape[:2]))
def cumulative_ksd(
    x: Tensor,
    score: Tensor,
    bandwidth: Tensor,
    preconditioner: Tensor | None,
    profile: str,
    c: float,
    beta: float,
    backend: str = "auto",
    progress: bool | None = None,
) -> Tensor:
    """(batch, n): the KSD of each prefix."""
    problem = make_problem(x, score, None, None, bandwidth, preconditioner, profile, c, beta)
    kernels = select(backend, x.device)

    def compute(problem: Problem) -> Tensor:
        with Progress("cumulative KSD", progress) as bar:
            lower, diagonal = kernels.row_sums(problem, None, bar)
        return _non_negative(_running_total(2 * lower + diagonal)).sqrt_() / torch.arange(
            1, x.shape[1] + 1, device=x.device
        )

    return without_overflow(compute, problem, x.dtype)


@define(
    f"quadratic_forms(Tensor multipliers, Tensor x, Tensor score, {KERNEL}, {OPTIONS})",
    fake=lambda multipliers, x, *_: x.new_empty(x.shape[0], multipliers.shape[1], dtype=torch.float64),
)
def quadratic_forms(
    multipliers: Tensor,
    x: Tensor,
    score: Tensor,
    bandwidth: Tensor,
    preconditioner: Tensor | None,
    profile: str,
    c: float,
    beta: float,
    backend: str = "auto",
    progress: bool | None = None,
) -> Tensor:
    """(batch, draws), float64: Σ_{i≠j} wᵢwⱼuᵢⱼ for each draw w, packed as `_multipliers` describes."""
    problem = make_problem(x, score, None, None, bandwidth, preconditioner, profile, c, beta)
    words = -(-problem.rows.n // WORD_ROWS)
    if multipliers.dtype not in (torch.int32, torch.int8):
        raise TypeError(f"multipliers must be int32 sign bits or int8 counts, not {multipliers.dtype}")
    lanes = () if multipliers.dtype == torch.int32 else (WORD_ROWS,)
    if multipliers.ndim < 2 or multipliers.shape != (words, max(1, multipliers.shape[1]), *lanes):
        expected = ", ".join(map(str, (words, "draws", *lanes)))
        raise ValueError(f"multipliers must have shape ({expected}), not {tuple(multipliers.shape)}")
    check_device(multipliers, "multipliers", x)
    kernels = select(backend, x.device)

    def compute(problem: Problem) -> Tensor:
        with Progress("bootstrap", progress) as bar:
            return 2 * kernels.forms(problem, multipliers, bar)

    return without_overflow(compute, problem, torch.float64)
