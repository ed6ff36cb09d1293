"""Tables as CSV, Markdown and terminal text. Whatever a name contains, it stays text."""

import io
import textwrap
from collections.abc import Iterable
from itertools import zip_longest

from tabulate import tabulate

from ffscil.io.plain_text import markdown_text, write_csv
from ffscil.reporting.render.table import CHECK, SEEDS, TIE, Cell, Name, Number, Spread, Table, group_rows, with_remark

WIDTH = 120  # of running text on the terminal
POINTER = "The report's setup.md has the protocol, the settings and the notes on each row."
SPREAD_HEADINGS = {"ci": "ci95", "sd": "sd"}


def plain(cell: Cell) -> str:
    """Give a cell's text for a program to read."""
    if isinstance(cell, Number):
        return cell.text
    return cell if isinstance(cell, str) else "yes" if cell else "no"


def shown(cell: Cell, spread: Spread = "") -> str:
    """Give a cell's text for a person to read."""
    if isinstance(cell, Name) and cell.is_ours:
        return with_remark(cell, "ours")
    if isinstance(cell, Number) and cell.spread_text(spread):
        return f"{cell.text} ± {cell.spread_text(spread)}"
    return plain(cell)


def _notes_below(table: Table) -> list[str]:
    if not table.short_context:
        return table.notes
    return [*filter(None, [" ".join([*table.key, *table.marks_legend]), table.authors_note]), *table.alerts, POINTER]


def _csv_context(table: Table) -> dict[str, list[str]]:
    """Make the columns that stand in for headings, caption and notes. New ones go last, so that none moves."""
    blocks, count = table.blocks, len(table.rows)
    columns = {}
    if any(block.heading for block in blocks):
        columns["Block"] = [block.heading for block in blocks for _ in block.rows]
    columns["Protocol"] = [table.protocol or "any"] * count
    columns["Setting"] = [table.context] * count
    if any(block.checks for block in blocks):
        columns[CHECK] = [text for block in blocks for text in block.checks or [""] * len(block.rows)]
    if any(block.backbones for block in blocks):
        columns["Backbone"] = [text for block in blocks for text in block.backbones or [""] * len(block.rows)]
    columns["Notes"] = [" | ".join([*table.lead, *table.notes]), *[""] * (count - 1)]
    if any(block.seeds for block in blocks):
        columns[SEEDS] = [text for block in blocks for text in block.seeds or [""] * len(block.rows)]
    return columns


def as_csv(table: Table, spread: Spread = "") -> str:
    doubled = [any(isinstance(cell, Number) for cell in cells) for cells in zip(*table.rows, strict=True)]

    def flat(pairs: Iterable[tuple[str, str]]) -> list[str]:
        """Keep the second text of a pair only for a column of numbers whose spread is asked for."""
        return [text for pair, both in zip(pairs, doubled, strict=True) for text in pair[: 2 if both and spread else 1]]

    context = _csv_context(table)
    rows = [[*flat((name, f"{name} {SPREAD_HEADINGS.get(spread)}") for name in table.flat_headings()), *context]]
    for position, row in enumerate(table.rows):
        cells = flat((plain(cell), cell.spread_text(spread) if isinstance(cell, Number) else "") for cell in row)
        rows.append([*cells, *(column[position] for column in context.values())])
    file = io.StringIO()
    write_csv(file, rows)
    return file.getvalue()


def _grid(table: Table, rows: list[list[str]], headings: list[str], style: str) -> str:
    alignment = ["left" if isinstance(cell, str) else "right" for cell in table.rows[0]]
    return tabulate(rows, headings, style, disable_numparse=True, colalign=alignment)


def as_markdown(table: Table, spread: Spread = "") -> str:
    def marked(cell: Cell) -> str:
        text = markdown_text(shown(cell, spread))
        if not isinstance(cell, Number):
            return text
        if cell.second and table.style.second_best:
            text = f"<ins>{text}</ins>"
        return f"**{text}**" if cell.best else text + TIE * cell.tied

    rows = []
    for block in table.blocks:
        if block.heading:
            rows.append([f"*{markdown_text(block.heading)}*"] + [""] * (len(table.columns) - 1))
        rows += [[marked(cell) for cell in row] for row in block.rows]
    grid = _grid(table, rows, [markdown_text(heading) for heading in table.flat_headings()], "pipe")
    above, below = [table.caption], [*table.spread_notes(spread), *table.legend, *_notes_below(table)]
    if table.lead:
        above = [*table.lead, table.context]
    paragraphs = [*map(markdown_text, above), grid, *map(markdown_text, below)]
    return (f"# {markdown_text(table.title)}\n\n" if table.lead else "") + "\n\n".join(paragraphs) + "\n"


def _narrow_headings(table: Table) -> list[str]:
    """Where groups are needed, put each in a few short lines above its first column."""
    headings = table.flat_headings()
    if headings == [column.heading for column in table.columns]:
        return headings
    lines: list[list[str]] = []
    for level in group_rows(table.columns):
        stacks = [
            textwrap.wrap(text, 12, break_long_words=False)
            for heading, span in level
            for text in (heading, *[""] * (span - 1))
        ]
        lines += map(list, zip_longest(*stacks, fillvalue=""))
    return ["\n".join(stack) for stack in zip(*lines, [column.heading for column in table.columns], strict=True)]


def as_text(table: Table) -> str:
    spread, grids = table.style.spread, []
    for block in table.blocks:
        rows = [[shown(cell, spread) for cell in row] for row in block.rows]
        grid = _grid(table, rows, _narrow_headings(table), "simple")
        grids.append(f"{block.heading}\n{grid}" if block.heading else grid)
    above = [table.title, *table.lead, table.context] if table.lead else [table.caption]
    paragraphs = [textwrap.fill(text, WIDTH, break_on_hyphens=False) for text in above]
    return "\n".join(["\n\n".join([*paragraphs, *grids]), *table.spread_notes(spread), *_notes_below(table)]) + "\n"
