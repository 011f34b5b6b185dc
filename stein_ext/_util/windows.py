"""Parts of the triangle of pairs."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from stein_ext._util.ranges import slices

ROW_ALIGNMENT = 768  # a window's first row is a multiple of this, and so of every engine's tile


class Window(NamedTuple):
    """A part of the strictly lower triangle: rows from `first_row`, columns before `columns`, and
    row - column from `least_lag` to `most_lag`."""

    first_row: int = 0
    columns: int = 2**40
    least_lag: int = 1
    most_lag: int = 2**40


TRIANGLE = Window()


def pairs_in(rows: range, columns: range, window: Window | None) -> int:
    """How many pairs a block holds within the window's lags."""
    if window is None:
        return len(rows) * len(columns)
    if window is TRIANGLE and rows == columns:
        return _pairs_among(len(rows))

    def beyond(lag: int) -> int:
        first, stop = rows.start - lag, rows.stop - lag
        from_first = _pairs_among(stop - columns.start) - _pairs_among(first - columns.start)
        return from_first - _pairs_among(stop - columns.stop) + _pairs_among(first - columns.stop)

    return beyond(window.least_lag - 1) - (beyond(window.most_lag) if window.most_lag < rows.stop else 0)


def _pairs_among(n: int) -> int:
    return n * (n - 1) // 2 if n > 0 else 0


def tiles_in(n: int, m: int, side: int, window: Window | None) -> Iterator[tuple[slice, list[slice]]]:
    """Each block of rows of an n × m matrix, with the blocks of columns in which it meets the window."""
    for rows in slices(n, side, window.first_row if window else 0):
        if window is None:
            yield rows, slices(m, side)
        else:
            first = max(0, rows.start - window.most_lag) // side * side
            yield rows, slices(min(m, window.columns, rows.stop - window.least_lag), side, first)


def within_lags(tile: Tensor, rows: slice, columns: slice, window: Window | None) -> Tensor:
    """The tile, with zeros outside the window's lags."""
    lead, (height, width) = rows.start - columns.start, tile.shape[-2:]
    if window is not None and lead - width + 1 < window.least_lag:
        tile = tile.tril(lead - window.least_lag)
    if window is not None and lead + height - 1 > window.most_lag:
        tile = tile.triu(lead - window.most_lag)
    return tile


def whole_tiles(rows: float) -> int:
    """The least row from `rows` on at which a window may begin."""
    return math.ceil(rows / ROW_ALIGNMENT) * ROW_ALIGNMENT


def equal_parts(rows: range, count: int) -> list[range]:
    """As equal as cuts at such rows allow."""
    ends = [round(len(rows) * part / count / ROW_ALIGNMENT) * ROW_ALIGNMENT for part in range(count)]
    ends = [end if end <= len(rows) else end - ROW_ALIGNMENT for end in ends]
    return [rows[start:stop] for start, stop in itertools.pairwise([*ends, len(rows)])]
