"""Images in folders that are named after their classes, split into train and test or not."""

import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ffscil.errors import UserError

from .assembly import SPLITS, TEST, TRAIN, ImageFile
from .locating import visible

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".heic", ".avif")
SNIFFED_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
Found = tuple[tuple[str, ...], str]  # the folders that lead to an image, and its path


def _is_image(entry: os.DirEntry[str]) -> bool:
    """By its suffix, so that a damaged image is reported; or else by its content."""
    if entry.name.lower().endswith(SUFFIXES):
        return entry.is_file() or not os.path.exists(entry)
    if not entry.is_file():  # opening a pipe would wait for ever
        return False
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(entry.path, formats=SNIFFED_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def _walk(folder: str, parts: tuple[str, ...], above: frozenset[str], skipped: list[str]) -> Iterator[Found]:
    real = os.path.realpath(folder)
    if any(Path(ancestor).is_relative_to(real) for ancestor in above):
        raise UserError(f"The link {folder} leads back to {real}, which makes a loop. Remove the link.")
    empty = True
    for entry in visible(folder):
        try:
            is_folder = entry.is_dir()
        except OSError as error:
            raise UserError(
                f"The link {entry.path} cannot be followed ({error.strerror}): it may be a loop. Remove it."
            ) from error
        if is_folder:
            for found in _walk(entry.path, (*parts, unicodedata.normalize("NFC", entry.name)), above | {real}, skipped):
                empty = False
                yield found
        elif _is_image(entry):
            empty = False
            yield parts, entry.path
        else:
            skipped.append(f"{entry.path} (not an image)")
    if empty:
        skipped.append(f"{folder} (holds no image)")


def _unwrapped(found: list[Found], skipped: list[str]) -> list[Found]:
    """Without the folders that wrap all others, and without images that lie beside folders and not in one."""
    while True:
        inside = [(parts, path) for parts, path in found if parts]
        skipped += [f"{path} (in no class folder)" for parts, path in found if not parts]
        if len({parts[0] for parts, _ in inside}) != 1 or all(len(parts) == 1 for parts, _ in inside):
            return inside
        found = [(parts[1:], path) for parts, path in inside]


def read_class_folders(root: Path) -> tuple[list[ImageFile], list[str]]:
    """The images, and what was skipped. Folders inside a class's folder belong to that class."""
    skipped: list[str] = []
    found = _unwrapped(list(_walk(str(root), (), frozenset(), skipped)), skipped)
    tops = sorted({parts[0] for parts, _ in found if len(parts) > 1})
    splits = {top: SPLITS[top.lower()] for top in tops if top.lower() in SPLITS}
    if not splits:
        if misplaced := next(
            (path for parts, path in found if any(part.lower() in (TRAIN, TEST) for part in parts[1:])), None
        ):
            raise UserError(
                f"{misplaced} has a split's folder inside what would be a class. Arrange the data as train/CLASS and "
                "test/CLASS, and give --data the folder that holds just those."
            )
        return [ImageFile(path, parts[0]) for parts, path in found], skipped
    if TRAIN not in splits.values() or len(set(splits.values())) < len(splits):
        raise UserError(
            f"{root} has the folders {', '.join(splits)}. It needs one train folder, and one test or val folder."
        )
    if len(splits) == 1:
        unsplit = [top for top in sorted({parts[0] for parts, _ in found}) if top not in splits]
        raise UserError(
            f"{root} has a train folder, but no test or val folder with class folders in it "
            f"(it has {', '.join(unsplit[:5])}). Add one, or give --data the train folder itself."
        )
    files = []
    for parts, path in found:
        if parts[0] in splits and len(parts) > 1:
            files.append(ImageFile(path, parts[1], splits[parts[0]]))
        else:
            skipped.append(f"{path} (in no class folder of a split)")
    return files, skipped
