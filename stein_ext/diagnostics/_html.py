"""A report as HTML, with no script and nothing to fetch."""

from html import escape

from stein_ext.diagnostics import _text
from stein_ext.diagnostics.outcome import Outcome

COLOURS = {"pass": "#1a7f37", "fail": "#c62828", "inconclusive": "#9a6700"}
# Inline, since a notebook may drop a style sheet. Text takes the page's colour, to suit a dark theme too.
_CELL = "padding:.15em .7em;border-bottom:1px solid #8884;overflow-wrap:anywhere;text-align:"


def _table(rows: list[list[str]]) -> str:
    def row(cells: list[str], tag: str) -> str:
        aligned = zip(cells, ["left", *["right;white-space:nowrap"] * len(cells)], strict=False)
        return (
            "<tr>" + "".join(f'<{tag} style="{_CELL}{side}">{escape(cell)}</{tag}>' for cell, side in aligned) + "</tr>"
        )

    body = row(rows[0], "th") + "".join(row(cells, "td") for cells in rows[1:])
    return f'<table style="border-collapse:collapse;font-variant-numeric:tabular-nums">{body}</table>'


def fragment(report: Outcome) -> str:
    badge = f"background:{COLOURS[report.verdict]};color:#fff;padding:.15em .6em;border-radius:.3em"
    findings = "".join(
        f"<li><b>{escape(each.name)}</b>: {escape(each.description)} (p = {each.pvalue:.2g})</li>"
        for each in report.findings[: _text.MOST_FINDINGS]
    )
    warning = f"border-left:4px solid {COLOURS['inconclusive']};padding-left:.7em"
    parts = [
        f'<p style="font-size:1.15em"><b style="{badge}">{report.verdict.upper()}</b>',
        f"{escape(_text.headline(report))}</p>",
        f"<p>{escape(_text.overview(report))}</p>",
        f"<ol>{findings}</ol>" if findings else "",
        *(f'<p style="{warning}"><b>Warning:</b> {escape(each)}</p>' for each in report.warnings),
        '<div style="display:flex;flex-wrap:wrap;gap:1em 2.5em;align-items:flex-start">',
        *map(_table, _text.tables(report)),
        "</div>",
        *(f'<p style="opacity:.8">{escape(note)}</p>' for note in [_text.legend(report), *_text.notes(report)]),
    ]
    # These classes keep MathJax off a name with dollar signs.
    style = "font-family:system-ui,sans-serif;line-height:1.45;max-width:52em;overflow-wrap:anywhere"
    return "\n".join([f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">', *filter(None, parts), "</div>"])


def page(report: Outcome) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>Sampler check: {report.verdict}</title>\n<body style="margin:1.5em">\n'
        f"{fragment(report)}\n</body>\n</html>\n"
    )
