"""The formats in which people export labels, each read as rows with a path, a label and perhaps a split or a task.

They are CSV, JSON, JSON Lines and Parquet, with a column of labels or a column for each class, and Label Studio's.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ffscil.errors import UserError
from ffscil.io import limits
from ffscil.io.tables import column_places, header_with, read_csv
from ffscil.io.text import read_text

from .locating import plain_split
from .manifest import COLUMNS, TABLE_SUFFIXES

RECORD_SUFFIXES = (".json", ".jsonl", ".parquet")
LABEL_SUFFIXES = (*TABLE_SUFFIXES, *RECORD_SUFFIXES)
# Tried in order, where none of a manifest's headings is there.
OTHER_HEADINGS = {
    "path": ("imagename", "imagefile", "imgpath", "imgname", "img", "fname", "imageid", "imgid", "id", "name"),
    "label": ("labels", "labelname", "target", "classlabel", "classid", "labelid", "categoryid", "choice"),
}
YES, NO = {"1", "1.0", "1,0", "true"}, {"0", "0.0", "0,0", "false", ""}  # the cells of a class's own column
NO_LABEL_COLUMNS = ("unlabeled", "unlabelled")  # Roboflow adds one to the columns of the classes
LABEL_STUDIO_MARKS = {"annotation_id", "annotator"}
LABEL_STUDIO_COLUMNS = {*LABEL_STUDIO_MARKS, "id", "created_at", "updated_at", "lead_time", "agreement"}


class LabelRow(NamedTuple):
    """One image's entry in a label file."""

    place: str  # such as "line 3"
    cells: dict[str, str]  # by the names in COLUMNS


def read_label_table(path: Path, encoding: str) -> list[LabelRow]:
    """Read a label file. One that lacks a column of images, or has no labels in a known form, gives no rows."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        file = read_csv(path, _find_header, encoding)
        headings, rows = (file.header.cells, {f"line {row.line}": row.cells for row in file.rows}) if file else ([], {})
    else:
        records = _parquet_records(path) if path.suffix.lower() == ".parquet" else _json_records(path, encoding)
        headings = list(dict.fromkeys(key for record in records.values() for key in record))
        limits.require_at_most(len(headings) * len(records), limits.CSV_CELLS, "cells", path, "Use a part of it.")
        rows = {place: [_as_text(record.get(key)) for key in headings] for place, record in records.items()}
    found = _columns(headings)
    if "path" not in found:
        return []
    labels = _labels(path, headings, rows, found)
    for column in ("path", "label", "split"):
        if labels and len(found.get(column, ())) > 1:
            names = " and ".join(headings[at] for at in found[column])
            raise UserError(f"{path}: {names} could each be the {column}. Name just one of them '{column}'.")
    return [
        LabelRow(place, {column: rows[place][places[0]] for column, places in found.items()} | {"label": label})
        for place, label in labels.items()
    ]


def _columns(headings: Sequence[str]) -> dict[str, list[int]]:
    return column_places(headings, COLUMNS, OTHER_HEADINGS)


def _find_header(rows: list[list[str]]) -> tuple[int, int]:
    """Find a header with an image and a label, or else one with an image and room for two classes."""
    fit, at = header_with(("path", "label"), _columns)(rows)
    if fit:
        return fit, at
    return header_with(("path",), _columns)([cells if sum(map(bool, cells)) > 2 else [] for cells in rows])


def _labels(path: Path, headings: list[str], rows: dict[str, list[str]], found: dict[str, list[int]]) -> dict[str, str]:
    """Give each row's label by its place. A row that is marked as having none is left out."""
    known = {at for places in found.values() for at in places}
    others = [at for at, heading in enumerate(headings) if heading and at not in known]
    is_label_studio = set(headings) >= LABEL_STUDIO_MARKS
    columns = found.get("label", [])
    if is_label_studio and not columns:  # the project's author named the column
        columns = [at for at in others if headings[at] not in LABEL_STUDIO_COLUMNS]
        if len(columns) != 1:
            return {}
    if not columns:
        return _one_hot_labels(path, {at: headings[at].strip() for at in others}, rows)
    labels = {place: _one_label(cells[columns[0]], f"{path}, {place}") for place, cells in rows.items()}
    return {place: label for place, label in labels.items() if label or not is_label_studio}


def _one_hot_labels(path: Path, headings: dict[int, str], rows: dict[str, list[str]]) -> dict[str, str]:
    """Read labels from a column for each class, in which a 1 marks the class's images."""
    values = {at: {cells[at].lower() for cells in rows.values()} for at in headings}
    classes = [at for at in headings if values[at] <= YES | NO and values[at] != {""}]
    if all(plain_split(headings[at]) for at in classes):  # these mark each image's split, and not its class
        return {}
    labels = {}
    for place, cells in rows.items() if len(classes) > 1 else ():
        marked = [headings[at] for at in classes if cells[at].lower() in YES]
        if len(marked) > 1:
            raise _several_labels(f"{path}, {place}", " and ".join(marked))
        if (label := "".join(marked)).lower() not in NO_LABEL_COLUMNS:
            labels[place] = label
    return labels


def _one_label(cell: str, where: str) -> str:
    """Take the label out of a cell that holds JSON, such as ["cat"] or Label Studio's {"choices": ["cat"]}."""
    value: Any = cell
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):  # a class's name may start with a bracket
            value = json.loads(cell)
    if isinstance(value, dict):
        value = value.get("choices", value)
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else ""
    if isinstance(value, list | dict):
        raise _several_labels(where, cell[:80])
    return _as_text(value)


def _several_labels(where: str, labels: str) -> UserError:
    return UserError(
        f"{where}: the image has several labels or regions ({labels}). Give each image one label, or remove the file "
        "if it holds none."
    )


def _as_text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str, ensure_ascii=False)
    return "" if value is None or value != value else str(value).strip()  # only NaN differs from itself


def _json_records(path: Path, encoding: str) -> dict[str, dict[str, Any]]:
    text = read_text(path, encoding, "data.encoding")
    if path.suffix.lower() == ".jsonl":
        records = {}
        for line, content in enumerate(text.split("\n"), 1):
            try:
                if content.strip():
                    records[f"line {line}"] = {**json.loads(content)}
            except (ValueError, TypeError, RecursionError) as error:
                raise UserError(f"{path}, line {line}: it is not one JSON object. Correct the line.") from error
        return records
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as JSON ({error}). Correct it, or export it again.") from error
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return {}
    try:
        return {f"record {number}": _flattened(item) for number, item in enumerate(items, 1)}
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"The annotations in {path} are not as Label Studio saves them. Export it again.") from error


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Turn a task of Label Studio's full export into a row of its short one. Any other record stays as it is."""
    if not record.keys() >= {"data", "annotations"}:
        return record
    choices = {
        choice
        for annotation in record["annotations"]
        if not annotation.get("was_cancelled")
        for result in annotation["result"]
        for choice in result["value"].get("choices", ())
    }
    return record["data"] | dict.fromkeys(LABEL_STUDIO_MARKS) | {"label": sorted(choices)}


def _parquet_records(path: Path) -> dict[str, dict[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as raw:
            file = parquet.ParquetFile(raw)
            groups = [file.metadata.row_group(at) for at in range(file.metadata.num_row_groups)]
            size, cure = sum(group.total_byte_size for group in groups), "Keep only its file names and labels."
            limits.require_at_most(size, limits.TEXT_BYTES, "bytes", path, cure)
            limits.require_at_most(file.metadata.num_rows, limits.TEXT_LINES, "rows", path, "Use a part of it.")
            limits.require_at_most(file.metadata.num_rows * len(file.schema), limits.CSV_CELLS, "cells", path, cure)
            return {f"row {number}": record for number, record in enumerate(file.read().to_pylist(), 1)}
    except (ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as Parquet ({error}). Export it again, or save it as CSV.") from error
