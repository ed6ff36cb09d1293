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

from .class_folders import labelled, scan_classes, subfolder, visible
from .download import Archive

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
IMAGES_PER_CLASS = {"train": 500, "test": 100}
SIDE = 32


def load(request: DataRequest) -> Dataset:
    root = request.folder
    if root.is_file():
        return _from_archive(root)
    if root.is_dir():
        inside = [Path(entry) for entry in visible(root) if entry.is_dir() and _is_named_cifar100(entry.name)]
        deeper = [Path(entry) for folder in inside for entry in visible(folder) if entry.is_dir()]
        for folder in (*inside, root, *deeper):
            train, test = subfolder(folder, "train"), subfolder(folder, "test")
            if train and test:
                return _from_class_folders({"train": train, "test": test})
            if train or test:
                raise UserError(
                    f"{folder} has only one of the folders train and test. Add the other, or change --data."
                )
            if all((folder / name).is_file() for name in MEMBER_MD5):
                return _from_official({name: (folder / name).read_bytes() for name in MEMBER_MD5}, folder)
            if (folder / ARCHIVE.name).is_file():
                return _from_archive(folder / ARCHIVE.name)
    elif not request.is_default:
        raise UserError(
            f"The data folder {root} does not exist. Correct --data, or create the folder to download CIFAR-100 into it."
        )
    return _from_archive(ARCHIVE.download(root))


def _is_named_cifar100(name: str) -> bool:
    return "".join(filter(str.isalnum, name.lower())).startswith("cifar100")


def _from_archive(path: Path) -> Dataset:
    ARCHIVE.verify(path)
    contents = {}
    with tarfile.open(path) as archive:
        for member in archive:
            if Path(member.name).name in MEMBER_MD5 and (file := archive.extractfile(member)):
                contents[Path(member.name).name] = file.read()
    return _from_official(contents, path)


def _from_official(contents: Mapping[str, bytes], origin: Path) -> Dataset:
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
    return Dataset(list(files["meta"]["fine_label_names"]), train, test, SIDE)


def _from_class_folders(folders: Mapping[str, Path]) -> Dataset:
    files = {split: scan_classes(folder) for split, folder in folders.items()}
    names = sorted(files["train"].keys() | files["test"].keys())  # sorted names give the official labels
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    for split, expected in IMAGES_PER_CLASS.items():
        counts = {name: len(files[split].get(name, [])) for name in names}
        wrong = [f"'{name}' has {count}" for name, count in counts.items() if count != expected]
        if len(names) != CLASSES or wrong:
            found = f"{len(names)} classes" + (f", and {', '.join(wrong[:5])}" if wrong else "")
            raise UserError(
                f"{folders[split]} is not all of CIFAR-100, which has {CLASSES} classes of {expected} images there: it "
                f"has {found}. Complete the copy, or give --data an empty folder to download the official archive."
            )
    return Dataset(names, labelled(files["train"], names, SIDE), labelled(files["test"], names, SIDE), SIDE)
