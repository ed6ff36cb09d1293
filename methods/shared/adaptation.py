"""One LoRA on every block, trained by FedAvg against fixed class means (Eq. 6 of docs/fed-calib.md)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import EMPTY, PromptedViT, Slots
from ffscil.method import LocalData, Phase, Section, Shape, Task, Tensors, Update, Upload
from ffscil.settings import Count, Natural, Parts, Positive, Rounds
from ffscil.tensors import group_of, grouped

from .augment import vit_view
from .averaging import fed_avg
from .prototypes import cosines, means_message, pooled_means, unreported
from .training import Losses, cosine, descend, optimised_values, trainable

FACTORS = ("down", "up")  # A and B
ADAPTATION_UPLOAD = Upload(
    trained=FACTORS, prefix="lora/", weight="samples", others=("anchors/classes", "anchors/means", "anchors/counts")
)


class AdaptationSettings(Section):
    """The settings of a LoRA that is trained against fixed class means."""

    base_rate: Positive
    """The LoRA's learning rate in the base task."""
    base_epochs: Rounds
    """A client's passes over its images in each round of the base task."""
    batch_size: Count
    """The number of images in a training batch."""
    rank: Parts
    """The rank of the LoRA on each block's query and value."""
    anchor_scale: Positive
    """The factor that turns the cosines to the anchors, which are fixed class means, into training logits."""
    join_frozen: bool
    """Whether the frozen backbone's feature is added to the adapted one, at twice the passes."""


class RoundSettings(Section):
    """Two further settings, for a long base task on many images. Both are off by default."""

    # Not named decay_over_rounds, which the demo profile switches on for every method that has it.
    anneal_rate: bool = False
    """Whether the learning rate falls along a cosine over the base task's rounds."""
    anchor_images: Natural = 0
    """The most images of a class that a client puts into its anchor. With 0 it uses all."""


def first_of_each_class(labels: Tensor, most: int) -> Tensor:
    """Return a mask that keeps the first `most` images of each class."""
    members = labels == labels.unique()[:, None]
    return (members & (members.cumsum(1) <= most)).any(0)


def anchor_loss(features: Tensor, labels: Tensor, anchors: Tensor, counts: Tensor, scale: float) -> Tensor:
    """Compute Eq. 6. The anchors never move, so clients with different classes all pull towards one layout."""
    return functional.cross_entropy((scale * cosines(features, anchors)).masked_fill(counts == 0, -math.inf), labels)


def lora_slots(factors: Tensors) -> Slots:
    return Slots(lora=dict(enumerate(zip(factors["down"], factors["up"], strict=True))))


def lora_of(state: Tensors) -> Tensors:
    return grouped("lora", group_of(state, "lora"))


@dataclass(frozen=True)
class Adaptation:
    """The steps of the base task's rounds, for a method to call from its own."""

    settings: AdaptationSettings
    shape: Shape
    backbone: PromptedViT

    @property
    def rounds(self) -> RoundSettings:
        """Return the round settings, or their defaults if the method does not offer them."""
        return self.settings if isinstance(self.settings, RoundSettings) else RoundSettings()

    def initial_state(self) -> Tensors:
        depth, rank, width = self.backbone.depth, self.settings.rank, self.backbone.width
        classes = self.shape.tasks[0].ways
        return {
            "lora/down": torch.empty(depth, 2, rank, width).uniform_(-(width**-0.5), width**-0.5),
            "lora/up": torch.zeros(depth, 2, width, rank),
            "anchors/means": torch.zeros(classes, width),
            "anchors/counts": torch.zeros(classes, dtype=torch.int32),
        }

    def embed(self, known: Tensors, unit_features: Callable[[Slots], Tensor]) -> Tensor:
        """Compute the adapted feature, alone or joined with the frozen one."""
        adapted = unit_features(lora_slots(group_of(known, "lora")))
        return functional.normalize(adapted + unit_features(EMPTY)) if self.settings.join_frozen else adapted

    def phases(self, task: Task) -> list[Phase]:
        return [Phase(task, index) for index in range(task.rounds)] if task.is_base else []

    def broadcast(self, state: Tensors) -> Tensors:
        return lora_of(state) | grouped("anchors", group_of(state, "anchors"))

    def rate(self, task: Task, round_index: int) -> float:
        return self.first_rate() * (cosine(round_index / task.rounds) if self.rounds.anneal_rate else 1)

    def first_rate(self) -> float:
        return self.settings.base_rate

    def epochs(self) -> int:
        return self.settings.base_epochs

    def anchor_features(self, message: Tensors, images: Tensor) -> Tensor:
        """Compute the features whose class means are the anchors."""
        return functional.normalize(self.backbone.features(images))

    def trained_features(self, learned: Tensors, view: Tensor) -> Tensor:
        """Compute the features that the loss holds against the anchors."""
        return self.backbone(view, lora_slots(learned))

    def client_update(
        self, message: Tensors, private: Tensors, data: LocalData, task: Task, round_index: int = 0
    ) -> Update:
        settings, sample = self.settings, data.sample()
        fresh, private = unreported(data, private, message["anchors/counts"], task)
        report = self._anchor_report(message, fresh)
        anchors, counts = pooled_means(message["anchors/means"], message["anchors/counts"], [report], task)

        learned = trainable(group_of(message, "lora"))
        optimiser = torch.optim.Adam(learned.values(), self.rate(task, round_index))

        def losses(batch: tuple[Tensor, Tensor]) -> Losses:
            images, labels = batch
            features = self.trained_features(learned, vit_view(images, self.shape, self.backbone.size))
            return {"cross_entropy": anchor_loss(features, labels, anchors, counts, settings.anchor_scale)}

        batches = (batch for _ in range(self.epochs()) for batch in sample.batches(settings.batch_size))
        logged = descend(optimiser, batches, losses)
        upload = learned | grouped("anchors", report) | {"samples": torch.tensor(float(len(sample)))}
        return Update(upload, private, logged, optimised_values(optimiser))

    def _anchor_report(self, message: Tensors, data: LocalData) -> Tensors:
        if not len(data):
            return {}
        if self.rounds.anchor_images:
            data = data.subset(first_of_each_class(data.labels, self.rounds.anchor_images))
        return means_message(data.map(lambda images: self.anchor_features(message, images)), data.labels)

    def aggregate(self, state: Tensors, messages: list[Tensors], task: Task) -> Tensors:
        reports = [group_of(message, "anchors") for message in messages]
        means, counts = pooled_means(state["anchors/means"], state["anchors/counts"], reports, task)
        anchors = grouped("anchors", {"means": means, "counts": counts})
        return state | anchors | grouped("lora", fed_avg(messages, FACTORS, "samples"))
