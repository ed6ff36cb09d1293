"""Messages for the person at the terminal, and the wording of lists and counts. Standard output is kept for results."""

import sys
from collections.abc import Sequence

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def some_of(items: Sequence[str], most: int = 10, separator: str = ", ") -> str:
    """Name each item once, and so few that a message stays readable, or a table with its notes fits on a page."""
    distinct = list(dict.fromkeys(items))
    if len(distinct) > most:
        distinct[most:] = [f"and {len(distinct) - most} more"]
    return separator.join(distinct)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def shots_in_words(shots: int | str) -> str:
    return "many-shot" if shots == "all" else f"{shots}-shot"
