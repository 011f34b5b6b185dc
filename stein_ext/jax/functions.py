"""The functions of `stein_ext.jax`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from torch import Tensor

from stein_ext import discrepancies, selection
from stein_ext._util.inputs import as_count, check_choice
from stein_ext._util.run import BackendName, Run
from stein_ext.jax import _bridge
from stein_ext.jax._rows import Points, as_array
from stein_ext.kernels import Kernel

Tree = jax.typing.ArrayLike | Mapping[Any, Any] | Sequence[Any]


def _check_statistic(statistic: str, **samples: Points) -> None:
    check_choice(statistic, "statistic", ("u", "v"))
    for name, points in samples.items():
        if statistic == "u" and len(points.rows) < 2:
            raise ValueError(f"the U-statistic needs at least 2 points, but {name} has 1; use statistic='v'")


def _discrepancy(
    function: Any, points: Points, score: Tree | Callable[[Any], Any], kernel: Any, weights: Any, **options: Any
) -> jax.Array:
    Run.of(options["backend"], False, options["check_finite"])
    kernel, arrays = points.checked(kernel), [points.rows, points.scores(score)]
    if weights is not None:
        arrays.append(as_array(weights, "weights").astype(points.dtype))
        if arrays[2].shape != points.rows.shape[:1]:
            raise ValueError(f"weights has shape {arrays[2].shape}, but x has {len(points.rows)} rows")

    def on_host(x: Tensor, scores: Tensor, weights: Tensor | None = None) -> Any:
        return function(x, scores, kernel, weights=weights, progress=False, **options)

    return _bridge.scalar(on_host, *arrays)


def ksd(
    x: Tree,
    score: Tree | Callable[[Any], Any],
    kernel: Kernel | None = None,
    *,
    weights: Any = None,
    backend: BackendName = "auto",
    check_finite: bool = True,
) -> jax.Array:
    """`se.ksd`. It is differentiable in the points, the `weights` and the scores, and twice in the scores.

    >>> import jax, stein_ext.jax as sj
    >>> float(jax.jit(lambda x: sj.ksd(x, lambda x: -x, RBF(0.5)))(jax.numpy.zeros((1, 1))))
    2.0
    """
    return _discrepancy(
        discrepancies.ksd, Points(x), score, kernel, weights, backend=backend, check_finite=check_finite
    )


def ksd_squared(
    x: Tree,
    score: Tree | Callable[[Any], Any],
    kernel: Kernel | None = None,
    *,
    statistic: Literal["u", "v"] = "u",
    weights: Any = None,
    backend: BackendName = "auto",
    check_finite: bool = True,
) -> jax.Array:
    """`se.ksd_squared`, with its `statistic` and `weights`. It has the derivatives of `ksd`.

    >>> import jax, stein_ext.jax as sj
    >>> float(jax.grad(lambda mean: sj.ksd_squared([0.0], lambda x: mean - x, RBF(1.0), statistic="v"))(1.5))
    3.0
    """
    _check_statistic(statistic, x=(points := Points(x)))
    options = {"statistic": statistic, "backend": backend, "check_finite": check_finite}
    return _discrepancy(discrepancies.ksd_squared, points, score, kernel, weights, **options)


def mmd_squared(
    x: Tree, y: Tree, kernel: Kernel | None = None, *, statistic: Literal["u", "v"] = "u", backend: BackendName = "auto"
) -> jax.Array:
    """`se.mmd_squared`, with its `statistic`. It is differentiable in both samples.

    >>> import stein_ext.jax as sj
    >>> round(float(sj.mmd_squared([0.0], [1.0], RBF(1.0), statistic="v")), 4)
    0.7869
    """
    points = Points(x)
    others, kernel, run = Points(y, "y", points), points.checked(kernel), Run.of(backend)
    _check_statistic(statistic, x=points, y=others)

    def on_host(x: Tensor, y: Tensor) -> Tensor:
        return discrepancies.mmd_squared(x, y, kernel, statistic=statistic, backend=run.backend, progress=False)

    return _bridge.scalar(on_host, points.rows, others.rows)


def witness(
    x: Tree,
    score: Tree | Callable[[Any], Any],
    kernel: Kernel | None = None,
    *,
    at: Any = None,
    backend: BackendName = "auto",
) -> Any:
    """`se.witness`, in the form of `at`, which defaults to `x`. It is differentiable in reverse mode.

    >>> import jax, stein_ext.jax as sj
    >>> sj.witness({"a": jax.numpy.zeros(1)}, lambda point: {"a": 1 - point["a"]}, RBF(1.0))["a"].tolist()
    [1.0]
    """
    points = Points(x)
    places, kernel, run = points if at is None else Points(at, "at", points), points.checked(kernel), Run.of(backend)

    def on_host(x: Tensor, scores: Tensor, at: Tensor | None = None) -> Tensor:
        return discrepancies.witness(x, scores, kernel, at=at, backend=run.backend, progress=False)

    arrays = points.rows, points.scores(score), *([] if at is None else [places.rows])
    return places.shaped(_bridge.array(on_host, _bridge.like(places.rows), *arrays))


def stein_matvec(
    x: Tree,
    score: Tree | Callable[[Any], Any],
    v: Any,
    kernel: Kernel | None = None,
    *,
    y: Any = None,
    score_y: Any = None,
    backend: BackendName = "auto",
) -> jax.Array:
    """`se.stein_matvec`, for `v` of `(m,)` or `(m, b)`. It is differentiable in reverse mode.

    >>> import stein_ext.jax as sj
    >>> sj.stein_matvec([0.0], [0.0], [3.0], RBF(1.0)).tolist()
    [3.0]
    """
    points = columns = Points(x)
    v, kernel, run = as_array(v, "v").astype(points.dtype), points.checked(kernel), Run.of(backend)
    arrays = [v, points.rows, points.scores(score)]
    if y is None and score_y is not None:
        raise ValueError("score_y was given without y")
    if y is not None:
        if score_y is None and not callable(score):
            raise ValueError("y needs score_y, since score is an array of the scores at x")
        columns = Points(y, "y", points)
        arrays += [columns.rows, columns.scores(score if score_y is None else score_y, "score_y")]
    if v.ndim not in (1, 2) or len(v) != len(columns.rows) or not v.size:
        raise ValueError(f"v must have shape (m,) or (m, b), with m = {len(columns.rows)}, not {v.shape}")

    def on_host(v: Tensor, x: Tensor, scores: Tensor, y: Tensor | None = None, score_y: Tensor | None = None) -> Tensor:
        return discrepancies.stein_matvec(
            x, scores, v, kernel, y=y, score_y=score_y, backend=run.backend, progress=False
        )

    return _bridge.array(on_host, jax.ShapeDtypeStruct((len(points.rows), *v.shape[1:]), points.dtype), *arrays)


def thin(
    x: Tree,
    score: Tree | Callable[[Any], Any],
    m: int,
    kernel: Kernel | None = None,
    *,
    passes: int = 0,
    backend: BackendName = "auto",
) -> jax.Array:
    """`se.thin`: the indices of `m` rows, after so many `passes` of swaps. Under `jit`, both must be static.

    >>> import stein_ext.jax as sj
    >>> sj.thin([-3.0, 0.1, 4.0], lambda x: -x, 1, IMQ(1.0)).tolist()
    [1]
    """
    points, m, passes, run = Points(x), as_count(m, "m"), as_count(passes, "passes", 0), Run.of(backend)
    kernel = None if kernel is None else points.checked(kernel)

    def on_host(x: Tensor, scores: Tensor) -> list[Tensor]:
        return [selection.thin(x, scores, m, kernel, passes=passes, backend=run.backend, progress=False)]

    arrays = jax.lax.stop_gradient((points.rows, points.scores(score)))
    return _bridge.called(on_host, [jax.ShapeDtypeStruct((m,), jnp.result_type(int))], *arrays)[0]
