"""A report as a picture."""

import numpy as np

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("plots need matplotlib: install it, or stein-ext's `plot` extra") from error

from stein_ext.diagnostics import _text
from stein_ext.diagnostics._html import COLOURS
from stein_ext.diagnostics.outcome import Outcome

_MOST_ROWS, _LONGEST_NAME = 15, 28


def _bars(ax: Axes, names: list[str], values: list[float], marked: list[bool], rows: int) -> None:
    ax.barh(range(len(names)), values, color=[COLOURS["fail"] if each else "0.65" for each in marked], height=0.7)
    short = [
        name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…" for name in map(_text.printable, names)
    ]
    ax.set_yticks(range(len(names)), short, parse_math=False)
    ax.set_ylim(rows - 0.4, -0.6)


def draw(report: Outcome) -> Figure:
    shown, named = _text.worst_parameters(report, _MOST_ROWS), {finding.name for finding in report.findings}
    chains = (
        list(report.chains)
        if len(report.chains) <= _MOST_ROWS
        else sorted(report.chains, key=lambda each: -each.blame)[:_MOST_ROWS]
    )
    has_blame = len(chains) > 1 and not report.passed
    rows = max(len(shown), len(chains) * has_blame, 3)
    figure = Figure(figsize=(9 + 2.5 * has_blame, 1.5 + 0.3 * rows), layout="constrained")
    figure.suptitle(f"{report.verdict.upper()}: {_text.headline(report)}", color=COLOURS[report.verdict], weight="bold")
    widths = [2, 1, 1, 1.2][: 3 + has_blame]
    evidence, rhat, ess, *blame = figure.subplots(1, len(widths), width_ratios=widths)
    _bars(
        evidence,
        [each.name for each in shown],
        [each.evidence for each in shown],
        [each.name in named for each in shown],
        rows,
    )
    evidence.axvline(1, color="0.2", linestyle="--", linewidth=1)
    evidence.set(xlabel="evidence (above 1 fails)", xlim=(0, 1.05 * max(1.2, *(each.evidence for each in shown))))
    for ax, values, usual in (rhat, [each.rhat for each in shown], 1.01), (ess, [each.ess for each in shown], 400):
        ax.plot(np.where(np.isfinite(values), values, np.nan), range(len(shown)), "o", color="0.3", markersize=5)
        ax.axvline(usual, color="0.6", linestyle=":", linewidth=1)
        ax.set(yticks=range(len(shown)), yticklabels=[], ylim=evidence.get_ylim())
        ax.grid(axis="y", color="0.92")
        ax.locator_params(axis="x", nbins=3)
    rhat.set_xlabel("R-hat (dotted: 1.01)")
    ess.set(xlabel="ESS (dotted: 400)", xlim=(0, None))
    for ax in blame:
        _bars(
            ax,
            [each.name for each in chains],
            [100 * each.blame for each in chains],
            [each.name in named for each in chains],
            rows,
        )
        ax.set(xlabel="share of the blame, %", xlim=(0, 100))
    return figure
