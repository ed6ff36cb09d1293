"""What the names of folders say about their images: the class, and perhaps the split."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from ffscil.errors import UserError
from ffscil.images.cache import printable
from ffscil.images.listing import Found
from ffscil.io.console import some_of

from .assembly import SPLITS, TEST, TRAIN, VALIDATION, ImageFile
from .locating import plain_split, possible_split, words_of

NO_CLASS = ""
CURE = "Arrange the data as train/CLASS and test/CLASS, or give each image its label in a labels.csv or a manifest."


def _unwrapped(found: list[Found]) -> list[Found]:
    """Drop the folders that wrap all others. An image that lies beside a wrapper is then in no folder."""
    while len({file.folders[0] for file in found if file.folders}) == 1 and any(file.folders[1:] for file in found):
        found = [Found(file.folders[1:], file.path) for file in found]
    return found


def a_few(names: Iterable[str]) -> str:
    return printable(some_of(sorted(names), 5))


class FolderLayout:
    """The folders above a data set's images, read as splits and classes."""

    def __init__(self, root: Path, images: list[Found]) -> None:
        self._root, self._images = root, _unwrapped(images)
        self._inside: dict[str, set[str]] = defaultdict(set)  # the subfolders of each top folder
        for file in self._images:
            if file.folders:
                self._inside[file.folders[0]].update(file.folders[1:2])
        self.splits = self._split_folders()

    def _split_folders(self) -> dict[str, str]:
        """Find the top folders that are splits, if there is one for training and one for a test."""
        plain = {top: split for top in self._inside if (split := plain_split(top))}
        if {TRAIN} < set(plain.values()):
            # Beside a folder that is just called test, those called test2 or eval are extras.
            exact = {split for top, split in plain.items() if self._is_named_split(top)}
            if TEST in exact:
                exact.add(VALIDATION)
            return {top: split for top, split in plain.items() if top.lower() in SPLITS or split not in exact}
        possible = {top: split for top in self._inside if (split := possible_split(top))}
        if not {TRAIN} < set(possible.values()):
            return {}
        # Other words must be shared, as in seg_train and seg_test, or else the subfolders.
        other_words = {tuple(word for word in words_of(top) if not plain_split(word)) for top in possible}
        are_alike = len(other_words) == 1 or set.intersection(*(self._inside[top] for top in possible))
        return possible if are_alike else {}

    def files(self) -> list[ImageFile]:
        """List every image, with NO_CLASS where it lies in no class folder. Folders inside a class's belong to it."""
        return [
            ImageFile(path, folders[0] if folders else NO_CLASS, split) for (folders, path), split in self._placed()
        ]

    def _placed(self) -> list[tuple[Found, str | None]]:
        """List every image with the folders from its class's downwards, and with its split."""
        if not self.splits:
            return [(file, None) for file in self._images]
        within = defaultdict(list)
        placed: list[tuple[Found, str | None]] = []
        for folders, path in self._images:
            if folders and folders[0] in self.splits:
                within[folders[0]].append(Found(folders[1:], path))
            else:
                placed.append((Found((), path), None))
        trained = {name for top, split in self.splits.items() if split == TRAIN for name in self._inside[top]}
        for top, found in within.items():
            # A split may have wrappers of its own, as in seg_test/seg_test/CLASS. A lone class of a test is none.
            is_class = len(trained) > 1 and self._inside[top] <= trained
            placed += [(file, self.splits[top]) for file in (found if is_class else _unwrapped(found))]
        return placed

    def require_one_reading(self) -> None:
        """Refuse folders that can be read in two ways, where the data has nothing else to go by."""
        root = self._root
        splits = {top: split for top, split in self.splits.items() if self._inside[top]}
        if self.splits and not splits:
            raise UserError(
                f"The folders {a_few(self.splits)} in {root} hold images and no class folders. They could be "
                f"classes, or else splits whose labels are missing. If they are classes, rename them. {CURE}"
            )
        splits = splits or {top: SPLITS[top.lower()] for top in self._inside if self._is_named_split(top)}
        if not splits:
            self.require_no_inner_split()
        elif TRAIN not in splits.values() or len(set(splits.values())) < len(splits):
            raise UserError(
                f"{root} has the folders {a_few(splits)}. It needs one train folder, and one test or val folder."
            )
        elif len(splits) == 1:
            raise UserError(
                f"{root} has a train folder, but no test or val folder with class folders in it "
                f"(it has {a_few(self._inside.keys() - splits.keys())}). Add one, or give --data the train folder "
                "itself."
            )
        self._require_classes_on_top()

    def _is_named_split(self, top: str) -> bool:
        return top.lower() in SPLITS and bool(self._inside[top])

    def require_no_inner_split(self) -> None:
        inner = {name for file in self._images for name in file.folders[1:]}
        named = {name: split for name in inner if (split := plain_split(name))}
        are_splits = {TRAIN} < set(named.values())
        for folders, path in self._images:
            if any(name.lower() in (TRAIN, TEST) or (are_splits and name in named) for name in folders[1:]):
                raise UserError(
                    f"{printable(path)} has a split's folder inside what would be a class, so {a_few(self._inside)} "
                    "could be classes, or else separate data sets. Arrange the data as train/CLASS and test/CLASS, and "
                    "give --data the folder that holds just those."
                )

    def _require_classes_on_top(self) -> None:
        """Folders that repeat under several top folders may be the classes, under sites or splits of unknown names."""
        paths = {file.folders[:2] for file, _ in self._placed() if file.folders}
        tops, inner = {path[0] for path in paths}, Counter(path[1] for path in paths if path[1:])
        shared = [name for name, count in inner.items() if count > 1]
        # One shared name, such as images, only wraps. Among others and with no image beside it, it may be a class.
        is_one_among_others = shared and min(map(len, paths)) == 2 and len(paths) >= 2 * len(tops)
        if len(shared) > 1 or is_one_among_others:
            raise UserError(
                f"The classes in {printable(str(self._root))} could be {a_few(tops)}, or else the folders within "
                f"those: {a_few(inner)}. If the outer folders are sites, use --dataset sites, with SITE/CLASS or "
                f"SITE/train/CLASS. Otherwise move the images out of the inner folders, or list them in a manifest."
            )
