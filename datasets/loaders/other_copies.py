"""Before a download: is the benchmark already there, in a form that cannot be read?"""

import os
from itertools import islice
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest
from ffscil.images.listing import SUFFIXES as IMAGE_SUFFIXES
from ffscil.images.listing import visible

from .archives import OTHER_SUFFIXES
from .archives import SUFFIXES as ARCHIVE_SUFFIXES
from .locating import candidates, is_named_after, subfolders
from .split_names import possible_split

DATA_SUFFIXES = (
    *(".parquet", ".arrow", ".mat", ".npz", ".npy", ".h5", ".hdf5", ".pkl", ".pickle", ".pt", ".bin", ".tfrecord"),
    *ARCHIVE_SUFFIXES,
    *OTHER_SUFFIXES,
)
FOLDERS_SEARCHED = 1000


def _any_data_under(folder: Path) -> Path | None:
    for parent, folders, names in islice(os.walk(folder), FOLDERS_SEARCHED):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            is_data = name.lower().endswith(DATA_SUFFIXES + IMAGE_SUFFIXES) or name in ("train", "test")
            if not name.startswith(".") and (is_data or ".tfrecord" in name):
                return Path(parent, name)
    return None


def _unnamed_copy(folder: Path) -> Path | None:
    """Class folders, or files for the splits. A folder of other data sets has neither."""
    for entry in visible(folder):
        is_telling = possible_split(Path(entry).stem) or Path(entry).stem in ("archive", "images")
        if is_telling and (entry.name.lower().endswith(DATA_SUFFIXES) or (entry.is_dir() and visible(entry.path))):
            return Path(entry)
    with_images = [
        path for path in subfolders(folder) if any(one.name.lower().endswith(IMAGE_SUFFIXES) for one in visible(path))
    ]
    return with_images[0] if len(with_images) > 1 else None


def require_no_other_copy(request: DataRequest, title: str, names: tuple[str, ...], forms: str) -> None:
    for folder in candidates(request, *names):
        files = [Path(entry) for entry in visible(folder) if entry.name.lower().endswith(DATA_SUFFIXES)]
        copy = next((path for path in files if is_named_after(path, names)), None)
        if is_named_after(folder.resolve(), names):
            copy = copy or _any_data_under(folder)
        elif not request.is_default:
            copy = copy or _unnamed_copy(folder)
        if copy:
            raise UserError(
                f"{copy} may belong to a copy of {title}, but not in a form that can be read: {forms}. Give --data one "
                "of those, or an empty folder to download it into."
            )
