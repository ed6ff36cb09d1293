"""Users' text in CSV and Markdown. Whatever it contains, it stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import IO


def spreadsheet_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") and not re.fullmatch(r"-[\d.]*", value)
    return f"'{value}" if is_formula else value


def write_csv(file: IO[str], rows: Iterable[Sequence[object]]) -> None:
    csv.writer(file, lineterminator="\n").writerows([spreadsheet_text(value) for value in row] for row in rows)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
