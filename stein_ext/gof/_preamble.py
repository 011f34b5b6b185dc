"""What every test does before its own work, so that none can skip a check."""

from collections.abc import Sequence
from typing import Any

from stein_ext._util.checks import check_weights
from stein_ext._util.fixed import fixed_columns, left_out
from stein_ext._util.inputs import check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import BackendWarning, warn
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.draws.parsing import MOST_LIKELY_CHAINS
from stein_ext.intake import checked
from stein_ext.kernels import Kernel
from stein_ext.kernels.base import Reference
from stein_ext.kernels.default import ScalingWarning, choose_kernel, resolve_kernel
from stein_ext.models.scores import is_distribution

_FEWEST_LIKELY_DRAWS = 100


def draws_to_test(
    x: Any, score: Any, run: Run, generator: Any = None, *, least: int = 2, name: str = "score", **known: Any
) -> Draws:
    """Checked, unconstrained, and with any fixed column exactly constant."""
    check_generator(generator)
    return testable(checked(x, score, run, name, unconstrains=True, **known), x, least)


def testable(draws: Draws, given: Any, least: int) -> Draws:
    check_testable(draws, given, least)
    if fixed := fixed_columns(draws.rows, draws.scores):
        draws.rows = draws.rows.clone()
        draws.rows[:, fixed] = draws.rows[0, fixed]
    return draws


def check_testable(draws: Draws, given: Any, least: int) -> None:
    check_importance_weights(draws)
    check_size(len(draws.rows), least)
    n, d = draws.rows.shape
    is_said = isinstance(given, Draws) or draws._space or (is_distribution(draws.model) and draws.model.event_shape)
    if n <= MOST_LIKELY_CHAINS and d >= max(_FEWEST_LIKELY_DRAWS, 10 * n) and not is_said:
        raise ValueError(
            f"x has only {n} rows of {d:,} columns, so it seems to be {n} chains of one parameter. Pass x[..., None], "
            "as (chains, draws, 1); or Draws(x, score), if the rows are the points"
        )


def check_importance_weights(draws: Draws) -> None:
    """Equal ones are dropped."""
    if (weights := draws.weights) is None:
        return
    check_weights(weights[None], draws.rows[None])
    if weights.count_nonzero() < 2:
        raise ValueError("weights must be positive in at least 2 rows")
    draws.weights = None if (weights == weights[0]).all() else weights


def kernel_to_test(kernel: Any, draws: Draws, backend: BackendName) -> Kernel:
    """The user's kernel or the default, resolved on the sample."""
    draws = draws if draws.weights is None else draws._at(draws.weights > 0)
    reference = Reference(draws.rows, draws.rows.dtype, Run(backend))
    return resolve_kernel(choose_kernel(kernel, reference, draws.scores, is_for_a_test=True), reference)


def moving_columns(draws: Draws) -> list[int] | None:
    """For a test without a kernel. None if all of them move."""
    if not (fixed := fixed_columns(draws.rows, draws.scores)):
        return None
    warn(left_out(list(map(str, fixed))), ScalingWarning)
    return sorted(set(range(draws.rows.shape[1])) - set(fixed))


def account_of(blocks: Blocks, more_doubts: Sequence[str] = ()) -> dict[str, Any]:
    """For a result: what was done about the rows, and why they cannot be judged."""
    doubts = blocks.doubts or tuple(more_doubts)
    return {"notes": blocks.notes, "warnings": doubts, "inconclusive": bool(doubts)}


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
