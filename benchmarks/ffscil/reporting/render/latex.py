"""Tables as booktabs LaTeX, which needs booktabs, graphicx and amssymb."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from ffscil.reporting.render.table import TIE, Block, Cell, Number, Table

LINES_PER_FLOAT = 44  # so that a long table breaks, and does not run off the page
NOTE_LETTERS_PER_LINE = 130  # of notes that take the height of one row
SPECIAL = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},  # at the start of a row, \\ would take them as its argument
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    TIE: r"$\dagger$",
    "\N{GREEK SMALL LETTER ETA}": r"$\eta$",
    "\N{LATIN SMALL LETTER SHARP S}": r"\ss{}",
    "\N{LATIN SMALL LETTER O WITH STROKE}": r"\o{}",
}
ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0308": '"',
    "\u030a": "r",
    "\u030c": "v",
    "\u0327": "c",
}


def _letter(letter: str) -> str:
    if letter in SPECIAL or (letter.isascii() and letter.isprintable()):
        return SPECIAL.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(letter):04X}{{]}}"  # pdfLaTeX has no glyph for it, and would stop


def escape(text: str) -> str:
    escaped = "".join(map(_letter, unicodedata.normalize("NFC", " ".join(text.split()))))
    return re.sub("-(?=-)", "-{}", escaped)


def _flowing(text: str) -> str:
    """Text in which long names and paths may break."""
    return " ".join(
        r"\allowbreak{}".join(escape(part) for part in re.findall(r"[^/,]{1,24}[/,]*|[/,]+", word))
        for word in text.split()
    )


def _cell(cell: Cell, intervals: bool) -> str:
    if isinstance(cell, str):
        return escape(cell)
    if not isinstance(cell, Number):
        return r"\checkmark" if cell else "--"
    text = cell.text.replace("-", "$-$").replace("<", "$<$") if cell.values else "--"
    text = rf"\textbf{{{text}}}" if cell.best else text
    if cell.tied:
        text += r"\rlap{$^\dagger$}"  # it takes no width, so that the digits stay aligned
    if intervals and cell.interval_text:  # below the mean, so that the table keeps its width
        return (
            rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{text}\\[-3pt]{{\scriptsize$\pm${cell.interval_text}}}\end{{tabular}}"
        )
    return text


def _head(table: Table) -> Iterator[str]:
    for level in table.group_rows():
        yield " & ".join(rf"\multicolumn{{{span}}}{{c}}{{{escape(heading)}}}" for heading, span in level) + r" \\"
        start = 1
        for heading, span in level:
            if heading:
                yield rf"\cmidrule(lr){{{start}-{start + span - 1}}}"
            start += span
    yield " & ".join(escape(column.heading) for column in table.columns) + r" \\"


def _height(blocks: Sequence[Block], lines_per_row: int) -> float:
    """In lines. A heading with its rule takes one and a half, and two find room beside a full count of rows."""
    headings = sum(1 for block in blocks if block.heading)
    return lines_per_row * sum(len(block.rows) for block in blocks) + 1.5 * max(0, headings - 2)


def _floats(table: Table, room: int, lines_per_row: int) -> list[list[Block]]:
    floats: list[list[Block]] = [[]]
    rows_per_float = room // lines_per_row
    for block in table.blocks:
        for start in range(0, len(block.rows), rows_per_float):
            part = Block(block.rows[start : start + rows_per_float], block.heading)
            if _height([*floats[-1], part], lines_per_row) > room:
                floats.append([])
            floats[-1].append(part)
    return floats


def as_latex(table: Table, intervals: bool = False) -> str:
    has_intervals = intervals and any(
        isinstance(cell, Number) and cell.interval_text for row in table.rows for cell in row
    )
    alignment = "".join(
        "l" if isinstance(cell, str) else "r" if isinstance(cell, Number) else "c" for cell in table.rows[0]
    )
    # Notes stand under the last float, where the first few find room beside a full count of rows.
    note_lines = sum(len(note) / NOTE_LETTERS_PER_LINE + 0.4 for note in table.lead + table.notes_below(False))
    room = max(12, LINES_PER_FLOAT - max(0, round(note_lines) - 5))
    floats = _floats(table, room, 2 if has_intervals else 1)
    label = re.sub(r"[^A-Za-z0-9]+", "-", f"{table.name}-ci" if intervals else table.name)
    title = re.sub(r"^Tables? [^:]+: (.)", lambda found: found[1].upper(), table.title)  # LaTeX numbers it anew
    lines = []
    for number, blocks in enumerate(floats):
        caption = _flowing(f"{title} (continued)." if number else f"{title}. {table.context}")
        lines += [r"\begin{table}[tbp]", r"\sloppy", rf"\caption{{{caption}}}"]
        if number == 0:
            lines.append(rf"\label{{tab:{label}}}")
        lines += [r"\smallskip\centering\small\setlength{\tabcolsep}{4pt}"]
        lines += [
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
        ]
        lines += [r"\toprule", *_head(table)]
        for block in blocks:
            lines.append(r"\midrule")
            if block.heading:
                lines.append(rf"\multicolumn{{{len(alignment)}}}{{l}}{{\emph{{{escape(block.heading)}}}}} \\")
            lines += [" & ".join(_cell(cell, intervals) for cell in row) + r" \\" for row in block.rows]
        lines += [r"\bottomrule", r"\end{tabular}}"]
        if blocks is floats[-1] and (notes := [*table.lead, *table.notes_below(intervals)]):
            lines += [r"\par\smallskip{\scriptsize\raggedright", *(_flowing(note) + r"\par" for note in notes), "}"]
        lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"
