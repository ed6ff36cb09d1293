"""Tables of accuracy, in the layouts of the UOPP paper."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ffscil.protocol import metrics
from ffscil.registry import find_dataset
from ffscil.reporting.collect import Entry, row_label
from ffscil.reporting.guard import Guard
from ffscil.reporting.render.table import Block, Cell, Column, Number, Row, Table
from ffscil.reporting.sampling import session_errors
from ffscil.reporting.seeds import seed_counts
from ffscil.sweeps.experiment import Output

METRIC_NAMES = {
    "accuracy": "Accuracy",
    "base": "Base-class accuracy",
    "novel": "Novel-class accuracy",
    "harmonic": "Harmonic mean accuracy",
    "novel_loss": "Novel-class test loss",
}


class RowsBySeed(dict[int, Sequence[float]]):
    """One entry's figure in each session, by seed."""

    def __init__(self, rows: Mapping[int, Sequence[float]], entry: Entry | None, errors: Sequence[float]) -> None:
        super().__init__(rows)
        self.entry = entry
        self.errors = errors  # each session's sampling error, where the intervals include it


@dataclass(frozen=True)
class View:
    """What one table or figure is made from."""

    output: Output
    entries: Sequence[Entry]
    protocol: str
    reference: str
    guard: Guard
    ours: str | None = None  # the method whose rows stand last

    @property
    def metric(self) -> str:
        return self.output.metrics[0]

    def by_variant(self) -> list[list[Entry]]:
        names = dict.fromkeys(entry.variant.name for entry in self.entries)
        return [[entry for entry in self.entries if entry.variant.name == name] for name in names]

    def by_method(self) -> list[list[Entry]]:
        ordered = sorted(self.entries, key=lambda entry: (entry.method.name == self.ours, entry.method.order))
        names = dict.fromkeys(entry.method.name for entry in ordered)
        return [[entry for entry in self.entries if entry.method.name == name] for name in names]

    def rows(self, entry: Entry | None, metric: str | None = None) -> RowsBySeed:
        metric, records = metric or self.metric, entry.records.values() if entry else ()
        scored = [record for record in records if self.protocol in record.sessions[0].protocols]
        rows = {record.seed: record.row(self.protocol, metric) for record in scored}
        return RowsBySeed(rows, entry, session_errors(scored, self.protocol, metric))

    def checks(self, entries: Sequence[Entry]) -> list[str]:
        """For rows that show one entry each."""
        return [self.guard.marks([entry], self.protocol) for entry in entries]

    def seeds(self, entries: Sequence[Entry]) -> list[str]:
        """For rows that show one entry each."""
        return seed_counts([[entry] for entry in entries], self.entries)

    def seeds_by_method(self) -> list[str]:
        """For rows that show one method under each variant."""
        groups = self.by_variant()
        rows = [[entry_in(group, first.method.name) for group in groups] for first, *_ in self.by_method()]
        return seed_counts(rows, self.entries)

    def rival_groups(self) -> list[list[Entry]]:
        """The entries that are measured from the same reference."""
        return [list(self.entries)] if variants_compete(self.output) else self.by_variant()

    def reference_among(self, rivals: Sequence[Entry]) -> Entry | None:
        return next((entry for entry in reversed(rivals) if entry.method.name == self.reference), None)

    def reference_rows(self, rivals: Sequence[Entry]) -> RowsBySeed:
        return self.rows(self.reference_among(rivals))

    def with_references(self) -> list[tuple[Entry, Entry]]:
        """Each entry that has a reference, with it."""
        groups = [(group, self.reference_among(group)) for group in self.rival_groups()]
        return [(entry, reference) for group, reference in groups if reference for entry in group]


def variants_compete(output: Output) -> bool:
    return output.kind == "ablation" or (output.compare and output.kind != "summary")


def first_session(metric: str) -> int:
    return 0 if metric in ("accuracy", "base") else 1


def variant_label(entry: Entry) -> str:
    return entry.variant.label or entry.variant.name


def variant_group(entries: Sequence[Entry]) -> str:
    """A variant's heading. One that names a data set is headed by the data that was really used."""
    entry = max(entries, key=lambda entry: bool(entry.records))
    if not entry.variant.dataset:
        return entry.variant.group
    named = find_dataset(entry.variant.dataset)
    return entry.dataset_label + ("" if named.name == entry.dataset else f" (for {named.label})")


def summary_columns(groups: tuple[str, ...] = ()) -> list[Column]:
    return [Column("Avg", groups, 1), Column("PD", groups, -1), Column("Gap", groups)]


def gaps_by_seed(rows: RowsBySeed, reference: RowsBySeed) -> dict[int, float]:
    return {seed: metrics.gap(reference[seed], row) for seed, row in rows.items() if seed in reference}


def average_cell(rows: RowsBySeed) -> Number:
    """Sessions share most of their test images, so their mean is given the mean of their errors, and no less."""
    averages = {seed: metrics.average(row) for seed, row in rows.items()}
    return Number.by_seed(averages, sampling=fmean(rows.errors or [0]))


def gap_cell(rows: RowsBySeed, reference: RowsBySeed) -> Number:
    error = 0.0 if rows.entry is reference.entry else average_cell(reference).minus(average_cell(rows)).sampling
    return Number(list(gaps_by_seed(rows, reference).values()), sampling=error)


def summary_cells(rows: RowsBySeed, reference: RowsBySeed) -> Row:
    """Avg, PD and Gap. Gap is taken seed by seed, so its interval is paired."""
    drops = {seed: metrics.performance_drop(row) for seed, row in rows.items()}
    error = math.hypot(rows.errors[0], rows.errors[-1]) if len(rows.errors) > 1 else 0.0
    return [average_cell(rows), Number.by_seed(drops, sampling=error), gap_cell(rows, reference)]


def session_cells(rows: RowsBySeed, count: int) -> Row:
    cells: Row = []
    for session in range(count):
        figures = {seed: row[session] for seed, row in rows.items() if session < len(row)}
        cells.append(Number.by_seed(figures, sampling=rows.errors[session] if session < len(rows.errors) else 0.0))
    return cells


def session_columns(metric: str, count: int) -> list[Column]:
    is_loss = metric == "novel_loss"
    group = (f"{METRIC_NAMES[metric]} in each session" + ("" if is_loss else " (%)"),)
    return [Column(str(first_session(metric) + session), group, -1 if is_loss else 1) for session in range(count)]


def session_count(view: View) -> int:
    return max((len(row) for entry in view.entries for row in view.rows(entry).values()), default=1)


def entry_name(entry: Entry, view: View) -> str:
    """Where variants compete, each is named by its own label."""
    return variant_label(entry) + entry.ceiling_mark if view.output.compare else entry.method.label


def name_in_notes(entry: Entry, view: View) -> str:
    if view.output.compare or view.output.kind == "ablation":
        return variant_label(entry)
    if len(view.by_variant()) == 1:
        return entry.method.label
    return f"{entry.method.label} ({', '.join(variant_headings([entry]))})"


def backbone_names(entries: Sequence[Entry]) -> list[str]:
    """A row without a run takes the name from another row on its kind of backbone, or else from its settings."""
    described = {entry.method.backbone: entry.any_record.backbone for entry in entries if entry.any_record}
    names = []
    for entry in entries:
        kind, settings = entry.method.backbone, entry.plan.settings.backbone
        planned = Path(settings.cnn if kind == "cnn" else settings.name).name
        names.append(entry.any_record.backbone if entry.any_record else described.get(kind, planned))
    return names


def sessions_table(view: View, count: int = 0) -> Table:
    """Table 1(a) and its kin: a row per method, and a block per variant."""
    output, count = view.output, max(count, session_count(view))
    groups = view.rival_groups()
    headed = len(groups) > 1 and not output.heading
    second = output.heading or ("" if output.compare or headed or view.metric != "accuracy" else "Trainable")

    def leading(entry: Entry) -> list[Cell]:
        if not second:
            return [entry_name(entry, view)]
        return [entry_name(entry, view), variant_label(entry) if output.heading else entry.method.trainable]

    blocks = [
        Block(
            [
                [
                    *leading(e),
                    *session_cells(view.rows(e), count),
                    *summary_cells(view.rows(e), view.reference_rows(group)),
                ]
                for e in group
            ],
            (variant_group(group) or variant_label(group[0])) if headed else "",
            checks=view.checks(group),
            backbones=backbone_names(group) if output.by_backbone else (),
            seeds=view.seeds(group),
        )
        for group in groups
    ]
    columns = [Column("Conf." if output.compare else "Method")]
    if second:
        columns.append(Column(second))
    return Table([*columns, *session_columns(view.metric, count), *summary_columns()], blocks)


def variant_headings(group: Sequence[Entry]) -> tuple[str, ...]:
    return tuple(filter(None, [variant_group(group), variant_label(group[0])]))


def entry_in(group: Sequence[Entry], method: str) -> Entry | None:
    return next((entry for entry in group if entry.method.name == method), None)


def summary_table(view: View) -> Table:
    """Tables 1(b) and 3: a row per method, with Avg, PD and Gap under each variant."""
    groups = view.by_variant()
    shown = 3 if len(groups) <= 6 else 2  # as in Table 3, a wide table leaves Gap out
    columns = [
        Column("Method"),
        *(column for group in groups for column in summary_columns(variant_headings(group))[:shown]),
    ]
    rows: list[Row] = []
    for entries in view.by_method():
        method = entries[0].method.name
        cells = [summary_cells(view.rows(entry_in(group, method)), view.reference_rows(group)) for group in groups]
        rows.append([row_label(entries), *(cell for summary in cells for cell in summary[:shown])])
    checks = [view.guard.marks(entries, view.protocol) for entries in view.by_method()]
    return Table(columns, [Block(rows, checks=checks, seeds=view.seeds_by_method())])
