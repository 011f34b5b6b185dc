"""Cutting a sample at rows where a window may begin."""

import itertools
import math

from stein_ext._util.windows import ROW_ALIGNMENT, TRIANGLE, Window

__all__ = ["TRIANGLE", "Window", "equal_parts", "whole_tiles"]


def whole_tiles(rows: float) -> int:
    """The least such row from `rows` on."""
    return math.ceil(rows / ROW_ALIGNMENT) * ROW_ALIGNMENT


def equal_parts(rows: range, count: int) -> list[range]:
    """As equal as such cuts allow."""
    ends = [round(len(rows) * part / count / ROW_ALIGNMENT) * ROW_ALIGNMENT for part in range(count)]
    ends = [end if end <= len(rows) else end - ROW_ALIGNMENT for end in ends]
    return [rows[start:stop] for start, stop in itertools.pairwise([*ends, len(rows)])]
