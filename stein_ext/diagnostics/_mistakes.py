"""Signs that the input is not what it should be, and that the chains cannot be judged."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from stein_ext.dependence.memory import MOST_CENTRED_CHAINS
from stein_ext.diagnostics._equations import Standard, soft
from stein_ext.diagnostics._evidence import Evidence
from stein_ext.diagnostics._faults import Stay
from stein_ext.draws import Draws

_LEAST_ESS, _LEAST_ESS_PER_CHAIN = 25, 7
_MOST_RHAT, _SUSPECT_RHAT = 1.2, 1.05
_FIRST_DRAWS, _MANY_CHAINS = 3, 64
_LAYOUT = "The parameters come last, so one parameter's (chains, draws) must be passed as x[..., None]."


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _pull(values: Tensor, scores: Tensor) -> Tensor:
    """mean[s (x - x̄)] for each column, which is near -1 for a right sample."""
    return (scores * (values - values.mean(0))).mean(0)


def wrong_sign(standard: Standard) -> list[str]:
    f = soft(standard.z)
    pulls = _pull(f, standard.scores)
    correlations = (pulls / f.std(0) / standard.scores.std(0)).nan_to_num_(0, 0, 0)
    if pulls.median() < 0.3 or correlations.median() * math.sqrt(f.numel()) < 3:
        return []
    return [
        "the scores seem to have the wrong sign: they point away from the sample. Pass the gradient of the log "
        "density, which is minus that of the energy or the potential."
    ]


def swapped_axes(run: Draws, standard: Standard) -> tuple[list[str], bool]:
    """And whether that voids the verdict."""
    chains, n, d = len(run.lengths), max(run.lengths), run.rows.shape[1]
    if chains > n and min(run.lengths) == n:
        f = soft(standard.z).view(chains, n, d)
        f -= f.mean((0, 1))
        across = ((f[1:] * f[:-1]).sum() / f.square().sum()).item()
        message = (
            f"x has {chains:,} chains of only {n} draws, so its axes may be swapped: it must be (chains, draws, "
            "parameters), whereas emcee gives (draws, walkers, parameters)."
        )
        if across > max(0.05, 4 / math.sqrt(chains * n)):
            return [message], True
    if d > 10 * n and n < 50:
        return [f"x has only {n} draws of {d:,} parameters, so its axes may be swapped. {_LAYOUT}"], True
    if chains == 1 and d >= 4 * n and _are_alike(standard):
        return [
            f"the {d:,} columns of x look like the draws of {n} chains, so its axes may be swapped. {_LAYOUT}"
        ], True
    return [], False


def _are_alike(standard: Standard) -> bool:
    """Whether neighbouring columns are correlated, though their scores are not opposed as a model's would then be."""
    return all(
        (values[:, 1:] * values[:, :-1]).sum() > 0.1 * values.square().sum() for values in (standard.z, standard.scores)
    )


def constrained_values(run: Draws, standard: Standard, suspects: Sequence[int]) -> list[str]:
    """Among the parameters that failed: those that crowd a bound, or whose scores suit their logarithm or logit."""
    names = []
    for k in suspects:
        x, s = run.rows[:, k].double(), run.scores[:, k].double()
        in_unit_interval = bool(x.max() <= 1)
        if x.min() < 0 or x.std() == 0:
            continue
        gap = min(x.min().item(), 1 - x.max().item() if in_unit_interval else math.inf)
        free = [x.log(), x.logit()] if in_unit_interval else [x.log()]
        fits = any(abs(_pull(each, s).item() + 1) < min(0.25, abs(_pull(x, s).item() + 1) / 3) for each in free)
        if fits or gap < 0.1 * standard.spread[k].item():
            names.append(run._labels[k])
    if not names:
        return []
    return [
        f"the values of {listed(names)} look constrained, being all positive. Pass unconstrained draws, such as their "
        "logarithms, with the scores on that same scale and the Jacobian included."
    ]


def warm_up(run: Draws, standard: Standard) -> list[str]:
    """Chains whose first draws are far wilder, in position or in score, than any in the later halves."""
    if max(run.lengths) < 10 * _FIRST_DRAWS:
        return []
    late = torch.cat([torch.arange(length) >= length // 2 for length in run.lengths])
    bars = []
    for values in standard.z, standard.scores:
        spread = values[late].std(0)
        sizes = ((values - values[late].mean(0)) / spread).nan_to_num_(0, 0, 0).square_().sum(1)
        bars.append(sizes / sizes[late].max())
    excess = torch.stack(bars).nan_to_num_(0).amax(0)
    found = {}
    for index, chain in enumerate(excess.split(run.lengths)):
        # A heavy tail can hold a right chain for a few draws, but seldom so far out, or in several chains at once.
        if chain[:_FIRST_DRAWS].min() > 1 and chain[:_FIRST_DRAWS].max() > 3:
            found[index] = (int((chain > 1).cumprod(0).sum()), chain[0].item())
    if len(found) < min(2, len(run.lengths)) and not any(first > 100 for _, first in found.values()):
        return []
    if len(run.lengths) == 1 and found[0][1] < 10:
        return []
    return [
        f"warm-up seems to be left in: {listed([f'chain {index}' for index in found])} began far from the later draws. "
        f"Drop at least the first {max(count for count, _ in found.values()):,} draws of each chain."
    ]


def sticking(run: Draws, standard: Standard, stay: Stay) -> list[str]:
    position = standard.z[stay.row]
    k = int(position.abs().argmax())
    where = (
        f", where {run._labels[k]} is unusually {'high' if position[k] > 0 else 'low'}"
        if position[k].abs() > 1.5
        else ""
    )
    return [
        f"chain {stay.chain} stood still for {stay.draws:,} draws{where}, far longer than its sampler's rejections "
        "explain. The chains are too short to get through such places: reparametrise, or take smaller steps."
    ]


def unjudgeable(run: Draws, evidence: Evidence, rhat: np.ndarray, ess: np.ndarray) -> tuple[list[str], list[str]]:
    """Why the chains are too short for a p-value, and why they are too unlike each other for a pass."""
    n, memory, chains = len(run.rows), evidence.memory.numpy(), len(run.lengths)
    rhat, ess = np.nan_to_num(rhat, nan=1, posinf=np.inf), np.nan_to_num(ess, nan=n)
    # Within the chains. The memory errs on the long side, so the usual estimate may partly overrule it.
    worth = n / np.maximum(1, 2 * memory)
    worth = np.clip(np.minimum(ess, n), worth, 3 * worth)
    slowest = int(worth.argmin())
    # About its own mean, a chain that has hardly moved seems to be worth a few draws.
    if worth[slowest] < max(_LEAST_ESS, _LEAST_ESS_PER_CHAIN * chains * (chains <= MOST_CENTRED_CHAINS)):
        return [
            f"the chains are too short: for {run._labels[slowest]}, their {n:,} draws are worth about "
            f"{worth[slowest]:.0f} independent ones. Run them for longer."
        ], []
    if chains >= _MANY_CHAINS:  # which are a sample in themselves, however little each one moves
        return [], []
    # Where chains mix slowly, R-hat² - 1 is about χ² / (their worth).
    spread = chdtri(2 * chains - 1, 0.01 / len(rhat)) * 2 * chains / (2 * chains - 1)
    expected = 3 * spread / np.minimum(worth, n / np.maximum(1, 2 * np.median(memory)))
    unlike = (rhat > _SUSPECT_RHAT) & (rhat**2 - 1 > expected) | (rhat > _MOST_RHAT) | (ess < _LEAST_ESS)
    unlike &= rhat**2 - 1 > 1.5 * spread / n  # which independent rows give by chance
    if not unlike.any():
        return [], []
    worst = int(np.where(unlike, rhat, 0).argmax())
    who = "the chains" if len(run.lengths) > 1 else "the two halves of the chain"
    return [], [
        f"{who} disagree: {run._labels[worst]} has R-hat {rhat[worst]:.3g} and ESS {ess[worst]:.0f}. "
        "Run for longer, and look for separate modes."
    ]
