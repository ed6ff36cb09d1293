"""Image files to square RGB arrays, the same way for training and for `predict`."""

import os
import warnings
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image, ImageOps
from tqdm import tqdm

from ffscil.errors import UserError
from ffscil.files import cache_dir, require_writable, write_atomic

PIXEL_LIMIT = 100_000_000
CHECKSUM_BYTES = 4


class UnreadableImage(UserError):
    pass


def decode(path: str | Path, side: int) -> np.ndarray:
    """The centre square of an upright image, resized to `side`."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            if file.width * file.height > PIXEL_LIMIT:
                raise ValueError(f"it has more than {PIXEL_LIMIT:,} pixels")
            image = _as_rgb(ImageOps.exif_transpose(file))
    except Exception as error:  # decoders raise many kinds
        raise UnreadableImage(f"Cannot read the image {path}: {error}. Replace or remove the file.") from error
    return np.asarray(ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip and not scale
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class FileImages:
    """Image files, decoded on demand and kept in a cache on disk that a change to any file leaves behind."""

    def __init__(self, paths: Sequence[str], side: int) -> None:
        self.paths = paths
        self.side = side

    @cached_property
    def _cache(self) -> Path:
        signature = xxhash.xxh3_128()
        for path in self.paths:
            status = os.stat(path) if os.path.exists(path) else os.lstat(path)  # a broken link is only unreadable
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            signature.update(os.fsencode(os.path.abspath(path)) + stamp.encode())
        folder = cache_dir() / "images"
        require_writable(folder, "the FFSCIL_CACHE variable")
        return folder / signature.hexdigest()

    def fingerprint(self) -> str:
        stored = self._cache.with_suffix(".hash")
        with suppress(FileNotFoundError):
            return stored.read_text()
        content = xxhash.xxh3_128()
        for path in self.paths:
            with suppress(OSError), open(path, "rb") as file:
                content.update(file.read())
        write_atomic(stored, content.hexdigest())
        return content.hexdigest()

    def name(self, row: int) -> str:
        return self.paths[row]

    def unreadable(self, rows: np.ndarray) -> dict[int, str]:
        problems = {}
        for row in tqdm(rows.tolist(), "Reading images", delay=5, leave=False, mininterval=2):
            try:
                self.read(np.array([row]))
            except UnreadableImage as error:
                problems[row] = f"{self.paths[row]} ({error.__cause__})"
        return problems

    def read(self, rows: np.ndarray) -> np.ndarray:
        shape = (self.side, self.side, 3)
        size = self.side * self.side * 3
        pixels = np.empty((len(rows), *shape), np.uint8)
        store = self._cache.with_suffix(f".{self.side}px")
        # Each slot carries a checksum, so an empty, torn or concurrently written one is just decoded again.
        with open(
            os.open(store, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o644), "r+b", buffering=0
        ) as file:
            for position, row in enumerate(rows.tolist()):
                offset = row * (size + CHECKSUM_BYTES)
                file.seek(offset)
                content, checksum = file.read(size), file.read(CHECKSUM_BYTES)
                if len(content) < size or checksum != _checksum(content):
                    content = decode(self.paths[row], self.side).tobytes()
                    file.seek(offset)
                    file.write(content + _checksum(content))
                pixels[position] = np.frombuffer(content, np.uint8).reshape(shape)
        return pixels


def _checksum(content: bytes) -> bytes:
    return (zlib.crc32(content) | 1).to_bytes(CHECKSUM_BYTES)
