"""A report in words, and as plain text."""

import itertools
import math

from stein_ext._util.display import Table, aligned, number, wrapped
from stein_ext.diagnostics.outcome import Outcome, ParameterSummary

MOST_FINDINGS, _MOST_PARAMETERS, _MOST_CHAINS = 10, 10, 12
_BLIND_SPOT = (
    "No Stein test sees a distant mode that every chain missed, nor the weights of well-separated modes, nor a mistake "
    "in the model itself. Give check the log_prob, and it looks for modes."
)
_LESSER_BLIND_SPOT = "No test sees a mode that the search missed, nor a mistake in the model itself."


def headline(report: Outcome) -> str:
    if report.tolerance is not None:
        return {
            "pass": "every mean and spread is within the tolerance of {:g}",
            "fail": "the draws are off by more than the tolerance of {:g}",
            "inconclusive": "the draws are not shown to be within the tolerance of {:g}, which is not a pass",
        }[report.verdict].format(report.tolerance)
    if report.verdict == "inconclusive":
        return "these chains cannot be judged, which is not a pass"
    words = "no evidence against the sampler" if report.passed else "the draws do not come from the model"
    return f"{words} (p = {report.pvalue:.3g}, alpha = {report.alpha:g})"


def overview(report: Outcome) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}{'s' * (count != 1)}"

    draws, sizes = sum(chain.draws for chain in report.chains), (len(report.parameters), len(report.chains))
    return (
        f"{counted(draws, 'draw')} of {counted(sizes[0], 'parameter')} in {counted(sizes[1], 'chain')}. "
        f"Largest R-hat {number(report.rhat, '.3f')}, least ESS {number(report.ess, ',.0f')}."
    )


def notes(report: Outcome) -> list[str]:
    return [*(f"Note: {note}." for note in report.notes), *_limits(report)]


def _limits(report: Outcome) -> list[str]:
    if report.verdict == "fail" and not report.findings:
        return ["No one parameter stands out: the error is spread over many."]
    if (more := len(report.findings) - MOST_FINDINGS) > 0:
        return [f"There are {more:,} more findings in the JSON."]
    if not report.passed:
        return []
    blind_spot = _BLIND_SPOT if report.modes is None else _LESSER_BLIND_SPOT
    blind_spot = "The search found no second mode. " * (report.modes == ()) + blind_spot
    if report.tolerance is not None:
        differs = f"The draws do differ from the model (p = {report.pvalue:.3g}). " * (report.pvalue <= report.alpha)
        return [f"{differs}The tolerance says nothing of correlations, skew or tails.", blind_spot]
    typical, hardest = (f"{shift:.2g} sd" for shift in report.detectable_shift)
    if not math.isfinite(report.detectable_shift[1]):
        return ["With so few effective draws, even a large shift of a mean could have gone unseen.", blind_spot]
    exception = "" if typical == hardest else f" (up to {hardest} for the hardest parameter)"
    return [f"A shift of one mean by about {typical} would probably have been seen{exception}.", blind_spot]


def has_sizes(report: Outcome) -> bool:
    return any(map(_largest_error, report.parameters))


def _largest_error(each: ParameterSummary) -> float:
    """Of the finite ends of its intervals."""
    ends = (*each.shift_interval, *(math.log(end) for end in each.scale_interval if end))
    return max((abs(end) or 1e-300 for end in ends if math.isfinite(end)), default=0)


def worst_parameters(report: Outcome, count: int = _MOST_PARAMETERS) -> list[ParameterSummary]:
    """Those that a finding names come first."""
    ranks = {finding.name: rank for rank, finding in reversed(list(enumerate(report.findings)))}

    def order(each: ParameterSummary) -> tuple[float, float]:
        error = each.evidence if report.tolerance is None else _largest_error(each) or math.inf
        return ranks.get(each.name, math.inf), -error

    return sorted(report.parameters, key=order)[:count]


def _size(value: float, interval: tuple[float, float], floor: float, sign: str) -> str:
    def figure(value: float) -> str:
        return format(round(value, 2) + 0, f"{sign}.2f") if abs(value) < 10 else f"{value:{sign}.3g}"

    low, high = interval
    if math.isinf(high):
        return "-" if low == floor else f"over {figure(low)}"
    return f"under {figure(high)}" if low == floor else f"{figure(value)} ± {(high - low) / 2:.2f}"


def tables(report: Outcome) -> list[Table]:
    is_shown = [True, *[has_sizes(report)] * 2, True, True, True]
    parameters = [["Parameter", "Shift", "Scale", "Evidence", "R-hat", "ESS"]]
    for each in worst_parameters(report):
        sizes = _size(each.shift, each.shift_interval, -math.inf, "+"), _size(each.scale, each.scale_interval, 0, "")
        mixing = number(each.rhat, ".3f"), number(each.ess, ",.0f")
        parameters.append([each.name, *sizes, f"{each.evidence:.2f}", *mixing])
    parameters = [list(itertools.compress(row, is_shown)) for row in parameters]
    rows = [[f"mode {k}", f"{mode.share:.1%}", f"{mode.model_share:.1%}"] for k, mode in enumerate(report.modes or ())]
    modes = [[["Mode", "Draws", "Model"], *rows]] if rows else []
    has_divergences = report.chains[0].divergences is not None
    has_blame = len(report.chains) > 1 and not report.passed
    if not (has_blame or has_divergences):
        return [parameters, *modes]
    chains = [["Chain", "Draws", "Blame", "Divergences"]]
    shown = report.chains if len(report.chains) <= _MOST_CHAINS else sorted(report.chains, key=lambda each: -each.blame)
    for chain in shown[:_MOST_CHAINS]:
        chains.append([chain.name, f"{chain.draws:,}", f"{chain.blame:.0%}", str(chain.divergences)])
    return [
        parameters,
        [list(itertools.compress(row, [True, True, has_blame, has_divergences])) for row in chains],
        *modes,
    ]


def legend(report: Outcome) -> str:
    hidden = len(report.parameters) > _MOST_PARAMETERS
    shown = f" Shown are the {_MOST_PARAMETERS} worst of {len(report.parameters):,} parameters." if hidden else ""
    sizes = "Shift is the mean's error, in the model's sds, and scale the sd over the model's. " * has_sizes(report)
    verdict = "fails the check by itself" if report.tolerance is None else "shows an error, however small"
    return f"{sizes}Evidence above 1 {verdict}.{shown}"


def text(report: Outcome) -> str:
    sections = [
        [f"{report.verdict.upper()}: {headline(report)}", overview(report)],
        [wrapped(f"{finding} (p = {finding.pvalue:.2g})", "  - ") for finding in report.findings[:MOST_FINDINGS]],
        [wrapped(f"Warning: {warning}") for warning in report.warnings],
        *map(aligned, tables(report)),
        [wrapped(note) for note in [legend(report), *notes(report)]],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)
