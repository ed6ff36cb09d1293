"""The optional `task` column, which says which classes arrive together."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ffscil.errors import UserError, listing
from ffscil.io.console import say, some_of

FIRST_WORDS = ("base", "initial")
LATER_WORDS = ("novel", "new", "few shot", "fewshot")
PLAIN_WORDS = ("", "t", "task", "s", "session")  # "Task 2" and "2" are one task
NUMBERED = re.compile(r"([^\W\d_]*)(?:(?<=\w)[ _#.-]+|#)?(\d{1,9})(?:[.,]0*)?")
YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)(?:[-/.](\d\d?)(?:[ t]00:00(?::00)?)?)?")
DATES, LATER = "(dates)", "(later)"
CURE = (
    "Number the tasks in their order of arrival: 0 for the base classes, then 1, 2 and so on. If the column means "
    "something else, rename it."
)


class TaskCell(NamedTuple):
    """One row's entry in the task column."""

    where: str  # such as "line 3"
    label: str
    text: str


class _Place(NamedTuple):
    """A task's place in time. Only places of one scale can be compared."""

    order: tuple[int, ...]
    scale: str


BASE = _Place((), "")  # before every other place, on any scale


def _place(text: str) -> _Place | None:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    words = re.sub(r"[ _-]+", " ", text).removesuffix(" task")
    if words in FIRST_WORDS:
        return BASE
    if words in LATER_WORDS:
        return _Place((1,), LATER)
    if date := YEAR_FIRST.fullmatch(text):
        return _Place(tuple(int(part or 1) for part in date.groups()), DATES)
    if number := NUMBERED.fullmatch(text):
        return _Place((int(number[2]),), "" if number[1] in PLAIN_WORDS else number[1])
    return None


def _places(source: Path, cells: Sequence[TaskCell]) -> dict[str, _Place]:
    """Give each text in the column its place in time."""
    places: dict[str, _Place] = {}
    first_on_scale: dict[str, TaskCell] = {}
    for cell in cells:
        if cell.text in places:
            continue
        if (place := _place(cell.text)) is None:
            raise UserError(f"{source}, {cell.where}: the task {cell.text!r} does not say when it arrives. {CURE}")
        places[cell.text] = place
        if place != BASE:
            first_on_scale.setdefault(place.scale, cell)
    if len(first_on_scale) > 1:
        one, other, *_ = first_on_scale.values()
        raise UserError(
            f"{source}: the task '{one.text}' on {one.where} and the task '{other.text}' on {other.where} "
            f"cannot be put in order. {CURE}"
        )
    zeros = [text for text, place in places.items() if place.order == (0,)]
    if zeros and BASE in places.values():
        raise UserError(f"{source}: the task '{zeros[0]}' could be the base task, or else the one after it. {CURE}")
    return places


def tasks_of_classes(source: Path, cells: Sequence[TaskCell]) -> dict[str, int]:
    """Give each class its task, counted from 0, or nothing if the column does not divide the classes.

    One row of a class is enough to give its task, since people often fill in only the first, or the training rows.
    """
    filled = [cell for cell in cells if cell.text]
    if not filled:
        return {}
    unplaced = sorted({cell.label for cell in cells} - {cell.label for cell in filled})
    if not unplaced and len({_place(cell.text) or cell.text.casefold() for cell in filled}) == 1:
        say(f"Note: the task column of {source} has only one value, so it does not decide which classes arrive when.")
        return {}
    places = _places(source, filled)
    first_cells: dict[str, TaskCell] = {}
    clashes: dict[str, str] = {}
    for cell in filled:
        first = first_cells.setdefault(cell.label, cell)
        if places[first.text] != places[cell.text]:
            clash = f"'{cell.label}' has the task '{first.text}' on {first.where}, and '{cell.text}' on {cell.where}"
            clashes.setdefault(cell.label, clash)
    if clashes:
        raise UserError(
            f"{source} puts a class in more than one task:{listing(list(clashes.values()))}\nA class arrives once, so "
            "give all of its rows the same task. If the column means something else, rename it."
        )
    if unplaced:
        raise UserError(f"{source} gives some classes a task, but none to these: {some_of(unplaced)}. {CURE}")
    number = {place: index for index, place in enumerate(sorted(set(places.values())))}
    return {label: number[places[cell.text]] for label, cell in first_cells.items()}
