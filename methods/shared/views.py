"""A prompt method's training batches: views of the images, each with its query q(x)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ffscil.backbones.flops import is_counting
from ffscil.backbones.vit import PromptedViT
from ffscil.devices import to_device
from ffscil.method import LocalData, Shape, Task

from .augment import draw_flips, vit_view, with_flips
from .training import TrainingSettings


@dataclass(frozen=True)
class PromptBatch:
    """One training batch: the images' views, their features with no prompt, and their labels."""

    view: Tensor
    query: Tensor
    labels: Tensor


class Views:
    """A round's views and queries. Queries that can recur are looked up once, so no step waits for the cache."""

    def __init__(self, vit: PromptedViT, shape: Shape, sample: LocalData) -> None:
        self._vit, self._shape = vit, shape
        self._upright: Tensor | None = None
        self._mirrored: Tensor | None = None
        never_recurs = shape.augment == "crop" and shape.query == "view"
        if vit.remembers and not never_recurs and not is_counting():
            self._upright = sample.map(vit.features)
            if shape.augment == "flip" and shape.mirror and shape.query == "view":
                self._mirrored = sample.map(lambda images: vit.features(images.flip(-1)))

    def view_and_query(self, images: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self._upright is None:
            view = vit_view(images, self._shape, self._vit.size)
            return view, self._vit(view if self._shape.query == "view" else images)
        positions = to_device(positions, images.device)
        if self._mirrored is None:
            return vit_view(images, self._shape, self._vit.size), self._upright[positions]
        flips = draw_flips(len(images))
        query = torch.where(flips[:, None], self._mirrored[positions], self._upright[positions])
        return with_flips(images, flips), query


def prompt_batches(
    vit: PromptedViT,
    shape: Shape,
    settings: TrainingSettings,
    data: LocalData,
    task: Task,
    before_epoch: Callable[[int], None] = lambda epoch: None,
) -> Iterator[PromptBatch]:
    """Yield all batches of a client's round. `before_epoch` is called with each epoch's number."""
    sample = data.sample()
    views = Views(vit, shape, sample)
    for epoch in range(settings.epochs(task)):
        before_epoch(epoch)
        order = settings.batch_positions(sample, task)
        for positions, (images, labels) in zip(order, sample.read(order), strict=True):
            yield PromptBatch(*views.view_and_query(images, positions), labels)
