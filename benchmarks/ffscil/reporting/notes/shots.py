"""What a report says of the training images: how many shots, whose they are, and how many images a class had."""

from collections.abc import Sequence
from statistics import fmean

from ffscil.io.console import shots_in_words
from ffscil.plan import OWN, SHOT_RULE
from ffscil.runs.record import Record
from ffscil.tasks import Task

WHOSE = {"shared": "shared by all clients", OWN: "each client's own"}


def _novel_counts(records: Sequence[Record]) -> list[int]:
    """Count the distinct images of each novel class that some client held. A note names the other classes."""
    counts = [count for record in records for task in record.shape.tasks[1:] for count in record.distinct_images(task)]
    return [count for count in counts if count] or [0]


def _images_of_a_class(records: Sequence[Record]) -> str:
    counts = _novel_counts(records)
    if min(counts) == max(counts):
        return f"{counts[0]} distinct {'image' if counts[0] == 1 else 'images'} per novel class"
    return f"{min(counts)} to {max(counts)} distinct images per novel class, {fmean(counts):.0f} on average"


def _by_kind(records: Sequence[Record]) -> dict[tuple[int | str, str], list[Record]]:
    """Group runs by their number of shots and by whose they are."""
    kinds: dict[tuple[int | str, str], list[Record]] = {}
    for record in records:
        rule = record.settings[SHOT_RULE]
        whose = "on one client" if record.clients == 1 else WHOSE.get(rule, "divided among the clients")
        kinds.setdefault((record.settings["shots"], whose), []).append(record)
    return kinds


def describe_shots(records: Sequence[Record]) -> str:
    """Describe each kind of shots among these runs, as in "5-shot (shared by all clients: 5 distinct images ...)"."""
    parts = [
        shots_in_words(shots) + ("" if shots == "all" else f" ({whose}: {_images_of_a_class(alike)})")
        for (shots, whose), alike in _by_kind(records).items()
    ]
    return " and ".join(dict.fromkeys(parts))


def describe_shots_briefly(records: Sequence[Record]) -> str:
    """Describe the shots for a paper's caption, as in "5-shot and 1-shot (shared by all clients)".

    Own shots give a class more images than their number says, so the caption adds how many it had on average.
    """
    by_owner: dict[str, dict[str, list[Record]]] = {}
    for (shots, whose), alike in _by_kind(records).items():
        by_owner.setdefault("" if shots == "all" else whose, {}).setdefault(shots_in_words(shots), []).extend(alike)
    parts = []
    for whose, kinds in by_owner.items():
        if whose == WHOSE[OWN]:
            means = " and ".join(f"{fmean(_novel_counts(alike)):.0f}" for alike in kinds.values())
            whose = f"{whose}: about {means} images a class"
        parts.append(" and ".join(kinds) + (f" ({whose})" if whose else ""))
    return " or ".join(parts)


def describe_images(record: Record) -> str:
    """Count the distinct training images that a run's drawn clients held, in its base classes and in its novel ones."""

    def span(tasks: Sequence[Task]) -> str:
        counts = [count for task in tasks for count in record.distinct_images(task) if count] or [0]
        return f"{max(counts):,}" if min(counts) == max(counts) else f"{min(counts):,} to {max(counts):,}"

    base, *later = record.shape.tasks
    return f"{span([base])} images of a base class and {span(later)} of a novel class"
