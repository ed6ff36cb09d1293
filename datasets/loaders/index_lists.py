"""The FSCIL community's fixed training images (Tao et al., 2020): session_1.txt for the base task, and so on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from ffscil.data import UNUSED, DataRequest, Dataset
from ffscil.errors import UserError, listing
from ffscil.files import cache_dir, decode_text, hash_json, require_writable, write_atomic
from ffscil.registry import find_dataset

from .assembly import checked_for_completeness
from .locating import candidates

SHOWN = 10


def refuse_index_lists(request: DataRequest) -> None:
    if request.settings.index_lists:
        raise UserError("This data set has no index lists. Leave data.index_lists out.")


def lists_folder(name: str, request: DataRequest) -> Path:
    given = Path(request.settings.index_lists).expanduser()
    for folder in candidates(DataRequest(given), name) if given.is_dir() else ():
        if (folder / "session_1.txt").is_file():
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
    files = sorted(lists_folder(name, request).glob("session_*.txt"), key=lambda path: (len(path.name), path.name))
    entries = [
        (path.name, line.strip())
        for path in files
        for line in decode_text(path.read_bytes()).splitlines()
        if line.strip()
    ]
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
