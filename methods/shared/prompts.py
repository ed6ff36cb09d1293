"""Prompts, their keys, and the choice among them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import PromptedViT
from ffscil.method import Shape, Task, Tensors
from ffscil.settings import Parts, Positive, StepsOrNone, Weight

from .augment import vit_view
from .training import TrainingSettings, descend

HEAD = ("head.weight", "head.bias")


class KeyedPromptSettings(TrainingSettings):
    """The training settings of a method whose prompts have keys."""

    clip: Weight
    """The largest norm that a step's gradient may have. With 0 it is not clipped."""
    prompt_length: Parts
    """The number of tokens in a prompt, or of keys and of values in a prefix."""
    match_weight: Weight
    """The weight of the matching loss, which pulls a key towards its images' queries."""
    key_steps: StepsOrNone
    """The further steps on the matching loss alone that end each round. They need no pass through the backbone."""
    key_rate: Positive
    """The learning rate of the further steps that key_steps counts."""


def uniform(*size: int) -> Tensor:
    return torch.empty(size).uniform_(-1, 1)


def linear_head(classes: int, width: int) -> Tensors:
    """Draw a linear head, as timm starts a ViT's."""
    return {
        "head.weight": torch.nn.init.trunc_normal_(torch.empty(classes, width), std=0.02),
        "head.bias": torch.zeros(classes),
    }


def head_logits(weights: Tensors, features: Tensor) -> Tensor:
    return functional.linear(features, weights["head.weight"], weights["head.bias"])


def task_cross_entropy(logits: Tensor, labels: Tensor, task: Task) -> Tensor:
    """Compute the cross-entropy over the task's classes alone, those that the client lacks included."""
    return functional.cross_entropy(logits[:, task.classes], labels - task.start)


def view_and_query(vit: PromptedViT, images: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """Return a training view of the images, and its prompt-free feature q(x)."""
    view = vit_view(images, shape, vit.size)
    if shape.augment == "crop":  # a crop never comes again, so there is nothing to cache
        return view, vit(view)
    return view, vit.features(view)


def refine_keys(keys: Tensor, matching_loss: Callable[[], Tensor], settings: KeyedPromptSettings) -> None:
    """Take further steps on the matching loss alone.

    A small profile takes too few steps for a key to leave its random start, and these need no backbone pass.
    """
    optimiser = torch.optim.Adam([keys], settings.key_rate)
    descend(optimiser, range(settings.key_steps), lambda _: {"match": matching_loss()})


def by_block(prefixes: Tensor, blocks: Iterable[int]) -> dict[int, Tensor]:
    """Turn prefixes of the shape (image, block, 2, token, width) into the ViT's prefix slots."""
    return dict(zip(blocks, prefixes.unbind(1), strict=True))


def choose(similarities: Tensor, count: int = 1, batch_size: int = 1) -> Tensor:
    """Choose each image's `count` best keys, in ascending order.

    With a batch size above 1, each batch of consecutive images takes its most nominated keys; lower indices win ties.
    """
    nominated = similarities.argsort(dim=1, descending=True, stable=True)[:, :count]
    if batch_size > 1:
        votes = functional.one_hot(nominated, similarities.shape[1]).sum(1)
        tallies = torch.cat([batch.sum(0).expand(len(batch), -1) for batch in votes.split(batch_size)])
        nominated = tallies.argsort(dim=1, descending=True, stable=True)[:, :count]
    return nominated.sort(1).values


def rows_of(pool: Tensor, chosen: Tensor) -> Tensor:
    """Compute pool[chosen] as a product, since an index's gradient adds repeats in an order that varies."""
    return torch.tensordot(functional.one_hot(chosen, len(pool)).to(pool.dtype), pool, 1)
