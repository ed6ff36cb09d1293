"""The notes that name a table's add-ons. Each stands once, however many rows it holds for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ffscil.io.console import some_of
from ffscil.runs.record import Record

if TYPE_CHECKING:
    from ffscil.reporting.collect import Entry

SECTIONS = ("client.", "server.", "upload.", "privacy.")  # an add-on's note begins with its setting


def method_notes(record: Record) -> list[str]:
    """A record's notes, but for those of its add-ons."""
    return [note for note in record.notes if not note.startswith(SECTIONS)]


def add_on_notes(entries: Sequence[Entry]) -> list[str]:
    rows: dict[str, list[Entry]] = {}
    for entry in entries:
        for note in dict.fromkeys(note for record in entry.records.values() for note in record.notes):
            if note.startswith(SECTIONS):
                rows.setdefault(note, []).append(entry)
    return [f"{_named(own, entries)}: {note}." for note, own in rows.items()]


def _named(own: Sequence[Entry], entries: Sequence[Entry]) -> str:
    """Their methods, and also their variants where these methods have other rows."""
    methods = [entry.method.label for entry in own]
    if len(own) == sum(entry.method.label in methods for entry in entries):
        return some_of(methods)
    return f"{some_of(methods)} ({some_of([entry.variant.label or entry.variant.name for entry in own])})"
