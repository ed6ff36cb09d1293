"""Files of the Hugging Face hub: from the folder that `ffscil fetch` filled, from the hub's cache, or by download."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ffscil.io.paths import cache_dir

WEIGHTS_DIR = "weights"
HubFiles = dict[tuple[str, str], Path]  # by repository and file name

_recordings: list[HubFiles] = []


def fetched_folder(repository: str, cache: Path | None = None) -> Path:
    """It holds plain files. The hub's own cache is made of links, which many ways of copying break."""
    return (cache or cache_dir()) / WEIGHTS_DIR / repository.replace("/", "--")


def local_file(repository: str, name: str) -> Path | None:
    if (fetched := fetched_folder(repository) / name).is_file():
        return fetched
    cached = try_to_load_from_cache(repository, name)
    return Path(cached) if isinstance(cached, str) else None


def get_file(repository: str, name: str) -> Path:
    """From this machine if it is here, so that a second run needs no network."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    path = local_file(repository, name) or Path(hf_hub_download(repository, name))
    for recording in _recordings:
        recording[repository, name] = path
    return path


def is_known_to_lack(repository: str, name: str) -> bool:
    """The hub's cache also remembers the files that it asked for in vain, and then answers with a mark of its own."""
    return not local_file(repository, name) and try_to_load_from_cache(repository, name) is not None


def optional_file(repository: str, name: str) -> Path | None:
    """None if the repository has no such file. Where only the network could tell, and does not, it is an error."""
    if is_known_to_lack(repository, name):
        return None
    try:
        return get_file(repository, name)
    except LocalEntryNotFoundError:
        raise
    except EntryNotFoundError:
        return None


@contextmanager
def recorded_files() -> Iterator[HubFiles]:
    """The files that `get_file` gives in the meantime."""
    _recordings.append({})
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
