"""Fetching a data set's archive."""

from dataclasses import dataclass
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.dataset import DataAbsent, may_download
from ffscil.io.files import hash_file, require_writable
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
            except (OSError, ValueError) as error:  # those of a connection, and of a wrong checksum
                raise UserError(
                    f"The data is missing from {folder}, and the download of {self.url} failed ({error}). Try again, "
                    f"or put {self.name} there yourself, or name the folder of your copy with --data."
                ) from error
        return path

    def _fetch(self, path: Path) -> None:
        import pooch

        pooch.retrieve(self.url, f"md5:{self.md5}", path.name, path.parent, progressbar=True)
        path.chmod(0o644)  # pooch leaves it to its owner alone, and a group may share the folder of public data
