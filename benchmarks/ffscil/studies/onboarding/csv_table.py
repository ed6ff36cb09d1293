"""A CSV of features, as people and spreadsheets save it."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ffscil.errors import UserError
from ffscil.files import decode_text

LABEL_NAMES = ("label", "class", "fault", "target", "condition", "category", "y")
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


def folded(name: str) -> str:
    """Column names match whatever their case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _digits(cell: str) -> str:
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", cell).replace("\u2212", "-").removeprefix("'")


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(_digits(cell)))


@dataclass(frozen=True)
class CsvTable:
    path: Path
    columns: list[str]
    rows: list[list[str]]
    lines: list[int]

    def position(self, name: str) -> int | None:
        places = [at for at, column in enumerate(self.columns) if folded(column) == folded(name)]
        if len(places) > 1:
            raise UserError(f"{self.path} has {len(places)} columns named '{name}'. Rename or remove all but one.")
        return places[0] if places else None

    def texts(self, name: str) -> list[str]:
        return [cells[0] for cells in self._cells([name])]

    def label_column(self, given: str) -> str:
        named = [name for name in ([given] if given else LABEL_NAMES) if self.position(name) is not None]
        textual = [c for at, c in enumerate(self.columns) if c and not any(_is_number(row[at]) for row in self.rows)]
        if named or (len(textual) == 1 and not given):
            return self.columns[self.position((named or textual)[0]) or 0]
        raise UserError(
            f"Cannot find the label column of {self.path} among: {', '.join(self.columns)}. Name it with "
            "--set label_column=NAME."
        )

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        cells = [[_digits(cell) for cell in row] for row in self._cells(names)]
        decimal = self._decimal_mark(cells)
        values = np.empty((len(cells), len(names)), np.float32)
        for at, row in enumerate(cells):
            for column, cell in enumerate(row):
                value = _parsed(cell, decimal)
                if value is None or abs(value) > 1e18:
                    raise UserError(
                        f"{self.path}, line {self.lines[at]}: '{cell}' in the column '{names[column]}' is not a usable "
                        "number. Correct it or remove the row."
                    )
                values[at, column] = value
        return values

    def _cells(self, names: Sequence[str]) -> list[list[str]]:
        if missing := [name for name in names if self.position(name) is None]:
            raise UserError(
                f"{self.path} lacks the columns: {', '.join(missing)}. Every site must measure the same quantities. "
                f"It has: {', '.join(filter(None, self.columns))}."
            )
        places = [self.position(name) or 0 for name in names]
        cells = [[row[at] for at in places] for row in self.rows]
        for line, row in zip(self.lines, cells, strict=True):
            if "" in row:
                raise UserError(
                    f"{self.path}, line {line}: '{names[row.index('')]}' is empty. Fill it or remove the row."
                )
        return cells

    def _decimal_mark(self, cells: list[list[str]]) -> str:
        """A value such as 1,234 cannot tell, so the file's other values decide."""
        doubtful = None
        for line, row in zip(self.lines, cells, strict=True):
            for cell in row:
                fits = [mark for mark in ".," if _parsed(cell, mark) is not None]
                if len(fits) == 1:
                    return fits[0]
                if fits and "," in cell:
                    doubtful = doubtful or (line, cell)
        if doubtful:
            raise UserError(
                f"{self.path}, line {doubtful[0]}: the comma in '{doubtful[1]}' may mark decimals or thousands. Save "
                "the file with decimal points, and no thousands separators."
            )
        return "."


def _parsed(cell: str, decimal: str) -> float | None:
    other = "," if decimal == "." else "."
    whole, mark, fraction = cell.partition(decimal)
    if not NUMBER.fullmatch(cell) or (other in whole and not GROUPED[other].fullmatch(whole)) or other in fraction:
        return None
    try:
        value = float(whole.replace(other, "") + "." * bool(mark) + fraction)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row) and not (row[0].startswith("#") and not any(row[1:]))]


def read_table(path: Path) -> CsvTable:
    try:
        raw = path.read_bytes()
        if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{path} is a workbook. Save it as CSV.")
        text = decode_text(raw)
        # Decimal commas would split into numbers too, so only rows of one width, the header's, speak for a delimiter.
        rows = max((_rows(text, delimiter) for delimiter in ";\t|,"), key=lambda rows: _header(rows)[0])
    except (OSError, UnicodeError, csv.Error) as error:
        raise UserError(f"Cannot read {path} as CSV ({error}). Give the path of a CSV file in UTF-8.") from error
    fit, at = _header(rows)
    if not fit:
        raise UserError(
            f"{path} has no header with rows of numbers below it. Give each column a name, in the first row."
        )
    header = rows[at][1]
    body = [(line, row) for line, row in rows[at + 1 :] if row != header]
    for line, row in body:
        if any(row[len(header) :]):
            raise UserError(
                f"{path}, line {line}: more cells than headings. Put quotes around a value with a separator."
            )
    padded = [row + [""] * (len(header) - len(row)) for _, row in body]
    return CsvTable(path, header, padded, [line for line, _ in body])


def _header(rows: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """How many numbers stand below the header, and its place. It is the first full row, since titles are sparse."""
    filled = [sum(map(bool, row)) for _, row in rows]
    usual = Counter(filled).most_common(1)[0][0] if rows else 0
    for at, (_, row) in enumerate(rows):
        if filled[at] >= usual - (not row[0]) and filled[at] >= max(filled[: at + 2]) - 1 and row[0][:4] != "sep=":
            counting = [cell for cell in row if _is_number(cell)]
            if counting and counting != [str(number) for number in range(len(counting))]:  # as pandas names columns
                return 0, at
            return sum(sum(map(_is_number, cells)) for _, cells in rows[at + 1 :] if not any(cells[len(row) :])), at
    return 0, 0
