"""The study's rejection rates, as a CSV file, a table and a figure."""

import csv
import io
from collections import defaultdict
from typing import NamedTuple

from scipy.stats import binomtest

from stein_ext.study.files import Outcomes
from stein_ext.study.trials import ALPHAS, PENALTIES, Batch


class Rate(NamedTuple):
    protocol: str
    d: int
    hidden: int
    test: str
    sigma: float
    alpha: float
    trials: int
    rejections: int
    rate: float
    low: float  # of the 95% Wilson interval
    high: float


def rates(batches: list[Batch], outcomes: Outcomes) -> list[Rate]:
    cells: dict[tuple[str, int, int, str, float], list[float]] = defaultdict(list)
    for batch in batches:
        for test, pvalues in outcomes[batch.key].items():
            cells[batch.protocol, batch.d, batch.hidden, test, batch.sigma] += pvalues
    rows = []
    for cell, pvalues in sorted(cells.items()):
        alpha = ALPHAS[cell[0]]
        count = binomtest(sum(pvalue <= alpha for pvalue in pvalues), len(pvalues))
        low, high = count.proportion_ci(method="wilson")
        rows.append(Rate(*cell, alpha, count.n, count.k, count.statistic, round(low, 4), round(high, 4)))
    return rows


def as_csv(rows: list[Rate]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([Rate._fields, *rows])
    return text.getvalue().encode()


def _curves(rows: list[Rate], protocol: str) -> dict[tuple[int, int, str], list[Rate]]:
    curves = defaultdict(list)
    for row in rows:
        if row.protocol == protocol:
            curves[row.d, row.hidden, row.test].append(row)
    return curves


def as_table(rows: list[Rate]) -> str:
    lines = []
    for protocol, alpha in ALPHAS.items():
        curves = _curves(rows, protocol)
        first = next(iter(curves.values()))
        lines += ["", f"The {protocol} protocol: rejection rates at alpha = {alpha}, over {first[0].trials} trials"]
        lines.append(f"{'size':<12}{'test':<14}{'sigma':>5}" + "".join(f"{row.sigma:7g}" for row in first))
        for (d, hidden, test), curve in curves.items():
            lines.append(f"{f'({d}, {hidden})':<12}{test:<19}" + "".join(f"{row.rate:7.2f}" for row in curve))
    return "\n".join(lines[1:])


def as_png(rows: list[Rate]) -> bytes:
    """Needs matplotlib."""
    from matplotlib.figure import Figure

    styles = {f"lsd {penalty:g}": (f"LSD, λ = {penalty:g}", "o-") for penalty in PENALTIES}
    styles |= {"ksd": ("KSD", "s--"), "affine": ("affine critic", "^:")}
    curves = _curves(rows, "poster")
    sizes = list(dict.fromkeys(key[:2] for key in curves))
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(sizes), sharey=True, squeeze=False)[0]
    for panel, (d, hidden) in zip(panels, sizes, strict=True):
        for test, (label, style) in styles.items():
            curve = curves[d, hidden, test]
            sigmas = [row.sigma for row in curve]
            (line,) = panel.plot(sigmas, [row.rate for row in curve], style, label=label, markersize=4)
            low, high = [row.low for row in curve], [row.high for row in curve]
            panel.fill_between(sigmas, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        panel.axhline(ALPHAS["poster"], color="grey", linewidth=0.8, label=f"α = {ALPHAS['poster']}")
        panel.set(title=f"{d} visible, {hidden} hidden", xlabel="perturbation σ", xticks=sigmas, ylim=(0, 1.03))
    panels[0].set_ylabel("rejection rate, with 95% bands")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()
