"""Putting a copy of a benchmark in the order of its canonical copy, so that both give the same runs.

A profile's subset and a seed's shots are drawn by row, so the same images in another order would give other results.
`python -m ffscil.datasets.rebuild_cifar100_index` writes the index of the canonical CIFAR-100 that is shipped.
"""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from ffscil.errors import listing
from ffscil.images.cache import FileImages, pixel_hash, printable
from ffscil.images.dataset import UNUSED, Dataset, ImageSource, JoinedSources, LabelledImages
from ffscil.io.files import atomic_file


@dataclass(frozen=True)
class CanonicalIndex:
    """A small description of a benchmark's canonical copy, which holds no image."""

    class_names: list[str]
    labels: np.ndarray  # by canonical row, as are the next two
    is_test: np.ndarray
    short_hashes: np.ndarray  # enough to tell the images of one class apart
    digest: str  # of all the full hashes in order, which settles that a copy has the same images
    files_fingerprint: str  # of the canonical files' bytes, which no other copy can compute
    fingerprint: str  # of the canonical data set


def pixel_hashes(images: ImageSource, rows: np.ndarray) -> np.ndarray:
    if isinstance(images, FileImages):
        return images.pixel_hashes()[rows]  # cached, since decoding every file is slow
    return np.array([pixel_hash(images.read(np.array([row]))) for row in rows.tolist()], np.uint64)


def shortened(hashes: np.ndarray) -> np.ndarray:
    """Keep the low 32 bits of each hash."""
    return hashes.astype(np.uint32)


def digest_of(hashes: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(hashes.astype("<u8").tobytes())


def index_of(dataset: Dataset) -> CanonicalIndex:
    """Describe a copy in class folders, whose two splits share one list of files."""
    images, is_test = dataset.train.images, dataset.test.labels != UNUSED
    labels = np.where(is_test, dataset.test.labels, dataset.train.labels)
    if images is not dataset.test.images or (labels == UNUSED).any():
        raise ValueError("The canonical copy must be class folders, with every image in use.")
    hashes = pixel_hashes(images, np.arange(len(labels)))
    short = shortened(hashes)
    if len(set(zip(labels, short, strict=True))) < len(set(zip(labels, hashes, strict=True))):
        raise ValueError("Two different images of one class have the same short hash.")
    return CanonicalIndex(
        dataset.class_names, labels, is_test, short, digest_of(hashes), images.fingerprint(), dataset.fingerprint()
    )


def write_index(index: CanonicalIndex, path: Path) -> None:
    with atomic_file(path) as file:
        np.savez_compressed(file, **asdict(index))


@cache
def read_index(path: Path) -> CanonicalIndex:
    with np.load(path) as stored:
        texts = {name: stored[name].tolist() for name in ("class_names", "digest", "files_fingerprint", "fingerprint")}
        return CanonicalIndex(**texts, **{name: stored[name] for name in ("labels", "is_test", "short_hashes")})


class OtherImages(Exception):
    """A copy is not the canonical one in another order. The message says how it differs."""


@dataclass(frozen=True)
class ReorderedImages(JoinedSources):
    """The images of both splits of a copy, under the canonical copy's rows."""

    index: CanonicalIndex
    own_rows: np.ndarray  # for each canonical row, the copy's row in the same split

    def _source(self, row: int) -> ImageSource:
        return self.test if self.index.is_test[row] else self.train

    def read(self, rows: np.ndarray) -> np.ndarray:
        is_test, own_rows = self.index.is_test[rows], self.own_rows[rows]
        from_train, from_test = self.train.read(own_rows[~is_test]), self.test.read(own_rows[is_test])
        pixels = np.empty((len(rows), *from_train.shape[1:]), np.uint8)
        pixels[~is_test], pixels[is_test] = from_train, from_test
        return pixels

    def unreadable(self, rows: np.ndarray) -> dict[int, str]:
        return {}  # each was read to find its place

    def name(self, row: int) -> str:
        return self._source(row).name(int(self.own_rows[row]))

    def fingerprint(self) -> str:
        return self.index.files_fingerprint


@dataclass(frozen=True)
class _OwnImages:
    """The images that a copy uses: those for training, then those for the test."""

    rows: np.ndarray
    labels: np.ndarray
    is_test: np.ndarray
    hashes: np.ndarray


def _own_images(dataset: Dataset) -> _OwnImages:
    parts = [(part, np.flatnonzero(part.labels != UNUSED)) for part in (dataset.train, dataset.test)]
    return _OwnImages(
        rows=np.concatenate([rows for _, rows in parts]),
        labels=np.concatenate([part.labels[rows] for part, rows in parts]),
        is_test=np.repeat([False, True], [len(rows) for _, rows in parts]),
        hashes=np.concatenate([pixel_hashes(part.images, rows) for part, rows in parts]),
    )


def _require_same_size(dataset: Dataset, index: CanonicalIndex) -> None:
    train, test = (int((part.labels != UNUSED).sum()) for part in (dataset.train, dataset.test))
    found = len(dataset.class_names), train, test
    wanted = len(index.class_names), int((~index.is_test).sum()), int(index.is_test.sum())
    if found != wanted:
        sizes = "{:,} classes with {:,} training and {:,} test images"
        raise OtherImages(f"It has {sizes.format(*found)}, and theirs has {sizes.format(*wanted)}.")


def _canonical_labels(names: list[str], own: _OwnImages, index: CanonicalIndex) -> np.ndarray:
    """Give each of the copy's classes its canonical label: by its name, or else by most of its images."""
    label_of_image = dict(zip(index.short_hashes.tolist(), index.labels.tolist(), strict=True))
    labels = []
    for label, name in enumerate(names):
        if name in index.class_names:
            labels.append(index.class_names.index(name))
        else:
            hashes = shortened(own.hashes[own.labels == label]).tolist()
            votes = Counter(label_of_image.get(short, UNUSED) for short in hashes)
            labels.append(max(votes, key=lambda voted: votes[voted], default=UNUSED))
    return np.array(labels)


def _places(labels: np.ndarray, is_test: np.ndarray, short_hashes: np.ndarray) -> list[tuple[int, bool, int]]:
    # CIFAR-100 has some images twice, also under two classes or in both splits, so the pixels alone give no place.
    return list(zip(labels.tolist(), is_test.tolist(), short_hashes.tolist(), strict=True))


def _difference(dataset: Dataset, own: _OwnImages, strays: np.ndarray, index: CanonicalIndex) -> OtherImages:
    """`strays` are the positions of the images for which the canonical copy has no place."""
    unknown = strays[~np.isin(shortened(own.hashes[strays]), index.short_hashes)]
    if len(unknown):
        strays, cause = unknown, "have other pixels, as after a lossy format or a resize, or cannot be read"
    else:
        cause = "are in another class or split than in theirs, or stand twice"
    examples = []
    for position in strays[:3]:
        split, part = ("test", dataset.test) if own.is_test[position] else ("train", dataset.train)
        examples.append(
            f"{part.images.name(own.rows[position])} ({split}, {dataset.class_names[own.labels[position]]})"
        )
    return OtherImages(f"At least {len(strays):,} of its {len(own.rows):,} images {cause}:{listing(examples)}")


def _own_rows(dataset: Dataset, index: CanonicalIndex) -> np.ndarray:
    """Find, for each canonical row, the copy's row that has the same pixels, class and split."""
    own = _own_images(dataset)
    free_rows = defaultdict(list)
    for row, place in enumerate(_places(index.labels, index.is_test, index.short_hashes)):
        free_rows[place].append(row)
    labels = _canonical_labels(dataset.class_names, own, index)[own.labels]
    positions, strays = np.zeros(len(own.rows), int), []
    for position, place in enumerate(_places(labels, own.is_test, shortened(own.hashes))):
        if free_rows[place]:
            positions[free_rows[place].pop(0)] = position
        else:
            strays.append(position)
    if strays:
        raise _difference(dataset, own, np.array(strays), index)
    if digest_of(own.hashes[positions]) != index.digest:
        raise OtherImages("Some of its images have other pixels.")
    return own.rows[positions]


def in_canonical_order(dataset: Dataset, index: CanonicalIndex, title: str) -> Dataset:
    """Give a copy the canonical rows, class names and fingerprint. A copy of other images only gains a warning."""
    try:
        _require_same_size(dataset, index)
        if isinstance(dataset.train.images, FileImages) and dataset.fingerprint() == index.fingerprint:
            return dataset  # the canonical files themselves, which need not be decoded
        images = ReorderedImages(dataset.train.images, dataset.test.images, index, _own_rows(dataset, index))
    except OtherImages as difference:
        note = f"This copy of {title} does not have the same images as that of the reference runs."
        remark = printable(f"Warning: {note} Its runs cannot join theirs. {difference}")
        notes = dataset.notes if dataset.partial else (*dataset.notes, note)  # a partial copy has its own note
        return replace(dataset, notes=notes, remarks=(*dataset.remarks, remark))
    remark = (
        f"This copy of {title} has the images of the reference runs, and is read in their order. To continue runs "
        "that were made in the copy's own order, set data.order=own."
    )
    return replace(
        dataset,
        class_names=list(index.class_names),
        train=LabelledImages(images, np.where(index.is_test, UNUSED, index.labels)),
        test=LabelledImages(images, np.where(index.is_test, index.labels, UNUSED)),
        originals=None,  # they name the copy's own rows, and the canonical copy is taken without them
        remarks=(*dataset.remarks, remark),
    )
