"""The feature cache. A feature is computed once for each image and weights, and kept in memory and on disk."""

import os
import sqlite3
import stat
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from ffscil.backbones.flops import counted, is_counting
from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.io.locks import has_system_locks
from ffscil.io.paths import cache_dir

LIMIT_VARIABLE = "FFSCIL_FEATURE_CACHE_MB"
DEFAULT_MEGABYTES = 1000
CAPACITY = 120_000  # features in memory; at most 370 MB for a ViT-B
OWNER_ONLY = 0o600


def size_limit() -> int:
    """Give the size limit of each store, in bytes. A limit of 0 switches the stores off."""
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise UserError(f"{LIMIT_VARIABLE} is '{text}'. Set it to a whole number of megabytes, or to 0 for no cache.")
    return int(text) * 10**6


class FeatureStore:
    """Features on disk, which only ever save time: one that is absent, damaged or out of reach is computed again."""

    def __init__(self, name: str, signature: str, folder: Path | None = None) -> None:
        """`signature` names everything, apart from a feature's own key, that its bits depend on."""
        self.path = (folder or cache_dir() / "features") / f"{name}.sqlite"
        self._salt = signature.encode()
        self._limit = size_limit()
        if self._limit:
            with self._optional():
                if not _can_be_shared(self.path.parent):
                    self._limit = 0

    def read(self, keys: Sequence[bytes]) -> dict[bytes, Tensor]:
        found = {}
        if self._limit:
            with self._optional(), closing(self._connect()) as database:
                for key in keys:
                    row = database.execute("SELECT value, crc FROM features WHERE key = ?", [self._key(key)]).fetchone()
                    if row and isinstance(row[0], bytes) and row[1] == zlib.crc32(key + row[0]):
                        found[key] = torch.frombuffer(bytearray(row[0]), dtype=torch.float32)
        return found

    def write(self, features: Mapping[bytes, Tensor]) -> None:
        if not (self._limit and features):
            return
        values = {key: feature.numpy().tobytes() for key, feature in features.items()}
        rows = [(self._key(key), value, zlib.crc32(key + value)) for key, value in values.items()]
        with self._optional(), closing(self._connect()) as database, database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)
            while _bytes_in_use(database) > self._limit:
                database.execute("DELETE FROM features WHERE rowid < (SELECT min(rowid) FROM features) + 256")

    def _key(self, key: bytes) -> bytes:
        return xxhash.xxh3_128_digest(self._salt + key)

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Features tell much about their images, so only their owner may read them.
        self.path.touch(OWNER_ONLY)
        if self.path.is_file() and stat.S_IMODE(self.path.stat().st_mode) != OWNER_ONLY:
            self.path.chmod(OWNER_ONLY)
        database = sqlite3.connect(self.path, timeout=60)
        database.execute("PRAGMA synchronous = OFF")  # rows carry checksums
        database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB, crc INTEGER)")
        return database

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._limit = 0
            say(f"Going on without the feature cache {self.path}: {error}. It is safe to delete.")


@cache
def _can_be_shared(folder: Path) -> bool:
    """Tell whether the folder has system locks. Without them SQLite times out and blames another process."""
    folder.mkdir(parents=True, exist_ok=True)
    if has_system_locks(folder):
        return True
    say(
        f"Going on without the feature cache {folder}, since its file system has no locks. The figures are the same. "
        "To save time in later runs, set FFSCIL_CACHE to a folder on a local disk."
    )
    return False


def _bytes_in_use(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


class FeatureMemo:
    """Features in memory, in front of a store on disk.

    Every pass has one batch size, padded if need be, because kernels round differently at other sizes. So a feature has
    the same bits whether it was cached or not, and whichever images came with it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._batch_size = 16 if device.type == "cpu" else 128
        self._features: MutableMapping[bytes, Tensor] = {}
        self.store: FeatureStore | None = None

    def clear(self) -> None:
        """Forget what is in memory."""
        self._features.clear()

    @contextmanager
    def set_aside(self, readable: bool = False) -> Iterator[None]:
        """What is computed inside is forgotten afterwards. Earlier features serve it only if they are `readable`."""
        features, store = self._features, self.store
        self._features, self.store = ChainMap({}, features if readable else {}), None
        try:
            yield
        finally:
            self._features, self.store = features, store

    @torch.no_grad()
    def lookup(self, keys: Sequence[bytes], compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Give the feature of each key. `compute` takes positions in `keys`."""
        if len(self._features) > CAPACITY:
            self.clear()
        if self.store and (absent := [key for key in keys if key not in self._features]):
            self._features.update(self.store.read(absent))
        missing = list({key: position for position, key in enumerate(keys) if key not in self._features}.values())
        with self._counted_as_passes(len(keys), compute):
            self._features.update(zip((keys[at] for at in missing), self._passes(missing, compute), strict=True))
        if self.store and not is_counting():  # features round differently while FLOPs are counted
            self.store.write({keys[position]: self._features[keys[position]] for position in missing})
        return torch.stack([self._features[key] for key in keys]).to(self._device)

    @torch.no_grad()
    def computed(self, count: int, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Give the features that `lookup` would give with an empty cache, and keep none of them."""
        with self._counted_as_passes(count, compute):
            return torch.stack(list(self._passes(list(range(count)), compute))).to(self._device)

    @contextmanager
    def _counted_as_passes(self, count: int, compute: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Let a count of FLOPs see one pass for each feature, whatever is cached or padded inside."""
        if is_counting():
            with counted(count):
                compute(torch.tensor([0], device=self._device))
        with counted(0):
            yield

    def _passes(self, wanted: list[int], compute: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        for start in range(0, len(wanted), self._batch_size):
            positions = wanted[start : start + self._batch_size]
            padded = positions + positions[-1:] * (self._batch_size - len(positions))
            yield from compute(torch.tensor(padded, device=self._device)).cpu()[: len(positions)]


class LastBatch(FeatureMemo):
    """The plain path keeps one batch, so that routing and scoring it share a pass, as they do in research code."""

    _keys: Sequence[bytes] = ()

    @torch.no_grad()
    def lookup(self, keys: Sequence[bytes], compute: Callable[[Tensor], Tensor]) -> Tensor:
        if keys != self._keys:
            self._keys, self._last = keys, compute(torch.arange(len(keys), device=self._device))
        return self._last.clone()
