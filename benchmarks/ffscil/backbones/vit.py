"""One frozen timm ViT, with slots for prompt tokens, key/value prefixes and LoRA."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ffscil.backbones.blocks import PlainBlock, TunedBlock
from ffscil.backbones.cache import FeatureMemo, LastBatch
from ffscil.backbones.pixels import bicubic_by_products, bicubic_centre, unit_range
from ffscil.devices import Compute
from ffscil.errors import UserError
from ffscil.tensors import digest, row_digests


@dataclass(frozen=True)
class Slots:
    """What a method adds to the ViT. A leading size of 1 serves every image.

    tokens: (image, token, width), after the class token. The feature is then the mean of their outputs.
    prefixes: by block, (image, 2, token, width): key and value prefixes, joined after the projections.
    lora: by block, factors A (2, rank, width) and B (2, width, rank), which add B A x to the query and the value.
    """

    tokens: Tensor | None = None
    prefixes: Mapping[int, Tensor] = field(default_factory=dict)
    lora: Mapping[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def for_images(self, positions: Tensor) -> Slots:
        def chosen(tensor: Tensor) -> Tensor:
            return tensor if len(tensor) == 1 else tensor[positions]

        tokens = None if self.tokens is None else chosen(self.tokens)
        return Slots(tokens, {block: chosen(prefix) for block, prefix in self.prefixes.items()}, self.lora)

    def keys(self, images: Tensor) -> list[bytes]:
        """For each image, a digest of everything that its feature depends on."""
        factors = {f"{block}{side}": pair[side] for block, pair in self.lora.items() for side in (0, 1)}
        layout = f"{list(self.prefixes)}{digest(factors)}".encode()
        parts = [images, *([] if self.tokens is None else [self.tokens]), *self.prefixes.values()]
        columns = [row_digests(part) * (len(images) // len(part)) for part in parts]
        return [layout + b"".join(row) for row in zip(*columns, strict=True)]


EMPTY = Slots()


class PromptedViT:
    def __init__(
        self,
        model: Any,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        description: str,
        compute: Compute,
        test_crop: float = 1.0,
    ) -> None:
        self.weights_hash = digest(model.state_dict())
        # Without the positions, whose resampling rounds differently on another processor.
        self.checkpoint_hash = digest({name: one for name, one in model.state_dict().items() if name != "pos_embed"})
        model.eval().requires_grad_(False)
        self._blocks: list[PlainBlock | TunedBlock] = [
            TunedBlock(block, compute) if TunedBlock.fits(block, compute) else PlainBlock(block)
            for block in model.blocks
        ]
        self.model = model.to(compute.device, compute.dtype)
        self.model.norm.float()  # features are rounded no further than the blocks' output
        self.size = size
        self.description = description
        self.width: int = model.embed_dim
        self.depth = len(model.blocks)
        memo = LastBatch if compute.plain else FeatureMemo
        self.memo = memo(compute.device)
        self.query_memo = memo(compute.device)  # the same for every method, so it outlives a run
        self.remembers = not compute.plain
        self.normalisation = {"mean": list(mean), "std": list(std)}
        self._enlarged = round(size / test_crop)
        self.signature = f"{model}{model.global_pool}{self.weights_hash}{size}/{self._enlarged}{self.normalisation}"
        if model.blocks[0].attn.head_dim != 64:  # the same weights can be cut into other heads than the usual ones
            self.signature += f"{model.blocks[0].attn.num_heads} heads"
        self._dtype, self._plain = compute.dtype, compute.plain
        self._mean, self._std = (torch.tensor(v, device=compute.device).view(3, 1, 1) for v in (mean, std))

    def require_blocks(self, count: int) -> None:
        if count > self.depth:
            raise UserError(
                f"The method adapts {count} blocks, but {self.description} has {self.depth}. Set fewer blocks under "
                "method.*, or a deeper backbone.name."
            )

    def preprocess(self, images: Tensor) -> Tensor:
        is_training_crop = images.is_floating_point() and images.shape[-2:] == (self.size, self.size)
        if not is_training_crop:
            resize = bicubic_centre if self._plain else bicubic_by_products
            images = resize(unit_range(images), self.size, self._enlarged)
        return (images.clamp(0, 1) - self._mean) / self._std

    def features(self, images: Tensor, slots: Slots = EMPTY) -> Tensor:
        """Remembered features, without gradient. With no slots these are the queries q(x)."""
        memo = self.query_memo if slots is EMPTY else self.memo
        return memo.lookup(slots.keys(images), lambda chosen: self(images[chosen], slots.for_images(chosen)))

    def __call__(self, images: Tensor, slots: Slots = EMPTY) -> Tensor:
        """Features in fp32, with gradients to the slots."""
        model = self.model
        x = model.norm_pre(model._pos_embed(model.patch_embed(self.preprocess(images).to(self._dtype))))
        outputs = slice(0, 1) if model.global_pool == "token" else slice(None)
        if slots.tokens is not None:
            tokens = slots.tokens.to(x.dtype).expand(x.shape[0], -1, -1)
            if model.pos_embed is not None and model.has_class_token and not model.no_embed_class:
                tokens = tokens + model.pos_embed[:, :1]
            first = model.num_prefix_tokens
            x = torch.cat([x[:, :first], tokens, x[:, first:]], 1)
            outputs = slice(first, first + tokens.shape[1])

        for index, block in enumerate(self._blocks):
            is_cut = index == self.depth - 1 and not self._plain  # nothing reads the last block's other tokens
            x = block(x, outputs if is_cut else slice(None), slots.prefixes.get(index), slots.lora.get(index))
        x = model.norm((x[:, outputs] if self._plain else x).float())
        if slots.tokens is not None:
            return x.mean(1)
        if model.global_pool == "token" and isinstance(model.fc_norm, torch.nn.Identity):
            return x[:, 0]
        return model.forward_head(x.to(self._dtype), pre_logits=True).float()
