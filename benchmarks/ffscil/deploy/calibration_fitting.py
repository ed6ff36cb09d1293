"""Fitting a calibration to a model and labelled training images, for a run or for a lesson."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import PromptedViT
from ffscil.deploy.calibration import Calibration
from ffscil.deploy.confidence import left_out_likeness, pooled, temperature_losses
from ffscil.devices import Compute
from ffscil.method import LocalData, Method
from ffscil.protocol.evaluation import usable_scores
from ffscil.tensors import Tensors, detached_on_device

# The share of the side that each view loses at each edge, and whether it is mirrored. Closer views see less background.
VIEWS = ((0, False), (1 / 8, True), (7 / 32, False))


def plain_features(backbone: Any, images: Tensor, mirror: bool) -> Tensor:
    """Of length 1: the mean over three views, under the backbone's own weights. `mirror` is the shape's."""
    features_of = backbone.features if isinstance(backbone, PromptedViT) else backbone.untrained_features
    side, features = images.shape[-1], []
    for edge, is_mirrored in VIEWS:
        margin = int(side * edge)
        view = images[..., margin : side - margin, margin : side - margin]
        features.append(functional.normalize(features_of(view.flip(-1) if mirror and is_mirrored else view)))
    return functional.normalize(torch.stack(features).sum(0))


FOLDS = 5  # with 5 shots, each is left out alone
MOST_IMAGES = 40  # of a class, in one calibration or lesson
DIGITS = 6  # of stored numbers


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
    """For each image, how many of its class come before it."""
    places = np.zeros(len(labels), int)
    for label in np.unique(labels):
        places[labels == label] = np.arange((labels == label).sum())
    return places


def first_of_each_class(data: LocalData, most: int) -> LocalData:
    return data.subset(places_in_class(data.labels.cpu().numpy()) < most)


def folds(data: LocalData) -> Iterator[np.ndarray]:
    """Masks that part the images, each with an even share of every class."""
    fold_of = places_in_class(data.labels.cpu().numpy()) % FOLDS
    for fold in np.unique(fold_of):
        yield fold_of == fold


@dataclass(frozen=True)
class Scorer:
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

    def left_out_scores(self, state: Tensors, data: LocalData, counts: np.ndarray) -> Labelled:
        """Of images that the state was learned from, each under a state without it. `counts` are by class.

        A class's only image cannot be left out, and gets no scores.
        """
        sizes = torch.from_numpy(counts).to(self.compute.device)
        data = data.subset(sizes[data.labels] > 1)
        parts = [
            self.scores(self.state_from(self.method.without_images, state, part, sizes), part)
            for part in map(data.subset, folds(data))
        ]
        return joined(parts) if parts else self.scores(state, data)

    def features(self, data: LocalData) -> Labelled:
        backbone, mirror = self.method.backbone, self.method.shape.mirror
        return self._mapped(data, lambda images: plain_features(backbone, images, mirror), backbone.width)

    def _mapped(self, data: LocalData, function: Callable[[Tensor], Tensor], width: int) -> Labelled:
        with self.compute.step(0):
            values = data.map(function).cpu().double().numpy() if len(data) else np.empty((0, width))
        return Labelled(values, data.labels.cpu().numpy())


def calibrated(features: Labelled, scores: Labelled, earlier: Calibration | None = None) -> Calibration | None:
    """From training images' plain features and held-out scores, which are added to an `earlier` calibration.

    None where no class has two different images, since nothing then shows how much a class varies.
    """
    classes = scores.values.shape[1]
    means, counts = np.zeros((classes, features.values.shape[1])), np.zeros(classes, int)
    if earlier:
        means[: earlier.class_count], counts[: earlier.class_count] = earlier.means, earlier.counts
    features = _without_copies(features)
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
        evaluation=earlier.evaluation if earlier else None,
        is_extended=earlier is not None,
    )


def _without_copies(features: Labelled) -> Labelled:
    """An image that is left out would still find its copy in the mean."""
    _, first = np.unique(np.column_stack([features.labels, features.values]), axis=0, return_index=True)
    return features.where(np.sort(first))
