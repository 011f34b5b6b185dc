"""Parts of the triangle of pairs."""

from typing import NamedTuple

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
