"""The images that `ffscil learn` is given: a user's own data in any layout, or the photos of a single class."""

import unicodedata
from collections import Counter
from pathlib import Path

from ffscil.errors import UserError, listing
from ffscil.images.cache import printable
from ffscil.images.listing import walk

from .shared.archives import is_archive, unpacked
from .shared.assembly import TRAIN, ImageFile, sorted_classes
from .shared.layouts import read_folder
from .shared.manifest import TABLE_SUFFIXES, manifest_in, read_manifest

NAME_IT = "If all the images are of one class, name it with --name."


def read_lesson(source: Path, name: str | None, encoding: str) -> tuple[dict[str, list[str]], list[str]]:
    """List each class's image files, with the classes in the order that a run gives them, and what was skipped."""
    if not (source.is_file() or source.is_dir()):
        raise UserError(f"{source} is not a file or a folder. Give a folder of images, or a manifest.")
    folder_name = source.absolute().name if source.name not in ("", "..") else source.resolve().name
    if is_archive(source):
        folder_name = source.stem.removesuffix(".tar")
        source = unpacked(source, encoding)
    files, skipped = _labelled(source, folder_name, encoding) if name is None else _named(source, name)

    skipped += [f"{file.path} (a {file.split} image)" for file in files if file.split not in (None, TRAIN)]
    files = [file for file in files if file.split in (None, TRAIN)]
    if not files:
        passed_over = f" Skipped:{listing(skipped, 5)}" if skipped else ""
        raise UserError(
            printable(f"{source} has no image to learn from. Give a folder of images for each class.{passed_over}")
        )
    paths: dict[str, list[str]] = {label: [] for label in sorted_classes(files)}
    for file in files:
        paths[file.label].append(file.path)
    return {label: sorted(own) for label, own in paths.items()}, [printable(line) for line in skipped]


def _is_table(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in (*TABLE_SUFFIXES, ".txt")


def _named(source: Path, name: str) -> tuple[list[ImageFile], list[str]]:
    if _is_table(source):
        raise UserError(f"The manifest {source} names its own classes. Leave out --name.")
    name = unicodedata.normalize("NFC", name.strip())
    if source.is_file():
        return [ImageFile(str(source), name)], []
    found = walk(source)
    return [ImageFile(image.path, name) for image in found.images], found.skipped()


def _labelled(source: Path, folder_name: str, encoding: str) -> tuple[list[ImageFile], list[str]]:
    if source.is_file() and not _is_table(source):
        raise UserError(
            f"{source} is no folder, archive or CSV manifest. If it is an image, give its class with --name."
        )
    if manifest := manifest_in(source) if source.is_dir() else source:
        return read_manifest(manifest, encoding), []
    try:
        files, skipped = read_folder(source, encoding)
    except UserError as error:
        raise UserError(f"{error} {NAME_IT}") from error

    loose = {image.path for image in walk(source).images if not image.folders}
    if loose and not files:
        return _named(source, folder_name)
    sizes = Counter(file.label for file in files)
    # A stray image beside class folders is skipped. Several may be the class, with the folders as parts of it.
    if files and loose.isdisjoint(file.path for file in files) and len(loose) >= min(sizes.values()):
        raise UserError(
            printable(
                f"{source} holds images of its own beside the folder of '{min(sizes)}', so its classes are not clear. "
                f"Move each image into its class's folder. {NAME_IT}"
            )
        )
    return files, skipped
