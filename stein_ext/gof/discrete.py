"""The KSD test for binary rows."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.inputs import check_generator
from stein_ext._util.run import BackendName, Run
from stein_ext._util.warn import warn
from stein_ext.discrepancies.discrete import MOST_LOG_RATIO, BinaryPairs, log_ratios_at
from stein_ext.gof._preamble import check_testable
from stein_ext.gof._resampling.bootstrap import Bootstrap, BootstrapName, ByBlocks
from stein_ext.gof._resampling.draws import USUAL_DRAWS
from stein_ext.gof._verdict import carries_warnings
from stein_ext.gof.results import ResampledResult
from stein_ext.intake import as_draws
from stein_ext.models.binary import as_bits
from stein_ext.types import HasLogRatios, LogDensity, Sample

_FEWEST_TELLING_FLIPS, _MOST_SHARE = 20, 0.25  # likewise, for one that makes so much of the statistic's noise
_MOST_VALUES = 2**22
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
    An entry that these rows would flip too seldom is left out, and the result's `notes` say so.

    >>> x = Ising.lattice(4, 8.0).sample(300, burn_in=20, generator=torch.Generator().manual_seed(0))
    >>> discrete_ksd_test(x, Ising.lattice(4, 4.0)).reject
    True
    """
    Run.of(backend, progress)
    check_generator(generator)
    options, draws = Bootstrap(bootstrap, n_resamples, alpha, flip_probability), as_draws(x, needs_scores=False)
    check_testable(draws, x, 2)
    with torch.no_grad():
        ratios = log_ratios_at(draws, model)
    if ratios.max() > MOST_LOG_RATIO:
        warn(f"log ratios of up to {ratios.max().item():.0f} were cut to {MOST_LOG_RATIO:.0f}, or u would overflow.")
    draws = draws._with(rows=draws.rows.detach(), _scores=ratios.clamp(max=MOST_LOG_RATIO))
    resampling = options.on(draws, generator, has_copies=_has_copies(draws.rows, draws.scores))
    rows, ratios, n = resampling.draws.rows, resampling.draws.scores, len(draws.rows)
    # Each ratio has mean 1, but owes much of that to the flipped state. Without it, a right sample is rejected.
    flips = ratios.clamp(max=0).exp().mean(0) * (resampling.blocks.worth if isinstance(resampling, ByBlocks) else n)
    variances = (-ratios).exp().mean(0) * (flips >= _FEWEST_FLIPS)  # a ratio's mean square is its inverse's mean
    is_kept = flips >= torch.where(variances > _MOST_SHARE * variances.sum(), _FEWEST_TELLING_FLIPS, _FEWEST_FLIPS)
    kept = is_kept if is_kept.any() else ~is_kept
    pairs = BinaryPairs(
        rows[:, kept], ratios[:, kept], 1 / rows.shape[1] if gamma is None else gamma, backend, progress
    )
    result = resampling.result(pairs, pairs.kernel, "Discrete KSD test")
    if not is_kept.any():
        return result._doubted(f"the model is too cold for {n:,} rows: every entry flips too seldom. Take more.")
    if is_kept.all():
        return result
    entries = ", ".join(draws._labels[k] for k in (~is_kept).nonzero()[:10, 0].tolist())
    note = f"{int((~is_kept).sum()):,} of the entries flip too seldom, and are left out: {entries}"
    return replace(result, notes=(*result.notes, note))


def _has_copies(x: Tensor, log_ratios: Tensor) -> bool:
    """Beyond chance: a row should equal another as often as it is one flip from another, over the sum of its ratios."""
    every = slice(None, None, -(-x.numel() // _MOST_VALUES))
    bits, ratios = as_bits(x[every]).cpu().numpy().astype(np.int64), log_ratios[every].exp().cpu().numpy()
    digits = np.random.default_rng(0).integers(2**62, size=bits.shape[1])
    keys, first, counts = np.unique(bits @ digits, return_index=True, return_counts=True)
    if (equal := (counts * (counts - 1)).sum()) == 0:
        return False
    neighbours = keys[:, None] + (1 - 2 * bits[first]) * digits
    places = np.searchsorted(keys, neighbours).clip(max=len(keys) - 1)
    near = (counts[places] * (keys[places] == neighbours)).sum(1)
    chance = (counts * near / ratios[first].sum(1).clip(min=1)).sum()
    is_cold = (counts * (counts - 1))[ratios[first].sum(1) < 1].sum()  # where copies are no surprise
    return bool(equal - is_cold > 1.25 * chance + 0.05 * len(bits) + 10)
