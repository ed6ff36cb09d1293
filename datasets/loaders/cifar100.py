"""CIFAR-100 (Krizhevsky, 2009), from the official Python or binary version, or class folders."""

import hashlib
import pickle
import tarfile
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ffscil.errors import UserError
from ffscil.images.dataset import ArrayImages, DataRequest, Dataset, LabelledImages
from ffscil.io.text import read_text

from .download import Archive
from .shared.archives import is_archive, unpacked
from .shared.assembly import TRAIN, checked_for_completeness, dataset_from_files, shortfalls
from .shared.benchmark_source import require_no_other_copy
from .shared.canonical import in_canonical_order, read_index
from .shared.index_lists import with_index_lists
from .shared.layouts import read_folder
from .shared.locating import candidates, is_named_after, splits_in, subfolder

ARCHIVE = Archive(
    "cifar-100-python.tar.gz",
    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
    "eb9058c3a382ffc7106e4002c42a8d85",
)
MEMBER_MD5 = {
    "train": "16019d7e3df5f24257cddd939b257f8d",
    "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
    "meta": "7973b15100ade9c7d40fb424638fde48",
}
BINARY_ARCHIVE = "cifar-100-binary.tar.gz"
BINARY_FILES = ("train.bin", "test.bin", "fine_label_names.txt")
NAMES = ("cifar100",)
FORMS = "the official Python or binary version with all its files, or train/CLASS and test/CLASS"
CLASSES, SUPERCLASSES = 100, 20
TRAIN_IMAGES, TEST_IMAGES = 500, 100  # in each class
SIDE = 32
RECORD_BYTES = 2 + 3 * SIDE * SIDE  # in the binary version: the superclass, the class, then the pixels
INDEX_FILE = Path(__file__).with_suffix(".npz")  # of the class folders on which the reference runs were made


def load(request: DataRequest) -> Dataset:
    dataset = _in_own_order(request)
    if request.settings.order == "own" or request.settings.index_lists:  # the lists name rows of the official order
        return dataset
    return in_canonical_order(dataset, read_index(INDEX_FILE), "CIFAR-100")


def _in_own_order(request: DataRequest) -> Dataset:
    given = request.folder
    if given.is_file() and not _is_other_archive(given):
        return _from_archive(given, request)
    if given.is_file():
        if dataset := _from_folder(DataRequest(unpacked(given, request.settings.encoding)), request):
            return dataset
        raise UserError(f"{given} does not hold CIFAR-100 in a form that can be read: {FORMS}.")
    if dataset := _from_folder(request, request):
        return dataset
    for folder in candidates(request, *NAMES):
        if (folder / BINARY_ARCHIVE).is_file():
            return _in_own_order(replace(request, folder=folder / BINARY_ARCHIVE))
    require_no_other_copy(request, "CIFAR-100", NAMES, FORMS)
    return _from_archive(ARCHIVE.download(given), request)


def _is_other_archive(path: Path) -> bool:
    may_be_official = path.name == ARCHIVE.name or (path.name.endswith(".gz") and not is_named_after(path, NAMES))
    return is_archive(path) and not may_be_official


def _from_folder(where: DataRequest, request: DataRequest) -> Dataset | None:
    for folder in candidates(where, *NAMES):
        splits = splits_in(folder)
        if {TRAIN} < splits:
            return _from_class_folders(folder, request)
        if all((folder / name).is_file() for name in MEMBER_MD5):
            return _from_official({name: (folder / name).read_bytes() for name in MEMBER_MD5}, folder, request)
        if (folder / ARCHIVE.name).is_file():
            return _from_archive(folder / ARCHIVE.name, request)
        if all((folder / name).is_file() for name in BINARY_FILES):
            return _from_binary(folder, request)
        if subfolder(folder, "train") or subfolder(folder, "test"):
            raise UserError(f"{folder} has only one of the folders train and test. Add the other, or change --data.")
    return None


def _from_archive(path: Path, request: DataRequest) -> Dataset:
    ARCHIVE.verify(path)
    contents = {}
    with tarfile.open(path) as archive:
        for member in archive:
            if Path(member.name).name in MEMBER_MD5 and (file := archive.extractfile(member)):
                contents[Path(member.name).name] = file.read()
    return _from_official(contents, path, request)


def _from_official(contents: Mapping[str, bytes], origin: Path, request: DataRequest) -> Dataset:
    # A pickle can run code, so only the official bytes are ever loaded.
    for name, md5 in MEMBER_MD5.items():
        if hashlib.md5(contents[name], usedforsecurity=False).hexdigest() != md5:
            raise UserError(f"The file '{name}' in {origin} fails its checksum. Replace it with the official one.")
    with warnings.catch_warnings(action="ignore"):  # NumPy finds the age of these pickles worth a warning
        files = {name: pickle.loads(contents[name], encoding="latin1") for name in MEMBER_MD5}
    train, test = (
        LabelledImages(_from_planes(files[name]["data"]), np.array(files[name]["fine_labels"]))
        for name in ("train", "test")
    )
    dataset = Dataset(list(files["meta"]["fine_label_names"]), train, test, SIDE)
    return with_index_lists(dataset, {str(row): row for row in range(len(train.labels))}, "cifar100", request)


def _from_planes(rows: np.ndarray) -> ArrayImages:
    return ArrayImages(np.ascontiguousarray(rows.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)))


def _binary_split(path: Path, classes: int) -> LabelledImages:
    count, rest = divmod(path.stat().st_size, RECORD_BYTES)
    if not rest and 0 < count <= CLASSES * TRAIN_IMAGES:
        records = np.fromfile(path, np.uint8).reshape(count, RECORD_BYTES)
        if records[:, 1].max() < classes:
            return LabelledImages(_from_planes(records[:, 2:]), records[:, 1].astype(int))
    raise UserError(f"{path} is cut short, or not of CIFAR-100's binary version. Replace it with the official one.")


def _from_binary(folder: Path, request: DataRequest) -> Dataset:
    *splits, names_file = (folder / name for name in BINARY_FILES)
    names = read_text(names_file).split()
    train, test = (_binary_split(path, len(names)) for path in splits)
    dataset = _checked(Dataset(names, train, test, SIDE), request)
    return with_index_lists(dataset, {str(row): row for row in range(len(train.labels))}, "cifar100", request)


def _checked(dataset: Dataset, request: DataRequest) -> Dataset:
    missing = shortfalls(dataset, CLASSES, TRAIN_IMAGES, TEST_IMAGES)
    return checked_for_completeness(dataset, "CIFAR-100", missing, request)


def _from_class_folders(folder: Path, request: DataRequest) -> Dataset:
    if request.settings.index_lists:
        raise UserError(
            "CIFAR-100's index lists name rows of the official archive, whose order class folders have lost. Use the "
            "archive, or leave data.index_lists out."
        )
    # Sorted names give the official labels.
    files, skipped = read_folder(folder, request.settings.encoding, is_benchmark=True)
    if len({file.label for file in files}) == SUPERCLASSES:  # fast.ai's copy has train/SUPERCLASS/CLASS
        by_parent = [replace(file, label=Path(file.path).parent.name) for file in files]
        if len({file.label for file in by_parent}) == CLASSES:
            files = by_parent
    is_whole = len(files) == CLASSES * (TRAIN_IMAGES + TEST_IMAGES)
    return _checked(dataset_from_files(files, SIDE, request.settings, skipped, is_whole_benchmark=is_whole), request)
