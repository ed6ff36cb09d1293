"""Names in a column that a person has typed in more than one way, and that would pass as two classes or sites."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ffscil.errors import UserError
from ffscil.io.console import say

SHORT = 2  # letters; in labels this short, such as a and A, the case often is the difference


def require_one_spelling(path: Path, column: str, names: Iterable[tuple[int | str, str]]) -> None:
    """Refuse two spellings of one name. Each name comes with its line's number, or with a place such as "row 3"."""
    first_places: dict[str, str] = {}
    for place, name in names:
        first_places.setdefault(name, place if isinstance(place, str) else f"line {place}")
    first_spellings: dict[str, str] = {}
    short_pairs = []
    for name, place in first_places.items():
        if any(unicodedata.category(letter) == "Cc" and not letter.isspace() for letter in name):
            raise UserError(f"{path}, {place}: the {column} {name!r} holds a control character. Remove it.")
        other = first_spellings.setdefault(without_spelling(name), name)
        if other == name:
            continue
        if column == "label" and max(len(name), len(other)) <= SHORT and name.isalpha():
            short_pairs.append(f"'{other}' and '{name}'")
            continue
        raise UserError(
            f"{path}, {place}: the {column} '{name}' is spelt '{other}' on {first_places[other]}. Use one "
            "spelling if they are the same, or else names that differ in more than case and spacing."
        )
    if short_pairs:
        say(f"Note: in {path}, labels that differ only in case are different classes, such as {short_pairs[0]}.")


def without_spelling(name: str) -> str:
    """Reduce all spellings of a name to one: its case, spacing, hyphens, underscores and a final . or .0 go."""
    name = unicodedata.normalize("NFKC", name).casefold()
    name = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")  # invisible ones
    name = name.removesuffix(".")
    if number := re.fullmatch(r"(-?\d+)[.,]0+", name):
        return number[1]
    # A gap between two digits tells names apart, as in 1-11 and 11-1. So does a sign at either end.
    name = re.sub(r"(?<=[^\s_-])[\s_-]++(?=.)", " ", name)
    return re.sub(r"(?<!\d) | (?!\d)", "", name)
