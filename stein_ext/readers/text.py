"""Delimited text: which of a table's columns are coordinates."""

import re
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stein_ext._util.inputs import check_choice
from stein_ext._util.labels import misplaced
from stein_ext.readers.draws import File
from stein_ext.readers.layout import problem
from stein_ext.readers.table import Table, read_table

_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.1")
_INDEX_NAME = re.compile(
    r"X|#|(?i:(.*[\W_])?(index|idx|id|row|rowname|rownames|iter|iteration|draw|chain|sample|step|obs|no|nr|number)\W*)"
)
_SUMMARY = re.compile(r"(?i)\W*(grand |sub)?(totals?|sums?|means?|average|avg|median|sd|std|stdev|min|max|count)\W*")
_WALKER = re.compile(r"(?i)(.*[\W_])?(walker|particle|replica|run|rep)s?([\W_]?(id|no|nr|index))?")
_SURE_COUNT = 8  # this many rows count up from 0 or 1 by design, not by chance


class Coordinates(NamedTuple):
    values: Tensor
    names: tuple[str, ...] | None
    dropped: np.ndarray  # the columns that name the rows
    lines: np.ndarray
    labels: tuple[str, ...] = ()
    dropped_names: tuple[str, ...] = ()

    def mismatch(self, other: "Coordinates") -> str:
        """Why the cells of two tables of one shape may not pair up."""
        if self.names and other.names and misplaced(self.names, other.names):
            return "their columns are in another order"
        if misplaced(self.labels, other.labels):
            return "their rows are in another order"
        same_rows = np.array_equal(np.sort(self.dropped, 0), np.sort(other.dropped, 0))
        if same_rows and not np.array_equal(self.dropped, other.dropped):
            return "their rows are in another order"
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
    if table.labels and _SUMMARY.fullmatch(table.labels[-1]):
        cause = f"the last row, {table.labels[-1]!r}, seems to be a summary: delete it, or rename it if it is a draw"
        raise problem(table.path, int(table.lines[-1]), cause)
    table.check_finite(slice(None), kept)
    values = table.values if len(kept) == table.values.shape[1] else np.take(table.values, kept, 1)
    names = tuple(table.names[column] for column in kept) if table.names else None
    titles, first = [*table.label_names, *(table.names or [""] * table.values.shape[1])], len(table.label_names)
    dropped = sorted(set(range(len(titles))) - {first + column for column in kept})
    shown = tuple(titles[column] or f"column {column + 1}" for column in dropped)
    return Coordinates(
        torch.from_numpy(values), names, np.delete(table.values, kept, 1), table.lines, table.labels, shown
    )


def _is_index(table: Table, column: int, ask: bool) -> bool:
    """The model has a density, so a column of whole numbers that count or name the rows is not a coordinate."""
    values, name = table.values[:, column], table.names[column] if table.names else None
    if name is not None and _UNNAMED.fullmatch(name) and (name or (column == 0 and not table.has_labels)):
        return True
    if table.values.shape[1] == 1 or not (np.isfinite(values).all() and (values == values.round()).all()):
        return False
    steps = np.diff(values)
    counts = len(values) > 1 and values[0] in (0, 1) and (steps == 1).all()
    if name and _INDEX_NAME.fullmatch(name) and (counts or name != "X"):
        return True
    if counts and not name and len(values) >= _SURE_COUNT:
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
