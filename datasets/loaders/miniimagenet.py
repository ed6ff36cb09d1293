"""miniImageNet (Vinyals et al., 2016), with the FSCIL community's split of 500 + 100 images in each class."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median_low

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest, Dataset
from ffscil.images.formats import opened
from ffscil.images.listing import SUFFIXES, visible
from ffscil.randomness import stream

from .imagenet_r import is_imagenet_r
from .shared.archives import is_archive, unpacked
from .shared.assembly import (
    TEST,
    TRAIN,
    VALIDATION,
    ImageFile,
    checked_for_completeness,
    dataset_from_files,
    shortfalls,
)
from .shared.imagenet_classes import english_names
from .shared.index_lists import file_key, lists_folder, rows_by_file, with_index_lists
from .shared.layouts import read_folder
from .shared.locating import candidates, splits_in, subfolder, subfolders
from .shared.manifest import read_rows

SMALL_SIDE = 84  # of the copies that were shrunk for few-shot learning
MEASURED_FILES = 25
TRAIN_IMAGES, TEST_IMAGES = 500, 100
WORDNET_IDS = """
n01532829 n01558993 n01704323 n01749939 n01770081 n01843383 n01855672 n01910747 n01930112 n01981276 n02074367
n02089867 n02091244 n02091831 n02099601 n02101006 n02105505 n02108089 n02108551 n02108915 n02110063 n02110341
n02111277 n02113712 n02114548 n02116738 n02120079 n02129165 n02138441 n02165456 n02174001 n02219486 n02443484
n02457408 n02606052 n02687172 n02747177 n02795169 n02823428 n02871525 n02950826 n02966193 n02971356 n02981792
n03017168 n03047690 n03062245 n03075370 n03127925 n03146219 n03207743 n03220513 n03272010 n03337140 n03347037
n03400231 n03417042 n03476684 n03527444 n03535780 n03544143 n03584254 n03676483 n03770439 n03773504 n03775546
n03838899 n03854065 n03888605 n03908618 n03924679 n03980874 n03998194 n04067472 n04146614 n04149813 n04243546
n04251144 n04258138 n04275548 n04296562 n04389033 n04418357 n04435653 n04443257 n04509417 n04515003 n04522168
n04596742 n04604644 n04612504 n06794110 n07584110 n07613480 n07697537 n07747607 n09246464 n09256479 n13054560
n13133613
""".split()  # noqa: SIM905
SEEN_NOTE = "Backbones that were pretrained on ImageNet have seen miniImageNet's classes."
OWN_DRAW_NOTE = "The images are a fixed draw from ImageNet, and not the community's."


def _split_files(folder: Path) -> list[tuple[str, str, str]]:
    """Read each image's file name, WordNet id and split from train.csv and test.csv."""
    tables = {entry.name.lower(): Path(entry) for entry in visible(folder)}
    if not {"train.csv", "test.csv"} <= tables.keys():
        raise UserError(f"{folder} needs both train.csv and test.csv of the FSCIL split. Restore them.")
    splits = [split for split in (TRAIN, TEST, VALIDATION) if f"{split}.csv" in tables]
    return [(row["path"], row["label"], split) for split in splits for _, row in read_rows(tables[f"{split}.csv"])]


def _from_community_layout(images: Path, split: Path) -> list[ImageFile]:
    paths = {file_key(entry.name): entry.path for entry in visible(images)}
    return [
        ImageFile(paths[key], label, part)
        for name, label, part in _split_files(split)
        if (key := file_key(name)) in paths
    ]


def _from_imagenet(folder: Path, request: DataRequest) -> tuple[list[ImageFile], dict[str, str]]:
    """Choose the images, and map each of the community's names to the ImageNet file that it stands for."""
    by_class = {
        label: sorted(
            (entry.path for entry in visible(folder / label) if entry.name.lower().endswith(SUFFIXES)),
            key=lambda path: [int(number) for number in re.findall(r"\d+", os.path.basename(path))],
        )
        for label in WORDNET_IDS
        if (folder / label).is_dir()
    }
    if not request.settings.index_lists:
        return [
            ImageFile(paths[at], label, TEST if rank < TEST_IMAGES else TRAIN)
            for label, paths in by_class.items()
            for rank, at in enumerate(stream(0, label).permutation(len(paths))[: TRAIN_IMAGES + TEST_IMAGES])
        ], {}
    files, originals = [], {}
    for name, label, split in _split_files(lists_folder("miniimagenet", request)):
        # A community name ends in the image's place among its class's files, in numerical order and counted from 1.
        place = file_key(name).removeprefix(label)
        if place.isdecimal() and 0 < int(place) <= len(by_class.get(label, ())):
            files.append(ImageFile(by_class[label][int(place) - 1], label, split))
            originals[file_key(name)] = file_key(files[-1].path)
    return files, originals


def _class_names(labels: list[str]) -> list[str]:
    english = english_names()
    return [english[label] if label in WORDNET_IDS else label for label in labels]


def _find(request: DataRequest) -> tuple[list[ImageFile], list[str], dict[str, str] | None]:
    """List the images, what was skipped, and the original names if they come from a whole ImageNet."""
    given, encoding = request.folder, request.settings.encoding
    where = DataRequest(unpacked(given, encoding)) if is_archive(given) else request
    for folder in candidates(where, "miniimagenet", "imagenet", "ilsvrc"):
        if is_imagenet_r(folder):
            continue
        images, split = subfolder(folder, "images"), subfolder(folder, "split")
        if images and split:
            return _from_community_layout(images, split), [], None
        train = subfolder(folder, "train") or folder
        classes = [path for path in subfolders(train) if re.fullmatch(r"n\d{8}", path.name)]
        if any(path.name not in WORDNET_IDS for path in classes):
            files, originals = _from_imagenet(train, request)
            return files, [], originals
        if classes or TRAIN in splits_in(folder) or (images and (folder / "train.csv").is_file()):
            return *read_folder(folder, encoding, is_benchmark=True), None
    raise request.not_there(
        f"There is no miniImageNet in {request.folder}, and it cannot be downloaded. Give --data a folder "
        "with images/ and split/, or with class folders, or a local ImageNet. Pickle, NumPy and Parquet copies are "
        "not read."
    )


def _pooled(files: list[ImageFile]) -> list[ImageFile]:
    """Copies for meta-learning split the classes, 64 + 16 + 20, and not their images. That split is dropped."""
    if len({(file.label, file.split) for file in files}) > len({file.label for file in files}):
        return files
    return [replace(file, split=None) for file in files]


def _side(files: list[ImageFile], image_side: int) -> int:
    """Choose the side at which images are kept: data.image_side, except that a shrunk copy is not enlarged."""
    paths, sides = sorted(file.path for file in files), []
    for path in paths[:: len(paths) // MEASURED_FILES + 1]:
        with suppress(OSError, ValueError), opened(path) as file:  # a run that needs a damaged file names it
            sides += [min(file.size)] if file else []
    is_full_size = sides and median_low(sides) > SMALL_SIDE
    return image_side if is_full_size else min(image_side, SMALL_SIDE)


def load(request: DataRequest) -> Dataset:
    files, skipped, originals = _find(request)
    # Unsplit class folders hold 600 images each.
    settings = request.settings.model_copy(update={"test_share": TEST_IMAGES / (TRAIN_IMAGES + TEST_IMAGES)})
    is_whole = len(files) == len(WORDNET_IDS) * (TRAIN_IMAGES + TEST_IMAGES)
    side = _side(files, settings.image_side)
    dataset = dataset_from_files(
        _pooled(files), side, settings, skipped, is_whole_benchmark=is_whole, is_own_draw=originals == {}
    )
    notes = (*dataset.notes, SEEN_NOTE)
    if originals == {}:
        notes += (OWN_DRAW_NOTE,)
    dataset = replace(dataset, class_names=_class_names(dataset.class_names), notes=notes)
    missing = shortfalls(dataset, len(WORDNET_IDS), TRAIN_IMAGES, TEST_IMAGES)
    dataset = checked_for_completeness(dataset, "miniImageNet", missing, request)
    rows = rows_by_file(dataset) if settings.index_lists else {}
    if originals:
        rows = {name: rows[original] for name, original in originals.items() if original in rows}
    return with_index_lists(dataset, rows, "miniimagenet", request)
