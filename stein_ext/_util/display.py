"""Tables and prose, as plain text and as HTML that has no script and nothing to fetch. Names stay text in both."""

import math
import textwrap
from collections.abc import Iterable
from html import escape
from typing import Any

Table = list[list[str]]  # beginning with its header
# Inline, since a notebook may drop a style sheet. Text takes the page's colour, to suit a dark theme too.
_CELL = "padding:.15em .7em;border-bottom:1px solid #8884;overflow-wrap:anywhere;text-align:"


def number(value: float, layout: str) -> str:
    return "-" if math.isnan(value) else format(value, layout)


def printable(words: str) -> str:
    """A name cannot add a line, or steer a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in words)


def wrapped(words: str, bullet: str = "") -> str:
    indents: Any = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    return textwrap.fill(printable(words), 110, break_long_words=False, break_on_hyphens=False, **indents)


def aligned(table: Table) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def html_table(rows: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        sides = zip(cells, ["left;min-width:5em", *["right;white-space:nowrap"] * len(cells)], strict=False)
        return "".join(f'<{tag} style="{_CELL}{side}">{escape(cell)}</{tag}>' for cell, side in sides)

    body = "".join(f"<tr>{row(cells, 'td' if index else 'th')}</tr>" for index, cells in enumerate(rows))
    table = f'<table style="border-collapse:collapse;font-variant-numeric:tabular-nums">{body}</table>'
    return f'<div style="overflow-x:auto;max-width:100%">{table}</div>'


def html_note(words: str) -> str:
    return f'<p style="opacity:.8">{escape(words)}</p>'


def plain(value: Any) -> Any:
    """In values that strict JSON can hold: None stands for what is not finite."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Displayed:
    """A result that prints as text, or as HTML in a notebook."""

    def _title(self) -> str:
        raise NotImplementedError

    def _html_parts(self) -> Iterable[str]:
        raise NotImplementedError

    def to_html(self) -> str:
        """A page that needs no other file."""
        return (
            '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f'<title>{self._title()}</title>\n<body style="margin:1.5em">\n{self._repr_html_()}\n</body>\n</html>\n'
        )

    def _repr_html_(self) -> str:
        # These classes keep MathJax off a name with dollar signs.
        style = "font-family:system-ui,sans-serif;line-height:1.45;max-width:56em;overflow-wrap:anywhere"
        opening = f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
        return "\n".join([opening, *filter(None, self._html_parts()), "</div>"])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Tabulated(Displayed):
    """One table, with notes below it."""

    def _table(self) -> Table:
        raise NotImplementedError

    def _footnotes(self) -> list[str]:
        raise NotImplementedError

    def _html_parts(self) -> Iterable[str]:
        return html_table(self._table()), *map(html_note, self._footnotes())

    def __str__(self) -> str:
        return "\n".join([*aligned(self._table()), "", *map(wrapped, self._footnotes())])
