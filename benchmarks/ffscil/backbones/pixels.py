"""From stored images to a network's input."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional


def unit_range(images: Tensor) -> Tensor:
    """Turn uint8 images into floats in [0, 1]. Float images pass unchanged."""
    return images if images.is_floating_point() else images.float() / 255


def resized(images: Tensor, side: int, mode: str = "bilinear") -> Tensor:
    if images.shape[-2:] == (side, side):
        return images
    return functional.interpolate(images, (side, side), mode=mode, antialias=images.shape[-1] > side)


def _centre(before: int, after: int) -> slice:
    return slice((before - after) // 2, (before - after) // 2 + after)


def bicubic_centre(images: Tensor, side: int, enlarged: int) -> Tensor:
    """Resize images to `enlarged`, and then cut them to `side` at the centre."""
    kept = _centre(enlarged, side)
    return resized(images, enlarged, "bicubic")[..., kept, kept]


@lru_cache(maxsize=8)
def resizing_matrix(before: int, after: int, mode: str, device: torch.device) -> Tensor:
    """Give the matrix M for which M x M^T is `resized(x, after, mode)`."""
    identity = torch.eye(before, device="cpu")[None, None]
    return functional.interpolate(identity, (after, before), mode=mode, antialias=before > after)[0, 0].to(device)


def bicubic_by_products(images: Tensor, side: int, enlarged: int | None = None) -> Tensor:
    """Compute `bicubic_centre` for square images as two matrix products, which take a fraction of the time."""
    height, width = images.shape[-2:]
    enlarged = enlarged or side
    if height != width or width == enlarged:
        return bicubic_centre(images, side, enlarged)
    matrix = resizing_matrix(width, enlarged, "bicubic", images.device)[_centre(enlarged, side)]
    return matrix @ (images @ matrix.T)
