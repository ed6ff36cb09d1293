"""Random views of a batch of images, made on the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.pixels import unit_range
from ffscil.method import Shape


def flipped(images: Tensor, shape: Shape) -> Tensor:
    if not shape.mirror:
        return images
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(-1), images)


def resized_crop(images: Tensor, side: int, least_area: float = 0.05) -> Tensor:
    count = len(images)
    area = torch.empty(count).uniform_(least_area, 1)
    aspect = torch.empty(count).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
    extent = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centre = (1 - extent) * torch.empty(count, 2).uniform_(-1, 1)
    grid = functional.affine_grid(
        torch.cat([extent.diag_embed(), centre[..., None]], 2), [count, 3, side, side], align_corners=False
    )
    return functional.grid_sample(unit_range(images), grid, padding_mode="reflection", align_corners=False)


def vit_view(images: Tensor, shape: Shape, side: int) -> Tensor:
    """The training view that the `augment` setting asks for."""
    if shape.augment == "none":
        return images
    images = flipped(images, shape)
    return resized_crop(images, side) if shape.augment == "crop" else images


def cnn_view(images: Tensor, shape: Shape, brightness: float = 0.0) -> Tensor:
    """A crop after padding by an eighth (4 of CIFAR's 32 pixels), a flip and a change of brightness. Differentiable."""
    images = unit_range(images)
    side = images.shape[-1]
    margin = side // 8
    padded = functional.pad(images, [margin] * 4)
    corners = torch.randint(2 * margin + 1, (len(images), 2), device="cpu").tolist()
    crops = [image[:, top : top + side, left : left + side] for image, (top, left) in zip(padded, corners, strict=True)]
    return brightened(flipped(torch.stack(crops), shape), brightness)


def brightened(images: Tensor, amount: float) -> Tensor:
    if not amount:
        return images
    return (unit_range(images) * torch.empty(len(images), 1, 1, 1).uniform_(1 - amount, 1 + amount)).clamp(0, 1)
