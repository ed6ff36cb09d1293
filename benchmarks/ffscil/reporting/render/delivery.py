"""Handing a finished report to the user: its files, which replace none of theirs, and its main tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ffscil.errors import UserError
from ffscil.io.console import say, some_of
from ffscil.io.files import require_writable, write_atomic
from ffscil.reporting.render.formats import as_text

if TYPE_CHECKING:
    from ffscil.reporting.render.document import Document

DEFAULT_REPORTS = Path("reports/local")
SIGNATURE = "Written by ffscil. The next report replaces this file."
COMMENTS = {".tex": f"% {SIGNATURE}\n", ".bib": f"% {SIGNATURE}\n", ".md": f"\n<!-- {SIGNATURE} -->\n"}
PAGE_SIGN = b'<link rel="icon" href="data:,">\n<title>ffscil: '
CSV_SIGNS = (b",Protocol,Setting,", b"path,class,answer\n")  # a CSV file has no comments, so its headings sign it


def signed(name: str, text: str) -> bytes:
    """Add the comment by which a later report knows that it may replace this file."""
    comment = COMMENTS.get(Path(name).suffix, "")
    return (text + comment if name.endswith(".md") else comment + text).encode()


def _is_signed(path: Path) -> bool:
    signs = CSV_SIGNS if path.suffix == ".csv" else (PAGE_SIGN, SIGNATURE.encode())
    content = path.read_bytes() if path.is_file() else b""
    return any(sign in content for sign in signs)


def _unsigned_files(page: Path) -> set[str]:
    """Name the files of a report from before files were signed, all of which its page offers for download."""
    text = page.read_text(encoding="utf-8") if _is_signed(page) else ""
    return set() if SIGNATURE in text else set(re.findall(r'<a download="([^"]+)"', text))


def write_files(folder: Path, files: Mapping[str, bytes], stale: Iterable[str]) -> None:
    """Write the files, and remove the stale ones. If a file of the user's is in the way, nothing is touched."""
    require_writable(folder, "--out")
    try:
        unsigned = _unsigned_files(folder / "index.html")

        def is_ours(name: str) -> bool:
            return (folder / name).is_file() and (name in unsigned or _is_signed(folder / name))

        if theirs := [name for name in files if (folder / name).exists() and not is_ours(name)]:
            raise UserError(
                f"The report would replace files in {folder} that ffscil did not write: {some_of(theirs)}. Move them, "
                f"or give the report a folder of its own, as in --out {folder / 'report'}."
            )
        for name in filter(is_ours, stale):
            (folder / name).unlink()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_atomic(folder / name, content)
    except OSError as error:
        raise UserError(
            f"Cannot write the report to {folder}: {error.strerror}. Free some space, or change --out."
        ) from error


def deliver(document: Document, folder: Path) -> None:
    document.write(folder)
    for table in document.headline:
        print(as_text(table))
    say(f"Tables and figures: {folder / 'index.html'}")
