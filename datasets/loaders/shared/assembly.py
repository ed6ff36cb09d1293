"""From a list of labelled files to a data set."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ffscil.errors import UserError, listing
from ffscil.images.cache import FileImages, printable
from ffscil.images.checks import with_scale_and_warnings
from ffscil.images.copies import first_copies, with_near_copies
from ffscil.images.dataset import UNUSED, DataRequest, Dataset, LabelledImages, NamedSites, hold_out
from ffscil.images.decoding import CROP
from ffscil.images.listing import FILE_LIMIT
from ffscil.io import limits
from ffscil.io.spellings import without_spelling
from ffscil.randomness import stream
from ffscil.settings import DataSettings

TRAIN, TEST, VALIDATION = "train", "test", "val"
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
}
SPLIT_SEED = 0  # the held-out images are the same for every run
CLASS_LIMIT = 50_000


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image's path, with all that its folders or its label file say about it."""

    path: str
    label: str
    split: str | None = None
    site: str | None = None
    task: int = 0  # the class's, where the data says which classes arrive together


def _file_order(file: ImageFile) -> tuple[str, str]:
    """Give a sorting key that ignores suffixes, letter case and the way that a system spells accents."""
    stem = os.path.splitext(os.path.basename(file.path))[0]
    return unicodedata.normalize("NFC", stem).casefold(), file.path


def sorted_classes(files: Sequence[ImageFile]) -> list[str]:
    """List the files' classes by name, or by number if all are numbers. Two spellings of one name are refused."""
    names = sorted({file.label for file in files}, key=lambda name: (name.casefold(), name))
    first_spellings: dict[str, str] = {}
    for name in names:
        if (first := first_spellings.setdefault(without_spelling(name), name)) != name:
            raise UserError(
                printable(
                    f"The classes '{first}' and '{name}' differ only in letter case or spacing. Use one spelling if "
                    "they are the same, or else names that differ in more than that."
                )
            )
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def _class_names(files: Sequence[ImageFile], order: Sequence[str], skipped: Sequence[str]) -> list[str]:
    names = list(order) or sorted_classes(files)
    if len(names) < 2:
        unused = f" Skipped:{listing(skipped, 5)}" if skipped else ""
        raise UserError(
            f"The data has {len(names)} classes with images, and needs at least 2. Give --data a folder with one "
            f"folder of images for each class or with a labels.csv, or a CSV manifest.{printable(unused)}"
        )
    limits.require_at_most(len(names), CLASS_LIMIT, "classes", "The data", "Are the labels the right ones?")
    for name in names:
        if any(unicodedata.category(letter) in ("Cs", "Cc") for letter in name):
            raise UserError(
                f"The name of the class {name!a} is not UTF-8 text, or holds a control character. Rename it."
            )
    return names


def _held_out(
    labels: np.ndarray, drawn: np.ndarray, settings: DataSettings, originals: np.ndarray | None
) -> np.ndarray:
    """Hold out a share of each class, or as many as the loader has `drawn`, with all the copies of each image."""
    queues, wanted = [], []
    for label in np.unique(labels[labels != UNUSED]):
        rows = stream(SPLIT_SEED, f"held out {label}").permutation(np.flatnonzero(labels == label))
        queues.append(np.concatenate([rows[drawn[rows]], rows[~drawn[rows]]]))
        count = max(1, round(settings.test_share * len(rows)))
        wanted.append(int(drawn[rows].sum()) or min(count, settings.held_out_images or count))
    held = np.zeros(len(labels), bool)
    if queues:
        held[hold_out(queues, wanted, originals)] = True
    return held


def _copied_tests(labels: np.ndarray, is_test: np.ndarray, originals: np.ndarray, names: list[str]) -> dict[int, int]:
    """Find a training row for each test row that is a copy of one. It refuses a class that has no other test image."""
    trained = {originals[row]: row for row in np.flatnonzero(~is_test & (labels != UNUSED))[::-1].tolist()}
    tested = np.flatnonzero(is_test & (labels != UNUSED)).tolist()
    copied = {row: trained[originals[row]] for row in tested if originals[row] in trained}
    if untested := sorted({labels[row] for row in copied} - {labels[row] for row in tested if row not in copied}):
        raise UserError(
            f"All test images of these classes are copies of training images:{listing([names[k] for k in untested], 5)}"
            "\nGive them test images of their own, or leave out the test split, so that one is held out."
        )
    return copied


def _sites(files: Sequence[ImageFile], clients: Sequence[str]) -> np.ndarray | None:
    number = {name: index for index, name in enumerate(clients)}
    return np.array([number.get(file.site or "", UNUSED) for file in files]) if clients else None


def _named_sites(files: Sequence[ImageFile], clients: Sequence[str]) -> NamedSites | None:
    """A test row may spell its site in another way, or name one that has no training image."""
    names = list(clients)
    by_plain_name = {without_spelling(name): index for index, name in enumerate(names)}
    number: dict[str | None, int] = {}
    for name in sorted({file.site for file in files if file.site}):
        number[name] = by_plain_name.setdefault(without_spelling(name), len(names))
        if number[name] == len(names):
            names.append(name)
    return NamedSites(names, np.array([number.get(file.site, UNUSED) for file in files])) if names else None


def _in_tasks(files: Sequence[ImageFile], names: list[str]) -> tuple[list[str], list[int] | None]:
    """Give the classes in order of arrival, and how many each task has, if the files give more than one task."""
    task_of = {file.label: file.task for file in files}
    sizes = [size for _, size in sorted(Counter(task_of.values()).items())]
    return (sorted(names, key=task_of.__getitem__), sizes) if len(sizes) > 1 else (names, None)


def dataset_from_files(
    files: Sequence[ImageFile],
    side: int,
    settings: DataSettings,
    skipped: Sequence[str] = (),
    order: Sequence[str] = (),
    *,
    is_whole_benchmark: bool = False,
    is_own_draw: bool = False,
    is_users_data: bool = False,
) -> Dataset:
    """Assemble a data set. Classes come by task, and then in `order`, or else sorted.

    Test images are the test split's, or else val's, or else held out.
    A whole benchmark with its split is taken as published, without a look at each image. The split of an own draw is
    the loader's and not the data's, so it may change to keep copies together. Only in a user's data do near copies
    count, are test images that copy training images left out, and are large JPEGs decoded smaller, since a benchmark's
    split and pixels must stay as they are.
    """
    limits.require_at_most(len(files), FILE_LIMIT, "images", "The data", "Use a part of it.")
    skipped, notes = list(skipped), []
    if {TEST, VALIDATION} <= {file.split for file in files}:
        skipped += [
            f"{file.path} (val is not used where there is a test split)" for file in files if file.split == VALIDATION
        ]
        files = [file for file in files if file.split != VALIDATION]
    names, task_sizes = _in_tasks(files, _class_names(files, order, skipped))
    number = {name: label for label, name in enumerate(names)}
    files = sorted(files, key=lambda file: (file.split or "", number[file.label], _file_order(file)))
    images = FileImages([file.path for file in files], side)
    images.fit, images.reduced = settings.fit, is_users_data
    labels = np.array([number[file.label] for file in files])
    is_test = np.array([file.split in (TEST, VALIDATION) for file in files])
    is_split = bool(is_test.any())

    summaries = [] if is_whole_benchmark and is_split and not is_own_draw else images.summaries()
    # A square image is the same under every fit, so such data keeps one fingerprint.
    if summaries and all(one.is_square for one in summaries):
        images.fit = CROP
    originals = first_copies([one.key for one in summaries])
    if is_users_data:
        originals, too_alike = with_near_copies(originals, summaries, labels)
        if too_alike.any():
            notes.append(f"{too_alike.sum()} images look so alike that resized copies among them cannot be told.")
    copies = originals if (originals != np.arange(len(originals))).any() else None
    if settings.skip_unreadable:
        suspects = np.flatnonzero([not one.key for one in summaries]) if summaries else np.arange(len(files))
        if problems := images.unreadable(suspects):
            labels[list(problems)] = UNUSED
            skipped += problems.values()
            notes.append(f"{len(problems)} unreadable images were skipped.")
    if not is_split or (is_own_draw and copies is not None):
        is_test = _held_out(labels, is_test, settings, copies)
    if not is_split:
        most = f", up to {settings.held_out_images:,} images" if settings.held_out_images else ""
        notes.append(f"The data has no test split, so {settings.test_share:.0%} of each class is held out{most}.")
        if copies is not None:
            notes.append("Some images are copies of others, and those of one image are all on one side of the split.")
    copied = _copied_tests(labels, is_test, originals, names) if is_users_data else {}
    if copied:
        tested = (is_test & (labels != UNUSED)).sum()
        notes.append(f"{len(copied)} of {tested} test images are copies of training images, and are left out.")
        labels[list(copied)] = UNUSED
    train, test = (LabelledImages(images, np.where(rows, labels, UNUSED)) for rows in (~is_test, is_test))
    clients = sorted({file.site for file, tested in zip(files, is_test, strict=True) if file.site and not tested})
    if (sites := _sites(files, clients)) is not None:
        notes.append(f"The clients are the data's own {sites.max() + 1} sites, each with its own images.")

    skipped = [printable(line) for line in skipped]
    remarks = list(notes)
    if skipped:
        remarks.append(f"Skipped, as `ffscil data check` lists in full:{listing(skipped, 5)}")
    pairs = tuple(f"{files[first].path} = {files[row].path}" for row, first in copied.items())
    dataset = Dataset(names, train, test, side, sites=sites, originals=copies, copied_tests=pairs)
    dataset = replace(dataset, task_sizes=task_sizes, named_sites=_named_sites(files, clients))
    dataset = replace(dataset, notes=tuple(notes), remarks=tuple(remarks), skipped=tuple(skipped))
    return with_scale_and_warnings(dataset, images, summaries, settings.pixel_range) if summaries else dataset


def shortfalls(dataset: Dataset, classes: int, train_images: int, test_images: int) -> list[str]:
    """Say how a copy differs from the whole data set, which has these numbers of images in each class."""
    names = dataset.class_names
    found = []
    if len(names) != classes:
        found.append(f"it has {len(names)} of {classes} classes")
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
