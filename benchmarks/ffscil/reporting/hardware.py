"""Which runs give a table its times and memory. Figures from different hardware never share a cell or a column."""

from collections import Counter
from collections.abc import Sequence

from ffscil.reporting.collect import Entry
from ffscil.runs.record import Record


def hardware(record: Record) -> str:
    return "{device} on {processor}".format_map(record.provenance)


def _records(entries: Sequence[Entry]) -> list[Record]:
    return [record for entry in entries for record in entry.records.values()]


def main_hardware(entries: Sequence[Entry]) -> str | None:
    """That which fills the most cells, and then that with the most runs."""
    cells = Counter(name for entry in entries for name in set(map(hardware, entry.records.values())))
    runs = Counter(map(hardware, _records(entries)))
    return max(sorted(cells), key=lambda name: (cells[name], runs[name]), default=None)


def other_hardware_note(entries: Sequence[Entry]) -> list[str]:
    others = sorted(set(map(hardware, _records(entries))) - {main_hardware(entries)})
    return [f"Time and memory leave out the runs on other hardware: {'; '.join(others)}."] * bool(others)


def timing_notes(entries: Sequence[Entry]) -> list[str]:
    main = main_hardware(entries)
    records = [record for record in _records(entries) if hardware(record) == main]
    machines = sorted({f"{main}, " + "{threads} threads, {precision}".format_map(r.provenance) for r in records})
    busy = list(dict.fromkeys(record.label for record in records if record.shared_cores))
    shared = "A shared base task counts in full for each run; cached features count only for the run that made them."
    notes = [f"Measured with: {'; '.join(machines)}. {shared}"] * bool(machines) + other_hardware_note(entries)
    notes += ["The runs differ in threads or precision, so their times do not rank the methods."] * (len(machines) > 1)
    return notes + [f"Other work shared the cores during runs of: {', '.join(busy)}."] * bool(busy)
