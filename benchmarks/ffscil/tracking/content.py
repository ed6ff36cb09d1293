"""What wandb gets of a run and of a report."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ffscil.io.console import shots_in_words
from ffscil.io.files import hash_file, hash_json
from ffscil.plan import describe_briefly
from ffscil.protocol.history import History
from ffscil.protocol.metrics import SESSION_METRICS, average
from ffscil.registry import MethodInfo, built_in_methods
from ffscil.runs.record import Record
from ffscil.runs.results import settings_of

if TYPE_CHECKING:
    from ffscil.reporting.render.document import Document
    from ffscil.reporting.render.table import Table

CHECKSUM = "checksum"  # in each row, of that row and all before it


def events(history: History) -> Iterator[dict[str, float]]:
    """List what to log, in the order that it happened. A longer history only adds to the end."""
    rounds: dict[tuple[int, int], int] = {}
    up = down = 0
    for task in range(len(history.sessions) + 1):
        for exchange in (exchange for exchange in history.exchanges if exchange.task == task):
            up, down = up + exchange.bytes_up, down + exchange.bytes_down
            values = {f"loss/{name}": value for name, value in exchange.losses.items()}
            values |= {
                f"bytes/{exchange.phase}/up": exchange.bytes_up,
                f"bytes/{exchange.phase}/down": exchange.bytes_down,
            }
            yield {"round": rounds.setdefault((task, exchange.round), len(rounds) + 1), "task": task} | values
        if task < len(history.sessions):
            yield {"session": task, "traffic/up": up, "traffic/down": down, "traffic/total": up + down} | {
                f"{protocol}/{name}": value
                for protocol in history.sessions[task].protocols
                for name, value in history.metrics_at(task, protocol).items()
                if value is not None
            }


def run_rows(history: History) -> list[dict[str, Any]]:
    """The checksum of the last row that wandb has tells whether it holds the start of this very history."""
    rows, checksum = [], ""
    for event in events(history):
        checksum = hash_json([checksum, event])
        rows.append(event | {CHECKSUM: checksum})
    return rows


def averages(record: Record) -> dict[str, float]:
    return {
        f"avg/{protocol}/{metric}": average(row)
        for protocol in record.sessions[0].protocols
        for metric in SESSION_METRICS
        if (row := record.row(protocol, metric))
    }


def run_config(method: str, profile: str, dataset: str, settings: dict[str, Any]) -> dict[str, Any]:
    # wandb reads a dot in a key as nesting, under which "method" could not also be a name.
    return {"method": method, "profile": profile, "dataset": dataset} | {
        key.replace(".", "/"): value for key, value in settings.items()
    }


def curve_id(record: Record) -> str:
    """Hash a record so that just those agree which a report averages in one row: they differ in their seed alone."""
    built_in = built_in_methods().get(record.method)
    method = built_in.info if built_in else MethodInfo(record.method, record.label, record.method_version)
    # Defaults are left out, so that a setting that is added later splits no curve.
    defaults = settings_of(record.model_copy(update={"settings": {}}), method)
    changed = {
        key: value
        for key, value in settings_of(record, method).items()
        if key not in defaults or value != defaults[key]
    }
    settings = json.loads(json.dumps(changed), parse_int=float)  # 1 and 1.0 are one value
    inputs = [record.dataset, record.data_fingerprint, record.weights_hash]
    if record.plugin_source:  # a report never averages two edits of a plug-in
        inputs.append(record.plugin_source)
    return hash_json([record.method, record.method_version, record.profile, inputs, settings])


def curve_name(record: Record) -> str:
    """Name a curve for legends. Its id keeps apart curves that differ in what the words leave out, such as the data."""
    shots = shots_in_words(record.settings["shots"])
    parts = [record.label, describe_briefly(record.variant), record.dataset, shots, record.profile]
    return f"{', '.join(filter(None, parts))} [{curve_id(record)[:8]}]"


def table_cells(table: Table) -> tuple[list[str], list[list[Any]]]:
    """wandb's tables have only columns, so the blocks' headings, the caption and the notes become columns."""
    from ffscil.reporting.render.formats import shown
    from ffscil.reporting.render.table import Cell, Number

    def value(cell: Cell) -> Any:
        if isinstance(cell, Number):
            return cell.mean if cell.values else None
        return cell if isinstance(cell, bool) else str(shown(cell))

    columns, rows = list(map(str, table.flat_headings())), [list(map(value, row)) for row in table.rows]
    if any(block.heading for block in table.blocks):
        headings = [str(block.heading) for block in table.blocks for _ in block.rows]
        columns, rows = ["Block", *columns], [[heading, *row] for heading, row in zip(headings, rows, strict=True)]
    notes = " ".join([*table.marks_legend, *table.notes])
    return [*columns, "Caption", "Notes"], [[*row, table.caption, notes] for row in rows]


def report_row(document: Document, folder: Path) -> dict[str, Any]:
    import wandb

    from ffscil.reporting.render.table import Table

    # A panel shows one key of every run, so two reports' tables must not share a key.
    prefix = "".join(letter if letter.isalnum() or letter == "-" else "_" for letter in document.title)
    row: dict[str, Any] = {}
    contents: list[Any] = []
    for item in document.items:
        content = item.content
        if isinstance(content, Table):
            columns, rows = table_cells(content)
            row[f"tables/{prefix}-{content.name}"] = wandb.Table(columns, rows, allow_mixed_types=True)
            contents.append([columns, rows])
        else:
            path, caption = folder / item.path_of(f"{content.name}.png"), f"{content.title}. {content.context}"
            row[f"figures/{prefix}-{content.name}"] = wandb.Image(str(path), caption=caption)
            contents.append([caption, hash_file(path)])
    return row | {CHECKSUM: hash_json([list(row), contents])}
