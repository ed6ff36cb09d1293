"""Label files beside the images, such as a labels.csv or Hugging Face's metadata.jsonl, matched to those images."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from ffscil.images.listing import DEPTH_LIMIT, Found

from .assembly import ImageFile
from .label_tables import LABEL_SUFFIXES, LabelRow
from .locating import plain_split, possible_split, words_of
from .manifest import folded
from .task_column import TaskCell

NAMES = {"metadata", "label", "labels", "annotation", "annotations", "classes", "groundtruth", "truth"}
UNLABELLED = {"", "-1"}  # what a test set has when its labels are kept secret
ADDRESS = re.compile(r"\w+://|/data/(local-files|upload)/")  # a URL, or where Label Studio serves an image
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio puts before the name of an uploaded file


@dataclass
class Labels:
    """What all the label files of a folder say."""

    sources: list[str] = field(default_factory=list)  # the label files that hold labels
    matched: set[str] = field(default_factory=set)  # those of them that label an image that is there
    files: dict[str, ImageFile] = field(default_factory=dict)  # by path
    mistakes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # rows without an image or a label, which class folders can bear
    by_source: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # each label, after its place
    has_clients: bool = False
    task_cells: list[TaskCell] = field(default_factory=list)


def is_label_file(path: str) -> bool:
    stem, suffix = os.path.splitext(os.path.basename(path))
    return suffix.lower() in LABEL_SUFFIXES and bool(NAMES.intersection(words_of(stem)) or plain_split(stem))


class _ImageFinder:
    """Label files name an image by its path, or by just the end of it, with or without its suffix."""

    def __init__(self, images: Sequence[Found]) -> None:
        self._by_name = defaultdict(list)
        for _, path in images:
            name = folded(os.path.basename(path))
            for key in {name, os.path.splitext(name)[0]}:
                self._by_name[key].append(path)
        self._by_path = {os.path.abspath(path): path for _, path in images}

    def _ending_in(self, entry: str) -> list[str]:
        ending = os.sep + folded(os.path.normpath(entry))
        return [
            path
            for path in self._by_name.get(os.path.basename(ending), ())
            if folded(os.sep + path).endswith(ending) or folded(os.sep + os.path.splitext(path)[0]).endswith(ending)
        ]

    def _at_address(self, address: str) -> list[str]:
        """Find the images that share the longest ending with an address, whose first folders are the server's."""
        parts = unquote(address.replace("?d=", "").partition("?")[0]).replace("\\", "/").split("/")[-DEPTH_LIMIT:]
        endings = ["/".join(parts[start:]) for start in range(len(parts))]
        name = UPLOAD_PREFIX.sub("", parts[-1])
        return next(filter(None, map(self._ending_in, [*endings, name, name.replace("_", " ")])), [])

    def matches(self, entry: str, folder: str, splits: dict[str, str | None], split: str | None) -> list[str]:
        """Find the images that an entry of a label file in `folder` may mean."""
        entry = entry.replace("\\", "/")
        exact = os.path.abspath(os.path.join(folder, os.path.expanduser(entry)))
        if exact in self._by_path or os.path.isfile(exact):
            return [self._by_path.get(exact, exact)]
        paths = self._at_address(entry) if ADDRESS.match(entry) else self._ending_in(entry)
        # Splits often number their images alike, so the nearest ones are meant.
        paths = [path for path in paths if path.startswith(os.path.join(folder, ""))] or paths
        return [path for path in paths if split and splits[path] == split] or paths


def matched_labels(tables: dict[str, list[LabelRow]], images: Sequence[Found], splits: dict[str, str | None]) -> Labels:
    """Match each table's rows to the images. `splits` has the split that each image's folder gives."""
    labels, finder = Labels(), _ImageFinder(images)
    for table, rows in tables.items():
        if all(row["label"] in UNLABELLED for _, row in rows):
            continue
        labels.sources.append(table)
        labels.by_source[table] = [(place, unicodedata.normalize("NFC", row["label"])) for place, row in rows]
        labels.has_clients |= "client" in rows[0].cells
        named_split = possible_split(Path(table).stem)
        for place, row in rows:
            where = f"{table}, {place}"
            split = plain_split(row["split"]) if "split" in row else named_split
            paths = finder.matches(row["path"], os.path.dirname(table), splits, split)
            if not (row["path"] or row["label"]):
                continue
            if "split" in row and split is None:
                labels.mistakes.append(f"{where}: the split is '{row['split']}', and not train, test or val")
            elif not paths:
                labels.gaps.append(f"{where}: there is no image '{row['path']}'")
            elif len(paths) > 1:
                labels.gaps.append(f"{where}: {row['path']} could be {paths[0]} or {paths[1]}")
            elif not row["label"]:
                labels.gaps.append(f"{where}: the label is empty")
            else:
                file = ImageFile(paths[0], unicodedata.normalize("NFC", row["label"]), split)
                earlier = labels.files.get(file.path, file)
                if earlier.label != file.label or len({earlier.split, file.split} - {None}) > 1:
                    labels.mistakes.append(f"{where}: {row['path']} stands earlier with another label or split")
                labels.files[file.path] = replace(file, split=file.split or earlier.split)
                labels.matched.add(table)
                in_table = place if len(tables) == 1 else f"{place} of {table}"
                labels.task_cells.append(TaskCell(in_table, file.label, row.get("task", "")))
    return labels
