"""The local training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from ffscil.maths import cosine
from ffscil.method import LocalData, Phase, Section, Task, Tensors
from ffscil.settings import Count, Positive, Rounds
from ffscil.tensors import group_of, grouped

Batch = TypeVar("Batch")
Losses = dict[str, Tensor]


class TrainingSettings(Section):
    """The learning rates, epochs and batch size of the clients' training. Profiles may set the last two."""

    base_rate: Positive
    """The learning rate in the base task."""
    few_shot_rate: Positive
    """The learning rate in each later task."""
    base_epochs: Rounds
    """A client's passes over its images in each round of the base task."""
    few_shot_epochs: Rounds
    """A client's passes over its images in each round of a later task."""
    batch_size: Count
    """The number of images in a training batch."""
    decay_over_rounds: bool = False
    """Whether the learning rate falls along a cosine over a task's rounds."""
    filtered_batches: bool = False
    """Whether a batch is drawn from the whole task and loses the classes that a client lacks, as in UOPP's release."""

    def rate(self, phase: Phase) -> float:
        """Return the learning rate of the phase's round."""
        rate = self.base_rate if phase.task.is_base else self.few_shot_rate
        return rate * cosine(phase.round / phase.task.rounds) if self.decay_over_rounds else rate

    def epochs(self, task: Task) -> int:
        return self.base_epochs if task.is_base else self.few_shot_epochs

    def batches(
        self, data: LocalData, task: Task, before_epoch: Callable[[int], None] = lambda epoch: None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield all batches of a client's round."""
        sample = data.sample()
        for epoch in range(self.epochs(task)):
            before_epoch(epoch)
            yield from sample.read(self.batch_positions(sample, task))

    def batch_positions(self, sample: LocalData, task: Task) -> list[Tensor]:
        """List the batches of one shuffled pass, as positions in the sample."""
        if not self.filtered_batches:
            return list(torch.randperm(len(sample), device="cpu").split(self.batch_size))
        # UOPP's release fills a batch from all of the task's classes, and then drops those that the client lacks.
        whole_task = round(len(sample) * task.ways / len(sample.labels.unique()))
        drawn = torch.randperm(whole_task, device="cpu").split(self.batch_size)
        kept = [batch[batch < len(sample)] for batch in drawn]
        return [batch for batch in kept if len(batch)]


def trainable(tensors: Mapping[str, Tensor]) -> Tensors:
    """Return copies that take gradients, so that the download itself stays as it is."""
    return {name: tensor.detach().clone().requires_grad_() for name, tensor in tensors.items()}


def set_rate(optimiser: torch.optim.Optimizer, rate: float) -> None:
    """Set each group's learning rate, times the group's "ratio" if it has one."""
    for group in optimiser.param_groups:
        group["lr"] = rate * group.get("ratio", 1)


def moments_of(optimiser: torch.optim.Optimizer, learned: Tensors) -> Tensors:
    """Return Adam's state for each named tensor, for a client to keep until its next round."""
    moments: Tensors = {}
    for name, tensor in learned.items():
        moments |= grouped(name, optimiser.state[tensor])
    return moments


def restore_moments(optimiser: torch.optim.Optimizer, learned: Tensors, kept: Tensors) -> None:
    """Give Adam the state that `moments_of` returned in an earlier round."""
    for name, tensor in learned.items():
        if moments := group_of(kept, name):
            optimiser.state[tensor] = moments | {"step": moments["step"].cpu()}


def optimised_values(optimiser: torch.optim.Optimizer) -> int:
    """Count the values that the optimiser trains."""
    return sum(parameter.numel() for group in optimiser.param_groups for parameter in group["params"])


def descend(
    optimiser: torch.optim.Optimizer, batches: Iterable[Batch], losses: Callable[[Batch], Losses], clip: float = 0.0
) -> dict[str, float]:
    """Take one step for each batch, on the sum of the named losses, and return each loss's mean over the steps."""
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    logged: dict[str, list[Tensor]] = {}
    for batch in batches:
        terms = losses(batch)
        total = torch.stack(list(terms.values())).sum()
        optimiser.zero_grad()
        total.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, clip)
        optimiser.step()
        for name, term in (terms | {"total": total}).items():
            logged.setdefault(name, []).append(term.detach())
    return {name: float(torch.stack(values).mean()) for name, values in logged.items()}
