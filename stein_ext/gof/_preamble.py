"""What every test does before its own work, so that none can skip a check."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from stein_ext._util.fixed import fixed_columns, left_out
from stein_ext._util.inputs import check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import BackendWarning, recorded, warn
from stein_ext.draws import Draws
from stein_ext.draws.parsing import MOST_LIKELY_CHAINS
from stein_ext.gof._dependence import warn_if_dependent, warn_if_misarranged
from stein_ext.gof.results import SteinTestResult
from stein_ext.intake import checked, refuse_weights
from stein_ext.kernels import Kernel
from stein_ext.kernels.base import Reference
from stein_ext.kernels.default import ScalingWarning, choose_kernel, resolve_kernel
from stein_ext.models.scores import is_distribution

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", bound=SteinTestResult)
_FEWEST_LIKELY_DRAWS = 100


def draws_to_test(x: Any, score: Any, run: Run, generator: Any = None, *, least: int = 2, name: str = "score") -> Draws:
    """Checked, with any fixed column exactly constant."""
    check_generator(generator)
    draws = checked(x, score, run, name)
    check_testable(draws, x, least)
    if fixed := fixed_columns(draws.rows, draws.scores):
        draws.rows = draws.rows.clone()
        draws.rows[:, fixed] = draws.rows[0, fixed]
    return draws


def check_testable(draws: Draws, given: Any, least: int) -> None:
    refuse_weights(draws, "this test")
    check_size(len(draws.rows), least)
    n, d = draws.rows.shape
    is_said = isinstance(given, Draws) or (is_distribution(draws.model) and draws.model.event_shape)
    if n <= MOST_LIKELY_CHAINS and d >= max(_FEWEST_LIKELY_DRAWS, 10 * n) and not is_said:
        raise ValueError(
            f"x has only {n} rows of {d:,} columns, so it seems to be {n} chains of one parameter. Pass x[..., None], "
            "as (chains, draws, 1); or Draws(x, score), if the rows are the points"
        )


def kernel_to_test(kernel: Any, draws: Draws, backend: BackendName) -> Kernel:
    """The user's kernel or the default, resolved on the sample."""
    reference = Reference(draws.rows, draws.rows.dtype, Run(backend))
    return resolve_kernel(choose_kernel(kernel, reference, draws.scores, is_for_a_test=True), reference)


def moving_columns(draws: Draws) -> list[int] | None:
    """For a test without a kernel. None if all of them move."""
    if not (fixed := fixed_columns(draws.rows, draws.scores)):
        return None
    warn(left_out(list(map(str, fixed))), ScalingWarning)
    return sorted(set(range(draws.rows.shape[1])) - set(fixed))


def warn_of_rows(draws: Draws, *, as_chains: bool = False, band: int | None = None, may_repeat: bool = False) -> None:
    """`band` gives the lags that the test takes, if not all. Rows `may_repeat` if the model is discrete."""
    if as_chains:
        warn_if_misarranged(draws.rows, draws.scores, list(draws.lengths), may_repeat=may_repeat)
    else:
        warn_if_dependent(draws.rows, draws.scores, band=band, may_repeat=may_repeat)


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
            "operations. Leave the backend at auto.",
            BackendWarning,
        )


def check_size(n: int, least: int = 2) -> None:
    if n < least:
        raise ValueError(f"the test needs at least {least} points, but x has {n}")
