"""The torch backend's witness and gradients, in product form: the twin of csrc/common/pullback_forms.h."""

import torch
from torch import Tensor

from stein_ext._backends.problem import Problem, Pull, RowGradients
from stein_ext._backends.twin_tiles import tiles
from stein_ext._util.progress import Progress


def witness(problem: Problem, progress: Progress, weights: Tensor | None = None) -> Tensor:
    """Σⱼ wⱼ [k(yⱼ, x) tⱼ + ∇ k(yⱼ, x)] at each row x, whose own score is ignored."""
    sums = problem.bandwidth.new_zeros(problem.rows.x.shape)
    for items, rows, columns, tile in tiles(problem, progress, for_vectors=True):
        value, slope, _ = problem.derivatives(tile.r)
        if weights is not None:
            value, slope = (each * weights[items, None, columns] for each in (value, slope))
        sums[items, rows] += tile.times_m(slope)[0].baddbmm(value, tile.y.s)
    return sums.mul_(problem.gain / problem.length)


def pullback(problem: Problem, weights: Tensor | None, pull: Pull, progress: Progress) -> RowGradients:
    """The weights are those of the columns, (batch, m), or of the pairs, transposed: (batch, m, n)."""
    (batch, n, d), (off_diagonal, a, b, _) = problem.rows.x.shape, pull
    sums = RowGradients(*(problem.bandwidth.new_zeros(batch, n, *size) for size in ((d,), (d,), (), ())))
    for items, rows, columns, tile in tiles(problem, progress, for_vectors=True):
        (r, metric, scores, row_drift, column_drift), s, t = tile.sums(), tile.x.s, tile.y.s
        weight = torch.ones_like(r)
        if weights is not None:
            block = weights[items, columns]
            weight *= block[:, None] if block.ndim == 2 else block[..., rows].mT
        if off_diagonal and rows == columns:
            weight.diagonal(0, 1, 2).zero_()
        value, slope, curvature = (weight * derivative for derivative in problem.derivatives(r))
        cross, bend = b * row_drift - a * column_drift + a * b * d, a * b * curvature * metric
        radial = curvature * cross - slope * scores + bend * problem.twist(r)
        inner = torch.baddbmm(slope.sum(2, keepdim=True) * s, slope, t, beta=b, alpha=-a)
        if problem.metric:
            pushed, outer, bent = tile.times_m(slope, radial, curvature)
            inner = problem.metric.apply(problem.metric.precision, inner.add_(bent, alpha=2 * a * b))
        else:
            pushed, outer = tile.times_m(slope, radial + 2 * a * b * curvature)
        sums.x[items, rows] += outer + inner
        sums.score[items, rows] += pushed.baddbmm(value, t, beta=b)
        sums.value[items, rows] += (value * scores + slope * cross + bend).sum(2)
        sums.bandwidth[items, rows] -= (radial * r + 2 * slope * cross + 4 * bend).sum(2)
    length = problem.length
    scale = problem.gain / length**2
    x, score = sums.x.mul_(scale).div_(length), sums.score.mul_(scale).mul_(length)
    return RowGradients(x, score, sums.value.mul_(scale[:, 0]), sums.bandwidth.mul_(scale[:, 0]))
