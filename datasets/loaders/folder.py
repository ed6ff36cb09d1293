"""A user's own images: class folders, an archive of them, or a CSV manifest."""

from pathlib import Path

from ffscil.data import DataRequest, Dataset
from ffscil.errors import UserError

from .archives import is_archive, unpacked
from .assembly import dataset_from_files
from .class_folders import read_class_folders
from .index_lists import refuse_index_lists
from .locating import subfolders, visible
from .manifest import read_manifest

MANIFEST_SUFFIXES = (".csv", ".tsv")


def _tables_in(folder: Path) -> list[Path]:
    """The CSV files in a folder, or in the one that it wraps."""
    tables = [Path(entry) for entry in visible(folder) if entry.name.lower().endswith(MANIFEST_SUFFIXES)]
    inside = subfolders(folder)
    return _tables_in(inside[0]) if not tables and len(inside) == 1 and not inside[0].is_symlink() else tables


def load(request: DataRequest) -> Dataset:
    refuse_index_lists(request)
    source, settings = request.folder, request.settings
    if not source.exists():
        raise UserError(f"The data {source} does not exist. Give --data your folder of images, or its manifest.")
    source = unpacked(source) if is_archive(source) else source
    if source.is_dir():
        tables = _tables_in(source)
        manifests = [path for path in tables if path.stem.lower() == "manifest"]
        if not manifests:
            files, skipped = read_class_folders(source)
            if len({file.label for file in files}) > 1 or len(tables) != 1:
                return dataset_from_files(files, settings.image_side, settings, skipped)
        source = (manifests or tables)[0]
    return dataset_from_files(read_manifest(source), settings.image_side, settings)
