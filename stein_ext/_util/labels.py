"""Labels that are present must agree: those of data frames, and of text files."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from stein_ext._util.warn import warn


def _shared(labels: Iterable[str]) -> int:
    """How many first characters they all have in common."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*labels, strict=False)))


def _stems(labels: Sequence[str]) -> list[str]:
    """Without what they all begin and end with, such as `grad_`."""
    start = _shared(labels)
    end = _shared(label[start:][::-1] for label in labels)
    return [label[start : len(label) - end] for label in labels]


def misplaced(labels: Sequence[Any], others: Sequence[Any]) -> dict[int, int]:
    """For each label that `others` has in another place, its own place and that one."""
    mine, theirs = [str(label) for label in labels], [str(label) for label in others]
    if len(mine) != len(theirs) or mine == theirs:
        return {}
    if len({label.casefold() for label in mine}) == len(set(mine)):
        mine, theirs = [label.casefold() for label in mine], [label.casefold() for label in theirs]
    if set(mine).isdisjoint(theirs):
        mine, theirs = _stems(mine), _stems(theirs)
        if sorted(mine) != sorted(theirs):  # such as x1, x2 and s0, s1
            return {}
    places = {label: place for place, label in enumerate(theirs)}
    return {i: places[label] for i, label in enumerate(mine) if label in places and theirs[i] != label}


def _shown(labels: Sequence[Any]) -> str:
    return ", ".join(map(str, list(labels[:6]))) + (", ..." if len(labels) > 6 else "")


def _differ(value: Any, x: Any, name: str) -> ValueError:
    return ValueError(
        f"{name} has the columns {_shown(value.columns)}, but x has {_shown(x.columns)}: put them in one order, "
        "or pass plain arrays if the labels mean nothing"
    )


def check_columns(value: Any, x: Any, name: str) -> None:
    """For other points, whose own scores may follow their order."""
    if hasattr(value, "columns") and hasattr(x, "columns") and misplaced(x.columns, value.columns):
        raise _differ(value, x, name)


def aligned(value: Any, x: Any, name: str, *, columns: bool = True, rows: bool = True) -> Any:
    """`value`, which has a row for each of x's, with its labelled axes, columns and rows in the order of x's."""
    if hasattr(value, "dims") and hasattr(x, "dims") and set(value.dims) == set(x.dims):
        return value.transpose(*x.dims)
    if rows and hasattr(value, "iloc") and hasattr(x, "iloc"):
        value = _rows_aligned(value, x, name)
    if not (
        columns
        and hasattr(value, "columns")
        and hasattr(x, "columns")
        and (moves := misplaced(x.columns, value.columns))
    ):
        return value
    if set(moves) != set(moves.values()):
        raise _differ(value, x, name)
    return value[[value.columns[moves.get(k, k)] for k in range(len(x.columns))]]


def _rows_aligned(value: Any, x: Any, name: str) -> Any:
    rows, others = x.index, value.index
    if len(rows) != len(others) or rows.equals(others):
        return value
    is_permuted = rows.sort_values().equals(others.sort_values())
    # Rows numbered from 0 may be labels, or only what pandas gives to a new frame.
    is_numbered = [np.array_equal(each, np.arange(len(rows))) for each in (rows, others)]
    if is_permuted and others.is_unique and not is_numbered[1]:
        return value.iloc[others.get_indexer(rows)]
    if is_permuted or (not any(is_numbered) and rows.isin(others).any()):
        warn(
            f"{name} has the index {_shown(others)}, but x has {_shown(rows)}. Their rows are paired by position; "
            f"to pair them by label, pass {name}.loc[x.index], and to say that position is meant, pass plain arrays."
        )
    return value
