"""What happens to an upload on its way: clipping, noise and quantisation. The bytes counted are those made here."""

import math

import torch
from torch import Tensor


def clipped_and_noised(vector: Tensor, clip: float, noise: float) -> Tensor:
    """clip(m; S) + N(0, tau^2 I), where tau makes the noise's expected norm `noise` times S."""
    if not clip:
        return vector
    clipped = vector * (clip / vector.norm().clamp(min=clip))
    return clipped + noise * clip / math.sqrt(len(vector)) * torch.randn_like(vector) if noise else clipped


def _shifts(bits: int) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8)


def quantised(vector: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Packed bytes and their scale. Rounding is random, so that it has no bias."""
    scale, top = vector.abs().max().clamp(min=1e-30), 2**bits - 1
    levels = ((vector / scale + 1) / 2 * top + torch.rand_like(vector)).floor().clamp(0, top).to(torch.uint8)
    padded = torch.nn.functional.pad(levels, (0, -len(levels) % (8 // bits))).view(-1, 8 // bits)
    return (padded << _shifts(bits)).sum(1).to(torch.uint8), scale


def dequantised(packed: Tensor, scale: Tensor, bits: int, length: int) -> Tensor:
    top = 2**bits - 1
    levels = ((packed[:, None] >> _shifts(bits)) & top).flatten()[:length]
    return (levels / top * 2 - 1) * scale
