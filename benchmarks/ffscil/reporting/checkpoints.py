"""The checkpoint that a run started from, and which of the data's classes its pretraining may have seen."""

from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

from ffscil.io.paths import package_dir
from ffscil.io.text import read_toml
from ffscil.registry import find_dataset
from ffscil.runs.record import Record

SETTINGS = {"vit": ("backbone.name", "backbone.weights"), "cnn": ("backbone.cnn", "backbone.cnn_weights")}


def backbone_kind(record: Record) -> Literal["vit", "cnn"]:
    """A record holds the settings of both kinds, and its description begins with the name of the one that it used."""
    cnn = record.settings["backbone.cnn"]
    architecture = cnn.removeprefix("timm/").partition(".")[0]
    return "cnn" if record.backbone.partition(" ")[0] in (cnn, architecture) else "vit"


@cache
def _facts() -> dict[str, Any]:
    return read_toml(package_dir("ffscil.reporting") / "pretraining.toml")


def _note(name: str, weights: str, datasets: list[str]) -> str:
    if weights == "random":
        return f"{name.removeprefix('timm/').partition('.')[0]} starts from random weights, so it has seen no class."
    known = _facts()["checkpoints"]
    checkpoint = known.get(name) or known.get(f"timm/{name}")
    if weights != "pretrained" or not checkpoint:
        source = name if weights == "pretrained" else weights
        return f"What {source} was pretrained on is unknown here, so it may have seen any of these classes."
    overlap = _facts()["overlap"][checkpoint["images"]]
    seen = [
        overlap.get(one, f"its overlap with the classes of {find_dataset(one).label} is unknown") for one in datasets
    ]
    return f"{name} was pretrained {checkpoint['how']}: {'; '.join(seen)}."


def pretraining_notes(records: Iterable[Record]) -> list[str]:
    datasets: dict[tuple[str, str], set[str]] = {}
    for record in records:
        name, weights = (record.settings[key] for key in SETTINGS[backbone_kind(record)])
        datasets.setdefault((name, weights), set()).add(record.dataset)
    return [_note(name, weights, sorted(used)) for (name, weights), used in sorted(datasets.items())]
