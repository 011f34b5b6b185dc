"""The ops that sum over the triangle of a square problem."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._backends import select
from stein_ext._backends.problem import Problem
from stein_ext._ops.checks import make_problem, without_overflow
from stein_ext._ops.gradients import discrepancy_gradients
from stein_ext._ops.library import CHECK, KERNEL, OPTIONS, KernelArguments, define
from stein_ext._ops.shortcut import compactly
from stein_ext._ops.weights import Weighting, with_relative_weights
from stein_ext._util.checks import check_device
from stein_ext._util.packing import WORD_ROWS
from stein_ext._util.progress import Progress
from stein_ext._util.sums import running_total, total
from stein_ext._util.windows import ROW_ALIGNMENT, TRIANGLE, Window


@define(
    f"discrepancy(Tensor x, Tensor score, Tensor? weights, {KERNEL}, str statistic, {OPTIONS}, {CHECK})",
    fake=lambda x, *_: x.new_empty(x.shape[0]),
    backward=discrepancy_gradients,
)
def discrepancy(
    x: Tensor,
    score: Tensor,
    weights: Tensor | None,
    kernel: KernelArguments,
    statistic: str,
    backend: str,
    progress: bool | None,
) -> Tensor:
    """(batch,): the U-statistic ('u'), the V-statistic ('v') or its square root ('root')."""
    if (result := compactly("value", x, score, kernel, backend, progress, statistic, weights=weights)) is not None:
        return result
    problem = make_problem(x, score, kernel)
    weights, mass, is_delicate = Weighting.of(weights, x, statistic)
    problem, unbiased = problem.widened() if is_delicate else problem, statistic == "u"
    kernels = select(backend, x.device)

    def compute(problem: Problem) -> Tensor:
        with Progress("KSD", progress) as bar:
            lower, diagonal = kernels.row_sums(problem, weights, bar)
        if not unbiased:
            lower.add_(diagonal if weights is None else diagonal * weights, alpha=0.5)
        with np.errstate(over="ignore", invalid="ignore"):
            value = total(lower if weights is None else lower * weights) / (mass / 2)
            if not unbiased:
                value = _non_negative(value)
            return torch.as_tensor(value**0.5 if statistic == "root" else value, device=x.device)

    return without_overflow(compute, problem, x.dtype)


def _non_negative(values: Any) -> Any:
    """Clamps rounding errors at 0, but turns an overflow to -inf into a NaN."""
    return values * (values > 0) + 0.0


@define(f"cumulative_ksd(Tensor x, Tensor score, {KERNEL}, {OPTIONS})", fake=lambda x, *_: x.new_empty(x.shape[:2]))
def cumulative_ksd(x: Tensor, score: Tensor, kernel: KernelArguments, backend: str, progress: bool | None) -> Tensor:
    """(batch, n): the KSD of each prefix."""
    problem = make_problem(x, score, kernel)
    kernels = select(backend, x.device)

    def compute(problem: Problem) -> Tensor:
        with Progress("cumulative KSD", progress) as bar:
            lower, diagonal = kernels.row_sums(problem, None, bar)
        return _non_negative(running_total(2 * lower + diagonal)).sqrt_() / torch.arange(
            1, x.shape[1] + 1, device=x.device
        )

    return without_overflow(compute, problem, x.dtype)


@define(
    f"quadratic_forms(Tensor multipliers, Tensor x, Tensor score, {KERNEL}, {OPTIONS}, int[]? window=None, "
    "Tensor? factor=None)",
    fake=lambda multipliers, x, *_: x.new_empty(x.shape[0], multipliers.shape[1], dtype=torch.float64),
)
def quadratic_forms(
    multipliers: Tensor,
    x: Tensor,
    score: Tensor,
    kernel: KernelArguments,
    backend: str,
    progress: bool | None,
    window: list[int] | None,
    factor: Tensor | None,
) -> Tensor:
    """(batch, draws), float64: Σ_{i≠j} wᵢwⱼuᵢⱼ for each draw w, packed as `_util.packing` describes.

    `factor`, of (batch, n), multiplies each draw.
    """
    problem = make_problem(x, score, kernel)
    words = -(-problem.rows.n // WORD_ROWS)
    if multipliers.dtype not in (torch.int32, torch.int8):
        raise TypeError(f"multipliers must be int32 sign bits or int8 counts, not {multipliers.dtype}")
    lanes = () if multipliers.dtype == torch.int32 else (WORD_ROWS,)
    if multipliers.ndim < 2 or multipliers.shape != (words, max(1, multipliers.shape[1]), *lanes):
        expected = ", ".join(map(str, (words, "draws", *lanes)))
        raise ValueError(f"multipliers must have shape ({expected}), not {tuple(multipliers.shape)}")
    check_device(multipliers, "multipliers", x)
    problem, factor, largest = with_relative_weights(problem, factor, "factor")
    kernels = select(backend, x.device)

    def compute(problem: Problem) -> Tensor:
        with Progress("bootstrap", progress) as bar:
            return 2 * kernels.forms(problem, multipliers, bar, _as_window(window), factor) * largest * largest

    return without_overflow(compute, problem, torch.float64)


@define(
    f"row_sums(Tensor x, Tensor score, Tensor? weights, {KERNEL}, {OPTIONS}, int[]? window=None)",
    fake=lambda x, *_: x.new_empty(x.shape[0], 2, x.shape[1], dtype=torch.float64),
)
def row_sums(
    x: Tensor,
    score: Tensor,
    weights: Tensor | None,
    kernel: KernelArguments,
    backend: str,
    progress: bool | None,
    window: list[int] | None,
) -> Tensor:
    """(batch, 2, n), float64: Σ_{j<i} wⱼuᵢⱼ, and uᵢᵢ."""
    problem = make_problem(x, score, kernel)
    problem, weights, largest = with_relative_weights(problem, weights, "weights")
    kernels = select(backend, x.device)

    def compute(problem: Problem) -> Tensor:
        with Progress("KSD", progress) as bar:
            lower, diagonal = kernels.row_sums(problem, weights, bar, _as_window(window))
        return torch.stack([lower.mul_(largest), diagonal], 1)

    return without_overflow(compute, problem, torch.float64)


def _as_window(numbers: list[int] | None) -> Window:
    if numbers is None:
        return TRIANGLE
    if len(numbers) != 4 or not all(0 <= number <= TRIANGLE.most_lag for number in numbers):
        raise ValueError(f"window must be four integers from 0 to 2^40, not {numbers}")
    window = Window(*numbers)
    if window.first_row % ROW_ALIGNMENT or not 1 <= window.least_lag <= window.most_lag or window.columns < 1:
        raise ValueError(f"window must start at a multiple of {ROW_ALIGNMENT} and have positive lags, not {window}")
    return window
