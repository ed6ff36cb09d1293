"""A frozen transformer block with prefixes (Eq. 1 of the UOPP paper) and LoRA: plain, tuned or compiled."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from timm.layers import Mlp
from timm.layers.activations import QuickGELU
from torch import Tensor, nn
from torch.nn import functional

from ffscil.backbones.flops import is_counting
from ffscil.backbones.packed import Activation, PackedLinear, can_pack
from ffscil.devices import Compute

Lora = tuple[Tensor, Tensor]

QUICK_GELU_SLOPE = 1.702  # CLIP's activation is x sigmoid(1.702 x), which is swish(1.702 x) / 1.702
MOST_COMPILED_FORMS = 64


class PlainBlock:
    def __init__(self, block: Any) -> None:
        self.block = block

    def __call__(self, x: Tensor, wanted: slice, prefix: Tensor | None, lora: Lora | None) -> Tensor:
        """Give the block's output for the `wanted` tokens."""
        block, normed = self.block, self.block.norm1(x)
        attended = block.attn.proj(attend(block.attn, normed, block.attn.qkv(normed), wanted, prefix, lora))
        x = x[:, wanted] + block.ls1(attended)
        return x + block.ls2(block.mlp(block.norm2(x)))


class TunedBlock:
    """A faster block. Its weights hold LayerScale, and each product takes its residual or activation along."""

    def __init__(self, block: Any, compute: Compute) -> None:
        def frozen(layer: nn.Linear, layer_scale: Any = None, before: float = 1, after: float = 1) -> PackedLinear:
            """Pack the layer, with factors on its input and on its output."""
            scale = after * getattr(layer_scale, "gamma", layer.weight.new_ones(1))
            weight = (layer.weight * (before * scale[:, None])).to(compute.device, compute.dtype)
            bias = None if layer.bias is None else (layer.bias * scale).to(compute.device, compute.dtype)
            return PackedLinear(weight, bias)

        self.block = block
        self.qkv, self.proj = frozen(block.attn.qkv), frozen(block.attn.proj, block.ls1)
        is_quick = isinstance(block.mlp.act, QuickGELU)
        self.activation: Activation = "swish" if is_quick else "gelu"
        slope = QUICK_GELU_SLOPE if is_quick else 1
        self.widen, self.narrow = frozen(block.mlp.fc1, after=slope), frozen(block.mlp.fc2, block.ls2, before=1 / slope)

    @staticmethod
    def fits(block: Any, compute: Compute) -> bool:
        mlp = block.mlp
        if type(mlp) is not Mlp or not isinstance(mlp.norm, nn.Identity):
            return False
        is_gelu = isinstance(mlp.act, nn.GELU) and mlp.act.approximate == "none"
        return (is_gelu or isinstance(mlp.act, QuickGELU)) and can_pack(compute) and not compute.plain

    def __call__(self, x: Tensor, wanted: slice, prefix: Tensor | None, lora: Lora | None) -> Tensor:
        block, normed = self.block, self.block.norm1(x)
        mixed = attend(block.attn, normed, self.qkv(normed), wanted, prefix, lora)
        x = self.proj.added_to(x[:, wanted], mixed)
        return self.narrow.added_to(x, self.widen.activated(block.norm2(x), self.activation))


class CompiledBlock(PlainBlock):
    """The plain block under `torch.compile`. All blocks share the compiled code, which takes any number of images."""

    def __call__(self, x: Tensor, wanted: slice, prefix: Tensor | None, lora: Lora | None) -> Tensor:
        if is_counting():  # compiled code would hide its operations
            return super().__call__(x, wanted, prefix, lora)
        # Each mix of slots and of gradients is compiled apart, which is more often than torch allows by default.
        with torch._dynamo.config.patch(recompile_limit=MOST_COMPILED_FORMS):
            return _compiled_pass()(self, x, wanted, prefix, lora)


@cache
def _compiled_pass() -> Callable[..., Tensor]:
    # On CUDA, that analysis fails on a varying number of images in torch 2.11.
    return torch.compile(PlainBlock.__call__, dynamic=True, options={"triton.coalesce_tiling_analysis": False})


def frozen_block(block: Any, compute: Compute) -> PlainBlock | TunedBlock:
    """Choose the form of the block that suits the run."""
    if compute.compiled:
        return CompiledBlock(block)
    return TunedBlock(block, compute) if TunedBlock.fits(block, compute) else PlainBlock(block)


def attend(
    attention: Any, x: Tensor, projected: Tensor, wanted: slice, prefix: Tensor | None, lora: Lora | None
) -> Tensor:
    """Compute timm's attention between its projections. `projected` holds the queries, keys and values of `x`."""
    query, key, value = projected.chunk(3, -1)
    if lora is not None:
        down, up = (factor.to(x.dtype) for factor in lora)
        query = query + x @ down[0].T @ up[0].T
        value = value + x @ down[1].T @ up[1].T

    def heads(tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)

    query, key, value = attention.q_norm(heads(query[:, wanted])), attention.k_norm(heads(key)), heads(value)
    if prefix is not None:
        more_keys, more_values = prefix.to(x.dtype).expand(x.shape[0], -1, -1, -1).unbind(1)
        key, value = torch.cat([heads(more_keys), key], 2), torch.cat([heads(more_values), value], 2)
    if x.device.type == "cpu" and x.dtype == torch.bfloat16:
        # On short sequences the CPU's fused bf16 kernel is several times slower than this, above all backwards.
        mixed = ((query * attention.scale) @ key.mT).softmax(-1) @ value
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value)
    mixed = mixed.transpose(1, 2).flatten(2)
    return attention.norm(mixed) if hasattr(attention, "norm") else mixed
