"""CIFAR-100 (Krizhevsky, 2009), from the official archive, its unpacked folder, or class folders."""

import hashlib
import pickle
import tarfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ffscil.data import ArrayImages, DataRequest, Dataset, LabelledImages
from ffscil.errors import UserError

from .assembly import checked_for_completeness, dataset_from_files, shortfalls
from .class_folders import read_class_folders
from .download import Archive
from .index_lists import with_index_lists
from .locating import candidates, subfolder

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
CLASSES = 100
SIDE = 32


def load(request: DataRequest) -> Dataset:
    if request.folder.is_file():
        return _from_archive(request.folder, request)
    for folder in candidates(request, "cifar100"):
        if subfolder(folder, "train") and (subfolder(folder, "test") or subfolder(folder, "val")):
            return _from_class_folders(folder, request)
        if all((folder / name).is_file() for name in MEMBER_MD5):
            return _from_official({name: (folder / name).read_bytes() for name in MEMBER_MD5}, folder, request)
        if (folder / ARCHIVE.name).is_file():
            return _from_archive(folder / ARCHIVE.name, request)
        if subfolder(folder, "train") or subfolder(folder, "test"):
            raise UserError(f"{folder} has only one of the folders train and test. Add the other, or change --data.")
    return _from_archive(ARCHIVE.download(request.folder), request)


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
        LabelledImages(
            ArrayImages(np.ascontiguousarray(files[name]["data"].reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1))),
            np.array(files[name]["fine_labels"]),
        )
        for name in ("train", "test")
    )
    dataset = Dataset(list(files["meta"]["fine_label_names"]), train, test, SIDE)
    return with_index_lists(dataset, {str(row): row for row in range(len(train.labels))}, "cifar100", request)


def _from_class_folders(folder: Path, request: DataRequest) -> Dataset:
    if request.settings.index_lists:
        raise UserError(
            "CIFAR-100's index lists name rows of the official archive, whose order class folders have lost. Use the "
            "archive, or leave data.index_lists out."
        )
    files, skipped = read_class_folders(folder)  # sorted names give the official labels
    dataset = dataset_from_files(files, SIDE, request.settings, skipped)
    return checked_for_completeness(dataset, "CIFAR-100", shortfalls(dataset, CLASSES, 500, 100), request)
