"""Where the cache and the data are kept, and the settings that name a file on this machine."""

import os
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from ffscil.errors import UserError
from ffscil.io.files import hash_file


def cache_dir() -> Path:
    return Path(os.environ.get("FFSCIL_CACHE") or user_cache_path("ffscil", appauthor=False))


def data_dir(given: str | Path | None) -> Path:
    return Path(os.path.expanduser(given or os.environ.get("FFSCIL_DATA") or cache_dir() / "data"))


def package_dir(package: str) -> Path:
    return Path(import_module(package).__path__[0])


INDEX_LISTS = "data.index_lists"
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
PATH_SETTINGS = (
    INDEX_LISTS,
    *("backbone.name", "backbone.weights", "backbone.cnn", "backbone.cnn_weights"),
    "method.text_encoder",
)
# What a backslash leaves in a TOML string: itself, or the character of an escape.
AS_SLASHES = str.maketrans({"\\": "/", "\b": "/b", "\t": "/t", "\n": "/n", "\f": "/f", "\r": "/r"})


def with_slashes(path: str) -> str:
    """Make a path from Windows work on any system. One that exists as it is stays as it is."""
    return path if os.path.exists(os.path.expanduser(path)) else path.translate(AS_SLASHES)


def is_local_path(value: Any) -> bool:
    """Say whether a setting names a file or folder, and not a model of timm or the hub."""
    if not isinstance(value, str):
        return False
    if Path(value).is_absolute() or value.startswith((".", "~")) or value.endswith(WEIGHTS_SUFFIXES):
        return True
    return os.path.isfile(os.path.join(value, "config.json"))


@cache
def _content_hash(files: tuple[tuple[Path, int], ...]) -> str:
    return "".join(hash_file(path)[:12] for path, _ in files)


def with_paths_hashed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Give settings as records hold them: a path becomes the name and hash of the weights there."""
    stored = dict(settings)
    for key, value in settings.items():
        if key == INDEX_LISTS and value:
            stored[key] = "given"  # their content is in the data's fingerprint
        elif is_local_path(value):
            path = Path(os.path.expanduser(value))
            if not os.path.exists(path):
                raise UserError(f"{key} names {path}, which does not exist. Give the path of the weights.")
            files = sorted(p for p in path.iterdir() if p.suffix in WEIGHTS_SUFFIXES) if path.is_dir() else [path]
            stored[key] = f"{path.resolve().name}@{_content_hash(tuple((p, p.stat().st_mtime_ns) for p in files))}"
    return stored
