"""Fitting a calibration to a model and labelled training images, for a run or for a lesson."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import PromptedViT
from ffscil.deploy.calibration import Calibration
from ffscil.deploy.confidence import (
    common_cosine,
    left_out_likeness,
    near_copy_groups,
    pooled,
    temperature_losses,
    usual_distance,
)
from ffscil.devices import Compute
from ffscil.method import LocalData, Method
from ffscil.protocol.evaluation import usable_scores
from ffscil.tensors import Tensors, detached_on_device

# The share of the side that each view loses at each edge, and whether it is mirrored. Closer views see less background.
VIEWS = ((0, False), (1 / 8, True), (7 / 32, False))
FOLDS = 5  # with 5 shots, each is left out alone
MOST_IMAGES = 40  # of a class, in one calibration or lesson
DIGITS = 6  # of stored numbers


def untrained_features(backbone: Any, images: Tensor) -> Tensor:
    """Give the features of a ViT or a CNN under its own weights, with nothing that a method has trained."""
    return backbone.features(images) if isinstance(backbone, PromptedViT) else backbone.untrained_features(images)


def plain_features(backbone: Any, images: Tensor, mirror: bool) -> Tensor:
    """Average the untrained features of three views, and scale the mean to length 1. `mirror` allows a flipped view."""
    side, features = images.shape[-1], []
    for edge, is_mirrored in VIEWS:
        margin = int(side * edge)
        view = images[..., margin : side - margin, margin : side - margin]
        if mirror and is_mirrored:
            view = view.flip(-1)
        features.append(functional.normalize(untrained_features(backbone, view)))
    return functional.normalize(torch.stack(features).sum(0))


@dataclass(frozen=True)
class Labelled:
    """Scores or features, a row for each image, with the images' classes."""

    values: np.ndarray
    labels: np.ndarray

    def where(self, mask: np.ndarray) -> "Labelled":
        return Labelled(self.values[mask], self.labels[mask])


def joined(parts: Sequence[Labelled]) -> Labelled:
    return Labelled(np.concatenate([part.values for part in parts]), np.concatenate([part.labels for part in parts]))


def places_in_class(labels: np.ndarray) -> np.ndarray:
    """Count, for each image, how many of its class come before it."""
    places = np.zeros(len(labels), int)
    for label in np.unique(labels):
        places[labels == label] = np.arange((labels == label).sum())
    return places


def first_of_each_class(data: LocalData, most: int) -> LocalData:
    return data.subset(places_in_class(data.labels.cpu().numpy()) < most)


def groups_of(features: Labelled, earlier: Calibration | None = None) -> np.ndarray:
    """Group near copies. A lesson may be one burst, so it takes the usual distance from the `earlier` calibration."""
    if earlier:
        usual = 1 - common_cosine(np.array(earlier.means), np.array(earlier.counts))
    else:
        usual = usual_distance(features.values, features.labels)
    return near_copy_groups(features.values, features.labels, usual)


def folds(labels: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Give masks that share out each class's groups evenly. A class with a single group is in no mask."""
    fold_of = np.full(len(labels), -1)
    for label in np.unique(labels):
        distinct, places = np.unique(groups[labels == label], return_inverse=True)
        if len(distinct) > 1:
            fold_of[labels == label] = places % FOLDS
    return [fold_of == fold for fold in range(FOLDS) if fold in fold_of]


@dataclass(frozen=True)
class Scorer:
    """Computes the scores and features of labelled images under a method."""

    method: Method
    compute: Compute
    never_held: list[int]

    def state_from(self, step: Callable[..., Tensors], *given: object) -> Tensors:
        with self.compute.step(0), torch.no_grad():
            return detached_on_device(step(*given), self.compute.device)

    def scores(self, state: Tensors, data: LocalData) -> Labelled:
        latest = self.method.shape.tasks[-1]

        def scores_of(images: Tensor) -> Tensor:
            return usable_scores(self.method.predict(state, images, latest), len(images), latest, self.never_held)

        return self._mapped(data, scores_of, latest.stop)

    def left_out_scores(
        self, state: Tensors, data: LocalData, groups: np.ndarray, counts: np.ndarray, is_learned: np.ndarray
    ) -> Labelled:
        """Score each image under a state that lacks it and its near copies. A class's only group gets no scores.

        `is_learned` marks the images that the state was learned from, and `counts` gives their number in each class.
        """
        sizes = torch.from_numpy(counts).to(self.compute.device)
        parts = []
        for fold in folds(data.labels.cpu().numpy(), groups):
            without = self.state_from(self.method.without_images, state, data.subset(fold & is_learned), sizes)
            parts.append(self.scores(without, data.subset(fold)))
        return joined(parts) if parts else self.scores(state, data.subset(np.zeros(len(data), bool)))

    def features(self, data: LocalData) -> Labelled:
        backbone, mirror = self.method.backbone, self.method.shape.mirror
        return self._mapped(data, lambda images: plain_features(backbone, images, mirror), backbone.width)

    def _mapped(self, data: LocalData, function: Callable[[Tensor], Tensor], width: int) -> Labelled:
        with self.compute.step(0):
            values = data.map(function).cpu().double().numpy() if len(data) else np.empty((0, width))
        return Labelled(values, data.labels.cpu().numpy())


def calibrated(features: Labelled, scores: Labelled, earlier: Calibration | None = None) -> Calibration | None:
    """Fit a calibration to training images' plain features and held-out scores, or add them to an `earlier` one.

    It is None where no class has two different images, since nothing then shows how much a class varies.
    """
    classes = scores.values.shape[1]
    means, counts = np.zeros((classes, features.values.shape[1])), np.zeros(classes, int)
    if earlier:
        means[: earlier.class_count], counts[: earlier.class_count] = earlier.means, earlier.counts
    is_first = groups_of(features, earlier) == np.arange(len(features.labels))
    features = features.where(is_first)
    means, counts = pooled(means, counts, features.values, features.labels)
    if counts.max() < 2:
        return None
    held_out = left_out_likeness(means, counts, features.values, features.labels)
    losses = temperature_losses(scores.values, scores.labels, doubt=0 if earlier else 1)
    if earlier:
        held_out, losses = np.concatenate([earlier.held_out, held_out]), losses + earlier.losses
    return Calibration(
        means=means.round(DIGITS).tolist(),
        counts=counts.tolist(),
        held_out=np.sort(held_out).round(DIGITS).tolist(),
        losses=losses.round(DIGITS).tolist(),
        trained_on=earlier.trained_on if earlier else 0,
        near_copies=int((~is_first).sum()) + (earlier.near_copies if earlier else 0),
        evaluation=earlier.evaluation if earlier else None,
        is_extended=earlier is not None,
    )
