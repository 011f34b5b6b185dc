"""A report as a picture."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("plots need matplotlib: install it, or stein-ext's `plot` extra") from error

from stein_ext._util.display import printable
from stein_ext.diagnostics import _text
from stein_ext.diagnostics._html import COLOURS
from stein_ext.diagnostics.outcome import Outcome, ParameterSummary

_MOST_ROWS, _LONGEST_NAME = 15, 28
_LEAST_REACH, _LINEAR_REACH = 0.3, 3.0  # of an axis of errors


def _label_rows(ax: Axes, names: list[str]) -> None:
    short = [name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…" for name in map(printable, names)]
    ax.set_yticks(range(len(names)), short, parse_math=False)
    ax.set_ylim(len(names) - 0.4, -0.6)


def _colours(marked: list[bool], plain: str = "0.65") -> list[str]:
    return [COLOURS["fail"] if each else plain for each in marked]


def _errors(ax: Axes, rows: np.ndarray, colours: list[str], tolerance: float | None) -> float:
    """From rows of a value and its interval's ends. An arrow is a bound. Returns how far the axis reaches."""
    reach = 1.2 * max(_LEAST_REACH, tolerance or 0, np.abs(rows[np.isfinite(rows)]).max(initial=0))
    for place, ((value, low, high), colour) in enumerate(zip(rows, colours, strict=True)):
        if math.isfinite(high - low):
            ax.plot([low, high], [place] * 2, color=colour, linewidth=2)
            ax.plot(value, place, "o", color=colour, markersize=5)
        elif math.isfinite(low) or math.isfinite(high):
            ax.plot(np.clip([low, high], -reach, reach), [place] * 2, ":", color=colour, linewidth=1.5)
            ax.plot(*((low, place, ">") if math.isfinite(low) else (high, place, "<")), color=colour, markersize=6)
        else:
            ax.text(0, place, "not known", color="0.5", size=8, ha="center", va="center", backgroundcolor="white")
    if tolerance is not None:
        ax.axvspan(-tolerance, tolerance, color=COLOURS["pass"], alpha=0.12, linewidth=0)
    ax.axvline(0, color="0.2", linewidth=0.8, zorder=0)
    ax.set_xlim(-reach, reach)
    return reach


def _sizes(axes: Any, shown: list[ParameterSummary], colours: list[str], tolerance: float | None) -> None:
    shifts, scales = axes
    reach = _errors(shifts, np.array([[each.shift, *each.shift_interval] for each in shown]), colours, tolerance)
    if reach > _LINEAR_REACH:
        shifts.set_xscale("symlog", linthresh=1)
        ticks = [sign * size for size in (float(f"{0.7 * reach:.1g}"), 1) for sign in (-1, 1)]
        shifts.set_xticks([0, *ticks], [f"{tick:g}" for tick in (0, *ticks)])
    with np.errstate(divide="ignore"):
        reach = _errors(scales, np.log([[each.scale, *each.scale_interval] for each in shown]), colours, tolerance)
    top = float(f"{math.exp(min(0.8 * reach, 100)):.{1 if reach > 1.5 else 2}g}")
    scales.set_xticks([-math.log(top), 0, math.log(top)], [f"{1 / top:.2g}", "1", f"{top:g}"])
    shifts.set_xlabel("← too low   shift, in sds   too high →")
    scales.set_xlabel("← too narrow   scale   too wide →")


def _parameters(figure: Any, report: Outcome, shown: list[ParameterSummary], named: set[str]) -> None:
    widths, marked = [2.3, 2.3] * _text.has_sizes(report) + [1.3, 1, 1], [each.name in named for each in shown]
    *sizes, evidence, rhat, ess = axes = figure.subplots(1, len(widths), width_ratios=widths, sharey=True)
    _label_rows(axes[0], [each.name for each in shown])
    if sizes:
        _sizes(sizes, shown, _colours(marked, "0.35"), report.tolerance)
    evidence.barh(range(len(shown)), [each.evidence for each in shown], color=_colours(marked), height=0.7)
    evidence.axvline(1, color="0.2", linestyle="--", linewidth=1)
    evidence.set(xlabel="evidence (dashed: 1)", xlim=(0, 1.05 * max(1.2, *(each.evidence for each in shown))))
    for ax, values, usual in (rhat, [each.rhat for each in shown], 1.01), (ess, [each.ess for each in shown], 400):
        ax.plot(np.where(np.isfinite(values), values, np.nan), range(len(shown)), "o", color="0.3", markersize=5)
        ax.axvline(usual, color="0.6", linestyle=":", linewidth=1)
        ax.locator_params(axis="x", nbins=2)
        ax.margins(x=0.15)
    for ax in axes:
        ax.grid(axis="y", color="0.92")
        ax.set_axisbelow(True)
    rhat.set_xlabel("R-hat (1.01)")
    ess.set(xlabel="ESS (400)", xlim=(0, None))


def draw(report: Outcome) -> Figure:
    shown, named = _text.worst_parameters(report, _MOST_ROWS), {finding.name for finding in report.findings}
    chains, panels = list(report.chains), dict[str, Callable[..., float]]()
    if len(chains) > _MOST_ROWS:
        chains = sorted(chains, key=lambda each: (-(each.divergences or 0), -each.blame))[:_MOST_ROWS]
    if len(chains) > 1 and not report.passed:
        panels["share of the blame, %"] = lambda chain: 100 * chain.blame
    if any(each.divergences for each in chains):
        panels["divergences"] = lambda chain: chain.divergences
    heights = [0.9 + 0.3 * max(len(shown), 3), *[0.7 + 0.22 * len(chains)] * bool(panels)]
    figure = Figure(figsize=(11.5, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(f"{report.verdict.upper()}: {_text.headline(report)}", color=COLOURS[report.verdict], weight="bold")
    above, *below = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    _parameters(above, report, shown, named)
    axes = below[0].subplots(1, len(panels), sharey=True, squeeze=False)[0] if panels else ()
    for ax, (label, value_of) in zip(axes, panels.items(), strict=True):
        _label_rows(ax, [each.name for each in chains])
        colours = (
            COLOURS["inconclusive"] if label == "divergences" else _colours([each.name in named for each in chains])
        )
        ax.bar_label(ax.barh(range(len(chains)), list(map(value_of, chains)), color=colours, height=0.7), fmt=" {:.0f}")
        ax.set_xlabel(label)
        ax.margins(x=0.08)
        ax.locator_params(axis="x", integer=True)
    return figure
