"""How certain the U-statistic is, and which points make it large."""

from typing import NamedTuple

from torch import Tensor

from stein_ext._util.checks import narrowed
from stein_ext._util.run import BackendName, Run
from stein_ext.discrepancies.exact import jackknife_error, mean_with_the_others
from stein_ext.intake import refuse_weights, scored
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.types import Sample, Score


class KSDDiagnostics(NamedTuple):
    """What `ksd_diagnostics` returns."""

    statistic: Tensor  # the U-statistic
    standard_error: Tensor
    contributions: Tensor  # (n,): each point's mean u with the others. Their mean is the statistic


def ksd_diagnostics(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> KSDDiagnostics:
    """The U-statistic of independent rows, its jackknife standard error, and each point's contribution.

    Where the model fits, the error is up to √2 too large and the statistic is not normal: ask `ksd_test`.
    Chains are put end to end; their dependence makes the error too small.

    >>> ksd_diagnostics([-1.0, 0.0, 1.0, 5.0, 6.0], torch.neg, IMQ(1.0)).contributions.argmax()
    tensor(4)
    """
    draws = scored(x, score, run := Run.of(backend, progress), keeps_graph=False, unconstrains=True)
    refuse_weights(draws, "ksd_diagnostics")
    x, scores = draws.rows, draws.scores
    if (n := len(x)) < 3:
        raise ValueError(f"the standard error needs at least 3 points, but x has {n}")
    contributions = mean_with_the_others(x, scores, as_kernel(kernel).resolved(x, backend=backend), run)
    error = jackknife_error(contributions)
    return KSDDiagnostics(*(narrowed(values, x.dtype) for values in (contributions.mean(), error, contributions)))
