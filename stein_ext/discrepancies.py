"""The kernel Stein discrepancy, and the Stein kernel's matrix.

For a base kernel k and the scores s = s(x) and t = s(y), the Stein kernel is

    u(x, y) = sᵀt k + sᵀ∇_y k + tᵀ∇_x k + tr ∇_x∇_y k.

docs/conventions.md describes the arguments that the functions share.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stein_ext import _ops
from stein_ext._backends.problem import Window
from stein_ext._inputs import BackendName, as_batch, as_companion, as_points, check_choice, check_run_options
from stein_ext.kernels import Kernel, kernel_arguments
from stein_ext.scores import is_model, scores_at


class SteinTerms(NamedTuple):
    """The base kernel, and the four summands of u, as `(n, m)` matrices."""

    k: Tensor
    score_score: Tensor  # sᵀt k
    score_grad: Tensor  # sᵀ∇_y k
    grad_score: Tensor  # tᵀ∇_x k
    trace: Tensor


def ksd_squared(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    statistic: Literal["u", "v"] = "u",
    weights: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """Estimate KSD² as Σ wᵢwⱼuᵢⱼ / Σ wᵢwⱼ, for each problem of `x`, which is `(..., n, d)`.

    The `"u"` statistic sums over i ≠ j: it is unbiased, and may be negative. The `"v"` statistic
    includes the diagonal, and is never negative. `weights` are non-negative, and default to equal.

    >>> ksd_squared([[0.0, 0.0]], [[3.0, 4.0]], IMQ(1.0), statistic="v")
    tensor(27., dtype=torch.float64)
    """
    check_choice(statistic, "statistic", ("u", "v"))
    return _discrepancy(x, score, kernel, weights, statistic, backend, progress)


def ksd(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    weights: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The kernel Stein discrepancy of the sample: the square root of the V-statistic.

    >>> ksd([[0.0]], [[0.0]], RBF(0.5))
    tensor(2., dtype=torch.float64)
    """
    return _discrepancy(x, score, kernel, weights, "root", backend, progress)


def _discrepancy(
    x: Any, score: Any, kernel: Any, weights: Any, statistic: str, backend: BackendName, progress: bool | None
) -> Tensor:
    check_run_options(backend, progress)
    x = as_points(x, batched=True)
    scores = scores_at(x, score, backend)
    if weights is not None:
        weights = as_companion(weights, "weights", x, torch.float64)
        if weights.shape not in (x.shape[:-1], x.shape[-2:-1]):
            raise ValueError(f"weights has shape {tuple(weights.shape)}, but x has shape {tuple(x.shape)}")
        weights = as_batch(weights.expand(x.shape[:-1]), 1)
    arguments = kernel_arguments(kernel, x, backend)
    values = _ops.discrepancy(as_batch(x), as_batch(scores), weights, *arguments, statistic, backend, progress)
    return values.view(x.shape[:-2])


def cumulative_ksd(
    x: Any, score: Any, kernel: Kernel | None = None, *, backend: BackendName = "auto", progress: bool | None = None
) -> Tensor:
    """The `ksd` of each prefix of `x`, as `(n,)`, at one bandwidth and for the price of the last."""
    check_run_options(backend, progress)
    x = as_points(x)
    scores = scores_at(x, score, backend)
    return _ops.cumulative_ksd(x[None], scores[None], *kernel_arguments(kernel, x, backend), backend, progress)[0]


def stein_gram(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    y: Any = None,
    score_y: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """The `(n, m)` matrix u(xᵢ, yⱼ). `y` defaults to `x`, and `score_y` to the model `score`."""
    check_run_options(backend, progress)
    return _ops.stein_gram(*_two_samples(as_points(x), score, kernel, y, score_y, backend), backend, progress)[0]


def stein_terms(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    y: Any = None,
    score_y: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> SteinTerms:
    """The base kernel's matrix, and the four matrices that add up to `stein_gram`."""
    check_run_options(backend, progress)
    terms = _ops.stein_terms(*_two_samples(as_points(x), score, kernel, y, score_y, backend), backend, progress)
    return SteinTerms(*terms[0].unbind())


def stein_matvec(
    x: Any,
    score: Any,
    v: Any,
    kernel: Kernel | None = None,
    *,
    y: Any = None,
    score_y: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """`stein_gram(...) @ v` for `v` of `(m,)` or `(m, b)`, without forming the matrix."""
    check_run_options(backend, progress)
    x = as_points(x)
    v = as_companion(v, "v", x)
    if v.ndim not in (1, 2):
        raise ValueError(f"v must have shape (m,) or (m, b), not {tuple(v.shape)}")
    columns = v[None] if v.ndim == 2 else v[None, :, None]
    product = _ops.stein_matvec(columns, *_two_samples(x, score, kernel, y, score_y, backend), backend, progress)
    return product[0] if v.ndim == 2 else product[0, :, 0]


def stein_diagonal(x: Tensor, scores: Tensor, kernel: Kernel, backend: BackendName) -> Tensor:
    """u(xᵢ, xᵢ) in float64, in linear time."""
    arguments = x[None], scores[None], None, *kernel_arguments(kernel, x, backend)
    return _ops.row_sums(*arguments, backend, False, Window(columns=1))[0, 1]


def witness(
    x: Any,
    score: Any,
    kernel: Kernel | None = None,
    *,
    at: Any = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Tensor:
    """meanⱼ [k(xⱼ, z) s(xⱼ) + ∇ k(xⱼ, z)] at each row z of `at`, which defaults to `x`.

    It is the KSD's optimal critic, and the direction in which SVGD moves a particle at z.

    >>> witness([-1.0, 1.0], [0.0, 0.0], RBF(1.0))[:, 0]
    tensor([-0.1353,  0.1353], dtype=torch.float64)
    """
    check_run_options(backend, progress)
    x = as_points(x)
    at = x if at is None else points_like(x, at, "at")
    scores = scores_at(x, score, backend)
    return _ops.witness(x[None], scores[None], at[None], *kernel_arguments(kernel, x, backend), backend, progress)[0]


def points_like(x: Tensor, value: Any, name: str) -> Tensor:
    points = as_points(as_companion(value, name, x), name)
    if points.shape[1] != x.shape[1]:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}, but x has shape {tuple(x.shape)}: their columns differ"
        )
    return points


def _two_samples(x: Tensor, score: Any, kernel: Any, y: Any, score_y: Any, backend: BackendName) -> tuple[Any, ...]:
    scores = scores_at(x, score, backend)
    if y is None:
        if score_y is not None:
            raise ValueError("score_y was given without y")
        return x[None], scores[None], None, None, *kernel_arguments(kernel, x, backend)
    y = points_like(x, y, "y")
    if score_y is None:
        if not is_model(score):
            raise ValueError("y needs score_y, since score is an array of the scores at x")
        score_y = score
    scores_y = scores_at(y, score_y, backend, "score_y")
    return x[None], scores[None], y[None], scores_y[None], *kernel_arguments(kernel, x, backend)
