"""Fed3R (Fani et al., ICML 2024): ridge regression on frozen features, from sums that clients send once."""

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import PromptedViT
from ffscil.method import LocalData, Phase, Section, Task, Tensors, Update, Upload
from ffscil.settings import Positive

from .shared.growth import ClassStatistics, with_empty_rows, with_room
from .shared.prototypes import class_means, unreported
from .shared.reporters import (
    NOBODY,
    OFFER,
    assigned,
    gram_triangle,
    mirrored,
    no_reporters,
    offer,
    pick_reporters,
    upper,
)


class Fed3RSettings(Section):
    ridge: Positive
    """The ridge penalty, lambda. It acts on features that are not normalised, so it depends on the backbone."""


def with_constant(features: Tensor) -> Tensor:
    return functional.pad(features, (0, 1), value=1.0)


def ridge_head(gram: Tensor, sums: Tensor, ridge: float) -> Tensor:
    """Solve W = (G + lambda I)^-1 B, and divide each class's row by the norm of its weights without the bias."""
    head = torch.linalg.solve(gram + ridge * torch.eye(len(gram), device=gram.device), sums.T).T
    return (head / head[:, :-1].norm(dim=1, keepdim=True).clamp(min=1e-30)).float()


class Fed3R(ClassStatistics):
    Settings = Fed3RSettings
    settings: Fed3RSettings
    backbone: PromptedViT

    def initial_state(self) -> Tensors:
        classes, width = self.shape.class_count, self.backbone.width + 1
        return {
            "gram": torch.zeros(width, width, dtype=torch.float64, device="cpu"),  # upper triangle
            "sums": torch.zeros(classes, width, dtype=torch.float64, device="cpu"),
            "counts": torch.zeros(classes, dtype=torch.int32),
            "reporter": no_reporters(classes),
        }

    def grow(self, state: Tensors, task: Task) -> Tensors:
        reporter = with_empty_rows(state["reporter"], task.ways, NOBODY)
        return with_room(state, task, "sums", "counts") | {"reporter": reporter}

    def phases(self, task: Task) -> list[Phase]:
        names = (OFFER, "statistics") if task.shared_images else ("statistics",)
        return [Phase(task, index, name) for index in range(task.rounds) for name in names]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        return {name: state[name][: phase.task.stop] for name in ("counts", "reporter")}

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        fresh, private = unreported(data, private, message["counts"], phase.task)
        if phase.name == OFFER:
            return Update(offer(fresh))
        if phase.task.shared_images:
            fresh = assigned(fresh, message["reporter"])
        if not len(fresh):
            return Update({})
        features = with_constant(fresh.map(self.backbone.features))
        classes, means, counts = class_means(features, fresh.labels)
        triangle = gram_triangle(features)
        return Update(
            {"gram": triangle, "classes": classes.int(), "sums": means * counts[:, None], "counts": counts.int()},
            private,
        )

    def describe_upload(self, phase: Phase) -> Upload:
        if phase.name == OFFER:
            return Upload(offer=True)
        return Upload(features=lambda message, images: with_constant(self.backbone.features(images)), gram=True)

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == OFFER:
            return state | {"reporter": pick_reporters(state["reporter"], messages)}
        gram, sums, counts = (state[name].clone() for name in ("gram", "sums", "counts"))
        for message in filter(None, messages):
            gram[upper(len(gram))] += message["gram"].cpu()
            sums[message["classes"].long().cpu()] += message["sums"].cpu()
            counts[message["classes"].long()] += message["counts"]
        return state | {"gram": gram, "sums": sums, "counts": counts}

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        gram = mirrored(state["gram"])
        return state | {"head": ridge_head(gram, state["sums"][: task.stop], self.settings.ridge)}

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        return with_constant(self.backbone.features(images)) @ state["head"].T
