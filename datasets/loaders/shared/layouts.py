"""A folder of images, labelled by its class folders, by label files, or by both where they agree."""

import os
from dataclasses import replace
from pathlib import Path

from ffscil.errors import UserError, listing
from ffscil.images.cache import printable
from ffscil.images.listing import Listing, walk
from ffscil.io.spellings import require_one_spelling

from .archives import is_archive, unpacked
from .assembly import TRAIN, VALIDATION, ImageFile
from .class_folders import NO_CLASS, FolderLayout, a_few
from .label_files import Labels, is_label_file, read_label_files
from .manifest import TABLE_SUFFIXES, manifest_in, read_manifest
from .task_column import TaskCell, tasks_of_classes

ANSWER_NAMES = ("pred", "result", "submission", "answer", "output")  # these tables hold guesses, and not labels


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())) or name


def _folder_of_each_label(by_folder: dict[str, ImageFile], labels: Labels) -> dict[str, str]:
    """Labels agree with folders if they group the images alike, even where they are numbers and the folders names."""
    pairs = {
        (file.label, by_folder[path].label): path
        for path, file in labels.files.items()
        if path in by_folder and by_folder[path].label != NO_CLASS
    }
    folders = {_key(file.label) for file in by_folder.values()}
    folder_of: dict[str, str] = {}
    label_of: dict[str, str] = {}
    # Pairs of one name go first, so that the message shows an image that is at odds with them.
    for label, folder in sorted(pairs, key=lambda pair: _key(pair[0]) != _key(pair[1])):
        names_another = not label.isdecimal() and _key(label) in folders and _key(label) != _key(folder)
        is_one_to_one = folder_of.setdefault(label, folder) == folder
        is_one_to_one &= label_of.setdefault(folder, _key(label)) == _key(label)
        if names_another or not is_one_to_one:
            by_labels, by_folders = (a_few(set(names)) for names in zip(*pairs, strict=True))
            raise UserError(
                printable(
                    f"The folders and {', '.join(labels.sources[:3])} disagree: {pairs[label, folder]} is '{folder}' "
                    f"by its folder, and '{label}' by the file. The folders give the classes {by_folders}, and the "
                    f"file gives {by_labels}. To use the folders, correct or remove the file. To use the labels, give "
                    "--data a CSV file with each image's path, label and split: this one, if it has them."
                )
            )
    return folder_of


def _split_of(file: ImageFile, by_folder: ImageFile | None, labels: Labels) -> str | None:
    located = by_folder.split if by_folder else None
    is_carved_out = (located, file.split) == (TRAIN, VALIDATION)
    if located and file.split and (located == TRAIN) != (file.split == TRAIN) and not is_carved_out:
        raise UserError(
            printable(
                f"The folders and {', '.join(labels.sources[:3])} disagree: {file.path} is a {located} image by its "
                f"folder, and a {file.split} image by the file. Move the image, or correct the file."
            )
        )
    return file.split or located


def _with_tasks(files: list[ImageFile], labels: Labels, folder_of: dict[str, str]) -> list[ImageFile]:
    cells = [cell._replace(label=folder_of.get(cell.label, cell.label)) for cell in labels.task_cells]
    # A class folder that no label file lists needs a task too.
    cells += [TaskCell("", label, "") for label in {file.label for file in files} - {NO_CLASS}]
    tasks = tasks_of_classes(Path(os.path.commonpath(labels.sources)), cells)
    return [replace(file, task=tasks.get(file.label, 0)) for file in files] if tasks else files


def _combined(layout: FolderLayout, by_folder: dict[str, ImageFile], labels: Labels, encoding: str) -> list[ImageFile]:
    """Every image, with NO_CLASS where neither a class folder nor a label file gives it one."""
    folders = {file.label for file in by_folder.values()} - {NO_CLASS}
    listed_folders = {by_folder[path].label for path in labels.files if path in by_folder} - {NO_CLASS}
    # One folder with the images of several labels, such as images/, is only where they are kept.
    is_store = len(listed_folders) == 1 and len({file.label for file in labels.files.values()}) > 1
    has_class_folders = len(folders) > 1 and not is_store
    is_manifest = labels.has_clients and not has_class_folders
    if is_manifest:
        if len(labels.sources) > 1 or not labels.sources[0].lower().endswith(TABLE_SUFFIXES):
            raise UserError(f"{labels.sources[0]} names clients. Give --data one CSV manifest with all the images.")
        labels.files = {file.path: file for file in read_manifest(Path(labels.sources[0]), encoding)}
        by_folder = {os.path.normpath(path): file for path, file in by_folder.items()}
    if problems := labels.mistakes + ([] if has_class_folders else labels.gaps):
        raise UserError(printable(f"The label files have mistakes:{listing(problems)}\nCorrect them."))
    if not has_class_folders:
        for source, names in labels.by_line.items():
            require_one_spelling(Path(source), "label", names)

    folder_of = _folder_of_each_label(by_folder, labels) if has_class_folders else {}
    files = {path: file if has_class_folders else replace(file, label=NO_CLASS) for path, file in by_folder.items()}
    for path, file in labels.files.items():
        split = _split_of(file, by_folder.get(path), labels)
        if split or not layout.splits:  # a folder beside the splits belongs to none of them
            files[path] = replace(file, label=folder_of.get(file.label, file.label), split=split)
    is_split = any(file.split not in (None, TRAIN) for file in files.values() if file.label != NO_CLASS)
    if has_class_folders and not is_split and not folder_of:
        layout.require_one_reading()
    elif has_class_folders and not (is_split or layout.splits):
        layout.require_no_inner_split()
    return list(files.values()) if is_manifest else _with_tasks(list(files.values()), labels, folder_of)


def _tables(found: Listing, has_class_folders: bool) -> list[str]:
    """The files that are named as label files are, or else a lone table on top, of any name."""
    others = [file for file in found.others if os.path.isfile(file.path)]  # a pipe would wait for ever
    if named := [file.path for file in others if is_label_file(file.path)]:
        return named
    tables = [file for file in others if file.path.lower().endswith(TABLE_SUFFIXES)]
    top = min((len(file.folders) for file in tables), default=0)
    paths = [file.path for file in tables if len(file.folders) == top]
    if has_class_folders:
        paths = [path for path in paths if not any(word in Path(path).stem.lower() for word in ANSWER_NAMES)]
    return paths if len(paths) == 1 else []


def read_folder(root: Path, encoding: str = "") -> tuple[list[ImageFile], list[str]]:
    """The labelled images, and what was skipped."""
    found = walk(root)
    layout = FolderLayout(root, found.images)
    files = layout.files()
    has_class_folders = len({file.label for file in files} - {NO_CLASS}) > 1
    labels = Labels()
    if tables := _tables(found, has_class_folders):
        try:
            labels = read_label_files(tables, found.images, {file.path: file.split for file in files}, encoding)
        except UserError:
            if is_label_file(tables[0]) or not has_class_folders:  # any other table may be about something else
                raise
    if labels.sources:
        files = _combined(layout, {file.path: file for file in files}, labels, encoding)
        if not any(file.label != NO_CLASS and file.split in (TRAIN, None) for file in files):
            idle = [table for table in tables if table not in labels.sources]
            raise UserError(
                f"No training image in {root} has a label. "
                + (f"{idle[0]} gives none. " if idle else "")
                + "A label file needs the columns file_name and label, and a row for each image."
            )
        found.others = [file for file in found.others if file.path not in labels.sources]
        cause = "without a label, or in no split"
    else:
        try:
            layout.require_one_reading()
        except UserError as error:
            if not tables:
                raise
            raise UserError(
                f"{error} {tables[0]} gives no labels, which need the columns file_name and label."
            ) from error
        cause = "in no class folder of a split" if layout.splits else "in no class folder"
    skipped = found.skipped() + [f"{file.path} ({cause})" for file in files if file.label == NO_CLASS] + labels.gaps
    return [file for file in files if file.label != NO_CLASS], skipped


def read_own_data(source: Path, encoding: str) -> tuple[list[ImageFile], list[str]]:
    """Read a user's folder, archive or manifest, and give the labelled images and what was skipped."""
    if source.suffix.lower() == ".jsonl":
        raise UserError(f"{source} is read along with its images. Give --data the folder that holds both.")
    source = unpacked(source, encoding) if is_archive(source) else source
    if manifest := manifest_in(source) if source.is_dir() else source:
        return read_manifest(manifest, encoding), []
    return read_folder(source, encoding)
