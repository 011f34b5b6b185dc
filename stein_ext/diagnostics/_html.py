"""A report as HTML."""

from html import escape

from stein_ext._util.display import html_note, html_table
from stein_ext.diagnostics import _text
from stein_ext.diagnostics.outcome import Outcome

COLOURS = {"pass": "#1a7f37", "fail": "#c62828", "inconclusive": "#9a6700"}


def parts(report: Outcome) -> list[str]:
    badge = f"background:{COLOURS[report.verdict]};color:#fff;padding:.15em .6em;border-radius:.3em"
    findings = "".join(
        f"<li><b>{escape(each.name)}</b>: {escape(each.description)} (p = {each.pvalue:.2g})</li>"
        for each in report.findings[: _text.MOST_FINDINGS]
    )
    warning = f"border-left:4px solid {COLOURS['inconclusive']};padding-left:.7em"
    return [
        f'<p style="font-size:1.15em"><b style="{badge}">{report.verdict.upper()}</b>',
        f"{escape(_text.headline(report))}</p>",
        f"<p>{escape(_text.overview(report))}</p>",
        f"<ol>{findings}</ol>" if findings else "",
        *(f'<p style="{warning}"><b>Warning:</b> {escape(each)}</p>' for each in report.warnings),
        '<div style="display:flex;flex-wrap:wrap;gap:1em 2.5em;align-items:flex-start">',
        *map(html_table, _text.tables(report)),
        "</div>",
        *map(html_note, [_text.legend(report), *_text.notes(report)]),
    ]
