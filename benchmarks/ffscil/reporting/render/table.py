"""A table, apart from the format that it is written in."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from ffscil.reporting.statistics import half_width_of_mean

CHECK, SEEDS = "Check", "Seeds"
TIE = "\N{DAGGER}"
CEILING = " [ceiling]"  # after the name of a row that breaks the protocol, and so does not compete
INTERVAL_NOTE = "Each figure is a mean over seeds with its 95% Student's t interval; a difference's is paired by seed."
SAMPLING_NOTE = (
    "The intervals of accuracy also include the sampling error of the test images, and with one seed only that. For a "
    "mean over sessions or a difference, they err on the wide side."
)


@dataclass
class Number:
    """A mean over seeds. With no values it is a dash."""

    values: Sequence[float] = ()
    digits: int = 2
    best: bool = False
    seeds: Sequence[int] = ()  # of the values, if it can be paired with the other numbers of its column
    tied: bool = False  # with the best, within the interval of their difference
    sampling: float = 0.0  # the standard error that comes from the draw of the test images, if it counts

    @classmethod
    def by_seed(cls, values: Mapping[int, float], digits: int = 2, sampling: float = 0.0) -> "Number":
        return cls(list(values.values()), digits, seeds=list(values), sampling=sampling)

    def minus(self, other: "Number") -> "Number":
        """Seed by seed, over the seeds that both have."""
        own, others = (dict(zip(number.seeds, number.values, strict=False)) for number in (self, other))
        differences = {seed: value - others[seed] for seed, value in own.items() if seed in others}
        # As if they had different test images. Methods tend to miss the same ones, so the true error is smaller.
        return Number.by_seed(differences, sampling=math.hypot(self.sampling, other.sampling))

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def text(self) -> str:
        return f"{self.mean:z.{self.digits}f}" if self.values else "-"

    @property
    def interval(self) -> float | None:
        """Half the width of the 95% Student's t interval."""
        if len(self.values) > 1 or (self.values and self.sampling):
            return half_width_of_mean(tuple(self.values), self.sampling)
        return None

    @property
    def interval_text(self) -> str:
        return "" if self.interval is None else f"{self.interval:.{self.digits}f}"


class Probability(Number):
    """A p-value, which is never rounded to zero."""

    @property
    def text(self) -> str:
        return "<0.0001" if self.mean < 0.0001 else f"{self.mean:.4f}"


Cell = str | bool | Number  # text, a mark, or a figure
Row = list[Cell]


@dataclass(frozen=True)
class Column:
    heading: str
    groups: tuple[str, ...] = ()  # headings above it, outermost first
    better: int = 0  # 1 if higher is better, -1 if lower is


@dataclass
class Block:
    """Rows that compete with each other."""

    rows: list[Row]
    heading: str = ""
    ranked: bool = True
    checks: Sequence[str] = ()  # in a table of accuracy: for each row, the checks of sanity that it fails
    backbones: Sequence[str] = ()  # for each row, if the rows are to be grouped by them
    seeds: Sequence[str] = ()  # for each row, its number of seeds, if the table's rows differ in their seeds

    def with_column(self, texts: Sequence[str]) -> "Block":
        cells = texts or [""] * len(self.rows)
        return replace(self, rows=[[*row, cell] for row, cell in zip(self.rows, cells, strict=True)])

    def split_by_backbone(self) -> list["Block"]:
        if len(set(self.backbones)) < 2:
            return [self]
        rows: dict[str, list[Row]] = {}
        for backbone, row in zip(self.backbones, self.rows, strict=True):
            rows.setdefault(backbone, []).append(row)
        last = self.backbones[-1]
        rows[last] = rows.pop(last)  # so that the last row stays last
        return [Block(own, ", ".join(filter(None, [self.heading, name])), self.ranked) for name, own in rows.items()]


@dataclass
class Table:
    columns: list[Column]
    blocks: list[Block]
    notes: list[str] = field(default_factory=list)
    name: str = ""
    title: str = ""
    context: str = ""
    protocol: str | None = None
    lead: list[str] = field(default_factory=list)  # paragraphs that stand before the table, and say what it shows

    def __post_init__(self) -> None:
        for block in self.blocks:
            rivals = [row for row in block.rows if not is_ceiling(row)]
            if not (block.ranked and rivals):
                continue
            for column, cells in zip(self.columns, zip(*rivals, strict=True), strict=True):
                if column.better:
                    _mark_best(cells, column.better)

    @property
    def caption(self) -> str:
        return f"{self.title}. {self.context}"

    @property
    def rows(self) -> list[Row]:
        return [row for block in self.blocks for row in block.rows]

    @property
    def includes_sampling(self) -> bool:
        return any(isinstance(cell, Number) and cell.sampling for row in self.rows for cell in row)

    def notes_below(self, intervals: bool) -> list[str]:
        """For the formats that show bold and ties."""
        about_intervals = [INTERVAL_NOTE, SAMPLING_NOTE] if self.includes_sampling else [INTERVAL_NOTE]
        return [*(about_intervals if intervals else []), *self.legend, *self.notes]

    @property
    def legend(self) -> list[str]:
        """The note on bold and ties, for the formats that show them."""
        numbers = [cell for row in self.rows for cell in row if isinstance(cell, Number)]
        if not any(number.best for number in numbers):
            return []
        where = " within its block" if len(self.blocks) > 1 else ""
        sentences = [f"Bold is the best mean of its column{where}."]
        if any(number.tied for number in numbers):
            sentences.append(
                f"{TIE} marks a tie with the best: the 95% interval of their difference, paired by seed, does not put "
                "the best ahead."
            )
            if self.includes_sampling:
                sentences.append("That interval includes the sampling error of the test images.")
        single = [number for number in numbers if len(number.seeds) == 1]
        if any(number.sampling for number in single):
            sentences.append("One seed does not show how much other shots and training would move a figure.")
        elif single:
            sentences.append("One seed gives no interval, so it cannot tell a lead from a tie.")
        return [" ".join(sentences)]

    def for_readers(self) -> "Table":
        """Any seed counts and marks in last columns, and rows under their backbones. CSV keeps the plain layout."""
        columns, blocks = self.columns, self.blocks
        if any(block.seeds for block in blocks):
            columns, blocks = [*columns, Column(SEEDS)], [block.with_column(block.seeds) for block in blocks]
        if any(check for block in blocks for check in block.checks):
            columns, blocks = [*columns, Column(CHECK)], [block.with_column(block.checks) for block in blocks]
        return replace(self, columns=columns, blocks=[part for block in blocks for part in block.split_by_backbone()])

    def group_rows(self) -> list[list[tuple[str, int]]]:
        """For each level of headings above the columns, its headings and the columns that each spans."""
        depth = max(len(column.groups) for column in self.columns)
        levels = []
        for level in range(depth):
            spans: list[tuple[tuple[str, ...], int]] = []
            for column in self.columns:
                path = (("",) * (depth - len(column.groups)) + column.groups)[: level + 1]
                if spans and spans[-1][0] == path:
                    spans[-1] = (path, spans[-1][1] + 1)
                else:
                    spans.append((path, 1))
            levels.append([(path[-1], span) for path, span in spans])
        return levels

    def flat_headings(self) -> list[str]:
        """One line of headings, with the groups' names only where they are needed to tell columns apart."""
        plain = [column.heading for column in self.columns]
        if len(set(plain)) == len(plain) and not any(len(column.groups) > 1 for column in self.columns):
            return plain
        return [" ".join(filter(None, [*column.groups, column.heading])) for column in self.columns]


def is_ceiling(row: Row) -> bool:
    return isinstance(row[0], str) and CEILING in row[0]


def _mark_best(cells: Iterable[Cell], direction: int) -> None:
    numbers = [cell for cell in cells if isinstance(cell, Number) and cell.values]
    shown = [direction * float(number.text) for number in numbers]  # figures that look equal are all best
    for number, figure in zip(numbers, shown, strict=True):
        number.best = len(numbers) > 1 and figure == max(shown)
    leaders = [number for number in numbers if number.best]
    for number in numbers:
        number.tied = not number.best and any(_is_tie(leader, number, direction) for leader in leaders)


def _is_tie(leader: Number, other: Number, direction: int) -> bool:
    lead = leader.minus(other)
    return lead.interval is not None and direction * lead.mean <= lead.interval
