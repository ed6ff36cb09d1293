"""Listing the image files under a folder, and those that a command line names."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ffscil.errors import UserError, listing
from ffscil.images.formats import HEIF_SUFFIXES, TOO_LARGE, USUAL_FORMATS, opened, without_warnings

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".tga", ".pcx", ".qoi"),
    *HEIF_SUFFIXES,
)
TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".md")
SYSTEM_NAMES = (
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "thumbs.db",
    "desktop.ini",
    "lost+found",
)
FILE_LIMIT = 2_000_000
DEPTH_LIMIT = 50  # of folders within folders
VISIT_LIMIT = 100  # links that lead to one folder can multiply without ever making a loop


class Found(NamedTuple):
    """A file that a walk came upon."""

    folders: tuple[str, ...]  # those that lead to it
    path: str


@dataclass
class Listing:
    """All that lies under a folder."""

    images: list[Found] = field(default_factory=list)
    others: list[Found] = field(default_factory=list)
    empty_folders: list[str] = field(default_factory=list)

    def skipped(self) -> list[str]:
        others = [f"{file.path} (not an image)" for file in self.others]
        return others + [f"{folder} (holds no image)" for folder in self.empty_folders]


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """List a folder's entries in order, without hidden and system ones."""
    with os.scandir(folder) as entries:
        shown = [
            entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in SYSTEM_NAMES
        ]
    return sorted(shown, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    """Know an image by its suffix, so that a damaged one is reported, or else by its content."""
    if entry.name.lower().endswith(SUFFIXES):
        return entry.is_file() or not os.path.exists(entry)
    if not entry.is_file():  # opening a pipe would wait for ever
        return False
    try:
        with without_warnings(), opened(entry.path) as file:
            if file is not None and file.format not in USUAL_FORMATS:
                file.load()  # rarer formats have no sure signature
        return True
    except Exception as error:  # decoders raise many kinds
        return str(error) == TOO_LARGE and not entry.name.lower().endswith(TEXT_SUFFIXES)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        raise UserError(
            f"The link {entry.path} cannot be followed ({error.strerror}): it may be a loop. Remove it."
        ) from error


def walk(root: Path) -> Listing:
    listing, visits = Listing(), Counter[str]()
    entries = 0

    def visit(folder: str, folders: tuple[str, ...], above: tuple[str, ...]) -> None:
        nonlocal entries
        real = os.path.join(os.path.realpath(folder), "")
        visits[real] += 1
        if any(ancestor.startswith(real) for ancestor in above):
            raise UserError(f"The link {folder} leads back to {real}, which makes a loop. Remove the link.")
        if visits[real] > VISIT_LIMIT:
            raise UserError(f"Links lead to {real} more often than the limit of {VISIT_LIMIT}. Remove them.")
        if len(folders) > DEPTH_LIMIT:
            raise UserError(f"{root} nests its folders deeper than the limit of {DEPTH_LIMIT}. Flatten them.")
        inside, images_before = visible(folder), len(listing.images)
        entries += len(inside)
        if entries > FILE_LIMIT:
            raise UserError(f"{root} has more files and folders than the limit of {FILE_LIMIT:,}. Use a part of it.")
        for entry in inside:
            if _is_folder(entry):
                visit(entry.path, (*folders, unicodedata.normalize("NFC", entry.name)), (*above, real))
            else:
                (listing.images if _is_image(entry) else listing.others).append(Found(folders, entry.path))
        if len(listing.images) == images_before:
            listing.empty_folders.append(folder)

    visit(str(root), (), ())
    return listing


def find_images(given: Sequence[str]) -> tuple[list[str], list[str]]:
    """List the images, in the order given and by name within a folder, and what was skipped, with the reasons."""
    images, skipped = [], []
    for path in map(os.path.expanduser, given):
        if os.path.isdir(path):
            found = walk(Path(path))
            images += [image.path for image in found.images]
            skipped += found.skipped()
        elif os.path.isfile(path):
            images.append(path)
        else:
            raise UserError(
                f"{path} is not a file or a folder. Give the paths of images, or of folders that hold them."
            )
    if not images:
        raise UserError(f"Found no image. Give the paths of images, or of folders that hold them:{listing(skipped, 5)}")
    return images, skipped
