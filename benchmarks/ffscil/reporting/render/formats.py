"""Tables as CSV, Markdown and terminal text. Whatever a name contains, it stays text."""

import io
import textwrap
from collections.abc import Iterable
from itertools import zip_longest

from tabulate import tabulate

from ffscil.io.plain_text import markdown_text, write_csv
from ffscil.reporting.render.table import CHECK, SEEDS, TIE, Cell, Number, Table

WIDTH = 120  # of running text on the terminal


def plain(cell: Cell, intervals: bool = False) -> str:
    if isinstance(cell, Number):
        return cell.text + (f" ± {cell.interval_text}" if intervals and cell.interval_text else "")
    return cell if isinstance(cell, str) else "yes" if cell else "no"


def _csv_context(table: Table) -> dict[str, list[str]]:
    """The columns that stand in for headings, caption and notes. New ones go last, so that no column moves."""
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


def as_csv(table: Table, intervals: bool = False) -> str:
    doubled = [intervals and any(isinstance(cell, Number) for cell in cells) for cells in zip(*table.rows, strict=True)]

    def spread(pairs: Iterable[tuple[str, str]]) -> list[str]:
        return [text for pair, both in zip(pairs, doubled, strict=True) for text in pair[: 1 + both]]

    context = _csv_context(table)
    rows = [[*spread((name, f"{name} ci95") for name in table.flat_headings()), *context]]
    for position, row in enumerate(table.rows):
        cells = spread((plain(cell), cell.interval_text if isinstance(cell, Number) else "") for cell in row)
        rows.append([*cells, *(column[position] for column in context.values())])
    file = io.StringIO()
    write_csv(file, rows)
    return file.getvalue()


def _grid(table: Table, rows: list[list[str]], headings: list[str], style: str) -> str:
    alignment = ["left" if isinstance(cell, str) else "right" for cell in table.rows[0]]
    return tabulate(rows, headings, style, disable_numparse=True, colalign=alignment)


def as_markdown(table: Table, intervals: bool = False) -> str:
    def shown(cell: Cell) -> str:
        text = markdown_text(plain(cell, intervals))
        if isinstance(cell, Number) and cell.tied:
            return text + TIE
        return f"**{text}**" if isinstance(cell, Number) and cell.best else text

    rows = []
    for block in table.blocks:
        if block.heading:
            rows.append([f"*{markdown_text(block.heading)}*"] + [""] * (len(table.columns) - 1))
        rows += [[shown(cell) for cell in row] for row in block.rows]
    grid = _grid(table, rows, [markdown_text(heading) for heading in table.flat_headings()], "pipe")
    above, below = [table.caption], table.notes_below(intervals)
    if table.lead:
        above = [*table.lead, table.context]
    paragraphs = [*map(markdown_text, above), grid, *map(markdown_text, below)]
    return (f"# {markdown_text(table.title)}\n\n" if table.lead else "") + "\n\n".join(paragraphs) + "\n"


def _narrow_headings(table: Table) -> list[str]:
    """Where groups are needed, each stands in a few short lines above its first column."""
    headings = table.flat_headings()
    if headings == [column.heading for column in table.columns]:
        return headings
    lines: list[list[str]] = []
    for level in table.group_rows():
        stacks = [
            textwrap.wrap(text, 12, break_long_words=False)
            for heading, span in level
            for text in (heading, *[""] * (span - 1))
        ]
        lines += map(list, zip_longest(*stacks, fillvalue=""))
    return ["\n".join(stack) for stack in zip(*lines, [column.heading for column in table.columns], strict=True)]


def as_text(table: Table) -> str:
    grids = [
        (f"{block.heading}\n" if block.heading else "")
        + _grid(table, [[plain(cell) for cell in row] for row in block.rows], _narrow_headings(table), "simple")
        for block in table.blocks
    ]
    above = [table.title, *table.lead, table.context] if table.lead else [table.caption]
    paragraphs = [textwrap.fill(text, WIDTH, break_on_hyphens=False) for text in above]
    return "\n".join(["\n\n".join([*paragraphs, *grids]), *table.notes]) + "\n"
