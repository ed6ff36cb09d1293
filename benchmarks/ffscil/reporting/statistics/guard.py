"""Sanity checks, which mark the rows that a reader should not take for a method's true results."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ffscil.io.console import some_of
from ffscil.plan import plan_run
from ffscil.protocol import metrics
from ffscil.registry import MethodInfo
from ffscil.reporting.sources.entry import Entry, Naming
from ffscil.runs.balance import AVERAGE_SHARE, NEW_SHARE, frozen_average, newest_task_accuracy
from ffscil.runs.record import Record
from ffscil.runs.reference import Weights

# Trained prompts start up to a fifth under class means in the small profiles without being broken.
START_SHARE = 0.75
LOW_START, LOW_AVERAGE, LOW_NEW = "low start", "low Avg", "low new"
MEANINGS = {
    LOW_START: f"session 0 is under {START_SHARE} of what class means score on the same frozen backbone",
    LOW_AVERAGE: f"Avg is under {AVERAGE_SHARE} of what the row's own session-0 model would score if it never learned "
    "again",
    LOW_NEW: f"with all of their images, later tasks score under {NEW_SHARE} of the row's session 0 just after they "
    "are learned",
}
CONSEQUENCE = "Look for a fault in a marked row's settings or training before you compare it with others."


@dataclass(frozen=True)
class Shortfall:
    mark: str
    value: float
    yardstick: float


def _is_intended(entry: Entry, shortfall: Shortfall) -> bool:
    return entry.method.meant_to_forget and shortfall.mark == LOW_AVERAGE


def _base_task(record: Record) -> list[Any]:
    """List what two runs must share, beside their weights, for their sessions 0 to be comparable."""
    tests = record.sessions[0].total
    data = [record.data_fingerprint, record.shape.class_names[: len(tests)], tests]
    split = [record.settings["split.base_images"], record.settings["tuning.enabled"]]
    return [*data, *split, record.backbone]


@dataclass(frozen=True)
class Guard:
    floors: Sequence[MethodInfo]  # class means, on each kind of backbone
    records: Sequence[Record]  # all in the results folder, since a table need not show its floor
    arguments: Sequence[str] = ()  # further words that a command needs to make the same runs
    _floors_by_run: dict[int, Record | None] = field(default_factory=dict)  # every table asks again

    def floor_of(self, record: Record) -> Record | None:
        """Find a run of class means on the same base task, preferring the same seed and then similar settings."""

        def distance(other: Record) -> tuple[bool, int]:
            differing = [key for key, value in other.settings.items() if record.settings.get(key, value) != value]
            return other.seed != record.seed, len(differing)

        if id(record) not in self._floors_by_run:
            names, task = [floor.name for floor in self.floors], _base_task(record)
            candidates = [
                other
                for other in self.records
                if other.method in names and _base_task(other) == task and Weights.of(record).are_those_of(other)
            ]
            self._floors_by_run[id(record)] = min(candidates, key=distance, default=None)
        return self._floors_by_run[id(record)]

    def shortfalls(self, entry: Entry, protocol: str) -> list[Shortfall]:
        """List the failed checks that mark the row."""
        return [one for one in self._all_shortfalls(entry, protocol) if not _is_intended(entry, one)]

    def _all_shortfalls(self, entry: Entry, protocol: str) -> list[Shortfall]:
        """Check the means over seeds, as the table shows them."""
        records = [record for record in entry.records.values() if protocol in record.sessions[0].protocols]
        found = []
        if pairs := [(record, floor) for record in records if (floor := self.floor_of(record))]:
            start = fmean(record.row(protocol)[0] for record, _ in pairs)
            class_means = fmean(floor.row(metrics.STRICT)[0] for _, floor in pairs)
            if start < START_SHARE * class_means:
                found.append(Shortfall(LOW_START, start, class_means))
        if records:
            average = fmean(metrics.average(record.row(protocol)) for record in records)
            frozen = fmean(frozen_average(record, protocol) for record in records)
            if average < AVERAGE_SHARE * frozen:
                found.append(Shortfall(LOW_AVERAGE, average, frozen))
        # With equal tasks, a model that never learns again has the Avg of one that learns and forgets everything.
        if many_shot := [record for record in records if record.settings["shots"] == "all"]:
            newest = fmean(newest_task_accuracy(record, protocol) for record in many_shot)
            start = fmean(record.row(protocol)[0] for record in many_shot)
            if newest < NEW_SHARE * start:
                found.append(Shortfall(LOW_NEW, newest, start))
        return found

    def marks(self, entries: Sequence[Entry], protocol: str) -> str:
        """Name the failed checks of a row that shows these entries."""
        found = {one.mark for entry in entries for one in self.shortfalls(entry, protocol)}
        return ", ".join(mark for mark in MEANINGS if mark in found)

    def notes(self, entries: Sequence[Entry], protocol: str, name: Naming) -> list[str]:
        found = [(entry, one) for entry in entries for one in self.shortfalls(entry, protocol)]
        notes = []
        for mark, meaning in MEANINGS.items():
            cases = [f"{name(e)} {one.value:.1f} against {one.yardstick:.1f}" for e, one in found if one.mark == mark]
            if cases:
                notes.append(f"{mark}: under the {protocol} protocol, {meaning}: {some_of(cases)}.")
        return notes + self._intended_notes(entries, protocol, name)

    def advice(self, entries: Sequence[Entry], protocol: str, name: Naming) -> list[str]:
        """Tell whoever runs the report what to do about marked rows, and about those that could not be checked."""
        return [*([CONSEQUENCE] if self.marks(entries, protocol) else []), *self._unchecked_notes(entries, name)]

    def _intended_notes(self, entries: Sequence[Entry], protocol: str, name: Naming) -> list[str]:
        cases = [
            f"{name(entry)} {one.value:.1f} against {one.yardstick:.1f}"
            for entry in entries
            for one in self._all_shortfalls(entry, protocol)
            if _is_intended(entry, one)
        ]
        if not cases:
            return []
        meaning = MEANINGS[LOW_AVERAGE]
        return [f"These baselines are meant to forget, so they are not marked although {meaning}: {some_of(cases)}."]

    def _unchecked_notes(self, entries: Sequence[Entry], name: Naming) -> list[str]:
        unchecked = [e for e in entries if e.records and not any(map(self.floor_of, e.records.values()))]
        if not unchecked:
            return []
        commands = list(dict.fromkeys(self._cure(entry) for entry in unchecked))
        return [
            f"Session 0 was not checked for {some_of([name(entry) for entry in unchecked])}, since class means were "
            f"not run on the same data, split and backbone. To check it: {some_of(commands, 3, '; ')}"
        ]

    def _cure(self, entry: Entry) -> str:
        floor = next((floor for floor in self.floors if floor.backbone == entry.method.backbone), None)
        if floor is None:
            return f"add class means on the {entry.method.backbone.upper()} to the experiment's `floor`"
        plan, record = entry.plan, next(iter(entry.records.values()))
        # From the record, which in an audit may be older than the profile.
        usual = plan_run(floor, plan.profile, plan.dataset).flat
        sections = ("data.", "split.", "backbone.")
        settings = {k: v for k, v in record.settings.items() if k.startswith(sections) and k in usual}
        settings |= {key: value for key, value in plan.changed.items() if key.startswith(sections)}
        command = plan_run(floor, plan.profile, plan.dataset, settings | {"seed": record.seed}).command
        words = [word for word in self.arguments if word != "--reference"]  # `run` has no such flag
        return " ".join([command, *map(shlex.quote, words)])
