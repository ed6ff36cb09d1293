"""A user's own images: a folder with class folders or label files, an archive of one, or a CSV manifest."""

from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest, Dataset
from ffscil.images.listing import DEPTH_LIMIT, visible

from .archives import is_archive, unpacked
from .assembly import dataset_from_files
from .index_lists import refuse_index_lists
from .layouts import TABLE_SUFFIXES, read_folder
from .locating import subfolders
from .manifest import read_manifest


def manifest_in(folder: Path) -> Path | None:
    """The manifest.csv in a folder, or in one that it wraps."""
    for _ in range(DEPTH_LIMIT):
        for entry in visible(folder):
            if entry.name.lower() in [f"manifest{suffix}" for suffix in TABLE_SUFFIXES]:
                return Path(entry)
        inside = subfolders(folder)
        if len(inside) != 1 or inside[0].is_symlink():
            break
        folder = inside[0]
    return None


def load(request: DataRequest) -> Dataset:
    refuse_index_lists(request)
    source, settings = request.folder, request.settings
    if not source.exists():
        raise request.not_there(
            f"The data {source} does not exist. Give --data your folder of images, or its manifest."
        )
    if source.suffix.lower() == ".jsonl":
        raise UserError(f"{source} is read along with its images. Give --data the folder that holds both.")
    source = unpacked(source, settings.encoding) if is_archive(source) else source
    if manifest := manifest_in(source) if source.is_dir() else source:
        return dataset_from_files(read_manifest(manifest, settings.encoding), settings.image_side, settings)
    files, skipped = read_folder(source, settings.encoding)
    return dataset_from_files(files, settings.image_side, settings, skipped)
