"""A CNN with a linear head that grows with each task, trained whole and merged by FedAvg."""

import torch
from torch import Tensor

from ffscil.backbones.cnn import FunctionalCNN
from ffscil.method import Method, Task, Tensors
from ffscil.tensors import group_of, grouped

from .prompts import head_logits

MODEL = "model"
BRIGHTNESS = 63 / 255


def working_copy(weights: Tensors) -> tuple[Tensors, list[Tensor]]:
    """A copy to train, and its parameters. BatchNorm's statistics are copied too, since training changes them."""
    copy = {
        name: tensor.detach().clone().requires_grad_(not FunctionalCNN.is_statistic(name))
        for name, tensor in weights.items()
    }
    return copy, [tensor for tensor in copy.values() if tensor.requires_grad]


def sgd(
    parameters: list[Tensor], rate: float, momentum: float, weight_decay: float, nesterov: bool = False
) -> torch.optim.SGD:
    # Fused: with small batches, an unfused step costs a third as much as the backward pass.
    return torch.optim.SGD(parameters, rate, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True)


class GrowingClassifier(Method):
    backbone: FunctionalCNN

    def initial_state(self) -> Tensors:
        head = {"head.weight": torch.zeros(0, self.backbone.width), "head.bias": torch.zeros(0)}
        return grouped(MODEL, self.backbone.initial_weights() | head)

    def new_rows(self, count: int) -> Tensors:
        bound = (3 / self.backbone.width) ** 0.5
        return {
            "head.weight": torch.empty(count, self.backbone.width).uniform_(-bound, bound),
            "head.bias": torch.zeros(count),
        }

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        model = group_of(state, MODEL)
        return state | grouped(
            MODEL, {name: torch.cat([model[name], rows]) for name, rows in self.new_rows(task.ways).items()}
        )

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        model = group_of(state, MODEL)
        return head_logits(model, self.backbone.features(model, images))
