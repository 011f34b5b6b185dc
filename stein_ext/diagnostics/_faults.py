"""From the check's evidence to parameters and chains by name, with sizes in words."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import stdtr
from torch import Tensor

from stein_ext._util.spacing import lower_median
from stein_ext.diagnostics._equations import KINDS, Standard, block_sums
from stein_ext.diagnostics._evidence import Evidence, View
from stein_ext.diagnostics._quadratic import cross_factors
from stein_ext.diagnostics.outcome import Finding
from stein_ext.draws import Draws

_POWER_MARGIN = 0.84  # standard errors, for a power of 0.8
_CANDIDATE_PAIRS, _MOST_PAIRS = 500, 20
_GROSS_SCALE = 0.35  # the logarithm of a ratio of spreads
_MOST_COLUMNS_PAIRED = 3000
_ROWS_PER_COLUMN = 20  # to regress the scores on the points
_SHORTEST_STAY, _STAY_MARGIN = 15, 5


def _sized(evidence: Evidence, view: View, kind: int, k: int) -> tuple[float, str]:
    """Newton's step on the equation, which is exact for a normal model."""
    n, name = len(evidence.standard.z), KINDS[kind]
    mean = view.blocks[:, kind, k].sum().item() / n
    if name == "location":
        information = view.equations.information[k].item()
        size = -mean / information if information > 0 else math.copysign(math.inf, -mean)
        amount = (
            f"about {abs(size):.2g} sd "
            if abs(size) < 10
            else f"about {abs(size):,.0f} sd "
            if abs(size) < 1e6
            else "far "
        )
        return size, f"{amount}too {'high' if size > 0 else 'low'}"
    if name == "scale":
        size = math.sqrt(max(0.0, 1 - mean / view.equations.slopes[k].item()))
        return size, _spread_in_words(size)
    size = mean * math.sqrt(n) / (view.blocks[:, kind, k] - mean * evidence.block_size).norm().clamp(min=1e-300).item()
    if name == "skew":
        return size, f"skewed too far to the {'right' if size > 0 else 'left'}"
    return size, f"tails too {'heavy' if size > 0 else 'light'}"


def _spread_in_words(ratio: float) -> str:
    if ratio == 0:
        return "its scores point away from its centre"
    if 0.5 < ratio < 2:
        return f"about {abs(ratio - 1):.0%} too {'wide' if ratio > 1 else 'narrow'}"
    return f"about {max(ratio, 1 / ratio):,.{int(0.1 < ratio < 10)}f} times too {'wide' if ratio > 1 else 'narrow'}"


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


def parameter_findings(evidence: Evidence, run: Draws, level: float) -> list[Finding]:
    """At most one for each parameter."""
    each = strengths(evidence)
    best, which = each.amax((0, 1)), torch.stack([view.t.abs().amax(0) for view in evidence.views]).argmax(0)
    pvalues, ranked = evidence.joint.pvalues(best), []
    for k in (pvalues <= level).nonzero()[:, 0].tolist():
        index = int(which[k])
        view = evidence.views[index]
        if not evidence.standard.z[:, k].any():
            ranked.append((math.inf, Finding(run._labels[k], "stuck", 1.0, pvalues[k].item(), "never moves")))
            continue
        # Gross errors all reach the standardised sums' ceiling, so the error's size picks the kind and the order.
        own = evidence.joint.pvalues(each[index, :, k].contiguous())
        excess = _t_of(view.blocks[:, :, k]).abs() * (own <= own.min())
        kind = int(excess.argmax())
        if kind > 1 and own[1] <= level and abs(math.log(_sized(evidence, view, 1, k)[0] + 1e-300)) > _GROSS_SCALE:
            kind = 1  # which distorts the other equations of shape
        size, words = _sized(evidence, view, kind, k)
        ranked.append((excess.max().item(), Finding(run._labels[k], KINDS[kind], size, pvalues[k].item(), words)))
    return [finding for _, finding in sorted(ranked, key=lambda pair: (pair[1].pvalue, -pair[0]))]


def _t_of(blocks: Tensor) -> Tensor:
    return (blocks.sum(0) / (blocks - blocks.mean(0)).norm(dim=0)).nan_to_num_(0, 1e100, -1e100)


def overall_finding(evidence: Evidence, level: float) -> list[Finding]:
    equations, pvalue = evidence.views[0].equations, evidence.joint.part_pvalues["overall scale"]
    if pvalue > level or len(equations.slopes) == 1:
        return []
    ratios = (1 - equations.by_chain[:, 1].sum(0) / len(evidence.standard.z) / equations.slopes).clamp(min=0).sqrt()
    size = ratios.median().item()
    if abs(size - 1) < abs(ratios.mean().item() - 1) / 2:  # a few parameters make it
        return []
    return [Finding("all parameters", "scale", size, pvalue, _spread_in_words(size).replace("its", "the"))]


def _implied_covariance(standard: Standard) -> Tensor | None:
    """That of the normal model whose scores are nearest to these."""
    (n, d), z = standard.z.shape, standard.z - standard.z.mean(0)
    if n < _ROWS_PER_COLUMN * d:
        return None
    slopes, failed = torch.linalg.solve_ex(z.T @ z, -z.T @ standard.scores)
    root, indefinite = torch.linalg.cholesky_ex((slopes + slopes.T) / 2)
    return None if failed or indefinite else torch.cholesky_inverse(root)


def pair_findings(evidence: Evidence, run: Draws, level: float) -> list[Finding]:
    """The pairs whose own equations pass Hoeffding's bound over all pairs, where the cross moments reject."""
    (n, d), pvalue = run.rows.shape, evidence.joint.part_pvalues.get("dependence", 1.0)
    if pvalue > level or d > _MOST_COLUMNS_PAIRED:
        return []
    s, f = cross_factors(evidence.standard)
    moments = (s.T @ f / n).fill_diagonal_(0)
    places = moments.abs().flatten().topk(min(d * (d - 1), _CANDIDATE_PAIRS)).indices
    findings: dict[frozenset[int], Finding] = {}
    implied, inflation = None, evidence.views[0].inflation[:2].max().item()
    for a, b in (divmod(place, d) for place in places.tolist()):
        sums = block_sums(s[:, a] * f[:, b], evidence.block_size)
        bound = 2 * d * (d - 1) * math.exp(-((sums.sum() / sums.norm()).nan_to_num().item() ** 2) / 2 / inflation)
        if bound > level or frozenset((a, b)) in findings:
            continue
        implied = implied if findings else _implied_covariance(evidence.standard)
        words = f"depends wrongly on {run._labels[b]}"
        if implied is not None:
            has = torch.corrcoef(evidence.standard.z[:, [a, b]].T)[0, 1].item()
            wanted = (implied[a, b] / (implied[a, a] * implied[b, b]).sqrt()).item()
            ratio = (evidence.standard.z[:, a].var() / implied[a, a]).sqrt().item()
            if abs(has - wanted) > 0.02:
                has, wanted = round(has, 2) + 0, round(wanted, 2) + 0  # not -0.00
                words = f"correlation with {run._labels[b]} is {has:.2f}, where the model's is about {wanted:.2f}"
            words += f"; {_spread_in_words(ratio)}" if abs(math.log(ratio)) > 0.2 else ""
        findings[frozenset((a, b))] = Finding(
            run._labels[a], "correlation", moments[a, b].item(), max(pvalue, bound), words
        )
        if len(findings) == _MOST_PAIRS:
            break
    return list(findings.values())


def faults(evidence: Evidence, run: Draws, level: float) -> list[Finding]:
    """The findings about parameters, worst first."""
    singles = parameter_findings(evidence, run, level) + overall_finding(evidence, level)
    if pairs := pair_findings(evidence, run, level):
        # Where correlations are wrong, a parameter can be too wide given the others and too narrow by itself.
        singles = [
            replace(each, description=f"{each.description}, given the others") if each.kind == "scale" else each
            for each in singles
        ]
    return sorted(singles + pairs, key=lambda finding: finding.pvalue)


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
