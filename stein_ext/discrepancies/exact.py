"""The kernel Stein discrepancy, and the Stein kernel's matrix.

For a base kernel k and the scores s = s(x) and t = s(y), the Stein kernel is

    u(x, y) = sᵀt k + sᵀ∇_y k + tᵀ∇_x k + tr ∇_x∇_y k.

docs/conventions.md describes the arguments that the functions share.
"""

from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._pairs import Pairs, in_one_wait
from stein_ext._util.inputs import as_companion, check_choice, points_like
from stein_ext._util.labels import aligned, check_columns
from stein_ext._util.run import BackendName, Run
from stein_ext.kernels import Kernel
from stein_ext.kernels.radial import BuiltIn
from stein_ext.models import adapted, is_model, scores_at, take_chains, take_sample
from stein_ext.types import Chains, Points, Score


class SteinTerms(NamedTuple):
    """The base kernel, and the four summands of u, as `(n, m)` matrices."""

    k: Tensor
    score_score: Tensor  # sᵀt k
    score_grad: Tensor  # sᵀ∇_y k
    grad_score: Tensor  # tᵀ∇_x k
    trace: Tensor


def ksd_squared(
    x: Points,
    score: Score,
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
    includes the diagonal, and is never negative. `weights` are non-negative, and default to equal.

    >>> ksd_squared([[0.0, 0.0]], [[3.0, 4.0]], IMQ(1.0), statistic="v")
    tensor(27., dtype=torch.float64)
    """
    check_choice(statistic, "statistic", ("u", "v"))
    return _discrepancy(x, score, kernel, weights, statistic, Run.of(backend, progress, check_finite))


def ksd(
    x: Points,
    score: Score,
    kernel: Kernel | None = None,
    *,
    weights: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
    check_finite: bool = True,
) -> Tensor:
    """The kernel Stein discrepancy of the sample: the square root of the V-statistic.

    `x` may be a batch, of `(..., n, d)`. `weights` are `(n,)` and non-negative, and default to equal.

    >>> ksd([[0.0]], [[0.0]], RBF(0.5))
    tensor(2., dtype=torch.float64)
    """
    return _discrepancy(x, score, kernel, weights, "root", Run.of(backend, progress, check_finite))


def _as_they_are(x: Any, score: Any, kernel: Any) -> _ops.KernelArguments | None:
    """The kernel's arguments, if the op can take all three with no more Python: a small call has little time."""
    if type(x) is not Tensor or type(score) is not Tensor or not isinstance(kernel, BuiltIn) or kernel._own_methods:
        return None
    is_plain = x.ndim == 2 and x.numel() and x.dtype in (torch.float32, torch.float64) and x.layout == torch.strided
    if not (
        is_plain and (x.shape, x.dtype, x.layout, x.device) == (score.shape, score.dtype, score.layout, score.device)
    ):
        return None
    if not isinstance(kernel.bandwidth, float):
        return None
    return _ops.KernelArguments(kernel.bandwidth, kernel.preconditioner, kernel._profile, *kernel._shape())


def _discrepancy(x: Any, score: Any, kernel: Any, weights: Any, statistic: str, run: Run) -> Tensor:
    if weights is None and (arguments := _as_they_are(x, score, kernel)):
        return _ops.discrepancy(x[None], score[None], None, arguments, statistic, run).view(())
    given, (x, scores) = x, take_sample(x, score, run.backend, batched=True)
    if weights is not None:
        weights, shape = as_companion(aligned(weights, given, "weights"), "weights", x, torch.float64), x.shape
        if weights.shape not in (shape[:-1], shape[-2:-1]):
            raise ValueError(f"weights has shape {tuple(weights.shape)}, but x has shape {tuple(shape)}")
        weights = weights.expand(shape[:-1])
    return in_one_wait(Pairs.discrepancy, x, scores, kernel, run, weights, statistic)


def cumulative_ksd(
    x: Chains,
    score: Score,
    kernel: Kernel | None = None,
    *,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The `ksd` of each prefix of `x`, as `(n,)`, at one bandwidth and for the price of the last.

    Chains, as `(chains, n, d)` or a list, are put end to end.

    >>> cumulative_ksd([0.0, 0.0], torch.neg, RBF(0.5))
    tensor([2., 2.], dtype=torch.float64)
    """
    Run.of(backend, progress)
    x, scores, _ = take_chains(x, score, backend)
    return Pairs(x, scores, kernel, Run(backend, progress)).cumulative()


def stein_gram(
    x: Points,
    score: Score,
    kernel: Kernel | None = None,
    *,
    y: Points | None = None,
    score_y: Score | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The `(n, m)` matrix u(xᵢ, yⱼ). `y` defaults to `x`, and `score_y` to the model `score`.

    >>> stein_gram([0.0, 1.0], torch.neg, RBF(1.0))
    tensor([[ 1.0000, -0.6065],
            [-0.6065,  2.0000]], dtype=torch.float64)
    """
    pairs = Pairs(*take_sample(x, score, backend), kernel, Run.of(backend, progress))
    return pairs.gram(_columns(pairs.x, x, score, y, score_y, backend))


def stein_terms(
    x: Points,
    score: Score,
    kernel: Kernel | None = None,
    *,
    y: Points | None = None,
    score_y: Score | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> SteinTerms:
    """The base kernel's matrix, and the four matrices that add up to `stein_gram`.

    >>> stein_terms([2.0], torch.neg, RBF(1.0)).score_score
    tensor([[4.]], dtype=torch.float64)
    """
    pairs = Pairs(*take_sample(x, score, backend), kernel, Run.of(backend, progress))
    return SteinTerms(*pairs.terms(_columns(pairs.x, x, score, y, score_y, backend)).unbind())


def stein_matvec(
    x: Points,
    score: Score,
    v: Any,
    kernel: Kernel | None = None,
    *,
    y: Points | None = None,
    score_y: Score | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """`stein_gram(...) @ v` for `v` of `(m,)` or `(m, b)`, without forming the matrix.

    >>> stein_matvec([0.0, 1.0], torch.neg, [0.0, 1.0], RBF(1.0))
    tensor([-0.6065,  2.0000], dtype=torch.float64)
    """
    pairs = Pairs(*take_sample(x, score, backend), kernel, Run.of(backend, progress))
    v = as_companion(aligned(v, x if y is None else y, "v", columns=False), "v", pairs.x)
    columns = _columns(pairs.x, x, score, y, score_y, backend)
    if v.ndim not in (1, 2):
        raise ValueError(f"v must have shape (m,) or (m, b), not {tuple(v.shape)}")
    return pairs.matvec(v, columns) if v.ndim == 2 else pairs.matvec(v[:, None], columns)[:, 0]


def witness(
    x: Points,
    score: Score,
    kernel: Kernel | None = None,
    *,
    at: Points | None = None,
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
        rows, scores = cast(Tensor, x)[None], cast(Tensor, score)[None]
        return _ops.witness(rows, scores, rows, arguments, run, None)[0]
    check_columns(at, x, "at")
    x, scores = take_sample(x, score, backend)
    at = None if at is None else points_like(x, at, "at")
    return in_one_wait(Pairs.witness, x, scores, kernel, run, at)


def _columns(
    x: Tensor, given: Any, score: Any, y: Any, score_y: Any, backend: BackendName
) -> tuple[Tensor, Tensor] | None:
    if y is None:
        if score_y is not None:
            raise ValueError("score_y was given without y")
        return None
    check_columns(y, given, "y")
    if score_y is None:
        if not is_model(score):
            raise ValueError("y needs score_y, since score is an array of the scores at x")
        score_y = score
    y, score_y = adapted(y, score_y, "score_y")
    y = points_like(x, y, "y")
    return y, scores_at(y, score_y if is_model(score_y) else _as_rows(score_y, y), backend, "score_y")


def _as_rows(scores: Any, y: Tensor) -> Tensor:
    scores = as_companion(scores, "score_y", y)
    return scores.flatten(1) if scores.ndim > 2 else scores


@torch.no_grad()
def mean_with_the_others(
    x: Tensor, scores: Tensor, kernel: Kernel, backend: BackendName, progress: bool | None
) -> Tensor:
    """Each row's mean u with every other, in float64, for a resolved kernel."""
    earlier = Pairs(x, scores, kernel, Run(backend, progress)).row_sums()[0]
    later = Pairs(x.flip(0), scores.flip(0), kernel, Run(backend, progress)).row_sums()[0].flip(0)
    return (earlier + later) / (len(x) - 1)


def jackknife_error(contributions: Tensor) -> Tensor:
    """Of a U-statistic, from each row's mean with the others."""
    n = len(contributions)
    return contributions.std() * (2 * (n - 1) / (n - 2) / n**0.5)
