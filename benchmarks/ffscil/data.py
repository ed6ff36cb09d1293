"""What a data set gives the harness."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from ffscil.files import data_dir, hash_json


class ImageSource(Protocol):
    def read(self, rows: np.ndarray) -> np.ndarray:
        """Square RGB images as uint8, shaped (image, height, width, channel)."""

    def check(self, rows: np.ndarray) -> None:
        """Raise UserError if one of these images cannot be read."""

    def fingerprint(self) -> str:
        """A hash of the content, the same on every machine."""


@dataclass(frozen=True)
class ArrayImages:
    pixels: np.ndarray

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.pixels[rows]

    def check(self, rows: np.ndarray) -> None:
        """Decoded images are always readable."""

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(self.pixels).data)


@dataclass(frozen=True)
class LabelledImages:
    images: ImageSource
    labels: np.ndarray


@dataclass(frozen=True)
class Dataset:
    class_names: list[str]
    train: LabelledImages
    test: LabelledImages
    image_side: int
    mirror: bool = True  # whether a mirrored image keeps its class

    def fingerprint(self) -> str:
        parts = [(part.images.fingerprint(), part.labels.tolist()) for part in (self.train, self.test)]
        return hash_json([self.class_names, self.image_side, parts])


@dataclass(frozen=True)
class DataRequest:
    folder: Path  # the data set's folder or its parent
    is_default: bool = False  # a folder that the user names must exist, since a misspelt one would start a download


def load_dataset(name: str, data: str | Path | None) -> Dataset:
    return import_module(f"ffscil.datasets.{name}").load(DataRequest(data_dir(data), is_default=not data))
