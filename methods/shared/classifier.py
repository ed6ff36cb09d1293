"""A CNN with a linear head that grows with each task, trained whole and merged by FedAvg."""

import torch
from torch import Tensor

from ffscil.backbones.cnn import FunctionalCNN
from ffscil.method import LocalData, Method, Phase, Task, Tensors, Update, Upload
from ffscil.tensors import group_of, grouped

from .growth import without
from .head_start import (
    MEANS_NOTE,
    START_COUNTS,
    START_MEANS,
    START_TABLES,
    HeadStartSettings,
    linear_rows,
    no_means,
    report_means,
    with_means_phases,
    with_reported_means,
)
from .prompts import head_logits

MODEL = "model"
BRIGHTNESS = 63 / 255


def working_copy(weights: Tensors) -> Tensors:
    """Make a copy to train. BatchNorm's statistics are copied too, since training changes them."""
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
    """Make an SGD optimiser. With `cnn`, that network's own weights learn at its ratio of the learning rate."""
    by_ratio: dict[float, list[Tensor]] = {}
    for name, tensor in weights.items():
        if tensor.requires_grad:
            by_ratio.setdefault(cnn.rate_ratio if cnn and cnn.owns(name) else 1.0, []).append(tensor)
    groups = [{"params": parameters, "ratio": ratio, "lr": rate * ratio} for ratio, parameters in by_ratio.items()]
    # Fused, since with small batches the step is a good part of the cost.
    return torch.optim.SGD(groups, rate, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True)


class GrowingClassifier(Method):
    """A base class for a CNN whose linear head gains rows with each task. The state's group MODEL holds both."""

    backbone: FunctionalCNN
    settings: HeadStartSettings
    start_bias = 0.0  # of rows that start from class means

    def initial_state(self) -> Tensors:
        head = {"head.weight": torch.zeros(0, self.backbone.width), "head.bias": torch.zeros(0)}
        state = grouped(MODEL, self.backbone.initial_weights() | head)
        if self.settings.start_from_means:
            state |= no_means(self.shape.tasks[0].ways, self.backbone.width)
        return state

    def notes(self, state: Tensors) -> list[str]:
        return [MEANS_NOTE] if self.settings.start_from_means else []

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

    def phases(self, task: Task) -> list[Phase]:
        return with_means_phases(super().phases(task), self.settings)

    def ask_for_means(self, state: Tensors) -> Tensors:
        return grouped(MODEL, group_of(state, MODEL)) | {START_COUNTS: state[START_COUNTS]}

    def send_means(self, message: Tensors, data: LocalData) -> Update:
        model = group_of(message, MODEL)
        return report_means(message, data, lambda images: self.backbone.features(model, images))

    def describe_means(self) -> Upload:
        return Upload(features=lambda message, images: self.backbone.features(group_of(message, MODEL), images))

    def describe_model(self, *others: str) -> Upload:
        """Describe an upload of the whole model, with these other tensors."""
        return Upload(trained=["*"], prefix=f"{MODEL}/", others=others)

    def start_rows(self, state: Tensors, messages: list[Tensors], task: Task) -> Tensors:
        """Start each row from its class's first reported mean. A later start would erase the row's training."""
        if not any(messages):
            return state
        unstarted = state[START_COUNTS] == 0
        state = with_reported_means(state, messages, task)
        model, rows = group_of(state, MODEL), linear_rows(state[START_MEANS], state[START_COUNTS] > 0)
        head = {
            "head.weight": torch.where(unstarted[:, None], rows, model["head.weight"]),
            "head.bias": torch.where(unstarted, self.start_bias, model["head.bias"]),
        }
        return state | grouped(MODEL, head)

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        model = group_of(state, MODEL)
        return head_logits(model, self.backbone.features(model, images))

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the class means from which the head started."""
        return without(state, *START_TABLES)
