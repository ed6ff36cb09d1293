"""A CSV of features, as people and spreadsheets save it."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ffscil.errors import UserError
from ffscil.io.tables import read_csv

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

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for at, column in enumerate(self.columns):
            places.setdefault(folded(column), []).append(at)
        return places

    def position(self, name: str) -> int | None:
        places = self._places.get(folded(name), [])
        if len(places) > 1:
            raise UserError(f"{self.path} has {len(places)} columns named '{name}'. Rename or remove all but one.")
        return places[0] if places else None

    def texts(self, name: str) -> list[str]:
        return [cells[0] for cells in self._cells([name])]

    def label_column(self, given: str, ignored: Sequence[str] = ()) -> str:
        """Find the label column: the given one, the one with a usual name, or else the only one of text."""
        usual = [name for name in LABEL_NAMES if name not in map(folded, ignored)]
        named = [name for name in ([given] if given else usual) if self.position(name) is not None]
        if len(rivals := [name for name in named if name != "y"]) > 1:  # beside another, y is a coordinate
            raise UserError(
                f"{self.path} has several columns that may hold the labels: {', '.join(rivals)}. Name one with "
                "--set label_column=NAME, and list any other that repeats it in ignore_columns."
            )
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
    whole = whole.replace(other, "")
    try:
        value = float(f"{whole}.{fraction}" if mark else whole)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def read_table(path: Path, encoding: str = "") -> CsvTable:
    file = read_csv(path, _header, encoding)
    if file is None:
        raise UserError(
            f"{path} has no header with rows of numbers below it. Give each column a name, in the first row."
        )
    return CsvTable(path, file.header.cells, [row.cells for row in file.rows], [row.line for row in file.rows])


def _header(rows: list[list[str]]) -> tuple[int, int]:
    """Count the numbers below the header, and give its place. It is the first full row, since titles are sparse.

    Decimal commas would split into numbers too, so only rows of the header's width speak for a separator.
    """
    filled = [sum(map(bool, row)) for row in rows]
    usual = Counter(filled).most_common(1)[0][0] if rows else 0
    for at, row in enumerate(rows):
        needed = usual if row[0] else usual - 1  # a column of row numbers has no heading
        if filled[at] >= needed and filled[at] >= max(filled[: at + 2]) - 1 and row[0][:4] != "sep=":
            counting = [cell for cell in row if _is_number(cell)]
            if counting and counting != [str(number) for number in range(len(counting))]:  # as pandas names columns
                return 0, at
            return sum(sum(map(_is_number, cells)) for cells in rows[at + 1 :] if not any(cells[len(row) :])), at
    return 0, 0
