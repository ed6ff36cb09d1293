"""Fed-LwF: Fed-Avg with Learning without Forgetting (Li and Hoiem, ECCV 2016), as TARGET's code federates it.

On the new task's images, a client keeps the old classes' answers near those of the model that ended the last task.
With t as that teacher's logits, it adds this to Fed-Avg's loss:

    (3)  lambda KL(softmax(t / T) || softmax(z[old classes] / T))
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.method import Task, Tensors
from ffscil.settings import Positive, Weight
from ffscil.tensors import group_of, grouped

from .fed_avg import MODEL, FedAvg, FedAvgSettings
from .shared.growth import without
from .shared.rows import with_centred_rows
from .shared.training import Losses

TEACHER = "teacher"


class FedLwFSettings(FedAvgSettings):
    distillation_weight: Weight
    """The weight of the loss that keeps the old classes' answers near the last task's, which is lambda."""
    temperature: Positive
    """The temperature that softens both models' answers in that loss."""


def lwf_penalty(logits: Tensor, taught: Tensor, temperature: float) -> Tensor:
    """Compute the divergence of Eq. 3, over the teacher's classes alone."""
    own = (logits[:, : taught.shape[1]] / temperature).log_softmax(1)
    return functional.kl_div(own, (taught / temperature).softmax(1), reduction="batchmean")


class FedLwF(FedAvg):
    Settings = FedLwFSettings
    settings: FedLwFSettings

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        if not task.is_base:
            state = state | grouped(TEACHER, group_of(state, MODEL))
        return super().start_task(state, task)

    def penalties(self, model: Tensors, view: Tensor, logits: Tensor, message: Tensors) -> Losses:
        with torch.no_grad():
            taught = self.logits(group_of(message, TEACHER), view)
        penalty = lwf_penalty(logits, taught, self.settings.temperature)
        return {"distillation": self.settings.distillation_weight * penalty}

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        if self.settings.centre_rows and not task.is_base:
            # Eq. 3 is one softmax over all old classes, so it leaves free a shift that their rows share.
            old_classes = replace(task, start=0, stop=task.start)
            state = state | grouped(MODEL, with_centred_rows(group_of(state, MODEL), old_classes))
        return super().end_task(state, task)

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the teacher."""
        return without(state, TEACHER)
