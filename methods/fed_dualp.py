"""DualPrompt (Wang et al., ECCV 2022) under FedAvg: a general prefix for all tasks, and an expert prefix for each."""

import torch
from torch import Tensor

from ffscil.backbones.vit import Slots
from ffscil.method import Phase, Task, Tensors
from ffscil.settings import Parts

from .shared.prompt_tuning import PoolSettings, PromptPool
from .shared.prompts import by_block, choose, linear_head, rows_of, uniform
from .shared.prototypes import cosines, with_rows


class DualPSettings(PoolSettings):
    general_blocks: Parts
    """The number of the ViT's first blocks that get the general prefix."""
    expert_blocks: Parts
    """The number of blocks after those that get a task's expert prefix."""
    least_slots: Parts
    """The least number of expert prefixes in the pool. There is always one for each task."""
    copy_every_round: bool
    """Whether every round overwrites a task's expert with the last task's, as in UOPP's release."""
    untrained_slots_compete: bool
    """Whether the experts of tasks that have not begun can be chosen in testing, as in UOPP's release."""
    mix_prefixes: bool
    """Whether key and value prefixes are mixed across a batch, as a missing transpose mixes them in UOPP's release."""


def mixed_across_batch(prefixes: Tensor) -> Tensor:
    """Repeat the release's missing transpose, by which (key/value, image) is read as (image, key/value)."""
    images, blocks = prefixes.shape[:2]
    return prefixes.permute(1, 2, 0, 3, 4).reshape(blocks, images, 2, *prefixes.shape[3:]).transpose(0, 1)


class FedDualP(PromptPool):
    Settings = DualPSettings
    settings: DualPSettings

    def check(self) -> None:
        self.backbone.require_blocks(self.settings.general_blocks + self.settings.expert_blocks)

    def initial_state(self) -> Tensors:
        settings, width = self.settings, self.backbone.width
        slots = max(settings.least_slots, len(self.shape.tasks))
        return linear_head(self.shape.class_count, width) | {
            "general": uniform(settings.general_blocks, 2, settings.prompt_length, width),
            "experts": uniform(slots, settings.expert_blocks, 2, settings.prompt_length, width),
            "keys": uniform(slots, width),
        }

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        if task.is_base:
            return state
        return state | {"experts": with_rows(state["experts"], task.index, state["experts"][task.index - 1])}

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        return self.start_task(state, phase.task) if self.settings.copy_every_round else state

    def training_choice(self, keys: Tensor, query: Tensor, task: Task) -> Tensor:
        return torch.full((len(query), 1), task.index)

    def test_choice(self, keys: Tensor, query: Tensor, latest: Task, batch_size: int) -> Tensor:
        competing = keys if self.settings.untrained_slots_compete else keys[: latest.index + 1]
        return choose(cosines(query, competing), 1, batch_size)

    def route(self, state: Tensors, images: Tensor, latest: Task, batch_size: int = 1) -> Tensor:
        return self.test_choice(state["keys"], self.backbone.features(images), latest, batch_size)[:, 0]

    def features(self, weights: Tensors, images: Tensor, chosen: Tensor, batch_size: int, train: bool) -> Tensor:
        first_expert = self.settings.general_blocks
        experts = rows_of(weights["experts"], chosen[:, 0])
        if self.settings.mix_prefixes:
            experts = torch.cat([mixed_across_batch(batch) for batch in experts.split(batch_size)])
        prefixes = by_block(weights["general"][None], range(first_expert))
        prefixes |= by_block(experts, range(first_expert, first_expert + self.settings.expert_blocks))
        slots = Slots(prefixes=prefixes)
        return self.backbone(images, slots) if train else self.backbone.features(images, slots)
