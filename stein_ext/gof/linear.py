"""The KSD test on disjoint pairs."""

from stein_ext._pairs import Pairs
from stein_ext._util.inputs import as_level
from stein_ext._util.run import BackendName, Run
from stein_ext.dependence import Blocks
from stein_ext.draws import Draws
from stein_ext.gof._preamble import (
    account_of,
    draws_to_test,
    kernel_to_test,
    warn_if_native,
)
from stein_ext.gof._resampling.draws import powerless
from stein_ext.gof._resampling.signs import standardised_mean
from stein_ext.gof._verdict import carries_warnings, judged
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
    standard normal. If the rows are not independent, the variance comes from blocks of pairs.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> linear_ksd_test(x, lambda x: 1 - x).reject
    True
    """
    alpha, run = as_level(alpha), Run.of(backend)

    def test(draws: Draws) -> SteinTestResult:
        blocks, chosen = Blocks.of(draws), kernel_to_test(kernel, draws, backend)
        x, scores, weights, m = blocks.draws.rows, blocks.draws.scores, blocks.draws.weights, blocks.ends[-1] // 2
        values = Pairs(x[:m], scores[:m], chosen, run).paired((x[m : 2 * m], scores[m : 2 * m]))
        if (largest := values.abs().max()) == 0:
            raise ValueError("u is zero on every pair, so the test is undefined: widen the bandwidth")
        if weights is not None:  # the blocks' sums apply those of the first rows
            values *= weights[m : 2 * m] / (weights[:m] * weights[m : 2 * m]).mean()
        if blocks.are_rows_independent:
            pvalue = upper_tail(float((values / largest).sum() / (values / largest).norm()))
        else:
            pvalue = upper_tail(standardised_mean(values, blocks, slice(m)))
        return SteinTestResult(
            method="Linear-time KSD test",
            statistic=(values if weights is None else values * weights[:m]).mean().item(),
            pvalue=pvalue,
            alpha=alpha,
            n=len(draws.rows),
            kernel=chosen,
            **account_of(blocks, powerless(upper_tail(m**0.5), alpha, len(draws.rows))),
        )

    draws = draws_to_test(x, score, run)
    warn_if_native(backend, "linear_ksd_test")
    return judged(test, draws)
