"""Starting the base task's head from federated class means.

A few dozen steps do not take a random head as far as plain class means go. So before each base round, the drawn clients
report the mean feature of every class that the server has no mean of yet.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.method import TRAIN, LocalData, Phase, Task, Tensors, Update

from .prototypes import means_message, pooled_means
from .training import TrainingSettings

MEANS = "class means"  # the name of the phase
START_COUNTS, START_MEANS = "start_counts", "start/means"
START_TABLES = (START_COUNTS, "start")  # the parts of the state that hold those two
MEANS_NOTE = "its head starts the base task from federated class means (method.start_from_means)"
MARGIN = 8.0
LARGEST_COSINE_SCALE = 50  # longer rows, for classes that are nearly alike, would make the CNN's gradients explode


class HeadStartSettings(TrainingSettings):
    """The training settings of a method whose head can start from class means."""

    start_from_means: bool = False
    """Whether the head starts the base task from federated class means, and not from random rows."""


def with_means_phases(phases: list[Phase], settings: HeadStartSettings) -> list[Phase]:
    extended = []
    for phase in phases:
        if settings.start_from_means and phase.task.is_base and phase.name == TRAIN:
            extended.append(Phase(phase.task, phase.round, MEANS))
        extended.append(phase)
    return extended


def no_means(*size: int) -> Tensors:
    """Make the server's empty tables, for means of this size. The first axis is the class."""
    return {START_MEANS: torch.zeros(size), START_COUNTS: torch.zeros(size[0], dtype=torch.int32)}


def report_means(message: Tensors, data: LocalData, features: Callable[[Tensor], Tensor]) -> Update:
    lacking = data.subset(message[START_COUNTS][data.labels] == 0).distinct()
    if not len(lacking):
        return Update({})
    return Update(means_message(lacking.map(features), lacking.labels))


def with_reported_means(state: Tensors, messages: list[Tensors], task: Task) -> Tensors:
    means, counts = pooled_means(state[START_MEANS], state[START_COUNTS], messages, task)
    return state | {START_MEANS: means, START_COUNTS: counts}


def linear_rows(means: Tensor, known: Tensor) -> Tensor:
    """Make rows whose logits rank the known classes as the cosines to their means do. Other classes get zeros.

    The rows sum to zero, and their length gives a class's mean a logit of MARGIN for that class, on average. So the
    head is about as sure of itself whatever the length of the features.
    """
    directions = functional.normalize(means)
    rows = torch.where(known[:, None], directions - directions[known].mean(0), 0)
    margin = (rows * means).sum(1)[known].mean()
    least_margin = MARGIN / LARGEST_COSINE_SCALE * means[known].norm(dim=1).mean()
    return rows * MARGIN / torch.maximum(margin, least_margin).clamp(min=1e-12)
