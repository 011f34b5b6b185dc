"""The kernel Stein discrepancy, and the Stein kernel's matrix.

For a base kernel k and the scores s = s(x) and t = s(y), the Stein kernel is

    u(x, y) = sᵀt k + sᵀ∇_y k + tᵀ∇_x k + tr ∇_x∇_y k.

docs/conventions.md describes the arguments that the functions share.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs import Pairs, in_one_wait
from stein_ext._util.inputs import as_companion, check_choice, points_like
from stein_ext._util.labels import aligned, check_columns
from stein_ext._util.run import BackendName, Run
from stein_ext.draws import Draws
from stein_ext.draws.parsing import Reading
from stein_ext.intake import batch_of, is_batch, other_points, relative_weights, scored
from stein_ext.kernels import Kernel
from stein_ext.kernels.radial import BuiltIn
from stein_ext.models import is_model
from stein_ext.types import Sample, Score


class SteinTerms(NamedTuple):
    """The base kernel, and the four summands of u, as `(n, m)` matrices."""

    k: Tensor
    score_score: Tensor  # sᵀt k
    score_grad: Tensor  # sᵀ∇_y k
    grad_score: Tensor  # tᵀ∇_x k
    trace: Tensor


def ksd_squared(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    statistic: Literal["u", "v"] = "u",
    weights: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
    check_finite: bool = True,
) -> Tensor:
    """Estimate KSD² as Σ wᵢwⱼuᵢⱼ / Σ wᵢwⱼ, for each problem of `x`, which is `(..., n, d)`.

    `statistic="u"` sums over i ≠ j: it is unbiased, and may be negative. The `"v"` statistic
    includes the diagonal, and is never negative. `weights` default to those of `x`, or else to equal ones. Only the
    `"v"` statistic takes negative ones.

    >>> ksd_squared([[0.0, 0.0]], [[3.0, 4.0]], IMQ(1.0), statistic="v")
    tensor(27., dtype=torch.float64)
    """
    check_choice(statistic, "statistic", ("u", "v"))
    return _discrepancy(x, score, kernel, weights, statistic, Run.of(backend, progress, check_finite))


def ksd(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    weights: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
    check_finite: bool = True,
) -> Tensor:
    """The kernel Stein discrepancy of the sample: the square root of the V-statistic.

    A bare array of `(..., n, d)` is a batch of problems; chains in any other form are pooled. `weights` are `(n,)`, of
    any sign, and default to those of `x`, or else to equal ones.

    >>> ksd([[0.0]], [[0.0]], RBF(0.5))
    tensor(2., dtype=torch.float64)
    """
    return _discrepancy(x, score, kernel, weights, "root", Run.of(backend, progress, check_finite))


def _as_they_are(x: Any, score: Any, kernel: Any) -> _ops.KernelArguments | None:
    """The kernel's arguments, if the op can take all three with no more Python: a small call has little time."""
    if type(x) is not Tensor or type(score) is not Tensor or not isinstance(kernel, BuiltIn) or kernel._own_methods:
        return None
    shape, dtype = x.shape, x.dtype
    if len(shape) != 2 or 0 in shape or dtype not in (torch.float32, torch.float64) or x.layout is not torch.strided:
        return None
    if (shape, dtype, torch.strided, x.device) != (score.shape, score.dtype, score.layout, score.device):
        return None
    if not isinstance(kernel.bandwidth, float) or x.is_mps:
        return None
    return _ops.KernelArguments(kernel.bandwidth, kernel.preconditioner, kernel._profile, *kernel._shape())


def _discrepancy(x: Any, score: Any, kernel: Any, weights: Any, statistic: str, run: Run) -> Tensor:
    if weights is None and (arguments := _as_they_are(x, score, kernel)):
        return _ops.discrepancy(x, score, None, arguments, statistic, run)
    x, scores, weights = inputs_of(x, score, weights, run)
    return in_one_wait(Pairs.discrepancy, x, scores, kernel, run, weights, statistic)


def _matrix_at_once(goal: str, x: Any, score: Any, kernel: Any, y: Any, score_y: Any, run: Run, v: Any = None) -> Any:
    if type(y) is not Tensor or type(score_y) is not Tensor or not (arguments := _as_they_are(x, score, kernel)):
        return None
    return _ops.at_once(goal, x, score, arguments, run, at=y, at_score=score_y, operand=v)


def inputs_of(x: Any, score: Any, weights: Any, run: Run) -> tuple[Tensor, Tensor, Tensor | None]:
    """The points, scores and weights of one problem, or of a batch."""
    if is_batch(x, score):
        x, scores = batch_of(x, score, run)
        if weights is not None:
            weights, shape = as_companion(weights, "weights", x, torch.float64), x.shape
            if weights.shape not in (shape[:-1], shape[-2:-1]):
                raise ValueError(f"weights has shape {tuple(weights.shape)}, but x has shape {tuple(shape)}")
            weights = weights.expand(shape[:-1])
        return x, scores, weights
    draws = scored(x, score, run, unconstrains=True, weights=weights)
    return draws.rows, draws.scores, draws.weights


def cumulative_ksd(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The `ksd` of each prefix of `x`, as `(n,)`, at one bandwidth and for the price of the last.

    Chains are put end to end.

    >>> cumulative_ksd([0.0, 0.0], torch.neg, RBF(0.5))
    tensor([2., 2.], dtype=torch.float64)
    """
    draws = scored(x, score, run := Run.of(backend, progress), unconstrains=True)
    return Pairs(draws.rows, draws.scores, kernel, run).cumulative(draws.weights)


def stein_gram(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    y: Sample | None = None,
    score_y: Score | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The `(n, m)` matrix u(xᵢ, yⱼ). `y` defaults to `x`, and `score_y` to the model `score`.

    >>> stein_gram([0.0, 1.0], torch.neg, RBF(1.0))
    tensor([[ 1.0000, -0.6065],
            [-0.6065,  2.0000]], dtype=torch.float64)
    """
    if (matrix := _matrix_at_once("gram", x, score, kernel, y, score_y, run := Run.of(backend, progress))) is not None:
        return matrix
    draws = scored(x, score, run)
    pairs = Pairs(draws.rows, draws.scores, kernel, run)
    return pairs.gram(_columns(draws, x, y, score_y, run))


def stein_terms(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    y: Sample | None = None,
    score_y: Score | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> SteinTerms:
    """The base kernel's matrix, and the four matrices that add up to `stein_gram`.

    >>> stein_terms([2.0], torch.neg, RBF(1.0)).score_score
    tensor([[4.]], dtype=torch.float64)
    """
    draws = scored(x, score, run := Run.of(backend, progress))
    pairs = Pairs(draws.rows, draws.scores, kernel, run)
    return SteinTerms(*pairs.terms(_columns(draws, x, y, score_y, run)).unbind())


def stein_matvec(
    x: Sample,
    score: Score | None = None,
    v: Any = None,
    kernel: Kernel | None = None,
    *,
    y: Sample | None = None,
    score_y: Score | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """`stein_gram(...) @ v` for `v` of `(m,)` or `(m, b)`, without forming the matrix.

    >>> stein_matvec([0.0, 1.0], torch.neg, [0.0, 1.0], RBF(1.0))
    tensor([-0.6065,  2.0000], dtype=torch.float64)
    """
    run = Run.of(backend, progress)
    if type(v) is Tensor and (product := _matrix_at_once("matvec", x, score, kernel, y, score_y, run, v)) is not None:
        return product
    draws = scored(x, score, run)
    pairs = Pairs(draws.rows, draws.scores, kernel, run)
    if v is None:
        raise TypeError("stein_matvec needs v: with Draws, pass it by name")
    columns = _columns(draws, x, y, score_y, run)
    return times_operand(lambda v: pairs.matvec(v, columns), v, x if y is None else y, pairs.x)


def times_operand(multiply: Callable[[Tensor], Tensor], v: Any, given: Any, like: Tensor) -> Tensor:
    """For a user's `v` of (m,) or (m, b), with the rows of `given`. `multiply` takes the latter."""
    v = as_companion(aligned(v, given, "v", columns=False), "v", like)
    if v.ndim not in (1, 2):
        raise ValueError(f"v must have shape (m,) or (m, b), not {tuple(v.shape)}")
    return multiply(v) if v.ndim == 2 else multiply(v[:, None])[:, 0]


def witness(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    at: Sample | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
    check_finite: bool = True,
) -> Tensor:
    """meanⱼ [k(xⱼ, z) s(xⱼ) + ∇ k(xⱼ, z)] at each row z of `at`, which defaults to `x`.

    It is the KSD's optimal critic, and the direction in which SVGD moves a particle at z.

    >>> witness([-1.0, 1.0], [0.0, 0.0], RBF(1.0))[:, 0]
    tensor([-0.1353,  0.1353], dtype=torch.float64)
    """
    run = Run.of(backend, progress, check_finite)
    if at is None and (arguments := _as_they_are(x, score, kernel)):
        rows, scores = cast("tuple[Tensor, Tensor]", (x, score))
        if (field := _ops.at_once("witness", rows, scores, arguments, run)) is not None:
            return field
        return _ops.witness(rows := rows[None], scores[None], rows, arguments, run, None)[0]
    draws = scored(x, score, run)
    at = None if at is None else other_points(draws, x, at, "at")
    return in_one_wait(Pairs.witness, draws.rows, draws.scores, kernel, run, at, relative_weights(draws))


def _columns(draws: Draws, given: Any, y: Any, score_y: Any, run: Run) -> tuple[Tensor, Tensor] | None:
    if y is None:
        if score_y is not None:
            raise ValueError("score_y was given without y")
        return None
    if score_y is None and draws.model is not None and not isinstance(y, Draws):
        y = other_points(draws, given, y, "y")
        return y, draws._scorer(run.backend, "score_y")(y)
    if score_y is None and not isinstance(y, Draws):
        raise ValueError("y needs score_y, since score is an array of the scores at x")
    check_columns(y, given, "y")
    is_shaped = getattr(y, "ndim", 0) > 2 and math.prod(y.shape[1:]) == draws.rows.shape[1]
    if is_shaped and is_model(score_y):
        y, is_shaped = other_points(draws, given, y, "y"), False
    others = scored(y, score_y, run, Reading(False if is_shaped else None, 1, "y", "score_y"))
    return points_like(draws.rows, others.rows, "y"), as_companion(others.scores, "score_y", draws.rows)


@torch.no_grad()
def mean_with_the_others(x: Tensor, scores: Tensor, kernel: Kernel, run: Run, weights: Tensor | None = None) -> Tensor:
    """Each row's mean u with every other, in float64, for a resolved kernel."""
    earlier = Pairs(x, scores, kernel, run).row_sums(weights)[0]
    later = Pairs(x.flip(0), scores.flip(0), kernel, run).row_sums(None if weights is None else weights.flip(0))[0]
    return (earlier + later.flip(0)) / (len(x) - 1 if weights is None else (weights.sum() - weights).clamp(min=1e-300))


def jackknife_error(contributions: Tensor) -> Tensor:
    """Of a U-statistic, from each row's mean with the others."""
    n = len(contributions)
    return contributions.std() * (2 * (n - 1) / (n - 2) / n**0.5)
