"""Which of two models fits better."""

from stein_ext._util.run import BackendName
from stein_ext.discrepancies.exact import jackknife_error, mean_with_the_others
from stein_ext.gof._preamble import carries_warnings, take_input
from stein_ext.gof.identity import FEWEST_FOR_T
from stein_ext.gof.results import RelativeResult, upper_tail
from stein_ext.kernels import Kernel
from stein_ext.models import take_chains
from stein_ext.types import Points, Score


@carries_warnings
def relative_ksd_test(
    x: Points,
    score_p: Score,
    score_q: Score,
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
    given = take_input(x, score_p, alpha=alpha, backend=backend, progress=progress, least=FEWEST_FOR_T, name="score_p")
    others = take_chains(x, score_q, backend, finite=True, name="score_q").scores
    kernel = given._replace(scores=(given.scores + others) / 2).kernel(kernel)
    first, second = (mean_with_the_others(given.x, s, kernel, backend, progress) for s in (given.scores, others))
    statistic, error = (first - second).mean().item(), jackknife_error(first - second).item()
    return RelativeResult(
        method="Relative KSD test",
        statistic=statistic,
        pvalue=upper_tail(statistic / error) if error > 0 else 1.0,
        alpha=given.alpha,
        n=given.n,
        kernel=kernel,
        standard_error=error,
    )
