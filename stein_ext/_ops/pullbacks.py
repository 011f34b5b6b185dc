"""The ops of the backward passes. Each returns (batch, rows, 2d + 2): per row, the gradient in its position
and in its score, then in its relative weight, and its share of h ∂/∂h."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stein_ext._backends import direct
from stein_ext._backends.planning import plan
from stein_ext._backends.problem import Problem, Pull, RowGradients, Sample
from stein_ext._ops.checks import make_problem, make_witness_problem, without_overflow
from stein_ext._ops.compact import compactly
from stein_ext._ops.library import CHECK, KERNEL, OPTIONS, SAMPLES, KernelArguments, define
from stein_ext._ops.weights import Weighting, with_relative_weights
from stein_ext._util import waits
from stein_ext._util.checks import check_finite, check_tensor
from stein_ext._util.progress import Progress
from stein_ext._util.ranges import cut
from stein_ext._util.run import Run
from stein_ext._util.sums import running_total, total

_BLOCK_VALUES = 2**21  # of the pairs' weights, held at once


def _like(x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:2], 2 * x.shape[2] + 2)


def _check_upstream(upstream: Tensor, shape: tuple[int | str, ...], x: Tensor) -> None:
    check_tensor(upstream, "the upstream gradient", shape, x)
    check_finite(upstream if upstream.ndim > 1 else upstream[:, None], "the upstream gradient")


def _pulled(problem: Problem, weights: Tensor | None, pull: Pull, run: Run, progress: Progress) -> RowGradients:
    problem = problem.for_pullbacks()
    if problem.rows.x.dtype == torch.float32 and waits.checks_finite() and waits.ever(problem.is_tight()):
        problem = problem.widened()
    return plan(problem.call(pull.operation, run.backend)).pullback(problem, weights, pull, progress)


def _packed(compute: Callable[[Problem], RowGradients], problem: Problem, like: Tensor) -> Tensor:
    def pack(problem: Problem) -> Tensor:
        packed, d = _like(like), like.shape[2]
        packed[..., :d], packed[..., d:-2], packed[..., -2], packed[..., -1] = compute(problem)
        return packed

    return without_overflow(pack, problem, like.dtype)


@define(
    "discrepancy_backward(Tensor upstream, Tensor x, Tensor score, Tensor? weights, "
    f"{KERNEL}, str statistic, {OPTIONS}, {CHECK})",
    fake=lambda _, x, *__: _like(x),
)
def discrepancy_backward(
    upstream: Tensor,
    x: Tensor,
    score: Tensor,
    weights: Tensor | None,
    kernel: KernelArguments,
    statistic: str,
    run: Run,
) -> Tensor:
    problem, compute = _statistic_pullback(upstream, x, score, weights, kernel, statistic, run, True)
    return _packed(compute, problem, x)


def _statistic_pullback(
    upstream: Tensor,
    x: Tensor,
    score: Tensor,
    weights: Tensor | None,
    kernel: KernelArguments,
    statistic: str,
    run: Run,
    in_everything: bool,
) -> tuple[Problem, Callable[[Problem], RowGradients]]:
    """Unless `in_everything`, the gradients in the weights and the bandwidth are left unfinished."""
    problem = make_problem(x, score, kernel, run)
    _check_upstream(upstream, x.shape[:1], x)
    weights, mass, is_delicate = Weighting.of(weights, x, statistic)
    w, mass = (problem.bandwidth.new_ones(x.shape[:2]), mass) if weights is None else (weights, mass[:, None])

    def compute(problem: Problem) -> RowGradients:
        with run.bar("KSD gradient") as bar:
            pull = Pull(off_diagonal=True, in_bandwidth=in_everything)
            sums = _pulled(problem, weights, pull, run, bar)
        if statistic != "u":
            _add_diagonal(sums, problem, w, with_value=in_everything or statistic == "root")
        value = total(w * sums.value)[:, None] / mass
        scale = upstream[:, None].double() / mass
        if statistic == "root":
            scale = torch.where(value <= 0, 0, scale / (2 * value.sqrt()))
        each = scale * w
        for vectors in sums.x, sums.score:
            vectors *= 2 * each[..., None]  # a pair's two points share it
        if not in_everything:
            return sums
        if statistic == "u":
            before, after = (running_total(torch.nn.functional.pad(v, (1, -1))) for v in (w, w.flip(1)))
            partners = before + after.flip(1)
        else:
            partners = total(w)[:, None]
        return RowGradients(sums.x, sums.score, 2 * scale * (sums.value - value * partners), each * sums.bandwidth)

    return problem.widened() if is_delicate else problem, compute


@define(
    f"_sample_gradients(Tensor upstream, Tensor x, Tensor score, Tensor? weights, {KERNEL}, str statistic, "
    f"{OPTIONS}, {CHECK})",
    fake=lambda _, x, *__: x.new_empty(x.shape[0], 2, *x.shape[1:]),
)
def sample_gradients(
    upstream: Tensor,
    x: Tensor,
    score: Tensor,
    weights: Tensor | None,
    kernel: KernelArguments,
    statistic: str,
    run: Run,
) -> Tensor:
    """(batch, 2, n, d): a discrepancy's, in the points and the scores alone, as a training step wants."""
    gradients = compactly("gradient", x, score, kernel, run, statistic, upstream, weights=weights)
    if gradients is not None:
        return gradients

    def pack(sums: RowGradients) -> Tensor:
        packed = x.new_empty(len(x), 2, *x.shape[1:])
        packed[:, 0], packed[:, 1] = sums.x, sums.score
        return packed

    problem, compute = _statistic_pullback(upstream, x, score, weights, kernel, statistic, run, False)
    return without_overflow(lambda problem: pack(compute(problem)), problem, x.dtype)


def _add_diagonal(sums: RowGradients, problem: Problem, w: Tensor, with_value: bool) -> None:
    """In closed form: among the tiles its rounding errors would drown the gradient of a narrow kernel."""
    score = problem.rows.score
    sums.score.addcmul_((problem.gain * w)[..., None], score)  # every built-in profile is 1 at 0
    if with_value:
        sums.value.addcmul_(w, direct.diagonal(problem, score))
        sums.bandwidth.addcmul_(w, direct.diagonal(problem, score.new_zeros(1, 1, 1)), value=-2)


@define(f"matrix_backward(Tensor upstream, Tensor? v, {SAMPLES}, {OPTIONS})", fake=lambda _, __, x, *___: _like(x))
def matrix_backward(
    upstream: Tensor,
    v: Tensor | None,
    x: Tensor,
    score: Tensor,
    y: Tensor | None,
    score_y: Tensor | None,
    kernel: KernelArguments,
    run: Run,
) -> Tensor:
    """Of Σ gᵢⱼuᵢⱼ in the rows, with g = upstream, or upstream vᵀ. Without `y`, in the columns too."""
    problem = make_problem(x, score, kernel, run, y, score_y)
    m, square = problem.columns.n, problem.columns is problem.rows
    _check_upstream(upstream, (*x.shape[:2], m if v is None else "b"), x)
    if v is not None:
        _check_upstream(v, (len(x), m, upstream.shape[2]), x)

    def weights(rows: slice, columns: slice) -> Tensor:
        if v is None:
            return upstream[:, rows, columns].double()
        return upstream[:, rows].double() @ v[:, columns].double().mT

    def compute(problem: Problem) -> RowGradients:
        both_ways = (lambda i, j: weights(j, i) + weights(i, j).mT) if square else (lambda i, j: weights(i, j).mT)
        sums = _by_blocks(problem, both_ways, run)
        return sums._replace(bandwidth=sums.bandwidth / (2 if square else 1))

    return _packed(compute, problem, x)


def _by_blocks(problem: Problem, weights: Callable[[slice, slice], Tensor], run: Run) -> RowGradients:
    """`weights(rows, columns)` gives a block's, transposed."""
    (batch, n, _), m, sums = problem.rows.x.shape, problem.columns.n, RowGradients.zeros(problem)
    side = max(96, int((_BLOCK_VALUES * (1 if problem.rows.x.is_cpu else 16) / batch) ** 0.5) // 96 * 96)
    with run.bar("gradient", n * m) as bar:
        for rows in cut(n, side):
            for columns in cut(m, side):
                i, j = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
                block = weights(i, j)
                scale = _largest(block)
                parts = _pulled(problem.part(slice(None), i, j), block / scale, Pull(), run, Progress("", False))
                for whole, part in zip(sums, parts, strict=True):
                    whole[:, i].addcmul_(part, scale if part.ndim == 3 else scale[:, 0])
                bar.advance(len(rows) * len(columns))
    return sums


def _largest(values: Tensor) -> Tensor:
    """Dividing by it keeps tiny gradients from underflowing in the kernels."""
    largest = values.abs().amax((1, 2), keepdim=True).double()
    return torch.where(largest > 0, largest, 1)


@define(
    f"witness_backward(Tensor upstream, Tensor x, Tensor score, Tensor at, {KERNEL}, bool in_at, {OPTIONS}, "
    f"Tensor? weights=None, {CHECK})",
    fake=lambda upstream, x, score, at, kernel, in_at, *_: _like(at if in_at else x),
)
def witness_backward(
    upstream: Tensor,
    x: Tensor,
    score: Tensor,
    at: Tensor,
    kernel: KernelArguments,
    in_at: bool,
    run: Run,
    weights: Tensor | None,
) -> Tensor:
    """In `at`, or else in the sample. upstream · witness is a u whose point in `at` has the score `upstream`."""
    problem, weights, largest = with_relative_weights(
        make_witness_problem(x, score, at, kernel, run), weights, "weights"
    )
    _check_upstream(upstream, at.shape, x)
    scale = _largest(upstream) * problem.length

    def compute(problem: Problem) -> RowGradients:
        probes = Sample(problem.rows.x, (upstream / scale).to(problem.rows.x.dtype).contiguous())
        rows, columns = (probes, problem.columns) if in_at else (problem.columns, probes)
        with run.bar("witness gradient") as bar:
            pull = Pull(row_gradient=not in_at, column_gradient=in_at)
            probed = replace(problem, rows=rows, columns=columns)
            sums = _pulled(probed, weights if in_at else None, pull, run, bar)
        if weights is not None:
            each = largest if in_at else largest * weights
            sums = sums._replace(
                x=sums.x * each[..., None], score=sums.score * each[..., None], bandwidth=sums.bandwidth * each
            )
        if in_at:
            sums.score.zero_()
        return RowGradients(*(part.mul_((scale if part.ndim == 3 else scale[:, 0]) / x.shape[1]) for part in sums))

    return _packed(compute, problem, at if in_at else x)
