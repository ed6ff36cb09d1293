"""The images of several sites: a folder for each, or a manifest with a client column. Each site is read alone."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.cache import FileImages
from ffscil.images.dataset import DataRequest, Dataset
from ffscil.images.decoding import parse_range
from ffscil.protocol.site_data import joined
from ffscil.settings import DataSettings
from ffscil.sites.names import numbered_sites, read_class_list, site_name

from .shared.archives import is_archive, unpacked
from .shared.assembly import TEST, VALIDATION, ImageFile, dataset_from_files, sorted_classes
from .shared.index_lists import refuse_index_lists
from .shared.layouts import read_own_data
from .shared.locating import plain_split, subfolders
from .shared.manifest import manifest_in, read_manifest

CLASS_LIST = "classes.txt"
NO_SECOND_CLASS = ""


def ordered_classes(names: Iterable[str]) -> list[str]:
    """List the classes of all sites together, in the order of their names."""
    classes = sorted_classes([ImageFile("", name) for name in set(names) - {NO_SECOND_CLASS}])
    if len(classes) < 2:
        raise UserError(f"The sites have {len(classes)} classes between them, and a run needs at least 2.")
    return classes


def _by_site(files: list[ImageFile], source: Path) -> dict[str, list[ImageFile]]:
    by_site: dict[str, list[ImageFile]] = {}
    for file in files:
        if not file.site:
            raise UserError(f"{source} names no client for {file.path}. Give every image its site, test images too.")
        by_site.setdefault(site_name(file.site), []).append(file)
    return by_site


def read_site(source: Path, name: str, settings: DataSettings, needs_split: bool = False) -> Dataset:
    """Read one site's images. Of a manifest that names several clients, it takes the rows of `name`."""
    files, skipped = read_own_data(source, settings.encoding)
    if len({file.site for file in files if file.site}) > 1:
        by_site = _by_site(files, source)
        if name not in by_site:
            raise UserError(f"{source} names the sites {', '.join(by_site)}, and not {name}. Choose one with --name.")
        files = by_site[name]
    if needs_split and not any(file.split in (TEST, VALIDATION) for file in files):
        raise UserError(
            f"{source} has no test split. Under privacy a site needs one, since its test counts are sent without "
            "noise. Arrange the images as train/CLASS and test/CLASS."
        )
    return _site_dataset(files, skipped, source, settings)


def _site_dataset(files: list[ImageFile], skipped: Sequence[str], source: Path, settings: DataSettings) -> Dataset:
    if any(file.task for file in files):
        raise UserError(
            f"{source} has a task column, but all sites share one order of classes. Remove the column, and give the "
            f"order as `ffscil serve --classes FILE`, or in a simulation as {CLASS_LIST}."
        )
    files = [ImageFile(file.path, unicodedata.normalize("NFC", file.label), file.split) for file in files]
    if not files:
        raise UserError(f"{source} has no labelled image. Arrange the images as train/CLASS and test/CLASS.")
    names = sorted_classes(files)
    if len(names) == 1:  # a site may have one class, though a data set may not
        names.append(NO_SECOND_CLASS)
    dataset = dataset_from_files(files, settings.image_side, settings, skipped, names, is_users_data=True)
    images = dataset.train.images
    if isinstance(images, FileImages) and images.pixel_range and not parse_range(settings.pixel_range):
        raise UserError(
            f"The images in {source} are deep or float, with values from {images.pixel_range}, and each site would "
            "scale its own differently. Give the whole run one range, with --set data.pixel_range=LOW,HIGH."
        )
    return dataset


def _read_all(source: Path, settings: DataSettings) -> dict[str, Dataset]:
    if manifest := manifest_in(source) if source.is_dir() else source:
        by_site = _by_site(read_manifest(manifest, settings.encoding), manifest)
        return {name: _site_dataset(by_site[name], [], manifest, settings) for name in numbered_sites(by_site)}
    folders = subfolders(source)
    if not folders or any(plain_split(folder.name) for folder in folders):
        raise UserError(f"{source} has no folder for each site. Arrange it as SITE/train/CLASS and SITE/test/CLASS.")
    folder_of = {site_name(folder.name): folder for folder in folders}
    return {name: read_site(folder_of[name], name, settings) for name in numbered_sites(f.name for f in folders)}


def load(request: DataRequest) -> Dataset:
    refuse_index_lists(request)
    source, settings = request.folder, request.settings
    if request.is_default or not source.exists():
        raise UserError("Give --data a folder that holds a folder for each site, or a manifest with a client column.")
    source = unpacked(source, settings.encoding) if is_archive(source) else source
    parts = _read_all(source, settings)
    class_list = (source if source.is_dir() else source.parent) / CLASS_LIST
    if class_list.is_file():
        classes = read_class_list(class_list, settings.encoding)
    else:
        classes = ordered_classes(name for part in parts.values() for name in part.class_names)
    dataset = joined(parts, list(parts), classes, settings)
    return replace(
        dataset,
        notes=(*dataset.notes, *(f"Site {name}: {note}" for name, part in parts.items() for note in part.notes)),
        remarks=tuple(f"Site {name}: {remark}" for name, part in parts.items() for remark in part.remarks),
        copied_tests=tuple(line for part in parts.values() for line in part.copied_tests),
        skipped=tuple(line for part in parts.values() for line in part.skipped),
    )
