"""Tables of parameters, bytes, time and memory, all as measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ffscil.protocol.history import Exchange
from ffscil.reporting.collect import Entry, row_label
from ffscil.reporting.hardware import hardware, main_hardware, other_hardware_note, timing_notes
from ffscil.reporting.render.table import Block, Column, Number, Row, Table
from ffscil.reporting.tables.accuracy import (
    View,
    entry_in,
    summary_cells,
    summary_columns,
    variant_headings,
    variant_label,
)
from ffscil.runs.record import Record

SERVER_ROUND_SIZES = (1000, 100, 50, 10, 5, 2)
PHASES = {"Base": True, "Few-shot": False}


def minutes(record: Record) -> float:
    return (sum(record.train_seconds) + sum(record.test_seconds)) / 60


def peak_gigabytes(record: Record) -> float:
    return (record.peak_device_bytes or record.peak_memory_bytes) / 1e9


@dataclass(frozen=True)
class Traffic:
    """The exchanges of a run's base task, or of all its few-shot tasks."""

    exchanges: Sequence[Exchange]
    client_rounds: int

    @classmethod
    def of(cls, record: Record, base: bool) -> "Traffic":
        rounds = sum(task.rounds for task in record.shape.tasks if task.is_base == base)
        exchanges = [exchange for exchange in record.exchanges if (exchange.task == 0) == base]
        return cls(exchanges, rounds * record.clients_per_round)

    def most_millions(self, field: str) -> float:
        return max((getattr(exchange, field) for exchange in self.exchanges), default=0) / 1e6

    def megabytes(self, field: str) -> float:
        """All exchanges' bytes, per drawn client and round."""
        return sum(getattr(exchange, field) for exchange in self.exchanges) / self.client_rounds / 1e6


def total_bytes(record: Record) -> int:
    return sum(exchange.bytes_up + exchange.bytes_down for exchange in record.exchanges)


def largest_upload(record: Record) -> float:
    """In bytes per client."""
    return max((exchange.bytes_up / max(1, len(exchange.clients)) for exchange in record.exchanges), default=0)


def measured(entry: Entry | None, measure: Callable[[Record], float | None], digits: int = 2) -> Number:
    return Number.by_seed(entry.by_seed(measure) if entry else {}, digits)


def timed(entry: Entry | None, measure: Callable[[Record], float], among: Sequence[Entry], digits: int = 2) -> Number:
    """A figure that depends on the hardware, from the runs on the table's main hardware."""
    main = main_hardware(among)
    return measured(entry, lambda record: measure(record) if hardware(record) == main else None, digits)


def costs_table(view: View) -> Table:
    """Table 5."""
    figures = [
        ("Trainable (M)", Traffic.most_millions, "trained_values"),
        ("Shared (M)", Traffic.most_millions, "shared_values"),
        ("Upload (MB)", Traffic.megabytes, "bytes_up"),
        ("Download (MB)", Traffic.megabytes, "bytes_down"),
    ]

    def figure(entry: Entry, base: bool, measure: Callable[[Traffic, str], float], field: str) -> Number:
        return measured(entry, lambda record: measure(Traffic.of(record, base), field), 4)

    columns = [Column("Method"), *(Column(phase, (name,), -1) for name, _, _ in figures for phase in PHASES)]
    columns += [Column("(min)", ("Time",), -1), Column("(GB)", ("Memory",), -1)]
    rows: list[Row] = [
        [
            entry.method.label,
            *(figure(entry, base, measure, field) for _, measure, field in figures for base in PHASES.values()),
            timed(entry, minutes, view.entries, 1),
            timed(entry, peak_gigabytes, view.entries),
        ]
        for entry in view.entries
    ]
    note = (
        "Trainable and shared: the most values that one client optimised or uploaded in an exchange. Bytes: all "
        "exchanges, per drawn client and round. Memory: the simulation's peak."
    )
    return Table(columns, [Block(rows, seeds=view.seeds(view.entries))], [note, *timing_notes(view.entries)])


def _by_variant(view: View, measure: Callable[[Record], float], digits: int, notes: list[str]) -> Table:
    groups = view.by_variant()
    columns = [Column(variant_headings(group)[-1], variant_headings(group)[:-1], -1) for group in groups]
    rows: list[Row] = [
        [
            row_label(entries),
            *(timed(entry_in(group, entries[0].method.name), measure, view.entries, digits) for group in groups),
        ]
        for entries in view.by_method()
    ]
    return Table([Column("Method"), *columns], [Block(rows, seeds=view.seeds_by_method())], notes)


def times_table(view: View) -> Table:
    """Table A9."""
    return _by_variant(view, minutes, 1, timing_notes(view.entries))


def client_memory_table(view: View) -> Table:
    """Table A8, upper half."""
    note = "The peak of a process that trains one client: on a GPU its tensors, else all it holds, libraries included."
    return _by_variant(view, peak_gigabytes, 2, [note, *other_hardware_note(view.entries)])


def server_memory_table(view: View) -> Table:
    """Table A8, lower half."""

    def held(entry: Entry, clients: int) -> Number:
        return measured(entry, lambda record: clients * largest_upload(record) / 1e9, 4)

    columns = [Column("Method"), *(Column(f"L={size}", ("Clients per round",), -1) for size in SERVER_ROUND_SIZES)]
    rows: list[Row] = [
        [entry.method.label, *(held(entry, size) for size in SERVER_ROUND_SIZES)] for entry in view.entries
    ]
    note = "L times the measured upload per client in the run's largest exchange."
    return Table(columns, [Block(rows, seeds=view.seeds(view.entries))], [note])


def ablation_table(view: View) -> Table:
    """Table 4."""
    parts, reference = view.output.parts, view.reference_rows(view.entries)
    rows: list[Row] = [
        [
            variant_label(entry).partition(" (")[0] + entry.ceiling_mark,
            *(part in entry.variant.marks for part in parts),
            *summary_cells(view.rows(entry), reference),
            timed(entry, minutes, view.entries, 1),
        ]
        for entry in view.entries
    ]
    columns = [Column("Conf."), *map(Column, parts), *summary_columns(), Column("Time (min)")]
    block = Block(rows, checks=view.checks(view.entries), seeds=view.seeds(view.entries))
    return Table(columns, [block], timing_notes(view.entries))
