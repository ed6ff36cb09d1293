"""Learning to Prompt (Wang et al., CVPR 2022) under FedAvg: one pool of prompts that all tasks share."""

from typing import Self

from pydantic import model_validator
from torch import Tensor

from ffscil.backbones.vit import Slots
from ffscil.method import Task, Tensors
from ffscil.settings import Parts, Positive

from .shared.prompt_tuning import PoolSettings, PromptPool
from .shared.prompts import choose, linear_head, rows_of, uniform
from .shared.prototypes import cosines


class L2PSettings(PoolSettings):
    pool_size: Parts
    """The number of prompts in the pool."""
    top_k: Parts
    """The number of prompts that an image takes from the pool."""
    prompt_scale: Positive
    """The prompts start uniform between minus and plus this value."""
    vote_in_training: bool
    """Whether a training batch votes for one set of prompts. Otherwise each image picks its own."""
    few_shot_key_steps: bool = True
    """Whether later tasks take the further key_steps too, and not only the base task."""

    @model_validator(mode="after")
    def _pool_is_large_enough(self) -> Self:
        if self.top_k > self.pool_size:
            raise ValueError("method.top_k is more than method.pool_size. Lower the first or raise the second")
        return self


class FedL2P(PromptPool):
    Settings = L2PSettings
    settings: L2PSettings

    def initial_state(self) -> Tensors:
        size, width = self.settings.pool_size, self.backbone.width
        prompts = self.settings.prompt_scale * uniform(size, self.settings.prompt_length, width)
        return {"prompts": prompts, "keys": uniform(size, width)} | linear_head(self.shape.class_count, width)

    def refines_keys(self, task: Task) -> bool:
        # All tasks share the keys. Fitted to a few new images, they send base images to untrained prompts.
        return task.is_base or self.settings.few_shot_key_steps

    def training_choice(self, keys: Tensor, query: Tensor, task: Task) -> Tensor:
        return self.test_choice(keys, query, task, len(query) if self.settings.vote_in_training else 1)

    def test_choice(self, keys: Tensor, query: Tensor, latest: Task, batch_size: int) -> Tensor:
        return choose(cosines(query, keys), self.settings.top_k, batch_size)

    def features(self, weights: Tensors, images: Tensor, chosen: Tensor, batch_size: int, train: bool) -> Tensor:
        """Return the mean output of the chosen prompts, which enter as tokens."""
        slots = Slots(tokens=rows_of(weights["prompts"], chosen).flatten(1, 2))
        return self.backbone(images, slots) if train else self.backbone.features(images, slots)
