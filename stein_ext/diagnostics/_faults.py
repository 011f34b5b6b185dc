"""From the check's evidence to the parameters and chains that are at fault."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import stdtr
from torch import Tensor

from stein_ext._util.spacing import lower_median
from stein_ext.diagnostics._equations import KINDS, block_sums
from stein_ext.diagnostics._evidence import Evidence, View
from stein_ext.diagnostics._quadratic import cross_factors
from stein_ext.diagnostics.outcome import Finding
from stein_ext.draws import Draws

_POWER_MARGIN = 0.84  # standard errors, for a power of 0.8
_CANDIDATE_PAIRS, _MOST_PAIRS = 500, 20
_GROSS_SCALE = 0.35  # the logarithm of a ratio of spreads
_MOST_COLUMNS_PAIRED = 3000
_SHORTEST_STAY, _STAY_MARGIN = 15, 5


class Fault(NamedTuple):
    """As the equations show it."""

    columns: tuple[int, ...]  # one; a pair; or none, for all of them
    kind: str
    value: float  # positive for too high, too wide, a long right tail or heavy tails
    pvalue: float
    weight: float  # the equation's mean over its spread, which is roughly in standard deviations
    is_conditional: bool = False  # on the other parameters


def _scale_ratios(evidence: Evidence, view: View) -> Tensor:
    """Newton's step on the equations of scale."""
    means = view.blocks[:, 1].sum(0) / len(evidence.standard.z)
    return (1 - means / view.equations.slopes).clamp(min=1e-300).sqrt()


def strengths(evidence: Evidence) -> Tensor:
    """(views, kinds, d): each equation's evidence, on the joint scale."""
    scales = evidence.joint.scales
    return torch.stack(
        [torch.stack([scales[view.part(kind)](t * t) for kind, t in enumerate(view.t)]) for view in evidence.views]
    )


def relative_sizes(evidence: Evidence, alpha: float) -> Tensor:
    """(d,): each parameter's largest equation, over the size at which that alone rejects."""
    needed = evidence.joint.needed
    return torch.stack(
        [
            t.abs() / max(needed(view.part(kind), alpha), 1e-9) ** 0.5
            for view in evidence.views
            for kind, t in enumerate(view.t)
        ]
    ).amax(0)


def _of_parameters(evidence: Evidence, level: float) -> list[Fault]:
    """At most one for each."""
    each, n = strengths(evidence), len(evidence.standard.z)
    best, which = each.amax((0, 1)), torch.stack([view.t.abs().amax(0) for view in evidence.views]).argmax(0)
    pvalues, found = evidence.joint.pvalues(best), []
    are_gross = [_scale_ratios(evidence, view).log().abs() > _GROSS_SCALE for view in evidence.views]
    for k in (pvalues <= level).nonzero()[:, 0].tolist():
        index, pvalue = int(which[k]), pvalues[k].item()
        if not evidence.standard.z[:, k].any():
            found.append(Fault((k,), "stuck", 1.0, pvalue, math.inf))
            continue
        # Gross errors all reach the standardised sums' ceiling, so the error's size picks the kind.
        own, t = evidence.joint.pvalues(each[index, :, k].contiguous()), _t_of(evidence.views[index].blocks[:, :, k])
        kind = int((t.abs() * (own <= own.min())).argmax())
        if kind > 1 and own[1] <= level and are_gross[index][k]:
            kind = 1  # which distorts the other equations of shape
        value = t[kind].item() * (-1 if kind < 2 else 1)
        weight = abs(value) * math.sqrt((1 + 2 * evidence.memory[k].item()) / n)
        found.append(Fault((k,), KINDS[kind], value, pvalue, weight, not index and len(pvalues) > 1))
    return found


def _t_of(blocks: Tensor) -> Tensor:
    return (blocks.sum(0) / (blocks - blocks.mean(0)).norm(dim=0)).nan_to_num_(0, 1e100, -1e100)


def _of_all(evidence: Evidence, level: float) -> list[Fault]:
    ratios, pvalue = _scale_ratios(evidence, evidence.views[0]), evidence.joint.part_pvalues["overall scale"]
    size = min(ratios.median().item(), -ratios.neg().median().item(), key=lambda ratio: abs(ratio - 1))
    if pvalue > level or len(ratios) == 1 or abs(size - 1) < abs(ratios.mean().item() - 1) / 2:  # if a few make it
        return []
    return [Fault((), "scale", size - 1, pvalue, min(1.0, abs(math.log(size))), True)]


def _of_pairs(evidence: Evidence, run: Draws, level: float) -> list[Fault]:
    """The pairs whose own equations pass Hoeffding's bound over all pairs, where the cross moments reject."""
    (n, d), pvalue = run.rows.shape, evidence.joint.part_pvalues.get("dependence", 1.0)
    if pvalue > level or d > _MOST_COLUMNS_PAIRED:
        return []
    s, f = cross_factors(evidence.standard)
    moments = (s.T @ f / n).fill_diagonal_(0)
    places = moments.abs().flatten().topk(min(d * (d - 1), _CANDIDATE_PAIRS)).indices
    found: dict[frozenset[int], Fault] = {}
    inflation = evidence.views[0].inflation[:2].max().item()
    for a, b in (divmod(place, d) for place in places.tolist()):
        sums, moment = block_sums(s[:, a] * f[:, b], evidence.block_size), moments[a, b].item()
        bound = 2 * d * (d - 1) * math.exp(-((sums.sum() / sums.norm()).nan_to_num().item() ** 2) / 2 / inflation)
        if bound <= level:
            found.setdefault(frozenset((a, b)), Fault((a, b), "correlation", moment, max(pvalue, bound), abs(moment)))
        if len(found) == _MOST_PAIRS:
            break
    return list(found.values())


def faults(evidence: Evidence, run: Draws, level: float) -> list[Fault]:
    return _of_parameters(evidence, level) + _of_all(evidence, level) + _of_pairs(evidence, run, level)


def blame(evidence: Evidence) -> Tensor:
    """Each chain's share of the equations' sums, the larger of which count for more."""
    shares = torch.cat(
        [(view.equations.by_chain / view.equations.by_chain.sum(0)).flatten(1) for view in evidence.views], 1
    )
    weights = torch.cat([view.t.flatten() for view in evidence.views]).pow(4)
    totals = (shares.nan_to_num_(0, 0, 0) @ weights).clamp(min=0)
    return totals / totals.sum() if totals.any() else torch.full_like(totals, 1 / len(totals))


class Stay(NamedTuple):
    """A chain's longest run of equal draws."""

    chain: int
    row: int  # in the whole run
    draws: int
    is_most_of_it: bool


def long_stays(run: Draws) -> list[Stay]:
    """Those far beyond the longest that the run's rate of repeats would give by chance. The longest first."""
    stays, repeats, moves, start = [], 0, 0, 0
    for index, chain in enumerate(run.rows.split(run.lengths)):
        ends = np.append((chain[1:] != chain[:-1]).any(1).nonzero()[:, 0].numpy(), len(chain) - 1)
        lengths = np.diff(ends, prepend=-1)
        longest = int(lengths.max())
        stays.append(Stay(index, start + int(ends[lengths.argmax()]), longest, 2 * longest >= len(chain)))
        repeats, moves, start = repeats + len(chain) - len(ends) - (longest - 1), moves + len(ends), start + len(chain)
    by_chance = 1 + math.log(moves) / math.log((repeats + 1 + moves) / (repeats + 1))
    long = [stay for stay in stays if stay.draws >= max(_SHORTEST_STAY, _STAY_MARGIN * by_chance)]
    return sorted(long, key=lambda stay: -stay.draws)


def chain_findings(evidence: Evidence, run: Draws, frozen: list[Stay], level: float) -> list[Finding]:
    """The frozen chains; or else one whose equations differ from those of all the others, which agree."""
    findings = []
    for index, _, draws, _ in frozen:
        share = draws / run.lengths[index]
        words = "frozen: it never moves" if share == 1 else f"frozen for {share:.0%} of its draws"
        findings.append(Finding(f"chain {index}", "stuck", share, evidence.joint.pvalue, words))
    if findings:
        return findings
    (n, d), view, lengths = run.rows.shape, evidence.views[0], torch.tensor(run.lengths, dtype=torch.float64)[:, None]
    if len(lengths) < 3:
        return []
    means = view.equations.by_chain[:, :2].flatten(1) / lengths
    blocks = view.blocks[: n // evidence.block_size, :2].flatten(1)
    variance = blocks.diff(dim=0).square().mean(0) / (2 * evidence.block_size) * view.inflation[:2].flatten()
    t = ((means - lower_median(means, 0)) / (variance * (1 / lengths + 2 / (n - lengths))).sqrt()).nan_to_num_(0, 0, 0)
    (first, second), (index, _) = (each.tolist() for each in t.abs().amax(1).topk(2))
    # Student's tail, for a variance that rests on few blocks.
    bound = 2 * t.numel() * float(stdtr(len(blocks) / 2, -first))
    if bound > level / 10 or first < 1.5 * second:
        return []
    name, share = run._labels[int(t[index].abs().argmax()) % d], blame(evidence)[index].item()
    return [Finding(f"chain {index}", "chain", share, bound, f"differs from the other chains, most in {name}")]


def detectable_shift(evidence: Evidence, alpha: float) -> tuple[float, float]:
    """For the median parameter and the worst, of a shift along its regression line, which is the hardest to see."""
    view, n = evidence.views[-1], len(evidence.standard.z)
    needed, count = evidence.joint.needed(view.part(0), alpha), len(view.blocks)
    if needed >= count:
        return math.inf, math.inf
    errors = view.blocks[:, 0].norm(dim=0) * view.inflation[0].sqrt() / n / view.equations.information.abs()
    shifts = (errors * (math.sqrt(max(needed, 0) / (1 - needed / count)) + _POWER_MARGIN)).nan_to_num(
        math.inf, math.inf
    )
    return shifts.median().item(), shifts.max().item()
