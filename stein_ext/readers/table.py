"""Parses delimited text into a table of numbers, remembering the line of each row."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from array import array
from collections.abc import Iterator
from csv import Error as CsvError
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from stein_ext._util.inputs import check_choice
from stein_ext._util.memory import check_fits
from stein_ext.readers.layout import DELIMITERS, Layout, Line, find_layout, is_number, problem, split
from stein_ext.types import File

_LINES_INSPECTED = 200
_CHARACTERS_INSPECTED = 2**20
# A spreadsheet quotes a comment that holds its delimiter, and writes errors as #N/A or #DIV/0!.
_COMMENT = re.compile(r'\s*"?(#(?!N/A|[A-Z/0]+[!?])|%|//)')
_TRAILING_COMMENT = re.compile(r"\s#(?!N/A|[A-Z/0]+[!?])[^\"]*$")
_INDEX_NAME_IN_COMMENT = re.compile(r"[\s\"]*#[,;\t]")
_PLAIN_NUMBER = str.maketrans("−dD,", "-ee.")
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# By how a file begins.
_OTHER_FORMATS = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF"): "NetCDF or HDF5: name it .nc, and read it with read_draws",
    (b"\x1f\x8b\x08",): "compressed by gzip: end its name in .gz",
    (b"{",): "JSON, such as Pathfinder's diagnostics: a sample needs a row for each draw",
}
_OPEN_QUOTE = re.compile(r'(^|[,;|\s])"[^"]*$')
_MOST_LINES_IN_A_ROW = 200


class Table(NamedTuple):
    path: File
    values: np.ndarray  # without the columns of text
    names: list[str] | None
    lines: np.ndarray
    comments: list[str]
    has_labels: bool  # whether the first column is one of text
    texts: dict[str, np.ndarray]  # the columns of text, by title

    def check_finite(self, rows: slice, columns: list[int]) -> None:
        bad = ~np.isfinite(self.values[rows])[:, columns]
        if bad.any():
            row, column = divmod(int(bad.argmax()), len(columns))
            value = self.values[rows][row, columns[column]]
            raise problem(self.path, int(self.lines[rows][row]), f"{value} is not a finite number")


def _rows_of(file: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Lines and their numbers, joined where a line break is within quotes."""
    lines: Iterator[tuple[int, str]] = enumerate(file, 1)
    while (line := next(lines, None)) is not None:
        number, text = line
        if text.count('"') % 2 and _OPEN_QUOTE.search(text) and not text.lstrip().startswith(("#", "%", "//")):
            following = []
            for line in itertools.islice(lines, _MOST_LINES_IN_A_ROW):
                following.append(line)
                if line[1].count('"') % 2:
                    text += "".join(each for _, each in following)
                    break
            else:
                lines = itertools.chain(following, lines)
        yield number, text


def _significant(path: File, file: Iterator[str], comments: list[str]) -> Iterator[Line]:
    for number, text in _rows_of(file):
        if "\0" in text:
            raise problem(path, number, "this is not text, or is UTF-16 without a byte-order mark; save it as UTF-8")
        if _COMMENT.match(text) and not _INDEX_NAME_IN_COMMENT.match(text):
            comments.append(text)
        elif text.strip(' \t\n,;|"\xa0\x1a') or text.strip() == '""':  # the latter is pandas' missing value
            yield Line(number, _TRAILING_COMMENT.sub("\n", text) if "#" in text else text)


def _parse_slowly(path: File, line: Line, cells: list[str], layout: Layout) -> list[float]:
    """Reads a row that is unusual, or says what is wrong with it."""
    cells = [cell.strip() for cell in cells]
    if len(cells) < layout.width or any(cells[layout.width :]):
        cause = f"has {len(cells)} cells where the other rows have {layout.width}"
        is_cut = len(cells) < layout.width and not line.text.endswith("\n")
        raise problem(path, line.number, f"the file is cut short: this row {cause}" if is_cut else f"this row {cause}")
    values = []
    for column, cell in enumerate(cells[: layout.width], 1):
        if column - 1 in layout.texts:
            continue
        if not cell:
            raise problem(path, line.number, f"the cell in column {column} is empty")
        if not is_number(cell):
            raise problem(path, line.number, f"{cell[:40]!r} in column {column} is not a finite number")
        if ("." if layout.decimal == "," else ",") in cell:
            raise problem(path, line.number, f"{cell!r} does not have the file's decimal mark, {layout.decimal!r}")
        values.append(float(cell.translate(_PLAIN_NUMBER)))
    return values


def _check_last_number(path: File, head: list[Line], last: Line, layout: Layout) -> None:
    """A file can also be cut inside its last number."""
    others = [line for line in head if line is not last]
    if last.text.endswith("\n") or len(others) < 10 or layout.width - 1 in layout.texts:
        return
    rows = split((line.text for line in [*others, last]), layout.delimiter)
    *lengths, length = (len(row[layout.width - 1].strip().lstrip("-+−")) for row in rows)
    if length < min(lengths) - (0 if min(lengths) == max(lengths) else 2):
        cause = "the file seems cut short: its last number is shorter than the others. If it is whole, end the line"
        raise problem(path, last.number, cause)


def _parse(
    path: File, lines: Iterator[Line], layout: Layout, texts: list[list[str]]
) -> tuple[np.ndarray, np.ndarray, Line]:
    values, numbers = array("d"), array("q")
    lines, copies = itertools.tee(lines)
    rows = split((line.text for line in copies), layout.delimiter)
    first, width, with_commas = layout.labels, layout.width, layout.decimal == ","
    kept = sorted(set(range(width)) - set(layout.texts)) if len(layout.texts) > first else None
    for line in lines:
        if line.text.count('"') % 2:
            raise problem(path, line.number, "a quotation mark is not closed")
        try:
            cells = next(rows)
        except CsvError as error:
            raise problem(path, line.number, str(error)) from error
        cells += [""] * (len(cells) == width - 1 and width - 1 in layout.texts and line.text.endswith("\n"))
        try:
            if len(cells) < width or any(cells[width:]) or "_" in line.text or (with_commas and "." in line.text):
                raise ValueError
            plain = cells[first:width] if kept is None else [cells[k] for k in kept]
            values.extend(list(map(float, [cell.replace(",", ".") for cell in plain] if with_commas else plain)))
        except ValueError:
            values.extend(_parse_slowly(path, line, cells, layout))
        for column, found in zip(layout.texts, texts, strict=True):
            found.append(cell := cells[column].strip())
            if column >= first - 1 and is_number(cell):
                raise problem(path, line.number, f"column {column + 1} has a number here, but labels in other rows")
        numbers.append(line.number)
    return np.frombuffer(values).reshape(len(numbers), -1), np.frombuffer(numbers, np.int64), line


def read_table(
    path: File, delimiter: str | None = None, decimal: str | None = None, header: bool | None = None
) -> Table:
    check_choice(delimiter, "delimiter", (None, *DELIMITERS))
    check_choice(decimal, "decimal", (None, ".", ","))
    check_choice(header, "header", (None, True, False))
    try:
        return _read(path, delimiter, decimal, header)
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path} is damaged, cut short or not compressed as its name says: {error}") from error


def _decoded(path: File) -> Iterator[str]:
    from bs4.dammit import UnicodeDammit  # slow to import

    check_fits(3 * os.path.getsize(path), torch.device("cpu"), f"reading {path}", within_limits=True)
    with _OPENERS.get(Path(path).suffix.lower(), open)(path, "rb") as file:
        data = file.read()
    for starts, kind in _OTHER_FORMATS.items():
        if data.startswith(starts):
            raise ValueError(f"{path} is not delimited text, but {kind}")
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup if data else ""
    return io.TextIOWrapper(io.BytesIO((text or "").encode()), "utf-8")


def _read(path: File, delimiter: str | None, decimal: str | None, header: bool | None) -> Table:
    comments: list[str] = []
    lines, head, size = _significant(path, _decoded(path), comments), [], 0
    for line in lines:
        head.append(line)
        size += len(line.text)
        if len(head) >= (_LINES_INSPECTED if size < _CHARACTERS_INSPECTED else 12):
            break
    if not head:
        raise ValueError(f"{path} has no rows" + ", only comments" * bool(comments))
    layout = find_layout(path, head, delimiter, decimal, header)
    head, cells = head[layout.first_row :], [list[str]() for _ in layout.texts]
    values, numbers, last = _parse(path, itertools.chain(head, lines), layout, cells)
    _check_last_number(path, head, last, layout)
    titles = layout.names or [""] * layout.width
    texts = {
        titles[k] or f"column {k + 1}": np.array(each, object) for k, each in zip(layout.texts, cells, strict=True)
    }
    names = layout.names and [name for k, name in enumerate(layout.names) if k not in layout.texts]
    return Table(path, values, names, numbers, comments, layout.labels > 0, texts)
