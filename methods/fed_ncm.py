"""Nearest class mean on frozen features (FedNCM: Legate et al., 2023; SimpleCIL: Zhou et al.)."""

import torch
from torch import Tensor

from ffscil.backbones.vit import PromptedViT
from ffscil.method import LocalData, Phase, Task, Tensors, Update, Upload

from .shared.growth import ClassStatistics
from .shared.prototypes import LOGIT_SCALE, cosines, means_message, pooled_means, unreported


class FedNCM(ClassStatistics):
    backbone: PromptedViT

    def initial_state(self) -> Tensors:
        classes = self.shape.class_count
        return {"means": torch.zeros(classes, self.backbone.width), "counts": torch.zeros(classes, dtype=torch.int32)}

    def frozen_features(self, images: Tensor) -> Tensor:
        return self.backbone.features(images)

    def phases(self, task: Task) -> list[Phase]:
        return [Phase(task, index, "statistics") for index in range(task.rounds)]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        return {"counts": state["counts"][: phase.task.stop]}

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        fresh, private = unreported(data, private, message["counts"], phase.task)
        if not len(fresh):
            return Update({})
        return Update(means_message(fresh.map(self.frozen_features), fresh.labels), private)

    def describe_upload(self, phase: Phase) -> Upload:
        return Upload(features=lambda message, images: self.frozen_features(images))

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        means, counts = pooled_means(state["means"], state["counts"], messages, phase.task)
        return {"means": means, "counts": counts}

    def class_vectors(self, state: Tensors) -> Tensor:
        return state["means"]

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        return LOGIT_SCALE * cosines(self.frozen_features(images), self.class_vectors(state)[: latest.stop])
