"""Finding a data set's folder, given it or its parent."""

import os
from collections.abc import Iterator
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest
from ffscil.images.listing import visible

WRAPPERS = 3  # the deepest that a data set may lie


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible(folder) if os.path.isdir(entry)]


def subfolder(folder: Path, name: str) -> Path | None:
    """In any letter case."""
    return next((path for path in subfolders(folder) if path.name.lower() == name), None)


def is_named_after(path: Path, names: tuple[str, ...]) -> bool:
    return "".join(filter(str.isalnum, path.name.lower())).startswith(names)


def require_exists(request: DataRequest) -> None:
    if not request.folder.exists():
        raise UserError(
            f"The data folder {request.folder} does not exist. Correct --data, or create it to download into it."
        )


def candidates(request: DataRequest, *names: str) -> Iterator[Path]:
    """The folders that may be the data set: those named after it, the given one, and any that only wraps another."""
    if request.is_default and not request.folder.exists():
        return
    require_exists(request)

    def search(folder: Path, depth: int, is_named: bool) -> Iterator[Path]:
        inside = subfolders(folder) if depth else []
        named = [path for path in inside if is_named_after(path, names)]
        for path in named:
            yield from search(path, depth - 1, True)
        yield folder
        # In the default folder, a lone subfolder of another name is another data set.
        if len(inside) == 1 and not named and (is_named or not request.is_default):
            yield from search(inside[0], depth - 1, is_named)

    yield from search(request.folder, WRAPPERS, False)
