"""A study's records on one data set, on their way into a report."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ffscil.io.files import hash_json
from ffscil.io.paths import with_paths_hashed
from ffscil.plan import describe
from ffscil.reporting.figures import COLOURS, MARKERS
from ffscil.reporting.render.document import Document, Plot
from ffscil.reporting.render.table import Number, Row, Table
from ffscil.studies.record import StudyRecord

UNEVEN_NOTE = "The means are over different seeds. A difference between two rows uses only the seeds that both have."


def _seed_count(row: Row) -> int:
    return max((len(cell.values) for cell in row if isinstance(cell, Number)), default=0)


def draw_series(axes: Axes, x: Sequence[float], y: Sequence[float], name: str, index: int, line: str = "-") -> None:
    colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
    axes.plot(x, y, gid=name, color=colour, marker=marker, linestyle=line, linewidth=0.9, markersize=3.2)
    axes.grid(True)


@dataclass(frozen=True)
class Findings:
    """The chosen records, which also supply the caption and the notes of each table that is added."""

    document: Document
    settings: Mapping[str, Any]
    overrides: Mapping[str, Any]
    records: list[StudyRecord]
    cases: int
    warnings: Sequence[str] = ()  # for every table

    def of(self, **changes: Any) -> list[StudyRecord]:
        """Give the records of the case with these changes, in the order of their seeds."""
        wanted = with_paths_hashed({**self.settings, **changes})
        return sorted((record for record in self.records if record.settings == wanted), key=lambda record: record.seed)

    @property
    def dataset(self) -> str:
        return self.records[0].dataset

    @property
    def scale(self) -> str:
        return f"{self.records[0].data_label}, profile {self.records[0].profile}"

    @property
    def _seeds(self) -> int:
        return len({record.seed for record in self.records})

    @property
    def _fewest_seeds(self) -> int:
        """Count the seeds of the case that has fewest, among those with a run."""
        return min(Counter(hash_json(record.settings) for record in self.records).values())

    @property
    def context(self) -> str:
        changed = f" with {describe(with_paths_hashed(self.overrides))}" if self.overrides else ""
        if self._fewest_seeds < self._seeds:
            return f"{self.scale}{changed}; up to {self._seeds} seeds, and as few as {self._fewest_seeds}."
        return f"{self.scale}{changed}; {self._seeds} {'seed' if self._seeds == 1 else 'seeds'}."

    def add_table(self, name: str, title: str, table: Table, show: bool = False) -> None:
        missing = self.cases * self._seeds - len(self.records)
        notes = [*table.notes, *self.records[0].notes, *self.warnings]
        if missing > 0:
            notes.append(f"{missing} runs are missing (a dash, or fewer seeds). Repeat the sweep to fill them.")
        if self._fewest_seeds < self._seeds:
            notes.insert(0, UNEVEN_NOTE)
            blocks = [replace(block, seeds=[str(_seed_count(row)) for row in block.rows]) for block in table.blocks]
            table = replace(table, blocks=blocks)
        table = replace(table, name=f"{self.dataset}_{name}", title=title, context=self.context, notes=notes)
        self.document.add_table(table, show)

    def add_plot(self, name: str, title: str, draw: Callable[["Findings"], Figure]) -> None:
        self.document.add_plot(Plot(f"{self.dataset}_{name}", title, self.context, None, self.scale), draw, self)
