"""The names of sites, and the operator's list of classes."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ffscil.errors import UserError
from ffscil.io import limits
from ffscil.io.text import read_text

LONGEST_NAME = 64


def site_name(text: str) -> str:
    name = unicodedata.normalize("NFC", text.strip())
    is_plain = name.isprintable() and not name.startswith(".") and not set(name) & set("/\\,:")
    if not (is_plain and 0 < len(name) <= LONGEST_NAME):
        raise UserError(
            f"{text[:100]!r} cannot name a site. Use 1 to {LONGEST_NAME} characters, with no slash, comma, colon or "
            "leading dot."
        )
    return name


def numbered_sites(names: Iterable[str]) -> list[str]:
    """In the order that gives each site its client number, which its random numbers follow from."""
    ordered = sorted(map(site_name, names))
    limits.require_at_most(len(ordered), limits.CLIENTS, "sites", "The run", "Use fewer.")
    if twice := _repeated(ordered):
        raise UserError(f"The site '{twice}' is named twice, if letter case is ignored. Give each site its own name.")
    return ordered


def read_class_list(path: Path, encoding: str = "") -> list[str]:
    """One class on each line, in order of arrival."""
    lines = read_text(path, encoding, "data.encoding").splitlines()
    names = [unicodedata.normalize("NFC", line.strip()) for line in lines if line.strip()]
    if twice := _repeated(names):
        raise UserError(f"{path} names the class '{twice}' twice. Remove one.")
    if len(names) < 2:
        raise UserError(f"{path} names {len(names)} classes, and a run needs at least 2. Write one class on each line.")
    return names


def _repeated(names: list[str]) -> str | None:
    counts = Counter(name.casefold() for name in names)
    return next((name for name in names if counts[name.casefold()] > 1), None)
