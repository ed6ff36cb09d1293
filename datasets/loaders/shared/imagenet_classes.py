"""ImageNet's classes, which the data sets that are cut from it name by WordNet ids such as n01443537."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .assembly import TRAIN
from .locating import plain_split, subfolders


def is_wordnet_id(name: str) -> bool:
    return re.fullmatch(r"n\d{8}", name.lower()) is not None


def ids_in(folder: Path) -> set[str]:
    """List the ids that name a folder's subfolders."""
    return {path.name.lower() for path in subfolders(folder) if is_wordnet_id(path.name)}


def training_ids_in(folder: Path) -> set[str]:
    """List the ids that name the subfolders of a data set's train folder."""
    return {one for path in subfolders(folder) if plain_split(path.name) == TRAIN for one in ids_in(path)}


def english_names() -> dict[str, str]:
    """Map each id of ImageNet-1k to the first of its synonyms."""
    from timm.data import ImageNetInfo

    descriptions = ImageNetInfo().label_descriptions(as_dict=True)
    return {one: synonyms.partition(",")[0] for one, synonyms in descriptions.items()}


def distinct_names(ids: Sequence[str]) -> list[str]:
    """Two classes may share a name, as crane the bird and crane the machine do. Those also get their ids."""
    english = english_names()
    names = [english.get(one, one) for one in ids]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({one})" for one, name in zip(ids, names, strict=True)]
