"""Fed-EWC: Fed-Avg with online Elastic Weight Consolidation, as Fed-Mammoth federates it.

Each weight is pulled towards its value after the last task, by as much as the earlier tasks needed it (Kirkpatrick et
al., PNAS 2017; Schwarz et al., ICML 2018). After a task, each client k sends its Fisher information for the LoRA's
factors theta, and later tasks add Eq. 6 to Fed-Avg's loss L:

    (4)  F_k = mean over images of (dL / dtheta)^2
    (5)  F <- gamma F + sum_k n_k F_k / sum_k n_k
    (6)  lambda sum_i F_i (theta_i - theta*_i)^2,  where theta* ended the last task
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ffscil.method import LocalData, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Natural, Share, Weight
from ffscil.tensors import group_of, grouped

from .fed_avg import MODEL, FedAvg, FedAvgSettings
from .shared.adaptation import FACTORS
from .shared.averaging import fed_avg
from .shared.growth import without
from .shared.prompts import task_cross_entropy
from .shared.training import Losses, trainable

FISHER = "fisher"  # the phase, and the group of the state that holds its result
ANCHOR = "anchor"


class FedEWCSettings(FedAvgSettings):
    penalty_weight: Weight
    """The weight of the penalty for moving the LoRA from its value after the last task, which is lambda."""
    fisher_decay: Share
    """The share of the earlier tasks' Fisher information that is kept after each task, which is gamma."""
    fisher_images: Natural
    """The most images that a client uses for the Fisher information. With 0 it uses all that it trains on."""


def fisher_diagonal(
    weights: Tensors, examples: Iterable[tuple[Tensor, Tensor]], loss: Callable[[Tensor, Tensor], Tensor]
) -> Tensors:
    """Average each weight's squared gradient over examples of one image and its label (Eq. 4)."""
    totals, count = {name: torch.zeros_like(weight) for name, weight in weights.items()}, 0
    for image, label in examples:
        gradients = torch.autograd.grad(loss(image, label), list(weights.values()))
        for total, gradient in zip(totals.values(), gradients, strict=True):
            total += gradient.square()
        count += 1
    return {name: total / count for name, total in totals.items()}


def ewc_penalty(weights: Tensors, anchor: Tensors, fisher: Tensors) -> Tensor:
    """Compute the sum of Eq. 6, over the weights that `fisher` names."""
    return torch.stack([(fisher[name] * (weights[name] - anchor[name]).square()).sum() for name in fisher]).sum()


class FedEWC(FedAvg):
    """The penalty covers only the LoRA: Eq. 1 gives the head's old rows no gradient, so they never move."""

    Settings = FedEWCSettings
    settings: FedEWCSettings

    def initial_state(self) -> Tensors:
        state = super().initial_state()
        model = group_of(state, MODEL)
        return state | grouped(FISHER, {name: torch.zeros_like(model[name]) for name in FACTORS})

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        if not task.is_base:
            model = group_of(state, MODEL)
            state = state | grouped(ANCHOR, {name: model[name] for name in FACTORS})
        return super().start_task(state, task)

    def phases(self, task: Task) -> list[Phase]:
        if task == self.shape.tasks[-1]:  # no later task would use its Fisher information
            return super().phases(task)
        return [*super().phases(task), Phase(task, task.rounds - 1, FISHER, "participants")]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        if phase.name == FISHER or phase.task.is_base:
            return grouped(MODEL, group_of(state, MODEL))
        return state

    def penalties(self, model: Tensors, view: Tensor, logits: Tensor, message: Tensors) -> Losses:
        penalty = ewc_penalty(model, group_of(message, ANCHOR), group_of(message, FISHER))
        return {"consolidation": self.settings.penalty_weight * penalty}

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name != FISHER:
            return super().client_update(message, private, data, phase)
        model, sample = group_of(message, MODEL), data.sample()
        lora = trainable({name: model[name] for name in FACTORS})
        chosen = torch.randperm(len(sample), device="cpu")[: self.settings.fisher_images or None]

        def loss(image: Tensor, label: Tensor) -> Tensor:
            return task_cross_entropy(self.logits(model | lora, image), label, phase.task)

        fisher = fisher_diagonal(lora, sample.read(chosen.split(1)), loss)
        return Update(fisher | {"samples": torch.tensor(float(len(data)))})

    def describe_upload(self, phase: Phase) -> Upload:
        return Upload(others=(*FACTORS, "samples")) if phase.name == FISHER else super().describe_upload(phase)

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name != FISHER:
            return super().aggregate(state, messages, phase)
        earlier, latest = group_of(state, FISHER), fed_avg(messages, FACTORS, "samples")
        decay = self.settings.fisher_decay
        return state | grouped(FISHER, {name: decay * earlier[name] + latest[name] for name in FACTORS})  # Eq. 5

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the last task's LoRA and the Fisher information, which is made of the images' gradients."""
        return without(state, ANCHOR, FISHER)
