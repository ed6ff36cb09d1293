"""Unpacking a tar or zip archive into the cache. Its entries are checked before anything is written."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from lzma import LZMAError
from pathlib import Path, PureWindowsPath

from ffscil.errors import UserError
from ffscil.images.listing import DEPTH_LIMIT
from ffscil.io.console import say
from ffscil.io.files import hash_json, require_private
from ffscil.io.locks import file_lock
from ffscil.io.paths import cache_dir

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2")
OTHER_SUFFIXES = (".7z", ".rar", ".zst", ".gz", ".xz", ".bz2")
ENTRY_LIMIT = 1_000_000
BYTES_LIMIT = 500 * 10**9
GROWTH_LIMIT = 200  # times the archive's own size
ALWAYS_ALLOWED_BYTES = 100 * 10**6
ENTRY_BYTES = 4096  # what even an empty entry takes on a disk
TAR_HEADER_LIMIT = 10**6
ZIP_ENCRYPTED = 0x1  # among an entry's flags
ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
UNPACK_YOURSELF = "Unpack it yourself, and give --data the folder."


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(SUFFIXES + OTHER_SUFFIXES)


def _leaves_its_folder(archive: Path, name: str) -> UserError:
    return UserError(f"The entry {name} of {archive} would leave its folder. Get the archive again from its source.")


def _check_entries(archive: Path, entries: Iterable[tuple[str, int]]) -> None:
    """Stop at the first name or size past a limit, so that a tar archive is not read to its end."""
    most = min(BYTES_LIMIT, max(ALWAYS_ALLOWED_BYTES, GROWTH_LIMIT * archive.stat().st_size))
    total = 0
    for count, (name, size) in enumerate(entries, 1):
        entry = PureWindowsPath(name)  # it knows both kinds of slash
        if entry.anchor or ".." in entry.parts:
            raise _leaves_its_folder(archive, name)
        total += max(size, ENTRY_BYTES)
        if len(entry.parts) > DEPTH_LIMIT:
            raise UserError(f"{archive} nests its folders deeper than the limit of {DEPTH_LIMIT}. Flatten them.")
        if count > ENTRY_LIMIT:
            raise UserError(f"{archive} has more entries than the limit of {ENTRY_LIMIT:,}. {UNPACK_YOURSELF}")
        if total > most:
            raise UserError(
                f"{archive} would unpack to more than its limit of {most // 10**6:,} MB. An archive may unpack to "
                f"{ALWAYS_ALLOWED_BYTES // 10**6} MB or {GROWTH_LIMIT} times its size, and {BYTES_LIMIT // 10**9} GB "
                "at most. If you trust it, unpack it yourself, and give --data the folder."
            )


def _opened_zip(archive: Path, encoding: str) -> zipfile.ZipFile:
    """Open a zip archive. Many programs write UTF-8 without the flag that says so, and some write backslashes."""
    try:
        zipped = zipfile.ZipFile(archive, metadata_encoding=encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise UserError(
            f"The names in {archive} are not {encoding or 'UTF-8'}. Name their encoding, as in --set "
            "data.encoding=cp437 (Western European) or cp866 (Cyrillic), or unpack it yourself."
        ) from error
    for entry in zipped.infolist():
        entry.filename = entry.filename.replace("\\", "/")
    return zipped


def _check_zip(archive: Path, entries: list[zipfile.ZipInfo]) -> None:
    _check_entries(archive, ((entry.filename, entry.file_size) for entry in entries))
    if any(entry.flag_bits & ZIP_ENCRYPTED for entry in entries):
        raise UserError(f"{archive} needs a password. {UNPACK_YOURSELF}")
    if others := {entry.compress_type for entry in entries} - set(ZIP_METHODS):
        method = zipfile.compressor_names.get(min(others), "a method")  # type: ignore[attr-defined]
        raise UserError(f"{archive} is compressed with {method}, which Python cannot read. {UNPACK_YOURSELF}")


class _BoundedEntry(tarfile.TarInfo):
    """tarfile reads an entry's long name or attributes into memory, whatever size they claim."""

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        if not self.isfile() and self.size > TAR_HEADER_LIMIT:
            raise tarfile.TarError(f"an entry's header is larger than the limit of {TAR_HEADER_LIMIT:,} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


def _check(archive: Path, encoding: str) -> None:
    if archive.suffix.lower() == ".zip":
        with _opened_zip(archive, encoding) as zipped:
            _check_zip(archive, zipped.infolist())
    else:
        with tarfile.open(archive, tarinfo=_BoundedEntry) as tar:
            _check_entries(archive, ((entry.name, entry.size) for entry in tar))


def _extract(archive: Path, encoding: str, folder: Path) -> None:
    if archive.suffix.lower() == ".zip":
        with _opened_zip(archive, encoding) as zipped:
            zipped.extractall(folder, zipped.infolist())
    else:
        with tarfile.open(archive) as tar:
            # Symbolic links come last, so that nothing is written through one.
            tar.extractall(folder, sorted(tar, key=tarfile.TarInfo.issym), filter="data")


@contextmanager
def _damage_named(archive: Path) -> Iterator[None]:
    damage = (EOFError, ValueError, NotImplementedError, tarfile.TarError, zipfile.BadZipFile, zlib.error, LZMAError)
    try:
        yield
    except (tarfile.AbsoluteLinkError, tarfile.LinkOutsideDestinationError, tarfile.OutsideDestinationError) as error:
        raise _leaves_its_folder(archive, error.tarinfo.name) from error
    except (OSError, LookupError, MemoryError, RecursionError, *damage) as error:
        raise UserError(
            f"Cannot unpack {archive}: {error}. Get it again from its source, or unpack it yourself."
        ) from error


def unpacked(archive: Path, encoding: str = "") -> Path:
    """Unpack into a folder that appears only once it is whole. `encoding` is that of a zip archive's names."""
    if not archive.name.lower().endswith(SUFFIXES):
        raise UserError(f"{archive} is neither a zip nor a tar archive that Python can read. {UNPACK_YOURSELF}")
    status, parent = archive.stat(), cache_dir() / "unpacked"
    identity = [str(archive.resolve()), status.st_size, status.st_mtime_ns]
    if archive.suffix.lower() == ".zip":
        identity.append(encoding)
    folder = parent / hash_json(identity)
    if not folder.exists():
        with _damage_named(archive):
            _check(archive, encoding)
    require_private(parent, "the FFSCIL_CACHE variable")
    with file_lock(folder.with_suffix(".lock")), _damage_named(archive):
        if not folder.exists():
            say(f"Unpacking {archive} into {folder}")
            draft = folder.with_suffix(".part")
            shutil.rmtree(draft, ignore_errors=True)
            try:
                draft.mkdir()
                _extract(archive, encoding, draft)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder
