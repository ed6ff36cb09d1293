"""The table of a grid, whose lines its figure shares: each metric's Avg against one setting."""

from dataclasses import dataclass, field, replace
from typing import Any

from ffscil.reporting.names import METRIC_NAMES, row_name
from ffscil.reporting.notes.seeds import seed_counts
from ffscil.reporting.render.table import Block, Column, Name, Number, Row, Table
from ffscil.reporting.sources.entry import Entry
from ffscil.reporting.tables.accuracy import average_cell
from ffscil.reporting.view import View
from ffscil.sweeps.grid import point_text, value_text

SPACES = str.maketrans("._", "  ")
SETTING_NAMES = {
    "shots": "Shots per novel class",
    "federation.clients": "Number of clients",
    "federation.rounds": "Rounds per few-shot task",
    "federation.base_rounds": "Rounds in the base task",
    "federation.class_share": "Share of classes per client",
    "federation.alpha": "Dirichlet concentration",
    "federation.dropout": "Client dropout",
    "backbone.size": "Image size (px)",
    "upload.bits": "Bits per uploaded value",
}


@dataclass
class Line:
    """One method under one variant, with every other setting of the grid held still."""

    label: str
    printed: str  # with names in place of the settings' keys
    entries: dict[str, Entry] = field(default_factory=dict)  # by the text of the setting's value

    def name(self, view: View) -> Name:
        entries = list(self.entries.values())
        row = row_name(self.label, entries, view.entries)
        return Name(row, self.printed, "", row.cites, row.marks, entries[0].method.name == view.ours)


def setting_name(key: str) -> str:
    """Name a setting in words, so that method.few_shot_rate is "Few shot rate"."""
    return (
        SETTING_NAMES.get(key) or key.removeprefix("method.").replace("federation.", "").translate(SPACES).capitalize()
    )


def axis_name(view: View) -> Name:
    return Name(view.output.setting, view.output.axis or setting_name(view.output.setting))


def grid_lines(view: View) -> list[Line]:
    setting = view.output.setting
    several_variants = len({entry.variant.origin.name for entry in view.entries}) > 1
    lines: dict[tuple[str, str, str], Line] = {}
    for entry in (entry for group in view.by_method() for entry in group):
        origin, point, known = entry.variant.origin, entry.variant.point, entry.plan.flat
        # A method that lacks one of the other settings has one line, and not a copy for each of its values.
        held = {key: value for key, value in point.items() if key != setting and key in known}
        variant_name = (origin.label or origin.name) if several_variants else ""
        label, printed = (
            ", ".join(filter(None, [entry.method.label, variant_name, point_text(own)]))
            for own in (held, {key.rpartition(".")[2].translate(SPACES): value for key, value in held.items()})
        )
        line = lines.setdefault((entry.method.name, origin.name, point_text(held)), Line(label, printed))
        line.entries[value_text(point[setting])] = entry
    return list(lines.values())


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def grid_values(view: View) -> list[Any]:
    """List the setting's values: numbers in ascending order, and anything else in the file's."""
    given = [entry.variant.point[view.output.setting] for entry in view.entries]
    values = list({value_text(value): value for value in given}.values())
    return sorted(values) if all(map(is_number, values)) else values


def grid_average(view: View, entry: Entry | None, metric: str) -> Number:
    return replace(average_cell(view.rows(entry, metric)), seeds=())  # this table marks no ties


def metric_label(metric: str) -> str:
    return f"{METRIC_NAMES[metric]}, Avg" + ("" if metric == "novel_loss" else " (%)")


def grid_table(view: View) -> Table:
    """Tabulate the figure's points: a row for each line, and a column for each metric and value."""
    lines, texts = grid_lines(view), [value_text(value) for value in grid_values(view)]
    columns = [Column("Method")]
    for metric in view.output.metrics:
        groups = (metric_label(metric), axis_name(view))
        columns += [Column(text, groups, -1 if metric == "novel_loss" else 1) for text in texts]
    rows: list[Row] = []
    for line in lines:
        cells = [grid_average(view, line.entries.get(text), metric) for metric in view.output.metrics for text in texts]
        rows.append([line.name(view), *cells])
    checks = [view.guard.marks(list(line.entries.values()), view.protocol) for line in lines]
    seeds = seed_counts([[line.entries.get(text) for text in texts] for line in lines], view.entries)
    return Table(columns, [Block(rows, checks=checks, seeds=seeds)])
