"""Caltech-UCSD Birds-200-2011 (Wah et al., 2011), in its official layout."""

import os
from pathlib import Path

from ffscil.data import DataRequest, Dataset
from ffscil.errors import UserError
from ffscil.files import decode_text

from .archives import is_archive, unpacked
from .assembly import TEST, TRAIN, ImageFile, checked_for_completeness, dataset_from_files
from .download import Archive
from .index_lists import rows_by_file, with_index_lists
from .locating import candidates, subfolder

ARCHIVE = Archive(
    "CUB_200_2011.tgz",
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "97eceeb196236b17998738112f37df78",
)
CLASSES, IMAGES = 200, 11_788


def _folder(request: DataRequest) -> Path:
    archive = request.folder
    if not is_archive(archive):
        folders = list(candidates(request, "cub")) if not archive.is_file() else []
        for folder in folders:
            if (folder / "images.txt").is_file() and subfolder(folder, "images"):
                return folder
        if archive.is_file() or (archive / "images.txt").exists():
            raise UserError(
                f"{archive} has no images folder beside images.txt. Give --data the whole CUB_200_2011 folder."
            )
        present = [folder / ARCHIVE.name for folder in folders if (folder / ARCHIVE.name).is_file()]
        archive = present[0] if present else ARCHIVE.download(request.folder)
    for folder in candidates(DataRequest(unpacked(archive)), "cub"):
        if (folder / "images.txt").is_file():
            return folder
    raise UserError(f"{archive} has no images.txt, so it is not CUB-200-2011. Give --data the official archive.")


def _table(path: Path) -> dict[str, str]:
    try:
        return dict(
            line.strip().split(maxsplit=1) for line in decode_text(path.read_bytes()).splitlines() if line.strip()
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {path} as lines of a number and a value. Restore it from the official archive."
        ) from error


def read_metadata(folder: Path) -> tuple[list[ImageFile], list[str]]:
    """The listed images, and the classes in order."""
    classes, paths, labels, is_train = (
        _table(folder / f"{name}.txt") for name in ("classes", "images", "image_class_labels", "train_test_split")
    )
    names = {number: name.partition(".")[2] or name for number, name in classes.items()}
    images = subfolder(folder, "images") or folder
    try:
        files = [
            ImageFile(os.path.join(images, path), names[labels[image]], TRAIN if is_train[image] == "1" else TEST)
            for image, path in paths.items()
        ]
    except KeyError as error:
        raise UserError(
            f"The text files in {folder} disagree about the entry {error}. Restore them from the archive."
        ) from error
    return files, list(names.values())


def load(request: DataRequest) -> Dataset:
    listed, names = read_metadata(_folder(request))
    files = [file for file in listed if os.path.isfile(file.path)]
    present = {file.label for file in files}
    names = [name for name in names if name in present]
    dataset = dataset_from_files(files, request.settings.image_side, request.settings, order=names)
    missing = [f"it has {len(names)} of {CLASSES} classes"] * (len(names) != CLASSES)
    missing += [f"it has {len(files):,} of {IMAGES:,} images"] * (len(files) != IMAGES)
    missing += [f"{file.path} is missing" for file in listed if not os.path.isfile(file.path)]
    dataset = checked_for_completeness(dataset, "CUB-200", missing, request)
    return with_index_lists(dataset, rows_by_file(dataset), "cub200", request)
