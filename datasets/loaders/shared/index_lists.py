"""The FSCIL community's fixed training images (Tao et al., 2020): session_1.txt for the base task, and so on."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from ffscil.errors import UserError, listing
from ffscil.images.dataset import UNUSED, DataRequest, Dataset
from ffscil.io import limits
from ffscil.io.files import hash_json, require_writable, write_atomic
from ffscil.io.paths import cache_dir
from ffscil.io.text import read_text
from ffscil.registry import find_dataset

from .assembly import checked_for_completeness
from .locating import candidates

SHOWN = 10


def refuse_index_lists(request: DataRequest) -> None:
    if request.settings.index_lists:
        raise UserError("This data set has no index lists. Leave data.index_lists out.")


def _session_files(folder: Path) -> dict[int, Path]:
    """Find the lists, by number. A file such as session_2_old.txt is no list."""
    files: dict[int, Path] = {}
    for path in sorted(folder.glob("*")):
        found = re.fullmatch(r"session_(\d+)\.txt", path.name, re.IGNORECASE)
        if found and files.setdefault(int(found[1]), path) != path:
            raise UserError(f"{files[int(found[1])]} and {path.name} are lists for the same session. Remove one.")
    return files


def _entries(folder: Path, encoding: str) -> list[tuple[str, str]]:
    """Read every entry with the name of its list, in the order of the sessions."""
    files = _session_files(folder)
    limits.require_at_most(len(files), limits.LIST_ITEMS, "index lists", folder, "Remove some.")
    entries = []
    for number in range(1, len(files) + 1):
        if number not in files:
            raise UserError(f"{folder} has later index lists, but no session_{number}.txt. Restore it.")
        # A spreadsheet may add quotes, and separators for its empty columns.
        lines = [line.strip(' \t,;"') for line in read_text(files[number], encoding, "data.encoding").splitlines()]
        own = [(files[number].name, line) for line in lines if line.strip() and not line.startswith("#")]
        if not own:
            raise UserError(f"The index list {files[number]} is empty. Restore it.")
        entries += own
        limits.require_at_most(len(entries), limits.TEXT_LINES, "entries or more", folder, "Shorten the lists.")
    return entries


def lists_folder(name: str, request: DataRequest) -> Path:
    given = Path(os.path.expanduser(request.settings.index_lists))
    for folder in candidates(DataRequest(given), name) if given.is_dir() else ():
        if 1 in _session_files(folder):
            return folder
    raise UserError(
        f"There is no session_1.txt in {given}. Set data.index_lists to the folder of the lists, or its parent."
    )


def file_key(entry: str) -> str:
    """Entries match by file name alone, without its suffix."""
    return PureWindowsPath(entry.strip()).stem.casefold()


def rows_by_file(dataset: Dataset) -> dict[str, int]:
    return {
        file_key(dataset.train.images.name(row)): row for row in np.flatnonzero(dataset.train.labels != UNUSED).tolist()
    }


def with_index_lists(dataset: Dataset, rows: Mapping[str, int], name: str, request: DataRequest) -> Dataset:
    if not request.settings.index_lists:
        return dataset
    entries = _entries(lists_folder(name, request), request.settings.encoding)
    missing = [f"{file} names {entry}" for file, entry in entries if file_key(entry) not in rows]
    listed = np.array(list(dict.fromkeys(rows[key] for _, entry in entries if (key := file_key(entry)) in rows)), int)
    dataset = replace(dataset, listed=listed, notes=(*dataset.notes, "Training images follow the given index lists."))
    if not missing:
        return dataset
    problem = f"{len(missing)} listed training images are missing:{listing(missing, SHOWN)}"
    if len(missing) > SHOWN:
        require_writable(cache_dir(), "the FFSCIL_CACHE variable")
        write_atomic(whole := cache_dir() / f"missing-{hash_json(missing)}.txt", "\n".join(missing) + "\n")
        problem += f", all listed in {whole}"
    return checked_for_completeness(dataset, find_dataset(name).label, [problem], request)
