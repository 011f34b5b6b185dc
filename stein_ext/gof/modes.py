"""The flux test of the modes' weights. docs/theory.md derives it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._util import random as _random
from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import as_level, as_real_tensor, check_generator
from stein_ext._util.memory import check_fits
from stein_ext._util.ranges import cut
from stein_ext._util.run import Run
from stein_ext._util.warn import recorded
from stein_ext.dependence import Blocks, in_order
from stein_ext.dependence.blocks import LEAST_WORTH
from stein_ext.draws import Draws
from stein_ext.gof._modes import MOST_MODES, Density, Mode, find_modes, mode_at, spread_of
from stein_ext.gof._preamble import check_testable
from stein_ext.gof._resampling.autocorrelation import time_of_mean
from stein_ext.gof._resampling.draws import USUAL_DRAWS, draws_for
from stein_ext.gof._verdict import carries_warnings, with_support
from stein_ext.gof.results import ModeWeightResult
from stein_ext.intake import as_draws, other_points
from stein_ext.intake.bounded import on_the_whole_space
from stein_ext.models.log_densities import LogDensityScore
from stein_ext.models.scores import is_distribution
from stein_ext.types import LogDensity, Sample

FEWEST_POINTS, _SEARCH_SHARE, _MOST_SEARCH_ROWS = 20, 0.15, 2000
_MOST_GROUPS, _ROWS_AT_ONCE = 128, 2**14


class OneModeError(ValueError):
    """There are no weights to test."""


@carries_warnings
def mode_weight_test(
    x: Sample,
    log_prob: LogDensity | None = None,
    *,
    modes: Any = None,
    n_resamples: int = USUAL_DRAWS,
    alpha: float = 0.05,
    generator: torch.Generator | None = None,
) -> ModeWeightResult:
    """Test whether each mode of the model has its due share of `x`, which no other Stein test can see.

    `log_prob` maps `(n, d)` points to their unnormalised log density, or is a `Distribution`. `modes`
    is a `(modes, d)` array. By default they are
    searched for, those that the sample misses too, in and around 15% of the rows, which the test then leaves out.

    Each row is moved to the matching place in every mode. The model says how likely it was to be in each, and the
    statistic compares the modes' counts with the sums of those probabilities.

    >>> x = torch.randn(200, 1, generator=torch.Generator().manual_seed(0))
    >>> result = mode_weight_test(x, lambda x: torch.logaddexp(-(x**2) / 2, -((x - 8) ** 2) / 2))
    >>> result.reject, result.model_shares.round(decimals=2)
    (True, tensor([0.5000, 0.5000]))
    """
    check_generator(generator)
    resamples, alpha = draws_for(n_resamples, alpha), as_level(alpha)
    draws = as_draws(x, log_prob if is_distribution(log_prob) else None, needs_scores=False)
    draws._check_finite(draws.rows, "x")
    check_testable(draws, x, FEWEST_POINTS)
    if (log_prob := known_log_prob(draws) if log_prob is None else log_prob) is None:
        raise TypeError("mode_weight_test needs log_prob, or Draws that hold it")
    # The points stand in for the scores, which this test does not need.
    draws = draws._with(rows=draws.rows.detach(), _scores=draws.rows.detach(), log_prob=log_prob)
    if is_distribution(log_prob) and draws._space is None:
        with recorded(silently=True):  # of its bounds
            draws._with(model=log_prob)._scorer("auto", "log_prob").check_model(draws.rows)
        draws = on_the_whole_space(draws, Run(), "log_prob", False, log_prob)
    draws, notes = in_order(draws._with(_scores=draws.rows))
    given, points, lengths, log_prob = draws.rows, draws.rows.double(), list(draws.lengths), draws.log_prob
    blocks = Blocks.of(draws)
    are_chains = draws._has_chain_axis or not blocks.are_rows_independent
    density = Density(draws._function(log_prob, "log_prob"))
    with torch.no_grad(), torch.autocast(points.device.type, enabled=False):
        heights = torch.cat([density.raw(part) for part in points.split(_ROWS_AT_ONCE)])
        check_finite(heights[None], "log_prob")
        is_tested = torch.ones_like(heights, dtype=torch.bool)
        if modes is None:
            is_tested[_search_rows(points, lengths, are_chains, generator)] = False
            found = find_modes(density, points[~is_tested], generator, _components(draws))
        else:
            centres = other_points(draws._with(rows=points), x, modes, "modes").detach()
            found = _given_modes(density, centres, spread_of(points))
        if len(found) < 2:
            cause = (
                "modes has only one"
                if modes is not None
                else f"the search found {'only one mode' if found else 'no mode'}"
            )
            raise OneModeError(f"{cause}, so there are no weights to test. If the model has more, pass them as `modes`")
        check_fits(32 * len(points) * len(found), points.device, f"{len(found)} modes of {len(points):,} points")
        parts = [
            _orbits(density, found, *each)
            for each in zip(points.split(_ROWS_AT_ONCE), heights.split(_ROWS_AT_ONCE), strict=True)
        ]
    labels, logits = (torch.cat(each).cpu() for each in zip(*parts, strict=True))
    is_tested = is_tested.cpu()
    tested_lengths = [int(chain.sum()) for chain in is_tested.split(lengths) if chain.any()] if are_chains else None
    verdict = _verdict(
        labels[is_tested].numpy(), logits[is_tested].softmax(1).numpy(), tested_lengths, resamples, generator
    )
    counts = torch.bincount(labels, minlength=len(found)).double()
    shares = _model_shares(logits, counts)
    order = shares.argsort(descending=True, stable=True) if modes is None else torch.arange(len(found))
    centres = torch.stack([found[k].centre for k in order]).to(given)
    result = ModeWeightResult(
        method="Mode weight test",
        alpha=alpha,
        n=len(points),
        modes=centres if draws._space is None else draws._space.constrain(centres),
        sample_shares=(counts / len(points))[order].to(given),
        model_shares=shares[order].to(given),
        notes=notes,
        **verdict,
    )
    if not result.reject and (worth := int(is_tested.sum()) / (result.autocorrelation_time or 1)) < LEAST_WORTH:
        result = result._doubted(
            f"the rows change mode so seldom that they are worth about {worth:.0f} independent draws. Run the chains "
            "for longer; or, if the rows are independent but in some order, shuffle them."
        )
    return with_support(result, draws)


def _components(draws: Draws) -> Tensor | None:
    """The means of a mixture's components, at which a narrow mode cannot hide from the search."""
    own = draws if draws._space is None else draws._space.own
    model = getattr(own.log_prob, "__self__", own.log_prob)
    while not hasattr(model, "component_distribution") and type(model).__name__ == "Independent":
        model = model.base_dist
    try:
        means = as_real_tensor(model.component_distribution.mean, "mean").detach().to(draws.rows.device, torch.float64)
        means = means.movedim(-1 - len(model.event_shape), 0)
        means = means.reshape(len(means), -1).expand(-1, own.rows.shape[1])
        means = means[means.isfinite().all(1)][: 4 * MOST_MODES]
        return means if draws._space is None else draws._space.image(means)[0]
    except (AttributeError, NotImplementedError, RuntimeError, ValueError):  # it is no mixture, or has no means
        return None


def known_log_prob(draws: Draws) -> Any:
    if draws.log_prob is None and isinstance(draws.model, LogDensityScore):
        return draws.model.fn
    return draws.model if draws.log_prob is None and hasattr(draws.model, "log_prob") else draws.log_prob


def _search_rows(x: Tensor, lengths: list[int], are_chains: bool, generator: torch.Generator | None) -> Tensor:
    """Rows on which the others do not depend: a random few, or the start of each chain."""
    share = min(_SEARCH_SHARE, _MOST_SEARCH_ROWS / len(x))
    if not are_chains:
        return _random.permutation(len(x), x, generator)[: math.ceil(share * len(x))]
    chains = torch.arange(len(x), device=x.device).split(lengths)
    return torch.cat(
        [chain[: min(math.ceil(share * len(chain)), len(chain) - 1)] for chain in chains] + [chains[0][:2]]
    )


def _given_modes(density: Density, centres: Tensor, scale: Tensor) -> list[Mode]:
    check_finite(centres[None], "modes")
    check_finite(density(centres)[None], "log_prob at modes")
    if len(centres) > MOST_MODES or len(centres.unique(dim=0)) < len(centres):
        raise ValueError(f"modes must be distinct, and at most {MOST_MODES}")
    return [mode_at(density, centre, scale)[0] for centre in centres]


def _nearest(modes: list[Mode], x: Tensor) -> Tensor:
    return torch.stack([mode.height - mode.standardised(x).square().sum(1) / 2 for mode in modes], 1).argmax(1)


def _orbits(density: Density, modes: list[Mode], x: Tensor, heights: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mode, and the log mass of its matching place in every mode: none, if that is nearer to another."""
    labels, standard = _nearest(modes, x), torch.empty_like(x)
    for k, mode in enumerate(modes):
        standard[labels == k] = mode.standardised(x[labels == k])
    logits = []
    for k, mode in enumerate(modes):
        places = mode.centre + standard @ mode.root.T
        there = density(places).where(_nearest(modes, places) == k, -torch.inf)
        logits.append(heights.where(labels == k, there) + mode.log_volume)
    return labels, torch.stack(logits, 1)


def _verdict(
    labels: np.ndarray, chances: np.ndarray, lengths: list[int] | None, draws: int, generator: torch.Generator | None
) -> dict[str, Any]:
    """Under the model, each row's label is a draw from its `chances`. The null distribution draws them afresh."""
    (n, count), expected = chances.shape, chances.sum(0)
    # The ridge keeps a mode with a fraction of a row from deciding.
    precision = np.linalg.inv(np.diag(expected + 0.25) - chances.T @ chances)

    def size(counts: np.ndarray) -> np.ndarray:
        return np.einsum("...a,ab,...b->...", counts - expected, precision, counts - expected)

    # Rows with like chances are drawn together, which can only widen the null distribution.
    groups = np.array_split(np.lexsort((chances.max(1), chances.argmax(1))), min(n, _MOST_GROUPS))
    sizes, means = [len(group) for group in groups], np.stack([chances[group].mean(0) for group in groups])
    source = np.random.default_rng(_random.draw_seed(generator))
    null = np.concatenate(
        [size(source.multinomial(sizes, means, (len(part), len(sizes))).sum(1)) for part in cut(draws, 1000)]
    )
    statistic, time, least = float(size(np.bincount(labels, minlength=count))), None, 0.0
    if lengths:
        from scipy.special import fdtrc  # slow to import

        # About each chain's own mean, so that a chain that stays in one mode is evidence and not memory.
        chains = np.split(np.eye(count)[labels] - chances, np.cumsum(lengths)[:-1])
        fluxes = np.concatenate([chain - chain.mean(0) for chain in chains])
        time = max(time_of_mean(flux, lengths) for flux in fluxes.T)
        statistic /= time
        least = fdtrc(count - 1, max(2, n / (6 * time)), statistic / (count - 1))  # since the time is an estimate
    pvalue = max(float(least), (1 + int((null >= statistic * (1 - 1e-9)).sum())) / (1 + draws))
    return {
        "statistic": statistic,
        "pvalue": pvalue,
        "null_distribution": torch.from_numpy(null),
        "autocorrelation_time": time,
    }


def _model_shares(logits: Tensor, counts: Tensor) -> Tensor:
    """Bridge sampling between the modes, which holds whatever the sample's own shares are."""
    logits, log_counts = logits[:: -(-len(logits) // _ROWS_AT_ONCE)], counts.log()
    log_masses = logits.log_softmax(1).logsumexp(0).log_softmax(0).clamp(min=-700)
    for _ in range(200):
        mixture = (logits + log_counts - log_masses).logsumexp(1, keepdim=True)
        before, log_masses = log_masses, (logits - mixture).logsumexp(0).log_softmax(0).clamp(min=-700)
        if (before - log_masses).abs().max() < 1e-6:
            break
    return log_masses.exp()
