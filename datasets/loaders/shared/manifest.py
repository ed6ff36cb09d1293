"""A CSV of image paths and labels, as people and spreadsheets save it."""

import os
import unicodedata
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ffscil.errors import UserError, listing
from ffscil.images.listing import DEPTH_LIMIT, visible
from ffscil.io.spellings import require_one_spelling
from ffscil.io.tables import read_columns

from .assembly import TRAIN, ImageFile
from .locating import plain_split, subfolders
from .task_column import TaskCell, tasks_of_classes

TABLE_SUFFIXES = (".csv", ".tsv")
COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split", "set", "subset"),
    "client": ("client", "site", "clientid"),
    "task": ("task", "taskid", "taskno", "tasknumber", "taskindex"),
}


def folded(text: str) -> str:
    """Reduce a file's name to what Windows and macOS compare."""
    return unicodedata.normalize("NFC", text).casefold()


def manifest_in(folder: Path) -> Path | None:
    """Find the manifest.csv in a folder, or in one that it wraps."""
    for _ in range(DEPTH_LIMIT):
        for entry in visible(folder):
            if entry.name.lower() in [f"manifest{suffix}" for suffix in TABLE_SUFFIXES]:
                return Path(entry)
        inside = subfolders(folder)
        if len(inside) != 1 or inside[0].is_symlink():
            break
        folder = inside[0]
    return None


def read_rows(manifest: Path, encoding: str = "") -> list[tuple[int, dict[str, str]]]:
    """Read each row that is not blank or a comment, with its line."""
    rows = read_columns(manifest, COLUMNS, ("path", "label"), encoding)
    if rows is None:
        raise UserError(
            f"{manifest} has no header with the columns path and label. Add one; split, client and task are optional."
        )
    return rows


def read_manifest(manifest: Path, encoding: str = "") -> list[ImageFile]:
    @lru_cache(maxsize=64)
    def names_in(folder: str) -> dict[str, str]:
        return {folded(name): name for name in os.listdir(folder)} if os.path.isdir(folder) else {}

    def located(entry: str) -> str | None:
        """Find a file as Windows and macOS would: with backslashes, in any letter case."""
        path = os.path.join(manifest.parent, os.path.expanduser(entry.replace("\\", "/")))
        if not os.path.isfile(path):
            path = Path(path).anchor if os.path.isabs(entry.replace("\\", "/")) else str(manifest.parent)
            for part in entry.replace("\\", "/").split("/"):
                path = os.path.join(path, names_in(path).get(folded(part), part))
        return os.path.normpath(path) if os.path.isfile(path) else None

    files: dict[str, ImageFile] = {}
    problems, task_cells = [], []
    spellings: dict[str, list[tuple[int, str]]] = {"label": [], "client": []}
    for line, row in read_rows(manifest, encoding):
        split = plain_split(row["split"]) if "split" in row else None
        needed = ["path", "label"]
        if "client" in row and split in (TRAIN, None):
            needed.append("client")
        if empty := [column for column in needed if not row[column]]:
            problems.append(f"line {line}: the {empty[0]} is empty")
        elif any(unicodedata.category(letter) == "Cc" for letter in row["label"] + row.get("client", "")):
            problems.append(f"line {line}: the label or client holds a control character")
        elif "split" in row and split is None:
            problems.append(f"line {line}: the split is '{row['split']}', and not train, test or val")
        elif (path := located(row["path"])) is None:
            problems.append(f"line {line}: there is no file {row['path']}")
        else:
            file = ImageFile(path, unicodedata.normalize("NFC", row["label"]), split, row.get("client"))
            spellings["label"].append((line, file.label))
            task_cells.append(TaskCell(f"line {line}", file.label, row.get("task", "")))
            if file.site and split in (TRAIN, None):
                spellings["client"].append((line, file.site))
            if files.setdefault(path, file) != file:
                problems.append(f"line {line}: {row['path']} stands earlier with another label, split or client")
    if problems:
        raise UserError(
            f"{manifest} has mistakes:{listing(problems)}\nCorrect them. Paths start from the manifest's folder."
        )
    for column, names in spellings.items():
        require_one_spelling(manifest, column, names)
    if tasks := tasks_of_classes(manifest, task_cells):
        return [replace(file, task=tasks[file.label]) for file in files.values()]
    return list(files.values())
