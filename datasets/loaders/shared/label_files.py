"""Label files beside the images, such as Hugging Face's metadata.csv or metadata.jsonl, or a labels.csv."""

import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.listing import Found
from ffscil.io.tables import column_places, header_with, read_csv
from ffscil.io.text import read_text

from .assembly import ImageFile
from .locating import plain_split, possible_split, words_of
from .manifest import COLUMNS
from .task_column import TaskCell

SUFFIXES = (".csv", ".tsv", ".jsonl")
NAMES = {"metadata", "label", "labels", "annotation", "annotations", "classes", "groundtruth", "truth"}
# Tried in order, where none of a manifest's headings is there.
OTHER_HEADINGS = {
    "path": ("imagename", "imagefile", "imgpath", "imgname", "img", "fname", "imageid", "imgid", "id", "name"),
    "label": ("labels", "labelname", "target", "classlabel", "classid", "labelid", "categoryid"),
}
UNLABELLED = {"", "-1"}  # what a test set has when its labels are kept secret
Rows = list[tuple[int, dict[str, str]]]


@dataclass
class Labels:
    sources: list[str] = field(default_factory=list)  # the label files that hold labels
    files: dict[str, ImageFile] = field(default_factory=dict)  # by path
    mistakes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # rows without an image or a label, which class folders can bear
    by_line: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # each source's labels
    has_clients: bool = False
    task_cells: list[TaskCell] = field(default_factory=list)


def is_label_file(path: str) -> bool:
    stem, suffix = os.path.splitext(os.path.basename(path))
    return suffix.lower() in SUFFIXES and bool(NAMES.intersection(words_of(stem)) or plain_split(stem))


def _candidates(headings: Sequence[str]) -> dict[str, list[int]]:
    return column_places(headings, COLUMNS, OTHER_HEADINGS)


def _cells(headings: Sequence[str], rows: list[tuple[int, list[str]]], path: str) -> Rows:
    found = _candidates(headings)
    if not found.keys() >= {"path", "label"}:
        return []
    for column in ("path", "label", "split"):
        if len(found.get(column, ())) > 1:
            names = " and ".join(headings[at] for at in found[column])
            raise UserError(f"{path}: {names} could each be the {column}. Name just one of them '{column}'.")
    return [(line, {column: cells[places[0]] for column, places in found.items()}) for line, cells in rows]


def _csv_rows(path: str, encoding: str) -> Rows:
    file = read_csv(Path(path), header_with(("path", "label"), _candidates), encoding)
    return _cells(file.header.cells, [(row.line, row.cells) for row in file.rows], path) if file else []


def _json_rows(path: str, encoding: str) -> Rows:
    objects = {}
    for line, text in enumerate(read_text(Path(path), encoding, "data.encoding").split("\n"), 1):
        try:
            if text.strip():
                objects[line] = {**json.loads(text)}
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: it is not one JSON object. Correct the line.") from error
    all_keys = list(dict.fromkeys(key for one in objects.values() for key in one))
    keys = [all_keys[at] for places in _candidates(all_keys).values() for at in places]

    def text_of(value: object, line: int) -> str:
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, (list, dict)):
            raise UserError(f"{path}, line {line}: a value has several parts. Give each image one file and one label.")
        return "" if value is None else str(value).strip()

    return _cells(keys, [(line, [text_of(one.get(key), line) for key in keys]) for line, one in objects.items()], path)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


class _ImageFinder:
    """Label files name an image by its path, or by just the end of it, with or without its suffix."""

    def __init__(self, images: Sequence[Found]) -> None:
        self._by_name = defaultdict(list)
        for _, path in images:
            name = _folded(os.path.basename(path))
            for key in {name, os.path.splitext(name)[0]}:
                self._by_name[key].append(path)
        self._by_path = {os.path.abspath(path): path for _, path in images}

    def matches(self, entry: str, folder: str, splits: dict[str, str | None], split: str | None) -> list[str]:
        entry = os.path.normpath(entry.replace("\\", "/"))
        exact = os.path.abspath(os.path.join(folder, os.path.expanduser(entry)))
        if exact in self._by_path or os.path.isfile(exact):
            return [self._by_path.get(exact, exact)]
        ending = os.sep + _folded(entry)
        paths = [
            path
            for path in self._by_name.get(os.path.basename(ending), ())
            if _folded(os.sep + path).endswith(ending) or _folded(os.sep + os.path.splitext(path)[0]).endswith(ending)
        ]
        # Splits often number their images alike, so the nearest ones are meant.
        paths = [path for path in paths if path.startswith(os.path.join(folder, ""))] or paths
        return [path for path in paths if split and splits[path] == split] or paths


def read_label_files(
    tables: Sequence[str], images: Sequence[Found], splits: dict[str, str | None], encoding: str
) -> Labels:
    """`splits` has the split that each image's folder gives. A file without paths and labels is passed over."""
    labels, finder = Labels(), _ImageFinder(images)
    for table in tables:
        rows = (_json_rows if table.lower().endswith(".jsonl") else _csv_rows)(table, encoding)
        if all(row["label"] in UNLABELLED for _, row in rows):
            continue
        labels.sources.append(table)
        labels.by_line[table] = [(line, unicodedata.normalize("NFC", row["label"])) for line, row in rows]
        labels.has_clients |= "client" in rows[0][1]
        named_split = possible_split(Path(table).stem)
        for line, row in rows:
            where = f"{table}, line {line}"
            split = plain_split(row["split"]) if "split" in row else named_split
            paths = finder.matches(row["path"], os.path.dirname(table), splits, split)
            if not (row["path"] or row["label"]):
                continue
            if "split" in row and split is None:
                labels.mistakes.append(f"{where}: the split is '{row['split']}', and not train, test or val")
            elif not paths:
                labels.gaps.append(f"{where}: there is no image '{row['path']}'")
            elif len(paths) > 1:
                labels.gaps.append(f"{where}: {row['path']} could be {paths[0]} or {paths[1]}")
            elif not row["label"]:
                labels.gaps.append(f"{where}: the label is empty")
            else:
                file = ImageFile(paths[0], unicodedata.normalize("NFC", row["label"]), split)
                earlier = labels.files.get(file.path, file)
                if earlier.label != file.label or len({earlier.split, file.split} - {None}) > 1:
                    labels.mistakes.append(f"{where}: {row['path']} stands earlier with another label or split")
                labels.files[file.path] = replace(file, split=file.split or earlier.split)
                place = f"line {line}" if len(tables) == 1 else f"line {line} of {table}"
                labels.task_cells.append(TaskCell(place, file.label, row.get("task", "")))
    return labels
