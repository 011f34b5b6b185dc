"""Delimited text: which of a table's columns are coordinates."""

import re
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.inputs import check_choice
from stein_ext._util.labels import misplaced
from stein_ext.draws import Draws
from stein_ext.draws.tables import CHAIN, UNNAMED, grouping_of, is_bookkeeping, is_whole
from stein_ext.readers.layout import problem
from stein_ext.readers.table import Table, read_table
from stein_ext.types import File

_SUMMARY = re.compile(r"(?i)\W*(grand |sub)?(totals?|sums?|means?|average|avg|median|sd|std|stdev|min|max|count)\W*")
_WALKER = re.compile(r"(?i)(.*[\W_])?(walker|particle|replica|run|rep)s?([\W_]?(id|no|nr|index))?")
_SURE_COUNT = 8  # this many rows count up from 0 or 1 by design, not by chance


class Coordinates(NamedTuple):
    values: Tensor
    names: tuple[str, ...] | None
    others: dict[str, np.ndarray]  # the columns that are no coordinates, by title
    lines: np.ndarray

    def draws(self, scores: Tensor | None) -> Draws:
        """One chain, or those that a column names."""
        draws = Draws(self.values[None], scores, self.names)._with(dropped_columns=tuple(self.others))
        if (grouping := grouping_of(self.others)) is None:
            return draws
        if grouping.order is not None:
            draws = draws._at(order := torch.from_numpy(grouping.order))._with(_places=order)
        return draws._with(lengths=tuple(grouping.lengths), divergences=grouping.divergences(self.others))

    def named_in(self, other: "Coordinates") -> "Coordinates":
        """Only the columns that `other` has, if it has some of them and no others."""
        if not (self.names and other.names and set(other.names) < set(self.names)):
            return self
        kept = [k for k, name in enumerate(self.names) if name in other.names]
        left_out = {name: self.values[:, k].numpy() for k, name in enumerate(self.names) if k not in kept}
        return Coordinates(self.values[:, kept], tuple(self.names[k] for k in kept), self.others | left_out, self.lines)

    def _labels(self) -> list[str]:
        return [
            " ".join(row) for row in zip(*(each for each in self.others.values() if each.dtype == object), strict=True)
        ]

    def _counters(self) -> np.ndarray:
        """(columns, n)"""
        columns = [each for each in self.others.values() if each.dtype != object and is_whole(each)]
        return np.reshape(columns, (-1, len(self.values)))

    def mismatch(self, other: "Coordinates") -> str:
        """Why the cells of two tables of one shape may not pair up."""
        if self.names and other.names and misplaced(self.names, other.names):
            return "their columns are in another order"
        mine, theirs = self._counters(), other._counters()
        is_permuted = np.array_equal(np.sort(mine), np.sort(theirs)) and not np.array_equal(mine, theirs)
        if is_permuted or misplaced(self._labels(), other._labels()):
            return "their rows are in another order"
        titles = [title for title in self.others if title in other.others and not CHAIN.fullmatch(title)]
        pairs = [(self.others[title], other.others[title]) for title in titles]
        for a, b in [*pairs, *(zip(mine, theirs, strict=True) if len(mine) == len(theirs) == 1 else ())]:
            # One may count from 0 and the other from 1, or one afresh where the other was thinned.
            if (
                a.dtype != object != b.dtype
                and is_whole(a)
                and np.ptp(a) > 0
                and np.ptp(a - b) == 0
                and abs(a[0] - b[0]) > 1
            ):
                return f"their rows are numbered from {a[0]:.0f} and from {b[0]:.0f}"
        gaps, other_gaps = np.diff(self.lines) > 1, np.diff(other.lines) > 1
        if self.values.shape[1] == 1 and gaps.sum() == other_gaps.sum() and (gaps != other_gaps).any():
            return "their blank lines, which may be missing values, are in different rows"
        return ""


def read_text(
    path: File,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    index: bool | None = None,
) -> Tensor:
    """The `(n, d)` float64 coordinates in the text file at `path`, without its titles, header and row names.

    The options are for files that are ambiguous without them. `delimiter` is the character between cells, and `decimal`
    is `"."` or `","`. `header` says whether the first row names the columns, and `index` whether the first column names
    the rows.

    >>> with open("draws.csv", "w") as file:
    ...     print("a;b", "0,5;-1,25", sep="\\n", file=file)
    >>> read_text("draws.csv").tolist()
    [[0.5, -1.25]]
    """
    return coordinates(read_table(path, delimiter, decimal, header), index).values


def coordinates(table: Table, index: bool | None) -> Coordinates:
    check_choice(index, "index", (None, True, False))
    kept = list(range(table.values.shape[1]))
    if index and not table.has_labels:
        del kept[0]
    if index is not False:
        kept = [column for column in kept if not _is_index(table, column, index is None)]
    if not kept:
        raise problem(table.path, int(table.lines[0]), "there is no column besides the index")
    if label := next((each[-1] for each in table.texts.values() if _SUMMARY.fullmatch(each[-1])), None):
        cause = f"the last row, {label!r}, seems to be a summary: delete it, or rename it if it is a draw"
        raise problem(table.path, int(table.lines[-1]), cause)
    table.check_finite(slice(None), kept)
    values = table.values if len(kept) == table.values.shape[1] else np.take(table.values, kept, 1)
    names = tuple(table.names[column] for column in kept) if table.names else None
    titles, first = table.names or [""] * table.values.shape[1], 1 + table.has_labels
    dropped = {
        titles[k] or f"column {k + first}": table.values[:, k] for k in sorted(set(range(len(titles))) - set(kept))
    }
    return Coordinates(torch.from_numpy(values), names, table.texts | dropped, table.lines)


def _is_index(table: Table, column: int, ask: bool) -> bool:
    """The model has a density, so a column of whole numbers that count or name the rows is not a coordinate."""
    values, name = table.values[:, column], table.names[column] if table.names else None
    if name is not None and UNNAMED.fullmatch(name) and (name or (column == 0 and not table.has_labels)):
        return True
    if name and table.values.shape[1] > 1 and is_bookkeeping(name, values):
        return True
    if table.values.shape[1] == 1 or not is_whole(values):
        return False
    steps = np.diff(values)
    counts = len(values) > 1 and values[0] in (0, 1) and (steps == 1).all()
    if counts and (name == "X" or (not name and len(values) >= _SURE_COUNT)):  # R's name for a column without one
        return True
    is_ordered = len(values) > 2 and (steps > 0).all()
    is_unique = len(values) >= _SURE_COUNT and len(np.unique(values)) == len(values)
    is_grouped = len(values) >= _SURE_COUNT and values[0] in (0, 1) and np.isin(steps, (0, 1)).all() and steps.any()
    period = int(np.ptp(values)) + 1 if np.ptp(values) < len(values) / 2 else 0
    is_cyclic = len(values) >= _SURE_COUNT and period > 1 and (steps % period == 1).all()
    is_walker = is_cyclic or bool(name and _WALKER.fullmatch(name))
    if is_walker or (ask and (counts or is_unique or is_grouped or (column == 0 and is_ordered))):
        title = repr(name) if name else column + 1 + table.has_labels
        shown = ", ".join(f"{value:.0f}" for value in values[:3])
        cause = f"column {title} ({shown}, ...) may be an index or a coordinate"
        advice = "say whether there is an index" if column == 0 else "name it 'index', or say that there is no index"
        raise problem(table.path, int(table.lines[0]), f"{cause}: {advice}")
    return False
