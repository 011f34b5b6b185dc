"""The KSD test for binary rows."""

import torch
from torch import Tensor

from stein_ext._util import random as _random
from stein_ext._util.inputs import check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import warn
from stein_ext.discrepancies.discrete import MOST_LOG_RATIO, BinaryPairs, log_ratios_at
from stein_ext.gof._preamble import carries_warnings, check_testable
from stein_ext.gof._resampling.bootstrap import Bootstrap, BootstrapName
from stein_ext.gof._resampling.draws import USUAL_DRAWS
from stein_ext.gof.results import ResampledResult
from stein_ext.intake import as_draws
from stein_ext.types import HasLogRatios, LogDensity, Sample

_FEWEST_FLIPS = 5  # expected at an entry, for their absence to be mere noise


@carries_warnings
def discrete_ksd_test(
    x: Sample,
    model: LogDensity | HasLogRatios | None = None,
    *,
    gamma: float | None = None,
    n_resamples: int = USUAL_DRAWS,
    bootstrap: BootstrapName = "auto",
    flip_probability: float | None = None,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> ResampledResult:
    """Test whether the binary rows of `x` come from `model`. It and `gamma` are as in `discrete_ksd_squared`.

    The other options are those of `ksd_test`. The result's `kernel` is the one that equals k on rows coded ±1.

    >>> x = Ising.lattice(4, 8.0).sample(300, burn_in=20, generator=torch.Generator().manual_seed(0))
    >>> discrete_ksd_test(x, Ising.lattice(4, 4.0)).reject
    True
    """
    Run.of(backend, progress)
    check_generator(generator)
    test, draws = Bootstrap(bootstrap, n_resamples, alpha, flip_probability), as_draws(x, needs_scores=False)
    check_testable(draws, x, 2)
    with torch.no_grad():
        rows, lengths, ratios = draws.rows.detach(), draws.lengths, log_ratios_at(draws, model)
    test.prepare(draws := draws._with(rows=rows, _scores=ratios.to(rows.dtype)), is_discrete=True)
    if ratios.max() > MOST_LOG_RATIO:
        warn(f"log ratios of up to {ratios.max().item():.0f} were cut to {MOST_LOG_RATIO:.0f}, or u would overflow.")
    test.check_fits(len(draws.rows), rows.device)
    pairs = BinaryPairs(draws.rows, ratios.clamp(max=MOST_LOG_RATIO), gamma, backend, progress)
    multipliers = test.multipliers(_random.draw_seed(generator), range(len(draws.rows)), lengths, rows.device)
    result = test.result(
        lambda lags: pairs.difference(lambda each: each.forms(multipliers, lags)),
        lambda lags: pairs.difference(lambda each: each.total(lags)),
        len(draws.rows),
        pairs.kernel,
        "Discrete KSD test",
    )
    _warn_if_cold(ratios, result.null_distribution.abs().mean().item())
    return result


def _warn_if_cold(log_ratios: Tensor, noise: float) -> None:
    """Each ratio has mean 1, but may owe much of it to states that so few rows would not hold.

    A row with the ratio a has a neighbour with the ratio 1 / a, which is a times as likely.
    """
    expected_neighbours = log_ratios.sort(0).values.clamp(max=1).exp().cumsum(0)
    share = (expected_neighbours < 1).double().mean(0)
    unseen = share.minimum(1 - log_ratios.exp().mean(0)).clamp(min=0) * (share > 1 / _FEWEST_FLIPS)
    if unseen.square().sum() > noise:
        warn(
            f"the model is too cold for {len(log_ratios):,} rows: entry {int(unseen.argmax())} so seldom flips that "
            "the states which balance its ratio do not turn up. A correct sample would be rejected too often. Take "
            "more rows."
        )
