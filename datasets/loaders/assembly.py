"""From a list of labelled files to a data set."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ffscil.data import UNUSED, DataRequest, Dataset, LabelledImages
from ffscil.errors import UserError, listing
from ffscil.images import FileImages
from ffscil.randomness import stream
from ffscil.settings import DataSettings

TRAIN, TEST, VALIDATION = "train", "test", "val"
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
}
SPLIT_SEED = 0  # the held-out images are the same for every run


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: str
    label: str
    split: str | None = None
    site: str | None = None


def _file_order(file: ImageFile) -> tuple[str, str]:
    """Blind to suffixes, letter case and the way that a system spells accents, so that copies sort alike."""
    stem = os.path.splitext(os.path.basename(file.path))[0]
    return unicodedata.normalize("NFC", stem).casefold(), file.path


def sorted_classes(files: Sequence[ImageFile]) -> list[str]:
    names = sorted({file.label for file in files}, key=lambda name: (name.casefold(), name))
    for first, second in pairwise(names):
        if first.casefold() == second.casefold():
            raise UserError(
                f"The classes '{first}' and '{second}' differ only in letter case. Spell them alike, or rename one."
            )
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def _held_out(labels: np.ndarray, share: float) -> np.ndarray:
    held = np.zeros(len(labels), bool)
    for label in np.unique(labels[labels != UNUSED]):
        rows = stream(SPLIT_SEED, f"held out {label}").permutation(np.flatnonzero(labels == label))
        held[rows[: max(1, round(share * len(rows)))]] = True
    return held


def dataset_from_files(
    files: Sequence[ImageFile],
    side: int,
    settings: DataSettings,
    skipped: Sequence[str] = (),
    order: Sequence[str] = (),
) -> Dataset:
    """Classes come in `order`, or else sorted. Test images are the test split's, or else val's, or else held out."""
    skipped, notes = list(skipped), []
    splits = {file.split for file in files}
    if {TEST, VALIDATION} <= splits:
        skipped += [
            f"{file.path} (val is not used where there is a test split)" for file in files if file.split == VALIDATION
        ]
        files = [file for file in files if file.split != VALIDATION]
    names = list(order) or sorted_classes(files)
    if len(names) < 2:
        raise UserError(
            f"The data has {len(names)} classes with images, and needs at least 2. Give --data a folder with one "
            "folder of images for each class, or a CSV manifest."
        )
    number = {name: label for label, name in enumerate(names)}
    files = sorted(files, key=lambda file: (file.split or "", number[file.label], _file_order(file)))
    images = FileImages([file.path for file in files], side)
    labels = np.array([number[file.label] for file in files])
    if settings.skip_unreadable and (problems := images.unreadable(np.arange(len(files)))):
        labels[list(problems)] = UNUSED
        skipped += problems.values()
        notes.append(f"{len(problems)} unreadable images were skipped.")

    is_test = np.array([file.split in (TEST, VALIDATION) for file in files])
    if not is_test.any():
        is_test = _held_out(labels, settings.test_share)
        notes.append(f"The data has no test split, so {settings.test_share:.0%} of each class is held out.")
    train, test = (LabelledImages(images, np.where(rows, labels, UNUSED)) for rows in (~is_test, is_test))

    sites = None
    if site_names := sorted(
        {file.site for file, tested in zip(files, is_test, strict=True) if file.site and not tested}
    ):
        site_number = {name: index for index, name in enumerate(site_names)}
        sites = np.array([site_number.get(file.site or "", UNUSED) for file in files])
        notes.append(f"The clients are the data's own {len(site_names)} sites, each with its own images.")
    remarks = [*notes, *[f"Skipped, as `ffscil data check` lists in full:{listing(skipped, 5)}"] * bool(skipped)]
    return Dataset(
        names, train, test, side, sites=sites, notes=tuple(notes), remarks=tuple(remarks), skipped=tuple(skipped)
    )


def shortfalls(dataset: Dataset, classes: int, train_images: int, test_images: int) -> list[str]:
    """How a copy differs from the whole data set, which has these numbers of images in each class."""
    names = dataset.class_names
    found = [f"it has {len(names)} of {classes} classes"] * (len(names) != classes)
    for split, part, expected in ((TRAIN, dataset.train, train_images), (TEST, dataset.test, test_images)):
        counts = np.bincount(part.labels[part.labels != UNUSED], minlength=len(names))
        if len(wrong := np.flatnonzero(counts != expected)):
            examples = ", ".join(f"'{names[label]}' has {counts[label]}" for label in wrong[:3])
            found.append(f"{len(wrong)} classes do not have {expected} {split} images ({examples})")
    return found


def checked_for_completeness(dataset: Dataset, title: str, missing: Sequence[str], request: DataRequest) -> Dataset:
    if not missing:
        return dataset
    if not request.settings.allow_partial:
        raise UserError(
            f"The data in {request.folder} is not all of {title}:{listing(missing)}\nComplete the copy, or set "
            "data.allow_partial=true, and every table will say that it is partial."
        )
    note = f"A partial copy: these are not {title} results."
    remark = f"Using a partial copy of {title}:{listing(missing)}"
    return replace(
        dataset, partial=True, notes=tuple(dict.fromkeys((*dataset.notes, note))), remarks=(*dataset.remarks, remark)
    )
