"""The KSD test on disjoint pairs."""

from stein_ext._pairs import Pairs
from stein_ext._util.inputs import as_level
from stein_ext._util.run import BackendName, Run
from stein_ext.gof._preamble import (
    carries_warnings,
    draws_to_test,
    kernel_to_test,
    warn_if_native,
    warn_of_rows,
)
from stein_ext.gof._resampling.draws import warn_if_powerless
from stein_ext.gof.results import SteinTestResult, upper_tail
from stein_ext.kernels import Kernel
from stein_ext.types import Sample, Score


@carries_warnings
def linear_ksd_test(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    alpha: float = 0.05,
    backend: BackendName = "auto",
) -> SteinTestResult:
    """The linear-time test of Liu, Lee and Jordan (2016), which pairs row i with row n // 2 + i.

    The statistic is the mean of u over those m pairs. Under the model, √m · mean(u) / √mean(u²) is
    standard normal.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> linear_ksd_test(x, lambda x: 1 - x).reject
    True
    """
    alpha, draws = as_level(alpha), draws_to_test(x, score, Run.of(backend))
    warn_of_rows(draws)
    warn_if_native(backend, "linear_ksd_test")
    warn_if_powerless(upper_tail((len(draws.rows) // 2) ** 0.5), alpha, len(draws.rows))
    x, scores, kernel, m = draws.rows, draws.scores, kernel_to_test(kernel, draws, backend), len(draws.rows) // 2
    values = Pairs(x[:m], scores[:m], kernel, Run(backend)).paired((x[m : 2 * m], scores[m : 2 * m]))
    statistic, largest = values.mean().item(), values.abs().max()
    if largest == 0:
        raise ValueError("u is zero on every pair, so the test is undefined: widen the bandwidth")
    pvalue = upper_tail(float(values.div_(largest).sum() / values.norm()))
    return SteinTestResult(
        method="Linear-time KSD test", statistic=statistic, pvalue=pvalue, alpha=alpha, n=len(draws.rows), kernel=kernel
    )
