"""A problem that tiny random networks, and methods on raw pixels, learn in a second."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ffscil.images.dataset import ArrayImages, Dataset, LabelledImages
from ffscil.io.paths import package_dir
from ffscil.io.text import read_toml
from ffscil.plan import plan_run, with_dotted_keys
from ffscil.registry import find_method
from ffscil.runs.runner import Run, prepare
from ffscil.settings import flatten

SIDE = 32
# No two point the same way, so a cosine on raw pixels tells them apart.
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 220, 30),
    "blue": (30, 30, 220),
    "white": (220, 220, 220),
    "yellow": (220, 220, 30),
    "cyan": (30, 220, 220),
    "magenta": (220, 30, 220),
    "orange": (220, 120, 30),
}


@cache
def toy_data() -> Dataset:
    """Make the toy's images. A class is a noisy colour, with a dark band of its own for methods that ignore colour."""
    random, band = np.random.default_rng(0), SIDE // len(COLOURS)
    clean = np.array(list(COLOURS.values()), float)[:, None, None] * np.ones((SIDE, SIDE, 1))
    for label, image in enumerate(clean):
        image[label * band : (label + 1) * band] /= 2

    def images(per_class: int) -> LabelledImages:
        labels = np.repeat(np.arange(len(COLOURS)), per_class)
        return LabelledImages(ArrayImages(random.normal(clean[labels], 20).clip(0, 255).astype(np.uint8)), labels)

    return Dataset(list(COLOURS), images(8), images(5), SIDE)


@cache
def _tables() -> dict[str, Any]:
    return read_toml(package_dir("ffscil.contract") / "toy.toml")


def toy_settings(table: str) -> dict[str, Any]:
    return flatten(_tables()[table])


def _method_settings(name: str) -> dict[str, Any]:
    """Shrink the built-in settings. One that a plug-in declares itself may mean anything, so it keeps its value."""
    entry, tables = find_method(name), _tables()
    method = entry.load()
    values = tables["any_method"] | (tables["cnn_method"] if entry.info.backbone == "cnn" else {})
    for parent in reversed(method.__mro__):
        values |= tables["method"].get(parent.__module__.removeprefix("ffscil.methods.").replace("_", "-"), {})
    built_in = [parent for parent in method.Settings.__mro__ if parent.__module__.startswith("ffscil.methods.")]
    inherited = {key for parent in built_in for key in getattr(parent, "model_fields", ())}
    values = {key: value for key, value in values.items() if key in inherited}
    values |= dict.fromkeys(entry.info.text_encoders, "random")
    return {f"method.{key}": value for key, value in values.items() if key in entry.info.defaults}


@dataclass(frozen=True)
class Toy:
    method: str
    scratch: Path
    overrides: Mapping[str, Any]

    def run(self, changes: Mapping[str, Any] | None = None, results: Path | None = None) -> Run:
        """Prepare a run, in a results folder of its own unless one is given."""
        settings = toy_settings("settings") | _method_settings(self.method) | with_dotted_keys(self.overrides)
        plan = plan_run(self.method, "demo", "folder", settings | dict(changes or {}))
        loaded = {(plan.dataset, plan.settings.data): (toy_data(), "toy")}
        run = prepare(plan, None, results or Path(tempfile.mkdtemp(dir=self.scratch)), loaded)
        return run
