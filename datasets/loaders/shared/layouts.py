"""A folder of images, labelled by its class folders, by label files, or by both where they agree."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from ffscil.errors import UserError, listing
from ffscil.images.cache import printable
from ffscil.images.listing import Listing, walk
from ffscil.io.console import say
from ffscil.io.spellings import require_one_spelling

from .archives import is_archive, unpacked
from .assembly import TRAIN, VALIDATION, ImageFile
from .class_folders import NO_CLASS, FolderLayout, a_few
from .imagenet_classes import is_wordnet_id
from .label_files import Labels, is_label_file, matched_labels
from .label_tables import LABEL_SUFFIXES, RECORD_SUFFIXES, LabelRow, read_label_table
from .locating import words_of
from .manifest import TABLE_SUFFIXES, manifest_in, read_manifest
from .task_column import TaskCell, tasks_of_classes
from .unread_tables import ImageNames, require_no_unread_table

ANSWER_NAMES = ("pred", "result", "submission", "answer", "output")  # these tables hold guesses, and not labels
NEARLY_ALL = 0.75
TINY_IMAGENET_FILES = ("val_annotations.txt", "wnids.txt")


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())) or name


def _folders_only_store(by_folder: dict[str, ImageFile], labels: Labels) -> bool:
    """Say whether the labelled images' folders are only where they are kept, as images/ or batch_1/ are."""
    in_folder: dict[str, Counter[str]] = defaultdict(Counter)
    for path, file in labels.files.items():
        if path in by_folder and by_folder[path].label != NO_CLASS:
            in_folder[by_folder[path].label][file.label] += 1
    if len(in_folder) < 2:
        return len(in_folder) == 1 and len({file.label for file in labels.files.values()}) > 1
    names = {label for counts in in_folder.values() for label in counts}
    if len(names) < 2 or set(map(_key, names)) & set(map(_key, in_folder)):
        return False
    is_series = len({tuple(words_of(folder)) for folder in in_folder}) == 1
    is_series &= not any(folder.isdecimal() or is_wordnet_id(folder) for folder in in_folder)
    if is_series and not all(map(str.isdecimal, names)):
        return True
    # Where each folder has nearly only one label, either could be the classes, so the two must agree.
    commonest, following = zip(*(counts.most_common(1)[0] for counts in in_folder.values()), strict=True)
    return len(set(commonest)) == 1 or sum(following) < NEARLY_ALL * sum(map(Counter.total, in_folder.values()))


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
    """List every image, with NO_CLASS where neither a class folder nor a label file gives it one."""
    folders = {file.label for file in by_folder.values()} - {NO_CLASS}
    has_class_folders = len(folders) > 1 and not _folders_only_store(by_folder, labels)
    is_manifest = labels.has_clients and not has_class_folders
    if is_manifest:
        if len(labels.sources) > 1 or not labels.sources[0].lower().endswith(TABLE_SUFFIXES):
            raise UserError(f"{labels.sources[0]} names clients. Give --data one CSV manifest with all the images.")
        labels.files = {file.path: file for file in read_manifest(Path(labels.sources[0]), encoding)}
        by_folder = {os.path.normpath(path): file for path, file in by_folder.items()}
    if problems := labels.mistakes + ([] if has_class_folders else labels.gaps):
        raise UserError(printable(f"The label files have mistakes:{listing(problems)}\nCorrect them."))
    if not has_class_folders:
        if len(folders) > 1:
            say(printable(f"The classes are those of {labels.sources[0]}, and not the folders {a_few(folders)}."))
        for source, names in labels.by_source.items():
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


def _label_tables(found: Listing, has_class_folders: bool, encoding: str) -> dict[str, list[LabelRow]]:
    """Read the files that are named as label files are. If those have no labels, read the other tables on top."""
    tables = [file for file in found.others if file.path.lower().endswith(LABEL_SUFFIXES) and os.path.isfile(file.path)]
    names = ImageNames(image.path for image in found.images)
    read = {}

    def add(path: str) -> None:
        try:
            read[path] = read_label_table(Path(path), encoding)
        except UserError:
            is_needed = not has_class_folders or (is_label_file(path) and not path.lower().endswith(".json"))
            if is_needed or names.are_in(path):  # any other table is about something else
                raise

    for file in tables:
        if is_label_file(file.path):
            add(file.path)
    if not any(read.values()):
        others = [file for file in tables if not (is_label_file(file.path) or names.has_sidecar(file.path))]
        top = min((len(file.folders) for file in others), default=0)
        paths = [file.path for file in others if len(file.folders) == top]
        for path in paths:
            holds_guesses = any(word in Path(path).stem.lower() for word in ANSWER_NAMES)
            if not holds_guesses or (len(paths) == 1 and not has_class_folders):
                add(path)
    return read


def _refuse_tiny_imagenet(root: Path, found: Listing) -> None:
    has_its_files = any(os.path.basename(file.path).lower() in TINY_IMAGENET_FILES for file in found.others)
    if has_its_files and any(is_wordnet_id(name) for image in found.images for name in image.folders):
        raise UserError(f"{root} is laid out as Tiny-ImageNet is. Read it with --dataset tiny-imagenet.")


def read_folder(root: Path, encoding: str = "", *, is_benchmark: bool = False) -> tuple[list[ImageFile], list[str]]:
    """List the labelled images, and what was skipped. A benchmark's class folders are known to be its classes."""
    found = walk(root)
    if not is_benchmark:
        _refuse_tiny_imagenet(root, found)
    layout = FolderLayout(root, found.images)
    files = layout.files()
    tables = _label_tables(found, len({file.label for file in files} - {NO_CLASS}) > 1, encoding)
    labels = matched_labels(tables, found.images, {file.path: file.split for file in files}) if tables else Labels()
    idle = [table for table in tables if table not in labels.sources]
    if labels.sources:
        files = _combined(layout, {file.path: file for file in files}, labels, encoding)
        if not any(file.label != NO_CLASS and file.split in (TRAIN, None) for file in files):
            raise UserError(
                f"No training image in {root} has a label. "
                + (f"{idle[0]} gives none. " if idle else "")
                + "A label file needs the columns file_name and label, and a row for each image."
            )
        cause = "without a label, or in no split"
    else:
        try:
            layout.require_one_reading()
        except UserError as error:
            if not idle:
                raise
            raise UserError(
                f"{error} {idle[0]} gives no labels, which need the columns file_name and label."
            ) from error
        cause = "in no class folder of a split" if layout.splits else "in no class folder"
    if not is_benchmark:
        unread = [file.path for file in found.others if file.path not in labels.matched and os.path.isfile(file.path)]
        used = [file.path for file in files if file.label != NO_CLASS or not labels.matched]
        require_no_unread_table(unread, [path for path in used if path not in labels.files])
    found.others = [file for file in found.others if file.path not in labels.sources]
    skipped = found.skipped() + [f"{file.path} ({cause})" for file in files if file.label == NO_CLASS] + labels.gaps
    return [file for file in files if file.label != NO_CLASS], skipped


def read_own_data(source: Path, encoding: str) -> tuple[list[ImageFile], list[str]]:
    """Read a user's folder, archive or manifest, and give the labelled images and what was skipped."""
    if source.suffix.lower() in RECORD_SUFFIXES:
        raise UserError(f"{source} is read along with its images. Give --data the folder that holds both.")
    source = unpacked(source, encoding) if is_archive(source) else source
    if manifest := manifest_in(source) if source.is_dir() else source:
        return read_manifest(manifest, encoding), []
    return read_folder(source, encoding)
