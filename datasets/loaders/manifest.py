"""A CSV of image paths and labels, as people and spreadsheets save it."""

import csv
import io
import os
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from ffscil.errors import UserError, listing
from ffscil.files import decode_text

from .assembly import SPLITS, TRAIN, ImageFile

COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath"),
    "label": ("label", "class", "classname", "category"),
    "split": ("split", "set", "subset"),
    "client": ("client", "site", "clientid"),
}
HEADER_WITHIN = 20  # lines; a title may stand above it


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _header(row: list[str], where: str) -> dict[str, int] | None:
    cells = ["".join(filter(str.isalnum, cell.lower())) for cell in row]
    found = {
        column: [at for at, cell in enumerate(cells) if cell == column]
        or [at for at, cell in enumerate(cells) if cell in names]
        for column, names in COLUMNS.items()
    }
    if not (found["path"] and found["label"]):
        return None
    for column, places in found.items():
        if len(places) > 1:
            raise UserError(f"{where}: {len(places)} columns could be the {column}. Name just one of them '{column}'.")
    return {column: places[0] for column, places in found.items() if places}


def read_rows(manifest: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with its line."""
    try:
        text = decode_text(manifest.read_bytes())
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
            for header in reader:
                if reader.line_num > HEADER_WITHIN:
                    break
                if columns := _header(header, f"{manifest}, line {reader.line_num}"):
                    for row in reader:
                        if any(cell.strip() for cell in row[len(header) :]):
                            raise UserError(
                                f"{manifest}, line {reader.line_num}: more cells than headings. Put quotes around a "
                                f"value that contains '{delimiter}'."
                            )
                        cells = {column: row[at].strip() if at < len(row) else "" for column, at in columns.items()}
                        if (
                            any(cells.values())
                            and row != header
                            and not (row[0].startswith("#") and not cells["label"])
                        ):
                            yield reader.line_num, cells
                    return
    except (UnicodeError, csv.Error) as error:
        raise UserError(f"Cannot read {manifest} as CSV ({error}). Save it as CSV in UTF-8.") from error
    raise UserError(
        f"{manifest} has no header with the columns path and label. Add one; split and client are optional."
    )


def read_manifest(manifest: Path) -> list[ImageFile]:
    @lru_cache(maxsize=64)
    def names_in(folder: str) -> dict[str, str]:
        return {_folded(name): name for name in os.listdir(folder)} if os.path.isdir(folder) else {}

    def located(entry: str) -> str | None:
        """As Windows and macOS would find it: with backslashes, in any letter case."""
        path = os.path.join(manifest.parent, os.path.expanduser(entry.replace("\\", "/")))
        if not os.path.isfile(path):
            path = Path(path).anchor if os.path.isabs(entry.replace("\\", "/")) else str(manifest.parent)
            for part in entry.replace("\\", "/").split("/"):
                path = os.path.join(path, names_in(path).get(_folded(part), part))
        return os.path.normpath(path) if os.path.isfile(path) else None

    files: dict[str, ImageFile] = {}
    problems = []
    for line, row in read_rows(manifest):
        split = SPLITS.get(row["split"].lower()) if "split" in row else None
        needed = ["path", "label", *["client"] * ("client" in row and split in (TRAIN, None))]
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
            if files.setdefault(path, file) != file:
                problems.append(f"line {line}: {row['path']} stands earlier with another label, split or client")
    if problems:
        raise UserError(
            f"{manifest} has mistakes:{listing(problems)}\nCorrect them. Paths start from the manifest's folder; if "
            "letters look wrong above, save it as UTF-8."
        )
    return list(files.values())
