"""Fetching a data set's archive."""

import hashlib
import sys
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from ffscil.errors import UserError
from ffscil.images.dataset import DataAbsent, may_download
from ffscil.io.files import atomic_file, hash_file, require_writable
from ffscil.io.locks import file_lock


@dataclass(frozen=True)
class Archive:
    """A benchmark's official archive."""

    name: str
    url: str
    md5: str  # the checksum that the makers publish

    def verify(self, path: Path) -> None:
        if hash_file(path, "md5") != self.md5:
            raise UserError(
                f"{path} fails its checksum, so it is damaged or not the official file. Delete it and try again."
            )

    def download(self, folder: Path) -> Path:
        """Download the archive. It appears under its name only when it is whole and its checksum is right."""
        if not may_download.get():
            raise DataAbsent(f"A sweep would download {self.name}.")
        require_writable(folder, "--data")
        path = folder / self.name
        with file_lock(folder / f".{self.name}.lock"):
            try:
                if not path.exists():
                    self._fetch(path)
            except (OSError, HTTPException, ValueError) as error:
                raise UserError(
                    f"The data is missing from {folder}, and the download of {self.url} failed ({error}). Try again, "
                    f"or put {self.name} there yourself, or name the folder of your copy with --data."
                ) from error
        return path

    def _fetch(self, path: Path) -> None:
        checksum = hashlib.md5(usedforsecurity=False)
        with urlopen(self.url, timeout=30) as response, atomic_file(path) as file:
            size = int(response.headers.get("Content-Length") or 0) or None
            with tqdm(desc=self.name, total=size, unit="B", unit_scale=True, file=sys.stderr) as bar:
                while block := response.read(1 << 16):
                    file.write(block)
                    checksum.update(block)
                    bar.update(len(block))
            if checksum.hexdigest() != self.md5:
                raise ValueError("the file is cut short or fails its checksum")
