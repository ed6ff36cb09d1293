"""Data sets in CoOp's layout: a split file beside a folder of images."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ffscil.errors import UserError, listing
from ffscil.images.cache import FileImages
from ffscil.images.checks import with_scale_and_warnings
from ffscil.images.dataset import UNUSED, Dataset, LabelledImages
from ffscil.images.decoding import decode
from ffscil.io.files import hash_json
from ffscil.io.text import decode_text

from .collection import Collection, Images

SPLIT_FILES = ("split_zhou_*.json", "variants.txt")
Entry = tuple[str, int, str]  # path, label and class name


def split_files(root: Path) -> list[Path]:
    if root.is_file():
        return [root] if root.suffix.lower() == ".json" else []
    return sorted(path for pattern in SPLIT_FILES for depth in ("", "*/") for path in root.glob(depth + pattern))


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in decode_text(path.read_bytes()).splitlines() if line.strip()]


def _entries(file: Path) -> dict[str, list[Entry]]:
    if file.name != "variants.txt":
        stored = json.loads(decode_text(file.read_bytes()))
        return {
            split: [(path.replace("\\", "/"), int(label), name.strip()) for path, label, name in stored[split]]
            for split in ("train", "test")
        }
    labels = {name: label for label, name in enumerate(_lines(file))}
    lists = {split: _lines(file.with_name(f"images_variant_{split}.txt")) for split in ("train", "test")}
    return {
        split: [(f"{image}.jpg", labels[name], name) for image, name in (line.split(maxsplit=1) for line in lines)]
        for split, lines in lists.items()
    }


def _existing_paths(entries: Sequence[Entry], folder: Path) -> list[str]:
    paths = [folder / path for path, _, _ in entries]
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise UserError(f"A split file names images that do not exist:{listing(missing, 5)}\nRestore them.")
    return list(map(str, paths))


def _surveyed(files: FileImages, labels: np.ndarray, is_test: np.ndarray, pixel_range: str) -> Dataset:
    """The range of deep images is measured as for any data set, with the same notes and warnings."""
    train, test = (LabelledImages(files, np.where(rows, labels, UNUSED)) for rows in (~is_test, is_test))
    return with_scale_and_warnings(Dataset([], train, test, files.side), files, files.summaries(), pixel_range)


def _images(files: FileImages, labels: np.ndarray, in_split: np.ndarray) -> Images:
    paths = [files.paths[row] for row in np.flatnonzero(in_split).tolist()]

    def read(rows: np.ndarray, side: int) -> np.ndarray:
        return np.stack([decode(paths[row], side, files.pixel_range) for row in rows])

    return Images(labels[in_split], read)


def read_collection(
    file: Path, known: Mapping[str, Any], template: str, pixel_range: str = "auto"
) -> tuple[Collection, str]:
    """With a fingerprint of its lists and its files' sizes. `known` describes the nine data sets, by split file."""
    try:
        entries = _entries(file)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"Cannot read the split {file} ({error!r}). It needs train and test lists of [path, label, class name]."
        ) from error
    about = known.get(file.name, {})
    names: dict[int, str] = {}
    for _, label, name in (*entries["train"], *entries["test"]):
        if names.setdefault(label, name) != name:
            raise UserError(f"{file} calls label {label} both '{names[label]}' and '{name}'. Give it one name.")
    if not (entries["train"] and entries["test"]):
        raise UserError(f"{file} has an empty train or test list. Fill both.")
    folders = [file.parent / about.get("images", "images"), file.parent, *sorted(file.parent.glob("*/"))]
    folder = next((one for one in folders if (one / entries["train"][0][0]).is_file()), folders[0])
    order = {label: at for at, label in enumerate(sorted(names))}
    both = [*entries["train"], *entries["test"]]
    files = FileImages(_existing_paths(both, folder), side=0)  # only surveyed; CLIP says later which side it reads
    labels = np.array([order[label] for _, label, _ in both])
    is_test = np.arange(len(both)) >= len(entries["train"])
    surveyed = _surveyed(files, labels, is_test, pixel_range)
    collection = Collection(
        about.get("label", file.stem.removeprefix("split_zhou_")),
        [names[label] for label in order],
        about.get("template", template),
        _images(files, labels, ~is_test),
        _images(files, labels, is_test),
        surveyed.notes,
        surveyed.remarks,
    )
    sizes = [(folder / path).stat().st_size for part in entries.values() for path, _, _ in part]
    return collection, hash_json([entries, sizes, files.pixel_range] if files.pixel_range else [entries, sizes])
