"""FLOP rates: of the backbone's passes inside a run, and of this machine on a large matrix product."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ffscil.backbones.packed import PackedLinear, can_pack
from ffscil.backbones.vit import EMPTY, PromptedViT, Slots
from ffscil.devices import Compute, clock

CPU_SIDE, ACCELERATOR_SIDE = 2048, 8192


@dataclass
class Work:
    flops: float = 0.0
    seconds: float = 0.0

    def add(self, flops: float, seconds: float) -> None:
        self.flops += flops
        self.seconds += seconds

    @property
    def rate(self) -> float:
        return self.flops / self.seconds if self.seconds else 0.0


def pass_flops(vit: PromptedViT, slots: Slots) -> tuple[int, int]:
    """Count one image's FLOPs in matrix products: forwards, and backwards as far as the first block with a slot."""
    model, width = vit.model, vit.width
    prompts = 0 if slots.tokens is None else slots.tokens.shape[1]
    tokens = model.num_prefix_tokens + model.patch_embed.num_patches + prompts
    first = -1 if prompts else min([*slots.prefixes, *slots.lora], default=vit.depth)
    forwards, backwards = 2 * model.patch_embed.num_patches * model.patch_embed.proj.weight.numel(), 0
    for index, block in enumerate(model.blocks):
        wanted = tokens if index < vit.depth - 1 else prompts or (1 if model.global_pool == "token" else tokens)
        prefix = slots.prefixes[index].shape[2] if index in slots.prefixes else 0
        projections, attention = 6 * tokens * width**2, 4 * wanted * (tokens + prefix) * width
        rest = 2 * wanted * (width**2 + block.mlp.fc1.weight.numel() + block.mlp.fc2.weight.numel())
        forwards += projections + attention + rest
        if index >= first:  # frozen weights need no gradient, but both factors of attention's products do
            if index == first:  # its input needs no gradient
                backwards += 1.5 * attention + rest
            else:
                backwards += projections + 2 * attention + rest
    return forwards, int(backwards)


class MeteredViT(PromptedViT):
    """The same ViT, timed from the pixels to the features and back."""

    def __init__(self, vit: PromptedViT) -> None:
        vars(self).update(vars(vit))
        self.work = Work()
        self.images = 0

    def __call__(self, images: Tensor, slots: Slots = EMPTY) -> Tensor:
        entries: list[Tensor] = []

        def entering(tensor: Tensor) -> Tensor:  # an alias, whose gradient marks the end of the backward pass
            entries.append(tensor.view_as(tensor))
            return entries[-1]

        slots = replace(
            slots,
            tokens=None if slots.tokens is None else entering(slots.tokens),
            prefixes={block: entering(prefix) for block, prefix in slots.prefixes.items()},
            lora={block: (entering(down), entering(up)) for block, (down, up) in slots.lora.items()},
        )
        device, (forwards, backwards) = images.device, (len(images) * one for one in pass_flops(self, slots))
        began = clock(device)
        features = super().__call__(images, slots)
        self.work.add(forwards, clock(device) - began)
        self.images += len(images)
        if features.requires_grad:
            starts: list[float] = []
            features.register_hook(lambda _: starts.append(clock(device)))
            torch.autograd.graph.register_multi_grad_hook(
                entries, lambda _: self.work.add(backwards, clock(device) - starts[-1])
            )
        return features


class MatrixProduct:
    """The yardstick: the faster of torch's own kernel and the packed one."""

    def __init__(self, compute: Compute) -> None:
        self._device = compute.device
        self._side = CPU_SIDE if compute.device.type == "cpu" else ACCELERATOR_SIDE
        matrix = torch.randn(self._side, self._side).to(compute.device, compute.dtype)
        packed = PackedLinear(matrix, None)
        kernels: list[Callable[[], Tensor]] = [lambda: matrix @ matrix]
        if can_pack(compute):
            kernels.append(lambda: packed(matrix))
        self._work = {kernel: Work() for kernel in kernels}

    def sample(self) -> None:
        for kernel, work in self._work.items():
            kernel()  # a warm start
            began = clock(self._device)
            kernel(), kernel()
            work.add(4 * self._side**3, clock(self._device) - began)

    @property
    def rate(self) -> float:
        return max(work.rate for work in self._work.values())
