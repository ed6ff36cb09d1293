"""The two YAML lists with which CODA-Prompt, Mammoth and Fed-Mammoth split ImageNet-R."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import yaml
from pydantic import BaseModel

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest
from ffscil.images.listing import visible
from ffscil.io.text import read_text

from .assembly import TEST, TRAIN, ImageFile
from .index_lists import file_key
from .locating import candidates

FILE_NAMES = {TRAIN: "imagenet-r_train.yaml", TEST: "imagenet-r_test.yaml"}
BOTH = " and ".join(FILE_NAMES.values())


class _List(BaseModel):
    data: list[str]  # paths that end in CLASS/FILE
    targets: list[int]  # each one's class, by number


@dataclass(frozen=True)
class ListedSplit:
    """A copy's images as the lists divide them."""

    files: list[ImageFile]
    classes: list[str]  # in the order of the lists' numbers, in which the papers' tasks take them
    missing: list[str]
    skipped: list[str]


def _lists_in(folders: Iterable[Path]) -> dict[str, Path]:
    for folder in folders:
        present = {entry.name.lower(): Path(entry) for entry in visible(folder)}
        lists = {split: present[name] for split, name in FILE_NAMES.items() if name in present}
        if len(lists) == 1:
            raise UserError(f"{folder} has only one of {BOTH}. Add the other.")
        if lists:
            return lists
    return {}


def find_lists(images: Path, request: DataRequest) -> dict[str, Path]:
    """Find each split's list where data.index_lists says, or else beside the class folders. There may be none."""
    if not request.settings.index_lists:
        return _lists_in([images])
    given = Path(os.path.expanduser(request.settings.index_lists))
    if given.is_dir() and (lists := _lists_in(candidates(DataRequest(given), "imagenetr", "splits"))):
        return lists
    raise UserError(f"There are no {BOTH} in {given}. Set data.index_lists to their folder.")


def _entries(path: Path, encoding: str) -> list[tuple[str, int]]:
    text = read_text(path, encoding, "data.encoding")
    try:
        content = _List.model_validate(yaml.safe_load(text))
        return list(zip(content.data, content.targets, strict=True))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(
            f"Cannot read {path} as YAML with a list of paths called data, and as many numbers in one called targets. "
            "Get it again from its source."
        ) from error


def split_by_lists(files: list[ImageFile], lists: dict[str, Path], encoding: str) -> ListedSplit:
    """An entry matches by its class folder and file name, since the rest of its path is its author's."""
    split_of: dict[tuple[str, str], str] = {}
    number_of: dict[str, int] = {}
    present = {(file.label, file_key(file.path)): file for file in files}
    missing = []
    for split, path in lists.items():
        for entry, number in _entries(path, encoding):
            label = PureWindowsPath(entry).parent.name.lower()
            image = (label, file_key(entry))
            if split_of.setdefault(image, split) != split:
                raise UserError(f"{entry} is in both {BOTH} in {path.parent}. Remove it from one.")
            if number_of.setdefault(label, number) != number:
                raise UserError(f"{path} gives the class of {entry} a second number. Get it again from its source.")
            if image not in present:
                missing.append(f"{path.name} names {entry}, which is missing")
    listed = [replace(file, split=split_of[image]) for image, file in present.items() if image in split_of]
    for split, path in lists.items():
        if not any(file.split == split for file in listed):
            raise UserError(f"{path} names no image of this copy. Its paths must end in CLASS/FILE, as on disk.")
    classes = sorted({file.label for file in listed}, key=lambda label: (number_of[label], label))
    skipped = [f"{file.path} (in neither list)" for image, file in present.items() if image not in split_of]
    return ListedSplit(listed, classes, missing, skipped)
