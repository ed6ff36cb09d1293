"""The UOPP paper's printed figures, and tables that set ours beside them. The two never share a cell."""

import csv
import re
from dataclasses import dataclass, replace
from functools import cache

from ffscil.io.paths import package_dir
from ffscil.plan import OWN, SHOT_RULE
from ffscil.protocol.metrics import RELEASED, STRICT
from ffscil.registry import find_dataset
from ffscil.reporting.names import row_name, variant_headings
from ffscil.reporting.render.table import Block, Column, Name, Number, Row, Table
from ffscil.reporting.sources.entry import Entry
from ffscil.reporting.tables.accuracy import sessions_table, summary_cells
from ffscil.reporting.view import View

SOURCE = 'Published figures: Ma\'sum et al., "Federated Few-Shot Class-Incremental Learning", ICLR 2025, as printed.'
PAPER_PROFILE, PAPER_METHOD = "paper", "uopp"  # the printed Gaps are measured from that method
# A run that changes a setting which begins like one of these is no longer at its profile's scale.
SCALE_SETTINGS = ("backbone.", "split.", "federation.client_images", "federation.base_rounds", "federation.rounds")
SLIPS = {
    "1a": "In Table 1(a), TARGET and PILoRA equal session 0 x 60 / (60 + 5t): they never name a novel class.",
    "A6": "Table A6's CUB-200 averages cover 9 of the 11 sessions.",
    "A7": "Table A7's 1-shot Fed-DualP row repeats its 3-shot row, and disagrees with Table 1(b).",
    "A10": "Five of Table A10's 1-shot Gaps are taken from UOPP's 5-shot Avg.",
    "A12": "Table A12's PD uses session 7, not 8 (UOPP, 5-shot: printed 0.01, from its own row 17.60).",
    "A14": "PILoRA has a row in Table A14, but none in A12 or A13.",
}


@dataclass(frozen=True)
class PublishedRow:
    table: str
    dataset: str
    metric: str
    method: str
    shots: int
    sessions: list[float]
    avg: float
    pd: float
    gap: float

    def summary(self) -> Row:
        return [Number([self.avg]), Number([self.pd]), Number([self.gap])]


@cache
def published_rows() -> list[PublishedRow]:
    with (package_dir("ffscil.experiments") / "published.csv").open(newline="", encoding="utf-8") as file:
        return [
            PublishedRow(
                table=row["table"],
                dataset=row["dataset"],
                metric=row["metric"],
                method=row["method"],
                shots=int(row["shots"]),
                sessions=[float(figure) for figure in row["sessions"].split()],
                avg=float(row["avg"]),
                pd=float(row["pd"]),
                gap=float(row["gap"]),
            )
            for row in csv.DictReader(file)
        ]


def _has_the_papers_shots(entry: Entry) -> bool:
    """In the release each client draws its own shots. With one client there is no difference."""
    federation = entry.plan.settings.federation
    return federation.few_shot_images == OWN or (federation.clients == 1 and federation.few_shot_images == "shared")


def _source_notes(view: View) -> list[str]:
    notes = [SOURCE, *(SLIPS[table] for table in view.output.published if table in SLIPS)]
    if not all(map(_has_the_papers_shots, view.entries)):
        notes.append(
            "The paper's clients each draw their own shots, so no published figure stands beside runs under another "
            f"rule. Its rule is {SHOT_RULE}={OWN}."
        )
    records = [record for entry in view.entries for record in entry.records.values()]
    stand_in = any(entry.dataset != (entry.variant.dataset or "cifar100") for entry in view.entries)
    if stand_in or not records or any(record.profile != PAPER_PROFILE or record.partial_data for record in records):
        return [
            "The scales are not comparable: the published figures come from the full data sets with ViT-B/16 at "
            "224 px or ResNet-18, and the measured ones from other data or another profile.",
            *notes,
        ]
    if changed := sorted({key for record in records for key in record.variant if key.startswith(SCALE_SETTINGS)}):
        return [f"The scales are not comparable: the measured figures have their own {', '.join(changed)}.", *notes]
    return [
        "Measured at the paper's scale. Its release cannot be run, so what produced its figures is unconfirmed.",
        *notes,
    ]


def _with_source(table: Table, view: View) -> Table:
    """Add the notes on the published values. The first, on whether the scales agree, stands under the table too."""
    notes = _source_notes(view)
    table.notes += notes
    table.key.append(re.split(r"[:.]", notes[0])[0] + ".")
    return table


def _counterpart(view: View, entry: Entry, metric: str) -> PublishedRow | None:
    if not _has_the_papers_shots(entry):
        return None
    wanted = (entry.variant.dataset or "cifar100", metric, entry.plan.settings.shots)
    # An ablation's row is published under its own letter.
    name = entry.variant.name if view.output.compare else entry.plan.method.label
    rows = (row for table in view.output.published for row in published_rows() if row.table == table)
    return next((row for row in rows if (row.dataset, row.metric, row.shots) == wanted and row.method == name), None)


def comparison_table(view: View) -> Table:
    """Show Avg, PD and Gap as published, and as measured under both protocols."""
    blocks = []
    groups = view.rival_groups()
    for metric in view.output.metrics:
        views = [replace(view.of_metric(metric), protocol=name) for name in (RELEASED, STRICT)]
        for group in groups:
            rows: list[Row] = []
            for entry in group:
                printed = _counterpart(view, entry, metric)
                ours = [cell for one in views for cell in summary_cells(one.rows(entry), one.reference_rows(group))]
                label = entry.variant.name if view.output.compare else entry.method.label
                name = row_name(label, [entry], view.entries, view.is_ours(entry))
                rows.append([name, *(printed.summary() if printed else [Number(), Number(), Number()]), *ours])
            heading: list[str] = [metric] if len(view.output.metrics) > 1 else []
            if len(groups) > 1:
                heading += variant_headings(group)
            blocks.append(Block(rows, Name.joined(heading), checks=view.checks(group), seeds=view.seeds(group)))
    sources = ("Published", f"Measured, {RELEASED}", f"Measured, {STRICT}")
    columns = [
        Column(name, (source,), better) for source in sources for name, better in (("Avg", 1), ("PD", -1), ("Gap", 0))
    ]
    return _with_source(Table([Column("Method"), *columns], blocks), view)


def sessions_with_published(view: View) -> Table:
    """Make Table A6, whose blocks of published rows are never ranked against the measured ones."""
    wanted = dict.fromkeys(entry.variant.dataset or "cifar100" for entry in filter(_has_the_papers_shots, view.entries))
    printed = [row for row in published_rows() if row.table in view.output.published and row.dataset in wanted]
    count = max((len(row.sessions) for row in printed), default=0)
    table = sessions_table(view, count)
    leading = sum(isinstance(cell, str) for cell in table.rows[0])
    blocks = []
    for dataset in wanted:
        rows: list[Row] = [
            [
                f"{row.method} (published)",
                *[""] * (leading - 1),
                *(Number(row.sessions[session : session + 1]) for session in range(len(table.columns) - leading - 3)),
                *row.summary(),
            ]
            for row in printed
            if row.dataset == dataset
        ]
        if rows:
            blocks.append(
                Block(rows, f"{find_dataset(dataset).label}: published figures only, not run here", ranked=False)
            )
    table.blocks = [*blocks, *table.blocks] if view.ours else [*table.blocks, *blocks]
    return _with_source(table, view)
