"""Finding images in folders that are named after their classes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ffscil.data import LabelledImages
from ffscil.images import FileImages

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
SYSTEM_NAMES = ("__macosx", "@eadir", "$recycle.bin", "system volume information")


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries in order, without hidden and system ones."""
    with os.scandir(folder) as entries:
        shown = [
            entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in SYSTEM_NAMES
        ]
    return sorted(shown, key=lambda entry: entry.name)


def subfolder(folder: Path, name: str) -> Path | None:
    """In any letter case."""
    return next((Path(entry) for entry in visible(folder) if entry.name.lower() == name and entry.is_dir()), None)


def scan_classes(folder: Path) -> dict[str, list[str]]:
    found = {
        entry.name: [file.path for file in visible(entry.path) if file.name.lower().endswith(SUFFIXES)]
        for entry in visible(folder)
        if entry.is_dir()
    }
    return {name: files for name, files in found.items() if files}


def labelled(files: Mapping[str, Sequence[str]], class_names: Sequence[str], side: int) -> LabelledImages:
    parts = [files.get(name, []) for name in class_names]
    labels = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return LabelledImages(FileImages([path for part in parts for path in part], side), labels)
