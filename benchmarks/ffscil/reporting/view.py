"""What one table or figure is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ffscil.reporting.names import row_name, variant_headings, variant_label
from ffscil.reporting.notes.seeds import seed_counts
from ffscil.reporting.render.table import Name, with_remark
from ffscil.reporting.sources.entry import Entry, entry_in
from ffscil.reporting.statistics.guard import Guard
from ffscil.reporting.statistics.sampling import session_errors
from ffscil.sweeps.experiment import Output


class RowsBySeed(dict[int, Sequence[float]]):
    """One entry's value in each session, by seed."""

    def __init__(self, rows: Mapping[int, Sequence[float]], entry: Entry | None, errors: Sequence[float]) -> None:
        super().__init__(rows)
        self.entry = entry
        self.errors = errors  # each session's sampling error, where the intervals include it


def variants_compete(output: Output) -> bool:
    return output.kind == "ablation" or (output.compare and output.kind != "summary")


def first_session(metric: str) -> int:
    return 0 if metric in ("accuracy", "base") else 1


@dataclass(frozen=True)
class View:
    """The entries that an output shows, under one protocol."""

    output: Output
    entries: Sequence[Entry]
    protocol: str
    reference: str  # the method that Gap is measured from
    guard: Guard
    ours: str | None = None  # the method whose rows stand last

    @property
    def metric(self) -> str:
        return self.output.metrics[0]

    def of_metric(self, metric: str) -> "View":
        return replace(self, output=self.output.model_copy(update={"metrics": [metric]}))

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

    def scored(self, entries: Sequence[Entry]) -> list[Entry]:
        """Keep the entries that have a run which was scored under this protocol."""
        return [
            entry
            for entry in entries
            if any(self.protocol in record.sessions[0].protocols for record in entry.records.values())
        ]

    def is_ours(self, entry: Entry) -> bool:
        """Where variants of our method compete, as in an ablation, only the last is ours."""
        own = [other for other in self.entries if other.method.name == self.ours]
        return any(entry is other for other in (own[-1:] if variants_compete(self.output) else own))

    def method_name(self, entries: Sequence[Entry]) -> Name:
        """Name a row that shows one method under one or more variants."""
        return row_name(entries[0].method.label, entries, self.entries, entries[0].method.name == self.ours)

    def name(self, entry: Entry) -> Name:
        """Name a row that shows one entry. Where variants compete, each has its own label."""
        label = variant_label(entry) if variants_compete(self.output) else entry.method.label
        return row_name(label, [entry], self.entries, self.is_ours(entry))

    def name_in_notes(self, entry: Entry) -> str:
        if variants_compete(self.output):
            return variant_label(entry)
        if len({other.variant.name for other in self.entries}) == 1:
            return entry.method.label
        return f"{entry.method.label} ({', '.join(variant_headings([entry]))})"

    def panel_title(self, entry: Entry) -> str:
        name = self.name_in_notes(entry)
        return with_remark(name, "ours") if self.is_ours(entry) else name

    def checks(self, entries: Sequence[Entry]) -> list[str]:
        """List the failed checks of rows that show one entry each."""
        return [self.guard.marks([entry], self.protocol) for entry in entries]

    def seeds(self, entries: Sequence[Entry]) -> list[str]:
        """List the seed counts of rows that show one entry each."""
        return seed_counts([[entry] for entry in entries], self.entries)

    def seeds_by_method(self) -> list[str]:
        """List the seed counts of rows that show one method under each variant."""
        groups = self.by_variant()
        rows = [[entry_in(group, first.method.name) for group in groups] for first, *_ in self.by_method()]
        return seed_counts(rows, self.entries)

    def rival_groups(self) -> list[list[Entry]]:
        """Group the entries that are measured from the same reference."""
        return [list(self.entries)] if variants_compete(self.output) else self.by_variant()

    def reference_among(self, rivals: Sequence[Entry]) -> Entry | None:
        return next((entry for entry in reversed(rivals) if entry.method.name == self.reference), None)

    def reference_rows(self, rivals: Sequence[Entry]) -> RowsBySeed:
        return self.rows(self.reference_among(rivals))

    def with_references(self) -> list[tuple[Entry, Entry]]:
        """Pair each entry that has a reference with it."""
        groups = [(group, self.reference_among(group)) for group in self.rival_groups()]
        return [(entry, reference) for group, reference in groups if reference for entry in group]
