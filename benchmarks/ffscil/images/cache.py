"""A data set's image files, with a cache of their pixels."""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from tqdm import tqdm

from ffscil.images.decoding import CROP, PixelRange, UnreadableImage, decode
from ffscil.images.survey import Summary, survey
from ffscil.io import limits
from ffscil.io.files import hash_json, require_private, write_atomic
from ffscil.io.paths import cache_dir

FILE_BYTES_LIMIT = 4_000_000_000
CHECKSUM_BYTES = 4


def printable(text: str) -> str:
    """Escape each byte of a file's name that is not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def pixel_hash(pixels: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(pixels.tobytes())


class FileImages:
    """Image files, decoded on demand and kept in a cache on disk that a change to any file leaves behind."""

    def __init__(self, paths: Sequence[str], side: int) -> None:
        self.paths = paths
        self.side = side
        self.pixel_range: PixelRange | None = None  # None: each type's default
        self.fit = CROP

    @cached_property
    def _cache(self) -> Path:
        signature = xxhash.xxh3_128()
        for path in self.paths:
            status = os.stat(path) if os.path.exists(path) else os.lstat(path)  # a broken link is only unreadable
            limits.require_at_most(status.st_size, FILE_BYTES_LIMIT, "bytes", path, "Shrink or remove it.")
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            signature.update(os.fsencode(os.path.abspath(path)) + stamp.encode())
        folder = cache_dir() / "images"
        require_private(folder, "the FFSCIL_CACHE variable")
        return folder / signature.hexdigest()

    def _cached(self, suffix: str, compute: Callable[[], str]) -> str:
        """Take a result from the cache, unless the checksum beside it shows it to be damaged."""
        stored, checksum = self._cache.with_suffix(suffix), self._cache.with_suffix(f"{suffix}-checksum")
        with suppress(OSError):
            content = stored.read_bytes()
            if checksum.read_bytes() == _checksum(content):
                return content.decode()
        text = compute()
        with suppress(OSError):  # a full disk only costs the time to compute it again
            write_atomic(stored, text)
            write_atomic(checksum, _checksum(text.encode()))
        return text

    def _hash_files(self) -> str:
        content = xxhash.xxh3_128()
        for path in self.paths:
            with suppress(OSError), open(path, "rb") as file:
                while block := file.read(1 << 18):
                    content.update(block)
        return content.hexdigest()

    def fingerprint(self) -> str:
        files = self._cached(".hash", self._hash_files)
        return hash_json([files, *self._reading]) if self._reading else files

    def summaries(self) -> list[Summary]:
        stored = self._cached(f".summaries-{hash_json(Summary._fields)}", lambda: json.dumps(survey(self.paths)))
        return [Summary(*fields) for fields in json.loads(stored)]

    @property
    def _reading(self) -> list[PixelRange | str]:
        """List the choices that make these pixels differ from those of a plain centre crop."""
        return [choice for choice in (self.pixel_range, self.fit) if choice and choice != CROP]

    @property
    def _pixels_key(self) -> str:
        return f"{self.side}px-{hash_json(self._reading)}" if self._reading else f"{self.side}px"

    def _hash_pixels(self) -> str:
        hashes = []
        for path in tqdm(self.paths, "Identifying each image, once", delay=5, leave=False, mininterval=2):
            try:
                hashes.append(pixel_hash(decode(path, self.side, self.pixel_range, self.fit)))
            except UnreadableImage:  # a run that needs this file names it, with the cause
                hashes.append(0)
        return json.dumps(hashes)

    def pixel_hashes(self) -> np.ndarray:
        """Hash each image as `read` gives it, whatever its file's name and format."""
        return np.array(json.loads(self._cached(f".{self._pixels_key}-hashes", self._hash_pixels)), np.uint64)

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
        store = self._cache.with_suffix(f".{self._pixels_key}")
        # Each slot carries a checksum, so an empty, torn or concurrently written one is just decoded again.
        with open(
            os.open(store, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600), "r+b", buffering=0
        ) as file:
            for position, row in enumerate(rows.tolist()):
                offset = row * (size + CHECKSUM_BYTES)
                file.seek(offset)
                content, checksum = file.read(size), file.read(CHECKSUM_BYTES)
                if len(content) < size or checksum != _checksum(content):
                    content = decode(self.paths[row], self.side, self.pixel_range, self.fit).tobytes()
                    file.seek(offset)
                    file.write(content + _checksum(content))
                pixels[position] = np.frombuffer(content, np.uint8).reshape(shape)
        return pixels


def _checksum(content: bytes) -> bytes:
    return (zlib.crc32(content) | 1).to_bytes(CHECKSUM_BYTES)
