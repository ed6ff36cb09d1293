"""The one reader of users' CSV files: manifests, label files and the studies' tables.

It takes any usual separator, a title above the header, blank rows, comments and a repeated header. Below the header
it is strict, so that a slip stops the reading and loses no row.
"""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ffscil.errors import UserError, suggestion
from ffscil.io import limits
from ffscil.io.console import say
from ffscil.io.text import read_text

SEPARATORS = ";\t|,"
SAMPLE_ROWS = 200  # the header and the separator are judged on this many rows
IMAGE_NAME = re.compile(r"\.(png|jpe?g|jp2|tiff?|bmp|gif|webp|avif|p[bgpn]m|tga)$", re.IGNORECASE)


class Row(NamedTuple):
    line: int  # on which it starts, from 1
    cells: list[str]
    last_line: int


@dataclass(frozen=True)
class CsvFile:
    title: list[Row]  # the rows above the header
    header: Row
    rows: list[Row]  # each with as many cells as the header


class _QuoteError(UserError):
    def __init__(self, path: Path, line: int) -> None:
        super().__init__(
            f'{path}, line {line}: a quote (") opens a cell, and is not closed where the cell ends. Remove it, or put '
            'quotes around the whole cell and write "" for each quote within.'
        )


# From the first rows under one separator: how well they fit (0: not at all), and the header's place among them.
HeaderFinder = Callable[[list[list[str]]], tuple[int, int]]


def read_csv(
    path: Path, find_header: HeaderFinder, encoding: str = "", setting: str = "data.encoding"
) -> CsvFile | None:
    """The file under the separator that fits best, or None if it has no header. `setting` names `encoding`."""
    text = read_text(path, encoding, setting)
    cells = max(text.count(separator) for separator in SEPARATORS) + text.count("\n")
    limits.require_at_most(cells, limits.CSV_CELLS, "cells", path, "Use a part of it.")
    lines = [line + "\n" for line in text.split("\n")]
    for number, line in enumerate(lines, 1):
        if len(line) > limits.CSV_COLUMNS:
            widest = max(map(line.count, SEPARATORS)) + 1
            limits.require_at_most(widest, limits.CSV_COLUMNS, "columns", f"{path}, line {number},", "Remove some.")
    samples = {separator: _first_rows(path, lines, separator) for separator in SEPARATORS}
    found = {separator: find_header([row.cells for row in rows]) for separator, rows in samples.items()}
    separator = max(SEPARATORS, key=lambda separator: found[separator][0])
    fit, at = found[separator]
    if not fit:
        # An open quote may have swallowed the header, or the rows that show it to be one.
        commonest = max(reversed(SEPARATORS), key=text.count)
        for row in islice(_rows(path, lines, commonest), SAMPLE_ROWS):
            if row.last_line > row.line:
                _check_quotes(path, lines, row, commonest)
        return None
    header = samples[separator][at]
    return CsvFile(samples[separator][:at], header, _rows_below(path, lines, header, separator))


def column_places(
    headings: Sequence[str],
    columns: Mapping[str, Sequence[str]],
    last_resorts: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, list[int]]:
    """The places of the headings that could stand for each column. Its own name wins, and `last_resorts` go in turn."""
    folded = ["".join(filter(str.isalnum, heading.lower())) for heading in headings]
    found = {}
    for column, usual in columns.items():
        for names in ([column], usual, *([name] for name in (last_resorts or {}).get(column, ()))):
            if places := [at for at, heading in enumerate(folded) if heading in names]:
                found[column] = places
                break
    return found


def header_with(required: Sequence[str], places: Callable[[list[str]], Mapping[str, list[int]]]) -> HeaderFinder:
    """Finds the first row in which `places` finds all the required columns."""

    def find_header(rows: list[list[str]]) -> tuple[int, int]:
        for at, cells in enumerate(rows):
            if (found := places(cells)).keys() >= set(required):
                return len(found), at
        return 0, 0

    return find_header


def read_columns(
    path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str], encoding: str = ""
) -> list[tuple[int, dict[str, str]]] | None:
    """Each row's line and its cells in those `columns` that the file has, or None if no header has the `required`.

    `columns` gives the headings that stand for each column, in lower case and with letters and digits only.
    """
    file = read_csv(path, header_with(required, lambda cells: column_places(cells, columns)), encoding)
    if file is None:
        return None
    place_of = {}
    for column, found in column_places(file.header.cells, columns).items():
        if len(found) > 1:
            raise UserError(
                f"{path}, line {file.header.line}: {len(found)} columns could be the {column}. Name just one of them "
                f"'{column}'."
            )
        place_of[column] = found[0]
    _check_title(path, file, [place_of[column] for column in required])
    for at, heading in enumerate(file.header.cells):
        meant = suggestion(heading, columns.keys() - place_of.keys(), likeness=0.8)
        if meant and at not in place_of.values():
            say(f"Note: the column '{heading}' of {path} is not used. If it is the {meant}, name it '{meant}'.")
    rows = []
    for row in file.rows:
        cells = {column: row.cells[at] for column, at in place_of.items()}
        is_comment = row.cells[0].startswith("#") and not all(cells[column] for column in required)
        if any(cells.values()) and not is_comment:
            rows.append((row.line, cells))
    return rows


def _check_title(path: Path, file: CsvFile, required_places: list[int]) -> None:
    """Sorting a sheet may move its header down among the rows, and those above it are no title."""
    for row in file.title:
        cells = [row.cells[at] if at < len(row.cells) else "" for at in required_places]
        if all(cells) and any(map(IMAGE_NAME.search, cells)) and not row.cells[0].startswith("#"):
            raise UserError(
                f"{path}, line {row.line}: this row stands above the header, which is on line {file.header.line}. Move "
                "the header to the top, or put # in front if this is a title."
            )


def _rows(path: Path, lines: list[str], separator: str, skipped: int = 0) -> Iterator[Row]:
    """The rows after the first `skipped` lines that are neither blank nor comments. Quotes are not checked yet."""
    reader = csv.reader(islice(lines, skipped, None), delimiter=separator, skipinitialspace=True)
    line = skipped + 1
    try:
        for cells in reader:
            row = Row(line, [cell.strip() for cell in cells], skipped + reader.line_num)
            line = row.last_line + 1
            if row.last_line > row.line or not _is_blank_or_comment(row.cells):
                yield row
    except csv.Error as error:
        if skipped + reader.line_num > line:
            raise _QuoteError(path, line) from error
        raise UserError(f"{path}, line {line}: cannot read it as CSV ({error}). Shorten the cell.") from error


def _is_blank_or_comment(cells: list[str]) -> bool:
    return not any(cells) or (cells[0].startswith("#") and not any(cells[1:]))


def _first_rows(path: Path, lines: list[str], separator: str) -> list[Row]:
    rows = []
    with suppress(UserError):  # the separator may be the wrong one; under the right one, the error comes again
        for row in islice(_rows(path, lines, separator), SAMPLE_ROWS):
            rows.append(row)
    return rows


def _rows_below(path: Path, lines: list[str], header: Row, separator: str) -> list[Row]:
    width = len(header.cells)
    rows = []
    for row in _rows(path, lines, separator, header.line - 1):
        _check_quotes(path, lines, row, separator)
        if row.last_line > row.line:
            _check_no_row_is_quoted(path, lines, row, header, separator)
        if any(row.cells[width:]):
            raise UserError(
                f"{path}, line {row.line}: more cells than headings. Put quotes around a value that contains "
                f"{separator!r}."
            )
        if row.cells != header.cells and any(row.cells):
            rows.append(row._replace(cells=row.cells[:width] + [""] * (width - len(row.cells))))
            limits.require_at_most(len(rows) * width, limits.CSV_CELLS, "cells or more", path, "Use a part of it.")
    return rows


def _check_quotes(path: Path, lines: list[str], row: Row, separator: str) -> None:
    text = "".join(lines[row.line - 1 : row.last_line])
    if '"' not in text:
        return
    # People who align their columns leave spaces after a closing quote.
    unpadded = re.sub(rf'" +(?=[{separator}\n])', '"', text)
    try:
        next(csv.reader([unpadded], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise _QuoteError(path, row.line) from error


def _check_no_row_is_quoted(path: Path, lines: list[str], row: Row, header: Row, separator: str) -> None:
    """Two stray quotes are valid CSV: one cell, which swallows the rows between them."""
    # Prose has a space after its commas. Rows have none, unless the header has too.
    between_cells = re.escape(separator)
    if separator + " " not in lines[header.line - 1]:
        between_cells += "(?! )"
    counts = [len(re.findall(between_cells, line)) for line in lines[row.line - 1 : row.last_line]]
    # With one cell that spans them, the lines together have the separators of one row only.
    if sum(counts) > len(header.cells) - 1 and any(count >= max(len(header.cells) - 2, 1) for count in counts[1:]):
        raise UserError(
            f'{path}, line {row.line}: a quote (") opens a cell that ends on line {row.last_line}, and the lines in it '
            "look like rows. Remove the two quotes, or write the cell on one line."
        )
