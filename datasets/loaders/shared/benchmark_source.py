"""Finding a benchmark on disk or in its archive, and downloading it only where no copy of any form is there."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest
from ffscil.images.listing import SUFFIXES as IMAGE_SUFFIXES
from ffscil.images.listing import visible

from ..download import Archive
from .archives import OTHER_SUFFIXES, is_archive, unpacked
from .archives import SUFFIXES as ARCHIVE_SUFFIXES
from .imagenet_classes import ids_in
from .locating import candidates, is_named_after, possible_split, subfolders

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


@dataclass(frozen=True)
class BenchmarkSource:
    """How to find a benchmark that has one official archive."""

    title: str
    names: tuple[str, ...]  # how the names of its folders begin, in lower case and without punctuation
    forms: str  # the layouts that can be read, for messages
    archive: Archive
    is_copy: Callable[[Path], bool]

    def folder(self, request: DataRequest) -> Path:
        given = request.folder
        if is_archive(given):
            archive = given
        elif given.is_file():
            raise UserError(f"{given} is not an archive. Give --data the whole folder of {self.title}.")
        elif folder := self._unpacked_copy(request):
            return folder
        else:
            archive = self._packed_copy(request) or self._downloaded(request)
        if folder := self._unpacked_copy(DataRequest(unpacked(archive, request.settings.encoding))):
            return folder
        raise UserError(f"{archive} does not hold {self.title} in a form that can be read: {self.forms}.")

    def _unpacked_copy(self, request: DataRequest) -> Path | None:
        for folder in candidates(request, *self.names):
            # The default folder holds many data sets, and is itself none of them.
            if not (request.is_default and folder == request.folder) and self.is_copy(folder):
                return folder
        return None

    def _packed_copy(self, request: DataRequest) -> Path | None:
        """Find the official archive, or one of that name in another format."""
        stem = Path(self.archive.name).stem
        for folder in candidates(request, *self.names):
            if (folder / self.archive.name).is_file():
                return folder / self.archive.name
            for path in map(Path, visible(folder)):
                if is_archive(path) and path.name.lower().partition(".")[0] == stem:
                    return path
        return None

    def _downloaded(self, request: DataRequest) -> Path:
        require_no_other_copy(request, self.title, self.names, self.forms)
        if not request.is_default and ids_in(request.folder):
            raise UserError(
                f"{request.folder} has class folders, but is not {self.title} in a form that can be read: "
                f"{self.forms}. Give --data one of those, or an empty folder to download it into."
            )
        return self.archive.download(request.folder)
