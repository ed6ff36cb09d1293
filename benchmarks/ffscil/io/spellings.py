"""Names in a column that a person has typed in more than one way, and that would pass as two classes or sites."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ffscil.errors import UserError
from ffscil.io.console import say

SHORT = 2  # letters; in labels this short, such as a and A, the case often is the difference


def require_one_spelling(path: Path, column: str, names: Iterable[tuple[int, str]]) -> None:
    """`names` come with their lines. Letter case, spacing, hyphens, underscores and a final . or .0 are spelling."""
    first_lines: dict[str, int] = {}
    for line, name in names:
        first_lines.setdefault(name, line)
    first_spellings: dict[str, str] = {}
    short_pairs = []
    for name, line in first_lines.items():
        if any(unicodedata.category(letter) == "Cc" and not letter.isspace() for letter in name):
            raise UserError(f"{path}, line {line}: the {column} {name!r} holds a control character. Remove it.")
        other = first_spellings.setdefault(without_spelling(name), name)
        if other == name:
            continue
        if column == "label" and max(len(name), len(other)) <= SHORT and name.isalpha():
            short_pairs.append(f"'{other}' and '{name}'")
            continue
        raise UserError(
            f"{path}, line {line}: the {column} '{name}' is spelt '{other}' on line {first_lines[other]}. Use one "
            "spelling if they are the same, or else names that differ in more than case and spacing."
        )
    if short_pairs:
        say(f"Note: in {path}, labels that differ only in case are different classes, such as {short_pairs[0]}.")


def without_spelling(name: str) -> str:
    """The same for all spellings of one name."""
    name = unicodedata.normalize("NFKC", name).casefold()
    name = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")  # invisible ones
    name = name.removesuffix(".")
    if number := re.fullmatch(r"(-?\d+)[.,]0+", name):
        return number[1]
    # A gap between two digits tells names apart, as in 1-11 and 11-1. So does a sign at either end.
    name = re.sub(r"(?<=[^\s_-])[\s_-]++(?=.)", " ", name)
    return re.sub(r"(?<!\d) | (?!\d)", "", name)
