"""A LoRA that goes on learning in later tasks, and statistics that follow it (Eqs. 11 and 12 of docs/fed-calib.md)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import Slots
from ffscil.method import Phase, Task, Tensors
from ffscil.settings import Positive, Rounds
from ffscil.tensors import grouped

from .adaptation import Adaptation, AdaptationSettings
from .reporters import mirrored, upper


class DriftSettings(AdaptationSettings):
    """The settings that say what a method learns from the tasks after the first."""

    later_tasks: Literal["means", "refit", "adapt"] = "means"
    """What a later task gives: only its class means, also a new whitening and prior, or also further training."""
    few_shot_rate: Positive = 0.001
    """The LoRA's learning rate in each later task."""
    few_shot_epochs: Rounds = 1
    """A client's passes over its images in each round of a later task."""
    drift_ridge: Positive = 0.3
    """How firmly the map from old features to new ones is held to the identity. It counts about as many images."""


@dataclass(frozen=True)
class LaterAdaptation(Adaptation):
    """The rounds of a later task (Eq. 11). Their anchors lie where the classes are, so that old ones move little."""

    settings: DriftSettings

    def phases(self, task: Task) -> list[Phase]:
        return [Phase(task, index) for index in range(task.rounds)]

    def first_rate(self) -> float:
        return self.settings.few_shot_rate

    def epochs(self) -> int:
        return self.settings.few_shot_epochs

    def anchor_features(self, message: Tensors, images: Tensor) -> Tensor:
        return self.embed(message, lambda slots: functional.normalize(self.backbone.features(images, slots)))

    def trained_features(self, learned: Tensors, view: Tensor) -> Tensor:
        def unit_features(slots: Slots) -> Tensor:
            return functional.normalize(self.backbone(view, slots))

        return self.embed(grouped("lora", learned), unit_features)


def drift_map(old: Tensor, cross: Tensor, ridge: float) -> Tensor:
    """Find the W that minimises |X W - Y|^2 + ridge |W - I|^2, from X^T X and X^T Y (Eq. 12)."""
    prior = ridge * torch.eye(len(old), dtype=old.dtype, device=old.device)
    return torch.linalg.solve(old + prior, cross + prior)


def carried(state: Tensors, messages: list[Tensors], ridge: float) -> tuple[Tensors, list[Tensors]]:
    """Move the state's statistics into the new feature space, and cut the reports down to that space.

    The reports are on each image's old and new feature, side by side.
    """
    width = state["means"].shape[1]
    total = torch.zeros(2 * width, 2 * width, dtype=torch.float64, device="cpu")
    reports = [message for message in messages if message]
    total[upper(2 * width)] += sum(report["gram"].cpu().double() for report in reports)
    old, cross, new = mirrored(total[:width, :width]), total[:width, width:], total[width:, width:]
    drift = drift_map(old, cross, ridge)
    moved = {
        "means": (state["means"].cpu().double() @ drift).float().to(state["means"].device),
        "moments/gram": (drift.T @ mirrored(state["moments/gram"]) @ drift).triu() + new,
    }
    cut = [{"classes": one["classes"], "means": one["means"][:, width:], "counts": one["counts"]} for one in reports]
    return state | moved, cut
