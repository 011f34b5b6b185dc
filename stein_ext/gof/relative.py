"""Which of two models fits better."""

import math

import torch
from torch import Tensor

from stein_ext._util.inputs import as_level
from stein_ext._util.run import BackendName, Run
from stein_ext.dependence import Blocks
from stein_ext.discrepancies.exact import jackknife_error, mean_with_the_others
from stein_ext.draws import Draws
from stein_ext.gof._preamble import (
    account_of,
    kernel_to_test,
    testable,
)
from stein_ext.gof._resampling.signs import unskewed
from stein_ext.gof._verdict import carries_warnings, judged
from stein_ext.gof.identity import FEWEST_FOR_T
from stein_ext.gof.results import RelativeResult, upper_tail
from stein_ext.intake import checked
from stein_ext.intake.bounded import mappable_support
from stein_ext.kernels import Kernel
from stein_ext.types import Sample, Score

_SKEW_MARGIN = 1.5  # a sample whose mean is high has missed its low terms, and so shows less than their skew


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
    """Test whether the model q fits the rows of `x` better than p does (Kanagawa et al. 2023).

    The statistic is p's U-statistic less q's, under one kernel, and it is compared with its jackknife standard error,
    allowing for the skew of the rows' terms. A rejection favours q. Neither model need be right, and the normal limit
    fails only if both are.

    `score_p` and `score_q` each take any form that the `score` of `ksd_test` does.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> relative_ksd_test(x, lambda x: 1 - x, lambda x: 0.2 - x).reject
    True
    """
    if score_q is None:
        raise TypeError("relative_ksd_test needs score_q, the other model: after Draws, pass it by name")
    alpha, run = as_level(alpha), Run.of(backend, progress)
    bounded = next(
        (
            each
            for each in (getattr(x, "model", None) if score_p is None else score_p, score_q)
            if mappable_support(each) is not None
        ),
        False,
    )
    first, second = (
        checked(x, each, run, name, unconstrains=bounded) for name, each in (("score_p", score_p), ("score_q", score_q))
    )

    def test(draws: Draws, others: Draws) -> RelativeResult:
        blocks = Blocks.of(draws)
        chosen = kernel_to_test(kernel, draws._with(_scores=(draws.scores + others.scores) / 2), backend)
        rows, weights, both = blocks.draws.rows, blocks.draws.weights, (draws.scores, others.scores)
        p, q = (mean_with_the_others(rows, blocks.arrangement.taken(each), chosen, run, weights) for each in both)
        statistic, error, pvalue = _compared(p - q, blocks)
        return RelativeResult(
            method="Relative KSD test",
            statistic=statistic,
            pvalue=pvalue,
            alpha=alpha,
            n=len(draws.rows),
            kernel=chosen,
            standard_error=error,
            **account_of(blocks),
        )

    return judged(test, testable(first, x, FEWEST_FOR_T), second, are_rivals=True)


def _compared(terms: Tensor, blocks: Blocks) -> tuple[float, float, float]:
    """From each row's mean with the others: the statistic, its standard error and the p-value."""
    weights = torch.ones_like(terms) if blocks.draws.weights is None else blocks.draws.weights
    shares = weights * (weights.sum() - weights)
    statistic = ((terms * shares).sum() / shares.sum()).item()
    if blocks.are_rows_independent:
        parts, error = terms - statistic, jackknife_error(terms).item()
    else:
        parts = blocks.sums(terms - statistic)
        error = (
            2
            * (parts.norm() / weights.sum()).item()
            * math.sqrt(blocks.most_inflation * len(parts) / max(1, len(parts) - 3))
        )
    if not error > 0:
        return statistic, error, 1.0
    # Terms that are skewed to the left give a high mean a small error, which Hall's transformation allows for.
    t, skew = statistic / error, _SKEW_MARGIN * min(0.0, (parts / parts.norm()).pow(3).sum().item())
    return statistic, error, upper_tail(unskewed(t, skew))
