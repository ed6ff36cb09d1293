"""What a caption says of the shots: how many there are, whose they are, and how many images that gave a class."""

from collections.abc import Sequence
from statistics import fmean

from ffscil.io.console import shots_in_words
from ffscil.plan import OWN, SHOT_RULE
from ffscil.runs.record import Record

WHOSE = {"shared": "shared by all clients", OWN: "each client's own"}


def _images_of_a_class(records: Sequence[Record]) -> str:
    counts = [count for record in records for task in record.shape.tasks[1:] for count in record.distinct_images(task)]
    counts = [count for count in counts if count] or [0]  # a note names the classes that nobody held
    if min(counts) == max(counts):
        return f"{counts[0]} distinct {'image' if counts[0] == 1 else 'images'} per novel class"
    return f"{min(counts)} to {max(counts)} distinct images per novel class, {fmean(counts):.0f} on average"


def describe_shots(records: Sequence[Record]) -> str:
    """Describe each kind of shots among these runs, as in "5-shot (shared by all clients: 5 distinct images ...)"."""
    kinds: dict[tuple[int | str, str], list[Record]] = {}
    for record in records:
        kinds.setdefault((record.settings["shots"], record.settings[SHOT_RULE]), []).append(record)
    parts = []
    for (shots, rule), alike in kinds.items():
        if shots == "all":
            parts.append(shots_in_words(shots))
            continue
        whose = WHOSE.get(rule, "divided among the clients")
        if all(record.clients == 1 for record in alike):
            whose = "on one client"
        parts.append(f"{shots_in_words(shots)} ({whose}: {_images_of_a_class(alike)})")
    return " and ".join(dict.fromkeys(parts))
