"""A table, apart from the format that it is written in."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Literal, Self

from ffscil.reporting.statistics.intervals import half_width_of_mean

CHECK, SEEDS, MARKS = "Check", "Seeds", "Marks"
TIE = "\N{DAGGER}"
CEILING = " [ceiling]"  # after the name of a row that breaks the protocol, and so does not compete
REFERENCE = " [ref]"  # after the name of a row with runs that come with ffscil
ADD_ON, FAILED_CHECK, DEPARTS, KEEPS_IMAGES, UNHELD_CLASSES, FEWER_SEEDS, UNTUNED, OTHER_WEIGHTS = "acdinsuw"
USES_NAMES = "t"
MARK_MEANINGS = {
    ADD_ON: "with an add-on",
    FAILED_CHECK: "fails a sanity check",
    DEPARTS: "departs from its paper",
    KEEPS_IMAGES: "stores images",
    UNHELD_CLASSES: "never saw some class",
    FEWER_SEEDS: "fewer or other seeds",
    USES_NAMES: "uses the text of class names",
    UNTUNED: "less tuned",
    OTHER_WEIGHTS: "other weights",
}
SPREAD_NOTES = {
    "ci": "Each value is a mean over seeds with its 95% Student's t interval; a difference's is paired by seed.",
    "sd": "Each value is a mean over seeds with their standard deviation; a difference's is paired by seed.",
}
SAMPLING_NOTE = (
    "The intervals of accuracy also include the sampling error of the test images, and with one seed only that. For a "
    "mean over sessions or a difference, they err on the wide side."
)
USUAL_DIGITS = 2

Spread = Literal["", "ci", "sd"]  # nothing, the 95% interval or the standard deviation


@dataclass(frozen=True)
class Style:
    """How an author wants the tables of a report to look."""

    decimals: int = USUAL_DIGITS
    spread: Spread = ""
    second_best: bool = False
    citations: bool = True


class Name(str):
    """A label as CSV files hold it, together with what a paper shows in its place."""

    printed: str
    latex: str  # if it is not empty, the author's own LaTeX
    cites: Sequence[str]
    marks: str  # keys of MARK_MEANINGS
    is_ours: bool

    def __new__(
        cls,
        text: str,
        printed: str = "",
        latex: str = "",
        cites: Sequence[str] = (),
        marks: Iterable[str] = "",
        is_ours: bool = False,
    ) -> Self:
        name = super().__new__(cls, text)
        name.printed, name.latex, name.cites = printed or str(text), latex, cites
        name.marks, name.is_ours = "".join(sorted(set(marks))), is_ours
        return name

    @classmethod
    def of(cls, text: str) -> "Name":
        return text if isinstance(text, Name) else cls(text)

    @classmethod
    def joined(cls, parts: Iterable[str]) -> "Name":
        """Join the parts that are not empty with commas."""
        names = [cls.of(part) for part in parts if part]
        if len(names) == 1:
            return names[0]
        cites = [key for name in names for key in name.cites]
        return cls(", ".join(names), ", ".join(name.printed for name in names), cites=cites)

    def with_marks(self, marks: str) -> "Name":
        return Name(self, self.printed, self.latex, self.cites, self.marks + marks, self.is_ours)

    @property
    def in_paper(self) -> str:
        return with_remark(self.printed, "ours") if self.is_ours else self.printed


def with_remark(label: str, remark: str) -> str:
    """Put a remark in brackets after a label, or into the brackets that it ends with."""
    return f"{label[:-1]}, {remark})" if label.endswith(")") else f"{label} ({remark})"


@dataclass
class Number:
    """A mean over seeds. With no values it is a dash."""

    values: Sequence[float] = ()
    digits: int = USUAL_DIGITS
    best: bool = False
    seeds: Sequence[int] = ()  # of the values, if it can be paired with the other numbers of its column
    tied: bool = False  # with the best, within the interval of their difference
    sampling: float = 0.0  # the standard error that comes from the draw of the test images, if it counts
    second: bool = False

    @classmethod
    def by_seed(cls, values: Mapping[int, float], digits: int = USUAL_DIGITS, sampling: float = 0.0) -> "Number":
        return cls(list(values.values()), digits, seeds=list(values), sampling=sampling)

    def minus(self, other: "Number") -> "Number":
        """Subtract seed by seed, over the seeds that both have."""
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
        """Give half the width of the 95% Student's t interval."""
        if len(self.values) > 1 or (self.values and self.sampling):
            return half_width_of_mean(tuple(self.values), self.sampling)
        return None

    def spread_text(self, spread: Spread) -> str:
        """Give what follows the sign of plus or minus, or nothing if this number has no such spread."""
        if spread == "sd" and len(self.values) > 1:
            return f"{stdev(self.values):.{self.digits}f}"
        if spread == "ci" and self.interval is not None:
            return f"{self.interval:.{self.digits}f}"
        return ""


class Probability(Number):
    """A p-value, which is never rounded to zero."""

    @property
    def text(self) -> str:
        return "<0.0001" if self.mean < 0.0001 else f"{self.mean:.4f}"


Cell = str | bool | Number  # text, a tick, or a value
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
    checks: Sequence[str] = ()  # in a table of accuracy: for each row, the sanity checks that it fails
    backbones: Sequence[str] = ()  # for each row, if the rows are to be grouped by them
    seeds: Sequence[str] = ()  # for each row, its number of seeds, if the table's rows differ in their seeds

    def with_column(self, texts: Sequence[str]) -> "Block":
        cells = texts or [""] * len(self.rows)
        return replace(self, rows=[[*row, cell] for row, cell in zip(self.rows, cells, strict=True)])

    def with_marks(self, marks: Sequence[str]) -> "Block":
        """Add a mark, or none, to the name of each row."""
        rows = list(self.rows)
        for position, mark in enumerate(marks):
            name, *cells = rows[position]
            if mark and isinstance(name, str):
                rows[position] = [Name.of(name).with_marks(mark), *cells]
        return replace(self, rows=rows)

    def split_by_backbone(self) -> list["Block"]:
        if len(set(self.backbones)) < 2:
            return [self]
        rows: dict[str, list[Row]] = {}
        for backbone, row in zip(self.backbones, self.rows, strict=True):
            rows.setdefault(backbone, []).append(row)
        last = self.backbones[-1]
        rows[last] = rows.pop(last)  # so that the last row stays last
        return [Block(own, Name.joined([self.heading, name]), self.ranked) for name, own in rows.items()]


@dataclass
class Table:
    columns: list[Column]
    blocks: list[Block]
    notes: list[str] = field(default_factory=list)  # all of them, for the CSV file, the HTML page and wandb
    name: str = ""
    title: str = ""
    context: str = ""
    protocol: str | None = None
    lead: list[str] = field(default_factory=list)  # paragraphs that stand before the table, and say what it shows
    # If a table has a short context, it is for a paper's caption, and only its key and alerts stand under the table.
    short_context: str = ""
    key: list[str] = field(default_factory=list)  # short sentences on its columns
    authors_note: str = ""  # from the experiment's file; it always stands under the table
    alerts: list[str] = field(default_factory=list)  # the notes that the terminal and the Markdown show too
    style: Style = Style()

    def __post_init__(self) -> None:
        for block in self.blocks:
            rivals = [row for row in block.rows if CEILING not in name_of(row)]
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
    def numbers(self) -> list[Number]:
        return [cell for row in self.rows for cell in row if isinstance(cell, Number)]

    @property
    def includes_sampling(self) -> bool:
        return any(number.sampling for number in self.numbers)

    @property
    def marks(self) -> dict[str, str]:
        """Give the meaning of each mark that some row has."""
        used = "".join(name_of(row).marks for row in self.rows)
        return {mark: meaning for mark, meaning in MARK_MEANINGS.items() if mark in used}

    @property
    def marks_legend(self) -> list[str]:
        """Explain what the rows' names and the column of marks say, for the formats other than LaTeX."""
        meanings = [f"{mark}: {meaning}" for mark, meaning in self.marks.items()]
        if any(REFERENCE in name_of(row) for row in self.rows):
            meanings.append(f"{REFERENCE.strip()}: runs that come with ffscil")
        return [f"{'; '.join(meanings)}."] if meanings else []

    @property
    def legend(self) -> list[str]:
        """Explain bold and ties, for the formats that show them."""
        numbers = self.numbers
        if not any(number.best for number in numbers):
            return []
        where = " within its block" if len(self.blocks) > 1 else ""
        sentences = [f"Bold is the best mean of its column{where}."]
        if self.style.second_best:
            sentences.append("The second best is underlined.")
        if any(number.tied for number in numbers):
            sentences.append(
                f"{TIE} marks a tie with the best: the 95% interval of their difference, paired by seed, does not put "
                "the best ahead."
            )
            if self.includes_sampling:
                sentences.append("That interval includes the sampling error of the test images.")
        single = [number for number in numbers if len(number.seeds) == 1]
        if any(number.sampling for number in single):
            sentences.append("One seed does not show how much other shots and training would move a value.")
        elif single:
            sentences.append("One seed gives no interval, so it cannot tell a lead from a tie.")
        return [" ".join(sentences)]

    def spread_notes(self, spread: Spread) -> list[str]:
        if not spread:
            return []
        return [SPREAD_NOTES[spread], *([SAMPLING_NOTE] if spread == "ci" and self.includes_sampling else [])]

    def in_style(self, style: Style) -> "Table":
        """Copy the table with the author's decimals. Values that then look equal are all best."""

        def styled(cell: Cell) -> Cell:
            if not isinstance(cell, Number):
                return cell
            return replace(cell, digits=style.decimals if cell.digits == USUAL_DIGITS else cell.digits)

        blocks = [replace(block, rows=[list(map(styled, row)) for row in block.rows]) for block in self.blocks]
        return replace(self, blocks=blocks, style=style)

    def for_readers(self) -> "Table":
        """Put any seed counts, failed checks and marks in last columns, and the rows under their backbones."""
        columns, blocks = self.columns, self.blocks
        further: dict[str, list[Sequence[str]]] = {
            SEEDS: [block.seeds for block in blocks],
            CHECK: [block.checks for block in blocks],
            MARKS: [[" ".join(name_of(row).marks) for row in block.rows] for block in blocks],
        }
        for heading, texts in further.items():
            if any(map(any, texts)):
                columns = [*columns, Column(heading)]
                blocks = [block.with_column(own) for block, own in zip(blocks, texts, strict=True)]
        return replace(self, columns=columns, blocks=[part for block in blocks for part in block.split_by_backbone()])

    def for_paper(self) -> "Table":
        """Turn failed checks and uneven seeds into marks on the rows' names, and put rows under their backbones."""
        counts = {count for block in self.blocks for text in block.seeds for count in _seed_counts(text)}

        def has_fewer(text: str) -> bool:
            """With equal counts, the rows differ in which seeds they have, so all are marked."""
            return any(len(counts) == 1 or count < max(counts) for count in _seed_counts(text))

        blocks = []
        for block in self.blocks:
            marked = block.with_marks([FAILED_CHECK if failed else "" for failed in block.checks])
            marked = marked.with_marks([FEWER_SEEDS if has_fewer(text) else "" for text in block.seeds])
            blocks += marked.split_by_backbone()
        return replace(self, blocks=blocks)

    def flat_headings(self) -> list[str]:
        """Give one line of headings, with the groups' names only where they are needed to tell columns apart."""
        plain = [column.heading for column in self.columns]
        if len(set(plain)) == len(plain) and not any(len(column.groups) > 1 for column in self.columns):
            return plain
        return [" ".join(filter(None, [*column.groups, column.heading])) for column in self.columns]


def name_of(row: Row) -> Name:
    return Name.of(row[0] if isinstance(row[0], str) else "")


def group_rows(columns: Sequence[Column]) -> list[list[tuple[str, int]]]:
    """List, for each level of headings above the columns, its headings and how many columns each spans."""
    depth = max(len(column.groups) for column in columns)
    levels = []
    for level in range(depth):
        spans: list[tuple[tuple[str, ...], int]] = []
        for column in columns:
            path = (("",) * (depth - len(column.groups)) + column.groups)[: level + 1]
            if spans and spans[-1][0] == path:
                spans[-1] = (path, spans[-1][1] + 1)
            else:
                spans.append((path, 1))
        levels.append([(path[-1], span) for path, span in spans])
    return levels


def _seed_counts(text: str) -> list[int]:
    """Read a text such as 3/3/1. A count of 0 is left out, since dashes show it."""
    return [int(count) for count in text.split("/") if count != "0"]


def _mark_best(cells: Iterable[Cell], direction: int) -> None:
    numbers = [cell for cell in cells if isinstance(cell, Number) and cell.values]
    shown = [direction * float(number.text) for number in numbers]  # values that look equal are all best
    ranking = sorted(shown, reverse=True)
    for number, value in zip(numbers, shown, strict=True):
        number.best = len(numbers) > 1 and value == ranking[0]
        number.second = len(numbers) > 2 and value == ranking[1] and not number.best
    leaders = [number for number in numbers if number.best]
    for number in numbers:
        number.tied = not number.best and any(_is_tie(leader, number, direction) for leader in leaders)


def _is_tie(leader: Number, other: Number, direction: int) -> bool:
    lead = leader.minus(other)
    interval = lead.interval
    return interval is not None and direction * lead.mean <= interval
