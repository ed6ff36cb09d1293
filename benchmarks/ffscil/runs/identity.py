"""A run's directory: the identity in its name, and its lock. Runs of methods and of studies share both."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.io.files import hash_json, require_writable
from ffscil.io.locks import file_lock
from ffscil.io.paths import with_paths_hashed

CHECKPOINT_DIR = "checkpoint"
LOCK_FILE = ".lock"


class RunBusy(Exception):
    """Another process is computing this run."""


class StoredRun(Protocol):
    """A dataclass whose field `results` names the folder that holds its directory."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def is_finished(self) -> bool: ...


R = TypeVar("R", bound=StoredRun)


def run_identity(
    names: Sequence[object], settings: Mapping[str, Any], ignored: Collection[str], sources: Sequence[str] = ()
) -> str:
    """Hash a run. `names` say what runs on which data, and `sources` are the hashes of plug-ins' code."""
    counted = {key: value for key, value in with_paths_hashed(settings).items() if key not in ignored}
    return hash_json([*names, counted, *sources])


def finished_copy(run: R, folders: Iterable[Path]) -> R | None:
    """Give the same run in the first of these results folders that holds it finished."""
    copies = (replace(run, results=folder) for folder in folders)
    return next((copy for copy in copies if copy.is_finished()), None)


@contextmanager
def run_lock(directory: Path, title: str, wait: bool) -> Iterator[None]:
    """Hold the run's lock. If another process has it, wait, or else raise RunBusy."""
    require_writable(directory, "--results")

    def when_busy() -> None:
        if not wait:
            raise RunBusy from None
        say(f"{title}: waiting for another process that is computing it")

    try:
        with file_lock(directory / LOCK_FILE, when_busy):
            yield
    except OSError as error:
        raise UserError(
            f"Cannot go on in {directory}: {error}. The last checkpoint is whole: free some disk space or mend the "
            "folder's permissions, then repeat the command to resume."
        ) from error
