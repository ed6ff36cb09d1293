"""Handing a finished report to the user: its files, and its main tables on the terminal."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ffscil.io.console import say
from ffscil.reporting.render.formats import as_text

if TYPE_CHECKING:
    from ffscil.reporting.render.document import Document

DEFAULT_REPORTS = Path("reports/local")


def deliver(document: Document, folder: Path) -> None:
    document.write(folder)
    for table in document.headline:
        print(as_text(table))
    say(f"Tables and figures: {folder / 'index.html'}")
