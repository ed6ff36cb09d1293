"""The ViT with changes for which it has no slot. A variant shares the ViT's tensors, and leaves the ViT as it is.

`with_branches` adds adapters, `with_changed_layers` adds to linear layers, and `with_weights` replaces weights. Make
the variant inside the step that uses it, from that step's tensors.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ffscil.backbones.blocks import Lora, PlainBlock, attend
from ffscil.backbones.cache_keys import computation_key
from ffscil.backbones.vit import PromptedViT, Slots
from ffscil.tensors import Tensors

Branch = Callable[[int, Tensor], Tensor]  # from a block's number and tokens, what is added to the tokens
LayerChange = Callable[[int, str, Tensor], Tensor]  # from a block's number, a layer's name and its input, likewise


class Variant:
    """A changed ViT. Call it for features with gradients, and use `features` for cached ones, as with the ViT itself.

    The cache tells variants apart by following a pass of one blank image, so every tensor and number that a change uses
    is in the key. A change that draws random numbers, keeps a tally or reads a tensor's values in Python is not cached.
    """

    def __init__(self, vit: PromptedViT, model: Any, blocks: list[PlainBlock]) -> None:
        self._vit: Any = copy.copy(vit)
        self._vit.model, self._vit._blocks = model, list(blocks)

    def __call__(self, images: Tensor) -> Tensor:
        """Give features in fp32, with gradients to the tensors that the change uses."""
        return self._vit(images)

    def features(self, images: Tensor) -> Tensor:
        """Give cached features, without gradients."""
        blank = torch.zeros(1, 3, self._vit.size, self._vit.size, device=images.device)
        vit = copy.copy(self._vit)
        vit._network_key = partial(computation_key, self._vit, blank)
        return vit.features(images, Slots())  # slots of its own, so that these do not push out the ViT's queries


class _BranchedBlock(PlainBlock):
    def __init__(self, block: Any, branch: Callable[[Tensor], Tensor]) -> None:
        super().__init__(block)
        self.branch = branch

    def __call__(self, x: Tensor, wanted: slice, prefix: Tensor | None, lora: Lora | None) -> Tensor:
        block, normed = self.block, self.block.norm1(x)
        attended = block.attn.proj(attend(block.attn, normed, block.attn.qkv(normed), wanted, prefix, lora))
        x = x[:, wanted] + block.ls1(attended)
        return x + block.ls2(block.mlp(block.norm2(x))) + self.branch(x)


class _WholeBlock(PlainBlock):
    """A block that computes all tokens, even as the last one, whose other tokens no feature needs."""

    def __call__(self, x: Tensor, wanted: slice, prefix: Tensor | None, lora: Lora | None) -> Tensor:
        return super().__call__(x, slice(None), prefix, lora)[:, wanted]


def _own_modules(vit: PromptedViT, weights: Mapping[str, Tensor]) -> Any:
    """Copy the model's modules, so that they hold the model's own tensors, or `weights` in their place."""
    tensors = dict(vit.model.named_parameters()) | dict(vit.model.named_buffers())
    already_copied = {id(tensor): weights.get(name, tensor).to(tensor.dtype) for name, tensor in tensors.items()}
    return copy.deepcopy(vit.model, already_copied)


def with_branches(vit: PromptedViT, branch: Branch, changes: Tensors | None = None) -> Variant:
    """Give the ViT with a branch beside each block's MLP, such as an adapter.

    `branch(block, tokens)` takes the tokens before the MLP's LayerNorm, as (image, token, width) in the ViT's
    precision, and gives what is added to them. `changes` is not needed, since the cache finds the branch's tensors.
    """
    blocks: list[PlainBlock] = [
        _BranchedBlock(block, partial(branch, index)) for index, block in enumerate(vit.model.blocks)
    ]
    return Variant(vit, vit.model, blocks)


def linear_layers(block: Any) -> dict[str, nn.Linear]:
    """Give a block's linear layers by name, such as "attn.qkv" and "mlp.fc1"."""
    return {name: layer for name, layer in block.named_modules() if isinstance(layer, nn.Linear)}


def with_changed_layers(
    vit: PromptedViT, change: LayerChange, changes: Tensors | None = None, all_tokens: bool = False
) -> Variant:
    """Give the ViT with `change(block, layer's name, input)` added to the output of every linear layer of every block.

    The last block computes only the tokens that the feature needs, unless `all_tokens` is set. `changes` is not needed.
    """

    def changed_output(index: int, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + change(index, name, inputs[0])

    model = _own_modules(vit, {})
    for index, block in enumerate(model.blocks):
        for name, layer in linear_layers(block).items():
            layer.register_forward_hook(partial(changed_output, index, name))
    kind = _WholeBlock if all_tokens else PlainBlock
    return Variant(vit, model, [kind(block) for block in model.blocks])


def weights_of(vit: PromptedViT) -> Tensors:
    """Give copies of all the ViT's parameters in fp32, for `with_weights`."""
    return {name: weight.detach().float().clone() for name, weight in vit.model.named_parameters()}


def with_weights(vit: PromptedViT, weights: Tensors) -> Variant:
    """Give the ViT with these weights. In bf16 it holds rounded copies, so make it anew after each training step."""
    model = _own_modules(vit, weights)
    return Variant(vit, model, [PlainBlock(block) for block in model.blocks])
