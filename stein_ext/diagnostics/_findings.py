"""The findings about parameters: each fault with its marginal size, in words, and the largest first."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stein_ext.diagnostics._case import FINDING_SHARE
from stein_ext.diagnostics._faults import Fault
from stein_ext.diagnostics._sizes import Measure, Sizes
from stein_ext.diagnostics.outcome import Finding, Outcome
from stein_ext.draws import Draws

_KINDS = "location", "scale"
_DIRECTIONS = {
    "location": ("too low", "too high"),
    "scale": ("too narrow", "too wide"),
    "skew": ("skewed too far to the left", "skewed too far to the right"),
    "tails": ("tails too light", "tails too heavy"),
}


class _Ranked(NamedTuple):
    weight: float  # roughly, in standard deviations
    finding: Finding


def _amount(kind: str, size: float) -> str:
    """Of a shift, or of a scale's logarithm."""
    if kind == "location":
        amount = f"{abs(size):.2g} sd" if abs(size) < 10 else f"{abs(size):,.0f} sd" if abs(size) < 1e6 else "10⁶ sd"
    elif abs(size) < math.log(2):
        amount = f"{abs(math.expm1(size)):.0%}"
    else:
        amount = f"{math.exp(min(abs(size), math.log(1e6))):,.{int(abs(size) < math.log(10))}f} times"
    return f"{amount} {_DIRECTIONS[kind][size > 0]}"


def _sized(name: str, kind: str, measure: Measure, k: int, pvalue: float) -> _Ranked:
    value, low, high = (each[k].item() for each in measure)
    is_bound = math.isinf(high - low)
    value = (low if low > 0 else high) if is_bound else value
    is_capped = abs(value) >= (1e6 if kind == "location" else math.log(1e6))
    words = f"{'at least' if is_bound or is_capped else 'about'} {_amount(kind, value)}"
    size = value if kind == "location" else math.exp(min(value, 700))
    return _Ranked(abs(value) * (1 + is_bound), Finding(name, kind, size, pvalue, words))


def _unsized(name: str, fault: Fault, marginal: float) -> _Ranked:
    """As the equations have it. `marginal` is its size if that is known, but is too small or of the other sign."""
    if fault.kind == "stuck":
        return _Ranked(math.inf, Finding(name, "stuck", 1.0, fault.pvalue, "never moves"))
    words, size, weight = _DIRECTIONS[fault.kind][fault.value > 0], fault.value, fault.weight
    if fault.kind in _KINDS:
        words, size = words + ", given the others" * fault.is_conditional, marginal
        if math.isnan(marginal):
            words = f"seems {words}; by how much is not known"
        else:
            words, weight = f"seems {words}; on the whole, about {_amount(fault.kind, marginal)}", abs(marginal)
    return _Ranked(
        weight, Finding(name, fault.kind, math.exp(size) if fault.kind == "scale" else size, fault.pvalue, words)
    )


def _chances(sizes: Sizes, run: Draws, worth: Tensor) -> Tensor:
    """(2, d): that a right sample would have any size as large, by Bonferroni's bound."""
    z = run.rows.double() - run.rows.double().mean(0)
    kurtosis = (z.div_(z.std(0)).square_().square_().mean(0)).nan_to_num_(3).clamp_(min=3)
    noise = torch.stack([worth.rsqrt(), ((kurtosis - 1) / worth / 2).sqrt()])  # squares mix up to twice as slowly
    least = torch.stack([sizes.shift.least, sizes.log_scale.least])
    return (2 * least.numel() * torch.special.ndtr(-least / noise)).clamp_(max=1)


def _bears_out(measure: Measure, k: int, fault: Fault) -> bool:
    value, *ends = (each[k].item() * math.copysign(1, fault.value) for each in measure)
    return (min(ends) if math.isnan(value) else value) > fault.weight / 3


def _of_parameter(name: str, k: int, fault: Fault | None, sizes: Sizes, chances: Tensor, is_shown: Tensor) -> _Ranked:
    found = []
    for index, (kind, measure) in enumerate(zip(_KINDS, sizes.both, strict=True)):
        if is_shown[index] or (fault is not None and fault.kind == kind and _bears_out(measure, k, fault)):
            found.append(_sized(name, kind, measure, k, chances[index].item() if fault is None else fault.pvalue))
    if fault is not None and fault.kind not in {each.finding.kind for each in found}:
        marginal = sizes.both[_KINDS.index(fault.kind)].value[k].item() if fault.kind in _KINDS else math.nan
        own = _unsized(name, fault, marginal)
        # A wrong mean or spread distorts the other equations, so these count only if they say more.
        found += [own] * all(own.weight > 2 * each.weight for each in found)
    found.sort(key=lambda each: -each.weight)
    (weight, first), words = found[0], ", and ".join(each.finding.description for each in found[:2])
    return _Ranked(weight, Finding(name, first.kind, first.size, first.pvalue, words))


def _of_all(fault: Fault, scales: Measure) -> list[_Ranked]:
    """It stands for many, and so counts double. Nothing, if the sizes show that most have no such error."""
    sign = math.copysign(1, fault.value)
    if scales.value.isnan().double().mean() >= 0.5:
        weight, finding = _unsized("all parameters", fault, math.nan)
    elif (size := (sign * scales.value).nanmedian()) > fault.weight / 3:
        weight, finding = _sized("all parameters", "scale", Measure(*(sign * size).expand(3, 1)), 0, fault.pvalue)
    else:
        return []
    return [_Ranked(2 * weight, finding)]


def _of_pair(fault: Fault, run: Draws, covariance: Tensor | None) -> _Ranked:
    (a, b), weight = fault.columns, fault.weight
    words = f"depends wrongly on {run._labels[b]}"
    if covariance is not None:
        has = torch.corrcoef(run.rows[:, [a, b]].T.double())[0, 1].item()
        wanted = (covariance[a, b] / (covariance[a, a] * covariance[b, b]).sqrt()).item()
        if (weight := abs(has - wanted)) > 0.02:
            has, wanted = round(has, 2) + 0, round(wanted, 2) + 0  # not -0.00
            words = f"correlation with {run._labels[b]} is {has:.2f}, where the model's is about {wanted:.2f}"
    return _Ranked(weight, Finding(run._labels[a], "correlation", fault.value, fault.pvalue, words))


def ranked(
    faults: list[Fault], sizes: Sizes, run: Draws, worth: Tensor, report: Outcome, is_beyond: Tensor
) -> list[Finding]:
    """A size is a finding by itself if chance cannot explain it, or if it `is_beyond` a tolerance. `worth` is (d,)."""
    chances, singles = _chances(sizes, run, worth), {each.columns[0]: each for each in faults if len(each.columns) == 1}
    is_shown, labels = (chances <= report.alpha * FINDING_SHARE) | is_beyond, run._labels
    chances.clamp_(min=report.pvalue)  # a normal tail cannot be trusted beyond the test's own
    found = [
        _of_parameter(labels[k], k, singles.get(k), sizes, chances[:, k], is_shown[:, k])
        for k in sorted({*singles, *is_shown.any(0).nonzero()[:, 0].tolist()})
    ]
    found += [one for each in faults if not each.columns for one in _of_all(each, sizes.log_scale)]
    found += [_of_pair(each, run, sizes.covariance) for each in faults if len(each.columns) == 2]
    return [each.finding for each in sorted(found, key=lambda each: -each.weight)]
