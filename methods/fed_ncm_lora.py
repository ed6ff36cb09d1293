"""Plain class means on the features that Fed-Calib+LoRA adapts: the control that parts adaptation from calibration."""

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import PromptedViT
from ffscil.method import TRAIN, LocalData, Phase, Task, Tensors, Update, Upload

from .shared.adaptation import ADAPTATION_UPLOAD, Adaptation, AdaptationSettings, RoundSettings, lora_of
from .shared.growth import ClassStatistics, without
from .shared.prototypes import LOGIT_SCALE, cosines, means_message, pooled_means


class NCMLoraSettings(AdaptationSettings, RoundSettings):
    pass


class FedNCMLora(ClassStatistics):
    Settings = NCMLoraSettings
    settings: NCMLoraSettings
    backbone: PromptedViT

    @property
    def adaptation(self) -> Adaptation:
        return Adaptation(self.settings, self.shape, self.backbone)

    def initial_state(self) -> Tensors:
        classes = self.shape.class_count
        means = {"means": torch.zeros(classes, self.backbone.width), "counts": torch.zeros(classes, dtype=torch.int32)}
        return means | self.adaptation.initial_state()

    def embed(self, known: Tensors, images: Tensor) -> Tensor:
        return self.adaptation.embed(known, lambda slots: functional.normalize(self.backbone.features(images, slots)))

    def phases(self, task: Task) -> list[Phase]:
        return [*self.adaptation.phases(task), Phase(task, task.rounds - 1, "statistics", "participants")]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        return self.adaptation.broadcast(state) if phase.name == TRAIN else lora_of(state)

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == TRAIN:
            return self.adaptation.client_update(message, private, data, phase.task, phase.round)
        data = data.distinct()
        if not len(data):
            return Update({})
        return Update(means_message(data.map(lambda images: self.embed(message, images)), data.labels))

    def describe_upload(self, phase: Phase) -> Upload:
        return ADAPTATION_UPLOAD if phase.name == TRAIN else Upload(features=self.embed)

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return self.adaptation.aggregate(state, messages, phase.task)
        means, counts = pooled_means(state["means"], state["counts"], messages, phase.task)
        return state | {"means": means, "counts": counts}

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        return LOGIT_SCALE * cosines(self.embed(state, images), state["means"][: latest.stop])

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the anchors, which only the base task's rounds use."""
        return without(state, "anchors")
