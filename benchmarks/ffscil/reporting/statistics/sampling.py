"""Which runs' intervals include the sampling error of their test images, and how large it is in each session."""

import math
from collections.abc import Sequence
from statistics import fmean

from ffscil.io.console import some_of
from ffscil.protocol import metrics
from ffscil.reporting.sources.entry import OWN_DATA, Entry, Naming, breakdown_of, test_images
from ffscil.reporting.statistics.intervals import sampling_error
from ffscil.runs.record import Record

FEW_TEST_IMAGES = 1000  # in the last session


def _is_a_sample(record: Record) -> bool:
    """A benchmark is judged on its fixed test set. A user's test images only stand in for those to come."""
    return record.dataset in OWN_DATA or test_images(record) < FEW_TEST_IMAGES


def _error(correct: Sequence[int], total: Sequence[int], base_classes: int, metric: str) -> float:
    if metric == "accuracy":
        return sampling_error(sum(correct), sum(total))
    parts = {"base": slice(base_classes), "novel": slice(base_classes, None)}
    if metric in parts:
        return sampling_error(sum(correct[parts[metric]]), sum(total[parts[metric]]))
    # The harmonic mean moves with each of its two parts, by its slope in that part.
    base, novel = (metrics.accuracy(correct[part], total[part]) for part in parts.values())
    base_error, novel_error = (_error(correct, total, base_classes, part) for part in parts)
    base_share = base / (base + novel) if base + novel else 0.5
    return math.hypot(2 * (1 - base_share) ** 2 * base_error, 2 * base_share**2 * novel_error)


def session_errors(records: Sequence[Record], protocol: str, metric: str) -> list[float]:
    """Give each session's sampling error, as a mean over the records, or none where the intervals leave it out.

    The tables of runs from before the breakdown was recorded keep the values that they were reported with.
    """
    if metric == "novel_loss" or not any(_is_a_sample(record) and breakdown_of(record) for record in records):
        return []
    rows = []
    for record in records:
        sessions = record.sessions if metric in ("accuracy", "base") else record.sessions[1:]
        base_classes = len(record.sessions[0].total)
        rows.append([_error(one.protocols[protocol].correct, one.total, base_classes, metric) for one in sessions])
    return [fmean(errors) for errors in zip(*rows, strict=False)]


def older_runs_note(entries: Sequence[Entry], name: Naming) -> list[str]:
    older = [
        name(entry)
        for entry in entries
        if any(map(_is_a_sample, entry.records.values())) and not any(map(breakdown_of, entry.records.values()))
    ]
    if not older:
        return []
    return [
        f"An earlier ffscil made the runs of {some_of(older)}, so their intervals here cover the seeds alone, and not "
        "the sampling error of the test images."
    ]
