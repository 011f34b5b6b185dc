"""Which of two models fits better."""

from stein_ext._util.inputs import as_level
from stein_ext._util.run import BackendName, Run
from stein_ext.discrepancies.exact import jackknife_error, mean_with_the_others
from stein_ext.gof._preamble import (
    carries_warnings,
    draws_to_test,
    kernel_to_test,
    warn_of_rows,
)
from stein_ext.gof.identity import FEWEST_FOR_T
from stein_ext.gof.results import RelativeResult, upper_tail
from stein_ext.intake import checked
from stein_ext.kernels import Kernel
from stein_ext.types import Sample, Score


@carries_warnings
def relative_ksd_test(
    x: Sample,
    score_p: Score | None = None,
    score_q: Score | None = None,
    kernel: Kernel | None = None,
    *,
    alpha: float = 0.05,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> RelativeResult:
    """Test whether the model q fits the independent rows of `x` better than p does (Kanagawa et al. 2023).

    The statistic is p's U-statistic less q's, under one kernel, and it is compared with its jackknife standard error.
    A rejection favours q. Neither model need be right, and the normal limit fails only if both are.

    `score_p` and `score_q` each take any form that the `score` of `ksd_test` does.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> relative_ksd_test(x, lambda x: 1 - x, lambda x: 0.2 - x).reject
    True
    """
    if score_q is None:
        raise TypeError("relative_ksd_test needs score_q, the other model: after Draws, pass it by name")
    alpha, run = as_level(alpha), Run.of(backend, progress)
    draws = draws_to_test(x, score_p, run, least=FEWEST_FOR_T, name="score_p")
    others = checked(x, score_q, run, "score_q").scores
    warn_of_rows(draws)
    kernel = kernel_to_test(kernel, draws._with(_scores=(draws.scores + others) / 2), backend)
    first, second = (mean_with_the_others(draws.rows, s, kernel, backend, progress) for s in (draws.scores, others))
    statistic, error = (first - second).mean().item(), jackknife_error(first - second).item()
    return RelativeResult(
        method="Relative KSD test",
        statistic=statistic,
        pvalue=upper_tail(statistic / error) if error > 0 else 1.0,
        alpha=alpha,
        n=len(draws.rows),
        kernel=kernel,
        standard_error=error,
    )
