"""All that a trained model is, apart from its tensors. It holds no path and no host name."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from ffscil.errors import UserError
from ffscil.images.decoding import PixelRange
from ffscil.registry import MethodEntry, find_method, method_names
from ffscil.runs.migrations import with_later_settings
from ffscil.settings import Precision
from ffscil.tasks import Shape


class Part(BaseModel):
    """A part of a stored model or calibration. It never changes, and its numbers are finite."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Origin(Part):
    """The run that the model comes from, for its card."""

    run: str
    dataset: str
    profile: str
    classes: int  # those after this many were taught later
    accuracy: float  # strict, in percent, on the run's test images after its last task
    test_images: int
    notes: list[str]
    images: list[int] | None = None  # by class, the training images that clients held; None where that is not known
    has_secret_noise: bool = False  # whether real sites added the noise of privacy.epsilon, which no seed then gives
    was_served: bool = False  # whether `ffscil serve` made it, with real sites


class Lesson(Part):
    """One use of `ffscil learn`."""

    images: dict[str, int]  # by class name; 0 for a class that was taught by its name alone
    checksums: dict[str, list[str]] = {}  # of each class's images, so that none is learned twice


class Description(Part):
    """A model's method, settings, classes and history."""

    method: str
    method_version: int
    plugin_source: str  # a hash of a plug-in's code; empty for a built-in method
    settings: dict[str, Any]  # the run's, under dotted keys, as its record holds them
    precision: Precision
    shape: Shape
    never_held: list[int]  # classes that no client held, which are never the answer
    pixel_range: PixelRange | None  # None: each type's default
    reduced_jpegs: bool = False  # whether large JPEGs are decoded at a fraction of their size
    origin: Origin
    lessons: list[Lesson] = []
    # A plug-in's scores for made-up pictures, which show whether an edit of its code has changed its answers.
    probe_scores: list[list[float]] = []

    @property
    def full_settings(self) -> dict[str, Any]:
        """Give the run's settings together with those that came after it, at their defaults."""
        return with_later_settings(self.settings)

    @model_validator(mode="after")
    def _classes_agree(self) -> Self:
        stops = [task.stop for task in self.shape.tasks]
        if not stops or stops[-1] != self.shape.class_count:
            raise ValueError("its tasks do not match its classes")
        if not all(0 <= label < self.shape.class_count for label in self.never_held):
            raise ValueError("never_held names a class that it does not have")
        return self


def method_of(name: str, plugin_source: str) -> MethodEntry:
    """Find a model's method, which must be present since a model holds no code."""
    if name in method_names():
        return find_method(name)
    if plugin_source:
        raise UserError(f"This model's method '{name}' is a plug-in. Install it, or name its file with --plugin.")
    raise UserError(f"Unknown method '{name}'. Name its file with --plugin, or upgrade ffscil if it is built in.")
