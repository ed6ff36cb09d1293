"""What a data set gives the harness, and how test images are held out of it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash

from ffscil.errors import UserError, listing
from ffscil.images.decoding import parse_range
from ffscil.io.files import hash_json
from ffscil.io.paths import data_dir
from ffscil.settings import DataSettings

UNUSED = -1
# Off while a report or a dry run only looks at what is on this machine.
may_download = ContextVar("may_download", default=True)
# By the arguments of `load_dataset`, a function that waits for another process's result, which is None if it failed.
loads_under_way: dict[tuple[str, str | Path | None, DataSettings | None], Callable[[], Dataset | None]] = {}


class DataAbsent(UserError):
    """The data set is simply not on this machine, which a report or a dry run can bear.

    A partial or damaged copy is a plain `UserError`. So is a --data that lacks a data set that cannot be downloaded.
    """


class ImageSource(Protocol):
    """Images that are addressed by their row, wherever they are kept."""

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Give square RGB images as uint8, shaped (image, height, width, channel)."""

    def unreadable(self, rows: np.ndarray) -> dict[int, str]:
        """Find those of these rows that cannot be read, each with its file and the cause."""

    def name(self, row: int) -> str: ...

    def fingerprint(self) -> str:
        """Hash the content, in the same way on every machine."""


@dataclass(frozen=True)
class ArrayImages:
    """Images that are all in memory."""

    pixels: np.ndarray

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.pixels[rows]

    def unreadable(self, rows: np.ndarray) -> dict[int, str]:
        return {}

    def name(self, row: int) -> str:
        return f"row {row}"

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(self.pixels).data)


@dataclass(frozen=True)
class JoinedSources:
    """The base of an image source that only renumbers the images of two others."""

    train: ImageSource
    test: ImageSource


@dataclass(frozen=True)
class LabelledImages:
    """One split of a data set: a source of images, and the class of each of its rows."""

    images: ImageSource
    labels: np.ndarray  # UNUSED for rows that are not in this split


@dataclass(frozen=True)
class NamedSites:
    """Each image's site, for scoring by site. It changes no training, so it is no part of the fingerprint."""

    names: list[str]  # the clients in order, then the sites that have only test images
    of_row: np.ndarray  # each training and test image's place in `names`, or UNUSED


@dataclass(frozen=True)
class Dataset:
    """What a loader gives: the classes, the two splits, and what the user should know about them."""

    class_names: list[str]
    train: LabelledImages
    test: LabelledImages
    image_side: int
    mirror: bool = True  # whether a mirrored image keeps its class
    sites: np.ndarray | None = None  # each training row's client, where the data names them
    listed: np.ndarray | None = None  # the training rows that index lists name, in their order
    partial: bool = False
    notes: tuple[str, ...] = ()  # for every table, so they hold no path
    remarks: tuple[str, ...] = ()  # for the terminal
    skipped: tuple[str, ...] = ()
    provenance: dict[str, Any] = field(default_factory=dict)  # how images were read, for the record and `predict`
    originals: np.ndarray | None = None  # for each training row, the first of its copies, if there are any
    copied_tests: tuple[str, ...] = ()  # the test images that are left out, each as "TRAINING FILE = TEST FILE"
    task_sizes: list[int] | None = None  # classes per task, where the data says which of them arrive together
    named_sites: NamedSites | None = None

    def fingerprint(self) -> str:
        parts = [(part.images.fingerprint(), part.labels.tolist()) for part in (self.train, self.test)]
        extras = [None if rows is None else rows.tolist() for rows in (self.sites, self.listed)]
        if self.task_sizes:  # only then, so that other data keeps the fingerprint that its stored runs have
            extras.append(self.task_sizes)
        return hash_json([self.class_names, self.image_side, parts, extras])


@dataclass(frozen=True)
class DataRequest:
    """What a loader is asked for: where to look, and how to read what it finds."""

    folder: Path  # the data set's folder or its parent
    settings: DataSettings = field(default_factory=DataSettings)
    is_default: bool = False  # a folder that the user names must exist, since a misspelt one would start a download

    def not_there(self, message: str) -> UserError:
        """Make the error for a data set that is missing and cannot be downloaded."""
        return DataAbsent(message) if self.is_default else UserError(message)


def unreadable_images(problems: list[str]) -> UserError:
    return UserError(
        f"These images cannot be read:{listing(problems)}\nReplace or remove them, or set data.skip_unreadable=true."
    )


def load_dataset(name: str, data: str | Path | None, settings: DataSettings | None = None) -> Dataset:
    if (wait := loads_under_way.pop((name, data, settings), None)) and (dataset := wait()):
        return dataset
    request = DataRequest(data_dir(data), settings or DataSettings(), is_default=not data)
    parse_range(request.settings.pixel_range)  # a slip is named before any download
    try:
        return import_module(f"ffscil.datasets.{name.replace('-', '_')}").load(request)
    except OSError as error:
        raise UserError(f"Cannot read the data: {error}. Check --data, and that you may read all of it.") from error


def hold_out(queues: Sequence[np.ndarray], wanted: Sequence[int], originals: np.ndarray | None) -> np.ndarray:
    """Take the first `wanted` rows of each class's queue, passing over an image whose copies would not all fit in.

    `originals` has the first of each row's copies, or is None where no copies are known.
    """
    if originals is None:
        return np.concatenate([queue[:count] for queue, count in zip(queues, wanted, strict=True)])
    class_of = {row: label for label, queue in enumerate(queues) for row in queue.tolist()}
    copies = defaultdict(list)
    for row in class_of:
        copies[int(originals[row])].append(row)
    # Copies may stand under several classes, and each class gives up its own.
    counts = {original: Counter(class_of[row] for row in rows) for original, rows in copies.items()}
    held: list[int] = []
    taken = Counter[int]()

    def take_if_within(original: int, most: Sequence[int]) -> None:
        if all(taken[label] + count <= most[label] for label, count in counts[original].items()):
            held.extend(copies[original])
            taken.update(counts[original])

    for original in copies:
        take_if_within(original, wanted)
    # Where nothing fitted, the class still needs a test image, and must keep one for training.
    all_but_one = [len(queue) - 1 for queue in queues]
    for original in sorted(copies, key=lambda original: len(copies[original])):
        if any(not taken[label] for label in counts[original]):
            take_if_within(original, all_but_one)
    return np.array(held, int)
