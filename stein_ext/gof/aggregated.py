"""The KSD test at many bandwidths, with one verdict."""

from typing import Any, Literal

import torch
from torch import Tensor

from stein_ext._pairs import Pairs
from stein_ext._util.inputs import as_real_tensor
from stein_ext._util.run import BackendName, Run
from stein_ext.draws import Draws
from stein_ext.gof._preamble import (
    draws_to_test,
    kernel_to_test,
)
from stein_ext.gof._resampling.bootstrap import Bootstrap
from stein_ext.gof._resampling.draws import USUAL_DRAWS
from stein_ext.gof._verdict import carries_warnings, judged
from stein_ext.gof.results import AggregatedResult
from stein_ext.kernels import Kernel, as_kernel
from stein_ext.kernels.base import widened
from stein_ext.types import Sample, Score

# Any narrower, and in few dimensions the closest pairs decide, which makes the bootstrap conservative.
_BANDWIDTH_FACTORS = [16 ** (power / 9 - 1) for power in range(10)]


@carries_warnings
def aggregated_ksd_test(
    x: Sample,
    score: Score | None = None,
    kernel: Kernel | None = None,
    *,
    bandwidths: Any = None,
    n_resamples: int = USUAL_DRAWS,
    bootstrap: Literal["auto", "rademacher", "markov"] = "auto",
    flip_probability: float | None = None,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> AggregatedResult:
    """KSDAgg (Schrab et al. 2022): `ksd_test` at many bandwidths, with one verdict of level `alpha`.

    `bandwidths` default to the kernel's own times ten factors from 1/16 to 1. All share their signs. The
    statistic is -log of the least single p-value, and each draw is treated likewise, which is the joint
    correction. The result's `kernel` has the most significant bandwidth, and `singles` has every one.

    >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    >>> aggregated_ksd_test(x, lambda x: 1 - x).reject
    True
    """
    options, run = Bootstrap.of_signs(bootstrap, n_resamples, alpha, flip_probability), Run.of(backend, progress)
    if bandwidths is not None:
        kernel, bandwidths = (
            as_kernel(kernel),
            as_real_tensor(bandwidths, "bandwidths"),
        )  # in x's units, so never whitened
        if bandwidths.ndim != 1 or len(bandwidths) == 0:
            raise ValueError(f"bandwidths must be a non-empty list of numbers, but has shape {tuple(bandwidths.shape)}")

    def test(draws: Draws) -> AggregatedResult:
        resampling, chosen = options.on(draws, generator), kernel_to_test(kernel, draws, backend)
        if bandwidths is None:
            kernels = [widened(chosen, factor, draws.rows) for factor in _BANDWIDTH_FACTORS]
        else:
            kernels = [chosen.with_bandwidth(bandwidth) for bandwidth in bandwidths.tolist()]
        singles, points, scores = [], resampling.draws.rows, resampling.draws.scores
        with run.bar("aggregated test", len(kernels)) as bar:
            for single in kernels:
                singles.append(resampling.result(Pairs(points, scores, single, run.quiet()), single))
                bar.advance(1)
        rows = [
            torch.cat([each.null_distribution.new_tensor([each.statistic]), each.null_distribution]) for each in singles
        ]
        evidence = _evidence(torch.stack(rows))
        joint, best = evidence.amax(0), kernels[int(evidence[:, 0].argmax())]
        return AggregatedResult.of(
            joint[0], joint[1:], method="Aggregated KSD test", kernel=best, singles=tuple(singles), **resampling.fields
        )

    return judged(test, draws_to_test(x, score, run, generator), generator=generator)


def _evidence(values: Tensor) -> Tensor:
    """-log of each value's p-value within its row. The top draws of all the rows would tie, so size breaks ties."""
    count = values.shape[1]
    at_least = count - torch.searchsorted(values.sort().values, values)
    sizes = (values / values.abs().mean(1, keepdim=True)).nan_to_num_()
    return -((at_least - 0.01 * sizes / (1 + sizes.abs())) / count).log()
