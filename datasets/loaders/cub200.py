"""Caltech-UCSD Birds-200-2011 (Wah et al., 2011), in its official layout or in class folders."""

import os
import re
from dataclasses import replace
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest, Dataset
from ffscil.io.text import decode_text

from .download import Archive
from .shared.archives import is_archive, unpacked
from .shared.assembly import TEST, TRAIN, ImageFile, checked_for_completeness, dataset_from_files, sorted_classes
from .shared.benchmark_source import require_no_other_copy
from .shared.index_lists import rows_by_file, with_index_lists
from .shared.layouts import read_folder
from .shared.locating import candidates, is_named_after, splits_in, subfolder

ARCHIVE = Archive(
    "CUB_200_2011.tgz",
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "97eceeb196236b17998738112f37df78",
)
CLASSES, IMAGES, TRAIN_IMAGES = 200, 11_788, 5_994
NAMES = ("cub200", "cub2011", "cubbirds", "caltechucsd")
FORMS = (
    "the official CUB_200_2011 with its text files, which hold the split that plain class folders lack, or "
    "train/CLASS and test/CLASS"
)


def _is_official(folder: Path) -> bool:
    return (folder / "images.txt").is_file() and subfolder(folder, "images") is not None


def _readable_folder(request: DataRequest) -> Path | None:
    """Find the official layout, or else train/CLASS and test/CLASS."""
    folders = list(candidates(request, "cub", "caltechucsd"))
    official = [folder for folder in folders if _is_official(folder)]
    own = [folder for folder in folders if not request.is_default or is_named_after(folder, NAMES)]
    return next(iter(official or [folder for folder in own if {TRAIN} < splits_in(folder)]), None)


def _folder(request: DataRequest) -> Path:
    archive = request.folder
    if not is_archive(archive):
        if archive.is_file():
            raise UserError(f"{archive} is not an archive. Give --data the whole CUB_200_2011 folder.")
        folder = _readable_folder(request)
        present = [one / ARCHIVE.name for one in candidates(request, "cub") if (one / ARCHIVE.name).is_file()]
        if folder and (_is_official(folder) or not present):
            return folder
        if (archive / "images.txt").exists():
            raise UserError(
                f"{archive} has no images folder beside images.txt. Give --data the whole CUB_200_2011 folder."
            )
        if not present:
            require_no_other_copy(request, "CUB-200", NAMES, FORMS)
        archive = present[0] if present else ARCHIVE.download(request.folder)
    if folder := _readable_folder(DataRequest(unpacked(archive, request.settings.encoding))):
        return folder
    raise UserError(f"{archive} does not hold CUB-200 in a form that can be read: {FORMS}.")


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
    """Read the listed images, and the classes in order, from the official text files."""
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


def _read_class_folders(folder: Path, encoding: str) -> tuple[list[ImageFile], list[str], list[str]]:
    """List the images, the classes in the order of their folders' numbers, as in 001.Name, and what was skipped."""
    files, skipped = read_folder(folder, encoding, is_benchmark=True)
    folders = sorted_classes(files)
    numbered = {name: found for name in folders if (found := re.fullmatch(r"(\d+)(?:[._ -](.+))?", name))}
    if len(numbered) < len(folders):
        raise UserError(
            f"The class folders in {folder} lack CUB-200's numbers, as in 001.Black_footed_Albatross, which fix the "
            "order of the classes. Use the official archive, or --dataset folder."
        )
    names = {name: numbered[name][2] or name for name in sorted(folders, key=lambda name: int(numbered[name][1]))}
    return [replace(file, label=names[file.label]) for file in files], list(dict.fromkeys(names.values())), skipped


def load(request: DataRequest) -> Dataset:
    folder, settings = _folder(request), request.settings
    skipped: list[str] = []
    if _is_official(folder):
        listed, names = read_metadata(folder)
    else:
        listed, names, skipped = _read_class_folders(folder, settings.encoding)
    files = [file for file in listed if os.path.isfile(file.path)]
    present = {file.label for file in files}
    names = [name for name in names if name in present]
    missing = []
    if len(names) != CLASSES:
        missing.append(f"it has {len(names)} of {CLASSES} classes")
    if len(files) != IMAGES:
        missing.append(f"it has {len(files):,} of {IMAGES:,} images")
    missing += [f"{file.path} is missing" for file in listed if not os.path.isfile(file.path)]
    trained = sum(file.split == TRAIN for file in files)
    if not missing and trained != TRAIN_IMAGES:
        missing.append(f"its split has {trained:,} training images, and the official one has {TRAIN_IMAGES:,}")
    dataset = dataset_from_files(files, settings.image_side, settings, skipped, names, is_whole_benchmark=not missing)
    dataset = checked_for_completeness(dataset, "CUB-200", missing, request)
    return with_index_lists(dataset, rows_by_file(dataset), "cub200", request)
