"""Finding a data set's folder and those of its splits, under the names that people give them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.dataset import DataRequest
from ffscil.images.listing import visible

from .assembly import SPLITS, VALIDATION

WRAPPERS = 3  # the deepest that a data set may lie
WORDS = SPLITS | dict.fromkeys(("validate", "dev", "eval", "evaluation", "holdout"), VALIDATION)
FILLERS = "set|data|dataset|split|images?|imgs?|pics|photos|files|folder|dir"


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible(folder) if os.path.isdir(entry)]


def subfolder(folder: Path, name: str) -> Path | None:
    """Find a subfolder by its name, in any letter case."""
    return next((path for path in subfolders(folder) if path.name.lower() == name), None)


def is_named_after(path: Path, names: tuple[str, ...]) -> bool:
    return "".join(filter(str.isalnum, path.name.lower())).startswith(names)


def require_exists(request: DataRequest) -> None:
    if not request.folder.exists():
        raise UserError(
            f"The data folder {request.folder} does not exist. Correct --data, or create it to download into it."
        )


def candidates(request: DataRequest, *names: str) -> Iterator[Path]:
    """List the folders that may be the data set: those named after it, the given one, and any that wraps another."""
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


def words_of(name: str) -> list[str]:
    """Split a name into words in lower case: trainLabels_2 gives train and labels."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def plain_split(name: str) -> str | None:
    """Give the split of a name that can hardly mean anything else, such as Train, training_set or val2017."""
    word = re.fullmatch(rf"(?:{FILLERS})*({'|'.join(WORDS)})(?:{FILLERS})*", "".join(words_of(name)))
    return WORDS[word[1]] if word else None


def possible_split(name: str) -> str | None:
    """Give the split that a name such as seg_train may mean, although train_station may be a class."""
    splits = {split for word in words_of(name) if (split := plain_split(word))}
    return plain_split(name) or (splits.pop() if len(splits) == 1 else None)


def splits_in(folder: Path) -> set[str]:
    return {split for path in subfolders(folder) if (split := plain_split(path.name))}
