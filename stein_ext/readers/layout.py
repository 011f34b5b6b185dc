"""Works out from the first lines of delimited text how its table is laid out."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stein_ext.types import File

DELIMITERS = ("\t", ";", "|", ",", " ")  # in order of preference, where they read a file equally well
_NUMBER = re.compile(r"[-+−]?(\d+(\.\d*|,\d+)?|[.,]\d+)([eEdD][-+−]?\d+)?")
_WHOLE = re.compile(r"[-+]?\d+")
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|null|none|#.*", re.IGNORECASE)
_FORMATTED_NUMBER = re.compile(r"[^\w]*\d[\d.,'’\s]*[^\w]*")
_NUMBER_AND_MORE = re.compile(r"\W*(\d+[.,]\d+[^\d.].*|\d+[-+].*[ij]\)?)")  # such as a unit, or an imaginary part
_MEASUREMENT = re.compile(r"(?<![\w.])\d+\W\d{3}")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")


class Line(NamedTuple):
    number: int
    text: str


class Layout(NamedTuple):
    delimiter: str
    decimal: str
    first_row: int  # among the lines inspected
    width: int
    names: list[str] | None  # "" for a column that the header leaves unnamed
    labels: int  # leading columns of text, or of nothing
    texts: list[int]  # those, and any later columns of text


def problem(path: File, line: int, cause: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {cause}")


def split(texts: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        texts = (text.expandtabs(1).strip() for text in texts)
    return csv.reader(texts, delimiter=delimiter, skipinitialspace=True)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _cells(line: Line, delimiter: str) -> list[str]:
    try:
        cells = [cell.strip() for cell in next(split([line.text], delimiter))]
    except csv.Error:  # a wide row is one oversized cell to the wrong delimiter
        return [line.text]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _choose_delimiter(path: File, lines: list[Line]) -> str:
    last = lines[max(len(lines) // 2, len(lines) - 10) :]  # past any titles

    def merit(delimiter: str) -> tuple[bool, int]:
        kinds = Counter(is_number(cell) for line in last for cell in _cells(line, delimiter) if cell)
        return kinds[True] > 0, kinds[True] - kinds[False]

    best = max(DELIMITERS, key=merit)
    numeric = [line for line in lines if any(map(is_number, _cells(line, best)))]
    if best == "," and numeric and all(is_number(line.text.strip()) for line in numeric):
        above = lines[: lines.index(numeric[0])]
        if not above or len(_cells(above[-1], ",")) != 2:
            cause = f"{numeric[0].text.strip()!r} may be two numbers, or one with a decimal comma"
            raise problem(path, numeric[0].number, f"{cause}: give the delimiter as ',' or ';'")
    return best


def _choose_decimal(path: File, lines: list[Line], rows: list[list[str]], delimiter: str) -> str:
    numbers = [(line, cell) for line, row in zip(lines, rows, strict=True) for cell in row if is_number(cell)]
    commas = [(line, cell) for line, cell in numbers if "," in cell]
    if len(commas) <= sum("." in cell for _, cell in numbers):
        return "."
    if delimiter != ";" and all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
        line, cell = commas[0]
        raise problem(path, line.number, f"the comma in {cell!r} may mark decimals or thousands: give the decimal mark")
    return ","


def _is_title(row: list[str], numbers_are_whole: bool) -> bool:
    """Whether a line above the table is safe to pass over, and not its damaged first row."""
    filled = [cell for cell in row if cell]
    values = [cell for cell in filled if is_number(cell) or _MISSING.fullmatch(cell)]
    if 2 * len(values) < len(filled):
        return not all(map(_FORMATTED_NUMBER.fullmatch, filled))
    return len(values) < len(filled) and not numbers_are_whole and all(map(_WHOLE.fullmatch, values))


def _may_number_columns(row: list[str], body: list[list[str]]) -> bool:
    is_distinct = len(set(row)) == len(row) > 1 and all(map(str.isdecimal, row))
    others = [other for other in body if other is not row]
    return is_distinct and bool(others) and not any(all(map(_WHOLE.fullmatch, other)) for other in others)


def _is_numeric_header(path: File, lines: list[Line], row: list[str], body: list[list[str]], is_top: bool) -> bool:
    """Whether the first of `lines`, whose cells are `row`, is a header of numbers."""
    if len(lines) > 1 and lines[0].text.count('"') == 2 * len(row) > 0 and '"' not in lines[1].text[-3:]:
        return not any("," in cell or "." in cell for cell in row)
    names = row[1:] if row and not row[0] else row
    start = next((i for i in (0, 1) if names and names == [str(i + k) for k in range(len(names))]), None)
    if names is not row:
        return start is not None or (is_top and all(map(str.isdecimal, names)))
    if start is None:
        if is_top and _may_number_columns(row, body):
            cause = f"{lines[0].text.strip()[:40]!r} may be values, or the numbers of some columns, as pandas writes"
            raise problem(path, lines[0].number, f"{cause}: say whether there is a header")
        return False
    if not is_top or (start == 1 and len(row) == 1):
        return False
    others = [other for other in body if other is not row]
    if start == 0 and len(row) > 1 and others and not any(all(map(_WHOLE.fullmatch, other)) for other in others):
        return True  # as pandas numbers the columns that have no names
    if start == 1 and all(all(map(_WHOLE.fullmatch, other)) for other in others):
        return False
    cause = f"{lines[0].text.strip()[:40]!r} may be a value, or a numbering of the columns"
    raise problem(path, lines[0].number, f"{cause}: say whether there is a header")


def _text_columns(body: list[list[str]], width: int) -> tuple[int, list[int]]:
    """How many lead, and all of them. Only a leading one may be empty."""

    def is_text(cell: str) -> bool:
        return not any(kind.fullmatch(cell) for kind in (_NUMBER, _MISSING, _FORMATTED_NUMBER, _NUMBER_AND_MORE))

    columns = [k for k in range(width) if all(is_text(row[k]) for row in body)]
    leading = next(k for k in range(width + 1) if k not in columns)
    # A single row would make text of any slip of the keyboard, and a number with a unit is no label.
    words = [k for k in columns if len(body) > 1 and all(row[k][:1].isalpha() for row in body)]
    return leading, [k for k in columns if k < leading or k in words]


def find_layout(
    path: File, lines: list[Line], delimiter: str | None, decimal: str | None, header: bool | None
) -> Layout:
    delimiter = delimiter or _choose_delimiter(path, lines)
    rows = [_cells(line, delimiter) for line in lines]
    numeric = [row for row in rows if any(map(is_number, row))]
    if not numeric:
        raise problem(path, lines[-1].number, f"found no numbers up to here, but {lines[-1].text.strip()[:40]!r}")
    width = Counter(map(len, numeric[len(numeric) // 3 :])).most_common(1)[0][0]
    body = [row for row in numeric[len(numeric) // 3 :] if len(row) == width]
    labels, texts = _text_columns(body, width)
    numbers = sorted(set(range(width)) - set(texts))
    whole = all(_WHOLE.fullmatch(row[k]) for row in body for k in [*range(labels), *numbers][-2:])

    def is_data(row: list[str]) -> bool:
        cells = [row[k] for k in numbers] if len(row) == width else []
        is_numeric = bool(cells) and all(is_number(cell) or _MEASUREMENT.search(cell) for cell in cells)
        return is_numeric or not _is_title(row, whole)

    first = next((i for i, row in enumerate(rows) if is_data(row)), rows.index(numeric[0]))
    if header is None and width - 1 <= len(rows[first]) <= width:
        is_top = first == 0 or len(rows[first - 1]) != width
        header = _is_numeric_header(path, lines[first:], rows[first], body, is_top)
    elif header and first > 0 and width - 1 <= len(rows[first - 1]) <= width:
        header = False  # it has been found already
    first += bool(header)
    if first == len(rows):
        raise problem(path, lines[-1].number, "there are no rows below this header")
    above = [row for row in rows[:first] if row and width - 1 <= len(row) <= width and all(row[1:])]
    names = [""] * (width - len(above[-1])) + above[-1] if above else None
    if first and len(rows[first - 1]) > width and len(next(split([lines[first].text], delimiter))) > width:
        names, width = rows[first - 1], len(rows[first - 1])  # so that an empty last column is reported
    if above and len(above[-1]) < width:
        # R leaves out the name of its row names. Without those, this line is a title.
        distinct = {row[0] for row in body if _WHOLE.fullmatch(row[0])}
        names = names if labels or len(distinct) == len(body) else None
    decimal = decimal or _choose_decimal(path, lines[first:], rows[first:], delimiter)
    return Layout(delimiter, decimal, first, width, names, labels, texts)
