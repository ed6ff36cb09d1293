"""Fed-Calib in a feature space that one LoRA adapts by FedAvg: in the base task, and in later ones that are large."""

import torch
from torch import Tensor

from ffscil.method import TRAIN, LocalData, Phase, Task, Tensors, Update, Upload
from ffscil.tensors import group_of, grouped

from .fed_calib import CalibSettings, FedCalib
from .shared.adaptation import ADAPTATION_UPLOAD, Adaptation, RoundSettings, lora_of
from .shared.drift import DriftSettings, LaterAdaptation, carried
from .shared.growth import without
from .shared.reporters import OFFER, no_reporters

EARLIER = "earlier"  # the group that holds the LoRA as a task found it


class CalibLoraSettings(DriftSettings, RoundSettings, CalibSettings):
    pass


class FedCalibLora(FedCalib):
    Settings = CalibLoraSettings
    settings: CalibLoraSettings

    @property
    def adaptation(self) -> Adaptation:
        return Adaptation(self.settings, self.shape, self.backbone)

    def adaptation_in(self, task: Task) -> Adaptation:
        """Give the steps of the task's rounds. Those of the base task give a later task no round."""
        return LaterAdaptation(self.settings, self.shape, self.backbone) if self.drifts(task) else self.adaptation

    def fits_space(self, task: Task) -> bool:
        # A lesson leaves the features and the whitening alone, since a model's calibration rests on them.
        return task.is_base or (self.settings.later_tasks != "means" and not task.is_lesson)

    def drifts(self, task: Task) -> bool:
        """Tell whether the task changes the features that the state's statistics were made from."""
        return self.settings.later_tasks == "adapt" and self.fits_space(task) and not task.is_base

    def initial_state(self) -> Tensors:
        return super().initial_state() | self.adaptation.initial_state()

    def embed(self, known: Tensors, images: Tensor) -> Tensor:
        return self.adaptation.embed(known, lambda slots: self.features(images, slots))

    def reported_features(self, message: Tensors, images: Tensor) -> Tensor:
        """Put the feature from before the task's rounds in front, if the server needs it to measure the drift."""
        earlier = group_of(message, EARLIER)
        return torch.cat([self.embed(known, images) for known in (earlier, message) if known], 1)

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        if self.fits_space(task):
            state = state | {"reporter": no_reporters(task.stop)}
        if self.drifts(task):
            anchors = {name: state[name][: task.stop] for name in ("means", "counts")}
            state = state | grouped("anchors", anchors) | grouped(EARLIER, lora_of(state))
        return state

    def phases(self, task: Task) -> list[Phase]:
        return self.adaptation_in(task).phases(task) + super().phases(task)

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return self.adaptation.broadcast(state)
        if phase.name == OFFER:
            return {}
        return lora_of(state) | grouped(EARLIER, group_of(state, EARLIER)) | super().broadcast(state, phase)

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == TRAIN:
            return self.adaptation_in(phase.task).client_update(message, private, data, phase.task, phase.round)
        return super().client_update(message, private, data, phase)

    def describe_upload(self, phase: Phase) -> Upload:
        return ADAPTATION_UPLOAD if phase.name == TRAIN else super().describe_upload(phase)

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return self.adaptation.aggregate(state, messages, phase.task)
        if phase.name != OFFER and self.drifts(phase.task):
            state, messages = carried(state, messages, self.settings.drift_ridge)
        return super().aggregate(state, messages, phase)

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        return super().end_task(without(state, EARLIER), task)

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the anchors, which only the rounds use."""
        return without(state, "anchors")
