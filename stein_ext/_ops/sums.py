"""The ops that sum over the triangle of a square problem."""

import operator

import torch
from torch import Tensor

from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Problem
from stein_ext._ops.checks import make_problem, without_overflow
from stein_ext._ops.compact import compactly
from stein_ext._ops.gradients import discrepancy_gradients, discrepancy_tangent
from stein_ext._ops.library import CHECK, KERNEL, OPTIONS, KernelArguments, define
from stein_ext._ops.weights import Weighting, with_relative_weights
from stein_ext._util.checks import check_device
from stein_ext._util.memory import check_fits
from stein_ext._util.packing import WORD_ROWS
from stein_ext._util.run import Run
from stein_ext._util.sums import finished, pair_total, prefix_roots
from stein_ext._util.windows import ROW_ALIGNMENT, TRIANGLE, Window


@define(
    f"discrepancy(Tensor x, Tensor score, Tensor? weights, {KERNEL}, str statistic, {OPTIONS}, {CHECK})",
    fake=lambda x, *_: x.new_empty(x.shape[0]),
    backward=discrepancy_gradients,
    tangents={"score": discrepancy_tangent},
)
def discrepancy(
    x: Tensor,
    score: Tensor,
    weights: Tensor | None,
    kernel: KernelArguments,
    statistic: str,
    run: Run,
) -> Tensor:
    """(batch,): the U-statistic ('u'), the V-statistic ('v') or its square root ('root')."""
    if (result := compactly("value", x, score, kernel, run, statistic, weights=weights)) is not None:
        return result
    problem = make_problem(x, score, kernel, run)
    weights, mass, is_delicate = Weighting.of(weights, x, statistic)

    def compute(problem: Problem) -> Tensor:
        with run.bar("KSD") as bar:
            lower, diagonal = plan(problem.call("row sums", run.backend)).row_sums(problem, weights, bar)
        return finished(pair_total(lower, diagonal, weights, statistic) / mass, statistic)

    return without_overflow(compute, problem.widened() if is_delicate else problem, x.dtype)


@define(f"cumulative_ksd(Tensor x, Tensor score, {KERNEL}, {OPTIONS})", fake=lambda x, *_: x.new_empty(x.shape[:2]))
def cumulative_ksd(x: Tensor, score: Tensor, kernel: KernelArguments, run: Run) -> Tensor:
    """(batch, n): the KSD of each prefix."""
    problem = make_problem(x, score, kernel, run)

    def compute(problem: Problem) -> Tensor:
        with run.bar("cumulative KSD") as bar:
            lower, diagonal = plan(problem.call("row sums", run.backend)).row_sums(problem, None, bar)
        return prefix_roots(lower, diagonal)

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
    run: Run,
    window: list[int] | None,
    factor: Tensor | None,
) -> Tensor:
    """(batch, draws), float64: Σ_{i≠j} wᵢwⱼuᵢⱼ for each draw w, packed as `_util.packing` describes.

    `factor`, of (batch, n), multiplies each draw.
    """
    problem = make_problem(x, score, kernel, run)
    words = -(-problem.rows.n // WORD_ROWS)
    if multipliers.dtype not in (torch.int32, torch.int8):
        raise TypeError(f"multipliers must be int32 sign bits or int8 counts, not {multipliers.dtype}")
    lanes = () if multipliers.dtype == torch.int32 else (WORD_ROWS,)
    if multipliers.ndim < 2 or multipliers.shape != (words, max(1, multipliers.shape[1]), *lanes):
        expected = ", ".join(map(str, (words, "draws", *lanes)))
        raise ValueError(f"multipliers must have shape ({expected}), not {tuple(multipliers.shape)}")
    check_device(multipliers, "multipliers", x)
    problem, factor, largest = with_relative_weights(problem, factor, "factor")

    def compute(problem: Problem) -> Tensor:
        engine = plan(problem.call("count forms" if lanes else "sign forms", run.backend))
        with run.bar("bootstrap") as bar:
            return 2 * engine.forms(problem, multipliers, bar, _as_window(window), factor) * largest * largest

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
    run: Run,
    window: list[int] | None,
) -> Tensor:
    """(batch, 2, n), float64: Σ_{j<i} wⱼuᵢⱼ, and uᵢᵢ."""
    problem = make_problem(x, score, kernel, run)
    problem, weights, largest = with_relative_weights(problem, weights, "weights", signed=True)

    def compute(problem: Problem) -> Tensor:
        with run.bar("KSD") as bar:
            lower, diagonal = plan(problem.call("row sums", run.backend)).row_sums(
                problem, weights, bar, _as_window(window)
            )
        return torch.stack([lower * largest, diagonal], 1)

    return without_overflow(compute, problem, torch.float64)


@define(
    f"block_sums(Tensor x, Tensor score, Tensor? weights, int[] ends, {KERNEL}, {OPTIONS}, int[]? window=None)",
    fake=lambda x, _, __, ends, *___: x.new_empty(x.shape[0], len(ends), len(ends), dtype=torch.float64),
)
def block_sums(
    x: Tensor,
    score: Tensor,
    weights: Tensor | None,
    ends: list[int],
    kernel: KernelArguments,
    run: Run,
    window: list[int] | None,
) -> Tensor:
    """(batch, blocks, blocks), float64 and lower triangular: Σ wᵢwⱼuᵢⱼ over j < i, for each pair of blocks of rows."""
    problem = make_problem(x, score, kernel, run)
    if not ends or ends[-1] != problem.rows.n or any(map(operator.ge, [0, *ends], ends)):
        raise ValueError(f"ends must rise from above 0 to the number of rows, which is {problem.rows.n:,}")
    check_fits(8 * len(x) * len(ends) ** 2, x.device, f"the sums of {len(ends):,} blocks")
    problem, weights, largest = with_relative_weights(problem, weights, "weights", signed=True)

    def compute(problem: Problem) -> Tensor:
        with run.bar("KSD") as bar:
            engine = plan(problem.call("block sums", run.backend))
            sums = engine.block_sums(problem, weights, ends, bar, _as_window(window))
        return sums if weights is None else sums * largest[..., None] * largest[..., None]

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
