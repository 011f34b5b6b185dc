"""The one way into every test, so that none can skip a check."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import BackendName, as_level, as_points, check_generator, check_run_options
from stein_ext.gof._resampling.autocorrelation import warn_if_autocorrelated
from stein_ext.kernels import Kernel
from stein_ext.kernels.base import Reference
from stein_ext.kernels.default import choose_kernel, resolve_kernel
from stein_ext.models import is_model, scores_at


class Given(NamedTuple):
    """A test's checked input."""

    x: Tensor  # (n, d), with any chains end to end
    scores: Tensor
    alpha: float
    chain_length: int
    backend: BackendName

    @property
    def n(self) -> int:
        return len(self.x)

    @property
    def reference(self) -> Reference:
        return Reference(self.x, self.x.dtype, self.backend)

    def kernel(self, kernel: Any) -> Kernel:
        """The user's kernel or the default, resolved on the sample."""
        return resolve_kernel(choose_kernel(kernel, self.reference, self.scores), self.reference)

    def columns(self) -> Iterator[Tensor]:
        """Each coordinate, as (chains, chain_length)."""
        yield from self.x.unflatten(0, (-1, self.chain_length)).unbind(2)


def take_input(
    x: Any,
    score: Any,
    *,
    alpha: Any,
    backend: BackendName,
    generator: Any = None,
    progress: bool | None = None,
    least: int = 2,
    chains: bool = False,
) -> Given:
    """The rows must be independent, unless the test takes `chains`. Each of those needs `least` rows."""
    check_run_options(backend, progress)
    check_generator(generator)
    alpha = as_level(alpha)
    if not chains and getattr(x, "ndim", 0) == 3:
        raise ValueError(f"x must have shape (n, d), not {tuple(x.shape)}; chains need bootstrap='markov', or check")
    points, scores = as_chains(x if chains else as_points(x), score, backend)
    check_size(points.shape[1], least)
    if not chains:
        warn_if_autocorrelated(points[0])
    return Given(points.flatten(0, 1), scores, alpha, points.shape[1], backend)


def check_size(n: int, least: int = 2) -> None:
    if n < least:
        raise ValueError(f"the test needs at least {least} points, but x has {n}")


def finite_scores(x: Tensor, score: Any, backend: BackendName) -> Tensor:
    check_finite(x.detach()[None], "x")
    scores = scores_at(x, score, backend).detach()
    check_finite(scores[None], "score")
    return scores


def as_chains(x: Any, score: Any, backend: BackendName) -> tuple[Tensor, Tensor]:
    """`(chains, n, d)` points, and the scores of all their rows."""
    x = as_points(x, batched=True)
    if x.ndim > 3:
        raise ValueError(f"x must have shape (n, d) or (chains, n, d), not {tuple(x.shape)}")
    if not is_model(score):
        score = scores_at(x, score, backend).flatten(0, -2)
    return x.detach().reshape(-1, *x.shape[-2:]), finite_scores(x.flatten(0, -2), score, backend)
