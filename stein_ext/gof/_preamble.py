"""The one way into every test, so that none can skip a check."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from torch import Tensor

from stein_ext._util.inputs import EVENTS_ADVICE, as_level, as_points, check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import BackendWarning, recorded, warn
from stein_ext.gof._dependence import warn_if_dependent, warn_if_misarranged
from stein_ext.gof.results import SteinTestResult
from stein_ext.kernels import Kernel
from stein_ext.kernels.base import Reference
from stein_ext.kernels.default import choose_kernel, resolve_kernel
from stein_ext.models.samples import adapted, is_list_of_chains, take_chains

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", bound=SteinTestResult)
_MOST_LIKELY_CHAINS, _FEWEST_LIKELY_DRAWS = 16, 100


class Given(NamedTuple):
    """A test's checked input."""

    x: Tensor  # (n, d), with any chains end to end
    scores: Tensor
    alpha: float
    lengths: list[int]  # of the chains
    backend: BackendName

    @property
    def n(self) -> int:
        return len(self.x)

    @property
    def reference(self) -> Reference:
        return Reference(self.x, self.x.dtype, Run(self.backend))

    def kernel(self, kernel: Any) -> Kernel:
        """The user's kernel or the default, resolved on the sample."""
        return resolve_kernel(choose_kernel(kernel, self.reference, self.scores), self.reference)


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
    band: Callable[[int], int] | None = None,
    may_repeat: bool = False,
    name: str = "score",
) -> Given:
    """The rows must be independent, unless the test takes `chains`. Each of those needs `least` rows.

    `band` gives the lags that the test takes of n rows, if not all. Rows `may_repeat` if the model is discrete.
    """
    Run.of(backend, progress)
    check_generator(generator)
    alpha, (x, score) = as_level(alpha), (x, score) if is_list_of_chains(x) else adapted(x, score, name)
    if not chains and (getattr(x, "ndim", 0) == 3 or is_list_of_chains(x)):
        shape = tuple(x.shape) if hasattr(x, "shape") else f"a list of {len(x)} arrays"
        raise ValueError(
            f"x must have shape (n, d), not {shape}; chains need bootstrap='markov', or check{EVENTS_ADVICE}"
        )
    points, scores, lengths = take_chains(x if chains else as_points(x), score, backend, finite=True, name=name)
    check_size(min(lengths), least)
    warn_of_rows(points, scores, lengths if chains else None, band(len(points)) if band else None, may_repeat)
    return Given(points, scores, alpha, lengths, backend)


def in_the_form_of(given: Any, rows: Tensor, scores: Tensor, lengths: list[int]) -> tuple[Any, Any]:
    """For a test that finds its own scores: as lists of chains, if that is how the points came."""
    if is_list_of_chains(given) or getattr(given, "ndim", 0) == 3:
        return rows.split(lengths), scores.split(lengths)
    return rows, scores


def warn_of_rows(
    x: Tensor, scores: Tensor, lengths: list[int] | None, band: int | None = None, may_repeat: bool = False
) -> None:
    """`lengths` is None if the rows must be independent."""
    n, d = x.shape
    if n <= _MOST_LIKELY_CHAINS and d >= max(_FEWEST_LIKELY_DRAWS, 10 * n):
        warn(
            f"x is taken for only {n} points in {d:,} dimensions, where the test can find very little. If it is "
            f"{n} chains of one parameter, pass x[..., None], as (chains, draws, 1), to `check` or with "
            'bootstrap="markov".'
        )
    if lengths is None:
        warn_if_dependent(x, scores, band=band, may_repeat=may_repeat)
    else:
        warn_if_misarranged(x, scores, lengths, may_repeat=may_repeat)


def carries_warnings(test: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Puts a test's warnings into its result."""

    @functools.wraps(test)
    def run(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with recorded() as messages:
            result = test(*arguments, **options)
        return dataclasses.replace(result, warnings=tuple(messages)) if messages else result

    return run


def warn_if_native(backend: BackendName, test: str) -> None:
    if backend == "native":
        warn(
            f"{test} cannot use the native kernels for its statistic: it takes a few pairs for each point, in torch "
            'operations. Leave out backend="native".',
            BackendWarning,
        )


def check_size(n: int, least: int = 2) -> None:
    if n < least:
        raise ValueError(f"the test needs at least {least} points, but x has {n}")


def as_chains(x: Any, score: Any, backend: BackendName) -> tuple[Tensor, Tensor]:
    """`(chains, n, d)` points, and the scores of all their rows."""
    points, scores, lengths = take_chains(x, score, backend, finite=True)
    if len(set(lengths)) > 1:
        raise ValueError(f"the chains must have one length, but have {', '.join(map(str, lengths))} draws")
    return points.unflatten(0, (len(lengths), -1)), scores
