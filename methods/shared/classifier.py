"""A CNN with a linear head that grows with each task, trained whole and merged by FedAvg."""

import torch
from torch import Tensor

from ffscil.backbones.cnn import FunctionalCNN
from ffscil.method import Method, Task, Tensors
from ffscil.tensors import group_of, grouped

from .prompts import head_logits

MODEL = "model"
BRIGHTNESS = 63 / 255


def working_copy(weights: Tensors) -> Tensors:
    """A copy to train. BatchNorm's statistics are copied too, since training changes them."""
    return {
        name: tensor.detach().clone().requires_grad_(not FunctionalCNN.is_statistic(name))
        for name, tensor in weights.items()
    }


def sgd(
    weights: Tensors,
    rate: float,
    momentum: float,
    weight_decay: float,
    cnn: FunctionalCNN | None = None,
    nesterov: bool = False,
) -> torch.optim.SGD:
    """With `cnn`, its own weights learn at its ratio of the rate."""
    by_ratio: dict[float, list[Tensor]] = {}
    for name, tensor in weights.items():
        if tensor.requires_grad:
            by_ratio.setdefault(cnn.rate_ratio if cnn and cnn.owns(name) else 1.0, []).append(tensor)
    groups = [{"params": parameters, "ratio": ratio, "lr": rate * ratio} for ratio, parameters in by_ratio.items()]
    # Fused, since with small batches the step is a good part of the cost.
    return torch.optim.SGD(groups, rate, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True)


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
