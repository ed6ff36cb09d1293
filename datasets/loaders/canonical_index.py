"""A small description of a benchmark's canonical copy, by which other copies are put in its order. It holds no image.

`python -m ffscil.datasets.rebuild_cifar100_index` writes the one that is shipped.
"""

from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from ffscil.images.cache import FileImages, pixel_hash
from ffscil.images.dataset import UNUSED, Dataset, ImageSource
from ffscil.io.files import atomic_file


@dataclass(frozen=True)
class CanonicalIndex:
    class_names: list[str]
    labels: np.ndarray  # by canonical row, as are the next two
    is_test: np.ndarray
    short_hashes: np.ndarray  # enough to tell the images of one class apart
    digest: str  # of all the full hashes in order, which settles that a copy has the same images
    files_fingerprint: str  # of the canonical files' bytes, which no other copy can compute
    fingerprint: str  # of the canonical data set


def pixel_hashes(images: ImageSource, rows: np.ndarray) -> np.ndarray:
    if isinstance(images, FileImages):
        return images.pixel_hashes()[rows]  # remembered, since decoding every file is slow
    return np.array([pixel_hash(images.read(np.array([row]))) for row in rows.tolist()], np.uint64)


def shortened(hashes: np.ndarray) -> np.ndarray:
    """The low 32 bits."""
    return hashes.astype(np.uint32)


def digest_of(hashes: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(hashes.astype("<u8").tobytes())


def index_of(dataset: Dataset) -> CanonicalIndex:
    """Of a copy in class folders, whose two splits share one list of files."""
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
