"""Tables as floats that go into a paper unedited. They need booktabs, graphicx and amssymb.

A table is set at 10 pt and scaled to between 7 and 8.5 pt. The widths here are estimates at 10 pt, which choose the
kind of float and where a table folds. TeX then measures the table in the paper's own font, and fits it.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from ffscil.reporting.render.latex_text import citation, escape, flowing, label, unnumbered
from ffscil.reporting.render.table import Cell, Name, Number, Spread, Table, group_rows, name_of

COLUMN_POINTS = 229 / 0.75  # a column of a two-column paper, with text of 7.5 pt
PAGE_POINTS = 397 / 0.72  # a line of 5.5 inches, as ICLR and NeurIPS have, with text of 7.2 pt
FOLD_POINTS = 345 / 0.72  # the shorter line of LaTeX's `article`, which each part of a folded table fits
GAP_POINTS, CITATION_POINTS, LONGEST_TEXT_POINTS = 4, 22, 170
LINES_PER_PAGE = 45  # a longer table would run off the page
LINES_PER_PART = 39  # of a table that goes on in further floats; such a part can still be turned sideways
NOTE_LETTERS = {"table": 180, "table*": 300}  # what three lines of notes hold
POINTER = "See the appendix."
SPREAD_KEYS = {"ci": r"$\pm$: 95\% interval.", "sd": r"$\pm$: standard deviation."}
NOTES = r"\smallskip\resizebox{\linewidth}{!}{\parbox[t]{1.41\linewidth}{\fontsize{10}{12}\selectfont\raggedright"
# Where 7 pt is too wide, it tries narrower gaps, then no citations in the rows, and at last turns the table sideways.
FIT = r"""\providecommand{\ffscilfit}[1]{{\fontsize{10}{11.5}\selectfont\providecommand{\citep}{\cite}%
  \def\textbf##1{{\fontseries{b}\selectfont##1}}\tabcolsep=5pt\sbox0{#1}%
  \ifdim.8\wd0>\linewidth\tabcolsep=3.5pt\sbox0{#1}\fi
  \ifdim.703\wd0>\linewidth\tabcolsep=2pt\sbox0{#1}\fi
  \ifdim.703\wd0>\linewidth\def\citep##1{\unskip}\sbox0{#1}\fi
  \ifdim.703\wd0>\linewidth\ifdim\dimexpr\ht0+\dp0<\wd0\sbox0{\scalebox{.88}{\rotatebox{90}{\usebox0}}}\fi\fi
  \resizebox{\ifdim.85\width>\linewidth\linewidth\else.85\width\fi}{!}{\usebox0}}}"""


def _points(text: str) -> float:
    """Estimate the width of a text in Computer Modern, which is the widest of the usual fonts."""
    return sum(
        3.1 if letter in " .,:;()ijlt" else 7.4 if letter.isupper() or letter in "+=%m" else 5 for letter in text
    )


@dataclass(frozen=True)
class Text:
    """A cell in LaTeX, with the room that it takes."""

    latex: str
    points: float
    lines: float = 1


def _stacked(lines: Sequence[str], alignment: str, baseline: str) -> str:
    if len(lines) == 1:
        return lines[0]
    return rf"\begin{{tabular}}[{baseline}]{{@{{}}{alignment}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _wrapped(text: str, points: float, alignment: str, baseline: str) -> Text:
    """Break a text between its words into lines of about this width."""
    if _points(text) <= points:
        return Text(escape(text), _points(text))
    lines: list[str] = []
    for word in re.findall(r"\S{1,30}", text):
        if lines and _points(f"{lines[-1]} {word}") <= points:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return Text(_stacked([*map(escape, lines)], alignment, baseline), max(map(_points, lines)), len(lines))


def _heading(text: str, points: float, alignment: str = "c") -> Text:
    name = Name.of(text)
    if name.latex:
        return Text(name.latex, _points(name.printed))
    return _wrapped(name.in_paper, points, alignment, "b")


def _name(name: Name, cites: bool, points: float = LONGEST_TEXT_POINTS) -> Text:
    text = _wrapped(name.in_paper, points, "l", "t")
    if name.latex:
        text = Text(name.latex + " (ours)" * name.is_ours, _points(name.in_paper))
    latex = rf"\textbf{{{text.latex}}}" if name.is_ours else text.latex
    if name.marks:
        latex += rf"$^{{{name.marks}}}$"
    if cites and name.cites:
        latex += f" {citation(name)}"
    return Text(latex, text.points + 4 * len(name.marks), text.lines)


def _number(number: Number, table: Table, spread: Spread, is_stacked: bool) -> Text:
    latex = number.text.replace("-", "$-$").replace("<", "$<$") if number.values else "--"
    points = _points(number.text) + 3 * number.text.startswith("-")
    if number.best:
        latex = rf"\textbf{{{latex}}}"
    if number.second and table.style.second_best:
        latex = rf"\underline{{{latex}}}"
    tie = r"\rlap{$^\dagger$}" * number.tied  # it takes no width, so that the digits stay aligned
    if not (after := number.spread_text(spread)):
        return Text(latex + tie, points)
    if is_stacked:
        below = rf"[-2pt]$\pm${after}"  # closer to its own mean than to the next row
        return Text(_stacked([latex + tie, below], "r", "t"), max(points, 8 + _points(after)), 1.85)
    return Text(rf"{latex}$\pm${after}{tie}", points + 8 + _points(after))


@dataclass(frozen=True)
class Layout:
    """A table with each of its cells in LaTeX."""

    table: Table
    cells: list[list[Text]]  # by row and column
    headings: list[Text]
    alignments: list[str]

    @classmethod
    def of(cls, table: Table, spread: Spread, is_stacked: bool) -> "Layout":
        def text(cell: Cell) -> Text:
            if isinstance(cell, Number):
                return _number(cell, table, spread, is_stacked)
            if isinstance(cell, str):
                return _name(Name.of(cell), table.style.citations)
            return Text(r"\checkmark" if cell else "--", 9)

        cells = [[text(cell) for cell in row] for row in table.rows]
        alignments, headings = [], []
        for at, column in enumerate(table.columns):
            kinds = {type(row[at]) for row in table.rows}
            alignment = "c" if bool in kinds else "r" if any(issubclass(kind, Number) for kind in kinds) else "l"
            alignments.append(alignment)
            headings.append(_heading(column.heading, max(32, *(row[at].points for row in cells)), alignment))
        return cls(table, cells, headings, alignments)

    def _column_points(self, at: int) -> float:
        return GAP_POINTS + max(self.headings[at].points, *(row[at].points for row in self.cells))

    def _spans(self, shown: Sequence[int]) -> list[list[tuple[Text, Sequence[int]]]]:
        """List, for each level of headings above these columns, each heading with the columns below it."""
        levels = []
        for level in group_rows([self.table.columns[at] for at in shown]):
            spans, start = [], 0
            for heading, span in level:
                below, start = shown[start : start + span], start + span
                spans.append((_heading(heading, max(45, sum(map(self._column_points, below)))), below))
            levels.append(spans)
        return levels

    def points(self, shown: Sequence[int]) -> float:
        """Estimate the width of these columns, where a heading may be wider than the columns below it."""
        widths = [sum(map(self._column_points, shown))]
        for spans in self._spans(shown):
            widths.append(sum(max(text.points + GAP_POINTS, sum(map(self._column_points, own))) for text, own in spans))
        return max(widths)

    def folds(self) -> list[list[int]]:
        """Divide the columns evenly among the fewest parts that fit a page's width. Each part repeats the names."""
        columns = self.table.columns
        everything = list(range(len(columns)))
        # Columns such as Avg and PD stay together under their heading, unless that spans most of the table.
        units = [list(unit) for _, unit in groupby(everything[1:], lambda at: columns[at].groups)]
        units = [part for unit in units for part in ([unit] if len(unit) <= 4 else [[at] for at in unit])]
        parts = [everything]
        for count in range(2, len(units) + 1):
            if max(map(self.points, parts)) <= (PAGE_POINTS if len(parts) == 1 else FOLD_POINTS):
                break
            size = math.ceil(len(units) / count)
            parts = [[0, *(at for unit in units[i : i + size] for at in unit)] for i in range(0, len(units), size)]
        return parts

    def head_lines(self, shown: Sequence[int]) -> float:
        levels = [[text for text, _ in spans] for spans in self._spans(shown)]
        return sum(0.5 + max(text.lines for text in level) for level in [*levels, [self.headings[at] for at in shown]])

    def row_lines(self, shown: Sequence[int]) -> list[float]:
        """Count the lines of each row. The first of a block also has its rule and its heading."""
        above = [[0.5 + bool(block.heading), *[0] * (len(block.rows) - 1)] for block in self.table.blocks if block.rows]
        return [more + max(row[at].lines for at in shown) for more, row in zip(chain(*above), self.cells, strict=True)]

    def _head(self, shown: Sequence[int]) -> Iterator[str]:
        for spans in self._spans(shown):
            yield " & ".join(rf"\multicolumn{{{len(below)}}}{{c}}{{{text.latex}}}" for text, below in spans) + r" \\"
            for text, below in spans:
                if text.latex:
                    yield rf"\cmidrule(lr){{{shown.index(below[0]) + 1}-{shown.index(below[-1]) + 1}}}"
        yield " & ".join(self.headings[at].latex for at in shown) + r" \\"

    def tabular(self, shown: Sequence[int], positions: Sequence[int]) -> str:
        """Set these columns of these rows."""
        rows, blocks = self.table.rows, [block for block in self.table.blocks for _ in block.rows]
        lines = [rf"\begin{{tabular}}{{{''.join(self.alignments[at] for at in shown)}}}", r"\toprule"]
        lines += self._head(shown)
        for position in positions:
            block = blocks[position]
            if position == positions[0] or block is not blocks[position - 1]:
                lines.append(r"\midrule")
                if block.heading:
                    whole = Name.of(block.heading)
                    name = Name(whole, whole.printed, whole.latex, whole.cites)  # its marks are its rows' too
                    heading = _name(name, self.table.style.citations, max(150, self.points(shown)))
                    lines.append(rf"\multicolumn{{{len(shown)}}}{{l}}{{\itshape {heading.latex}}} \\")
            elif name_of(rows[position]).is_ours and not name_of(rows[position - 1]).is_ours:
                lines.append(rf"\cmidrule{{1-{len(shown)}}}")
            lines.append(" & ".join(self.cells[position][at].latex for at in shown) + r" \\")
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _layout(table: Table, spread: Spread) -> Layout:
    """Put each spread beside its mean, or below it if the table would otherwise be wider than a page."""
    layout = Layout.of(table, spread, is_stacked=False)
    return Layout.of(table, spread, is_stacked=True) if spread and len(layout.folds()) > 1 else layout


def _floats(layout: Layout) -> list[list[str]]:
    """Give the tabulars of each float. There is one float, unless the table is longer than a page."""
    parts = [(shown, 1 + layout.head_lines(shown), layout.row_lines(shown)) for shown in layout.folds()]
    if sum(head + sum(heights) for _, head, heights in parts) <= LINES_PER_PAGE:
        return [[layout.tabular(shown, range(len(heights))) for shown, _, heights in parts]]
    floats = []
    for shown, head, heights in parts:
        pages: list[list[int]] = [[]]
        for position, height in enumerate(heights):
            if pages[-1] and head + sum(heights[at] for at in pages[-1]) + height > LINES_PER_PART:
                pages.append([])
            pages[-1].append(position)
        floats += [[layout.tabular(shown, positions)] for positions in pages]
    return floats


def _footnote(table: Table, spread: Spread) -> list[str]:
    """Explain the table's signs in a few words each."""
    numbers, sentences = table.numbers, []
    if any(number.best for number in numbers):
        sentences.append("Bold: best in its block." if len(table.blocks) > 1 else "Bold: best.")
    if table.style.second_best and any(number.second for number in numbers):
        sentences.append("Underlined: second.")
    if any(number.tied for number in numbers):
        sentences.append(r"$\dagger$: tied with the best.")
    if any(number.spread_text(spread) for number in numbers):
        sentences.append(SPREAD_KEYS[spread])
    if table.marks:
        sentences.append("; ".join(f"${mark}$:~{meaning}" for mark, meaning in table.marks.items()) + ".")
    return sentences


def _letters(sentences: Sequence[str]) -> int:
    return len(re.sub(r"\\[a-z]+|[${}]", "", " ".join(sentences)))


def _notes(table: Table, spread: Spread, room: int) -> list[str]:
    """Fill at most three lines. The signs come first, and the appendix has whatever does not fit."""
    sentences = [*_footnote(table, spread), *filter(None, [flowing(table.authors_note)])]
    wanted = [flowing(text) for text in (table.key if table.short_context else table.notes)]
    if not table.short_context and _letters([*sentences, *wanted]) <= room:
        return [*sentences, *wanted]
    for sentence in wanted:
        if _letters([*sentences, sentence, POINTER]) <= room:
            sentences.append(sentence)
    return [*sentences, POINTER]


def as_tabular(table: Table, spread: Spread = "") -> str:
    """Write the bare tabular, whole and in the size of the text around it, for an author's own float."""
    layout = _layout(table := table.for_paper(), spread)
    tabular = layout.tabular(range(len(table.columns)), range(len(table.rows)))
    return "{\\providecommand{\\citep}{\\cite}%\n" + tabular + "}%\n"


def as_latex(table: Table, spread: Spread = "") -> str:
    layout = _layout(table := table.for_paper(), spread)
    cites = table.style.citations and any(name_of(row).cites for row in table.rows)
    points = layout.points(range(len(table.columns))) + CITATION_POINTS * cites
    has_room = _letters(_notes(table, spread, NOTE_LETTERS["table*"])) <= NOTE_LETTERS["table"]
    kind = "table" if points <= COLUMN_POINTS and has_room else "table*"
    title, floats = unnumbered(table.title), _floats(layout)
    lines = [FIT]
    for number, tabulars in enumerate(floats):
        lines += [rf"\begin{{{kind}}}[!tbp]", r"\sloppy"]
        if number == 0:
            caption = flowing(f"{title}. {table.short_context or table.context}")
            lines += [rf"\caption{{{caption}}}", rf"\label{{{label('tab', table.name)}}}"]
        else:
            lines += [r"\addtocounter{table}{-1}", rf"\caption[]{{{flowing(title)} (continued).}}"]
        lines += [r"\centering", *(rf"\smallskip\ffscilfit{{{tabular}}}\par" for tabular in tabulars)]
        if notes := _notes(table, spread, NOTE_LETTERS[kind]):
            lines += [NOTES, *notes, r"\par}}"]
        lines.append(rf"\end{{{kind}}}")
    return "\n".join(lines) + "\n"
