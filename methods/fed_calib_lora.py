"""Fed-Calib in a feature space that the base task adapts: one LoRA by FedAvg, frozen from then on."""

from torch import Tensor

from ffscil.method import TRAIN, LocalData, Phase, Task, Tensors, Update, Upload

from .fed_calib import CalibSettings, FedCalib
from .shared.adaptation import ADAPTATION_UPLOAD, Adaptation, AdaptationSettings, RoundSettings, lora_of
from .shared.growth import without
from .shared.reporters import OFFER


class CalibLoraSettings(AdaptationSettings, RoundSettings, CalibSettings):
    pass


class FedCalibLora(FedCalib):
    Settings = CalibLoraSettings
    settings: CalibLoraSettings

    @property
    def adaptation(self) -> Adaptation:
        return Adaptation(self.settings, self.shape, self.backbone)

    def initial_state(self) -> Tensors:
        return super().initial_state() | self.adaptation.initial_state()

    def embed(self, known: Tensors, images: Tensor) -> Tensor:
        return self.adaptation.embed(known, lambda slots: self.features(images, slots))

    def phases(self, task: Task) -> list[Phase]:
        return self.adaptation.phases(task) + super().phases(task)

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return self.adaptation.broadcast(state)
        if phase.name == OFFER:
            return {}
        return lora_of(state) | super().broadcast(state, phase)

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == TRAIN:
            return self.adaptation.client_update(message, private, data, phase.task, phase.round)
        return super().client_update(message, private, data, phase)

    def describe_upload(self, phase: Phase) -> Upload:
        return ADAPTATION_UPLOAD if phase.name == TRAIN else super().describe_upload(phase)

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return self.adaptation.aggregate(state, messages, phase.task)
        return super().aggregate(state, messages, phase)

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the anchors, which only the base task's rounds use."""
        return without(state, "anchors")
