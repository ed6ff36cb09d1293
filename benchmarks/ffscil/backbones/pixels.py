"""From stored images to a network's input."""

from torch import Tensor
from torch.nn import functional


def unit_range(images: Tensor) -> Tensor:
    """uint8 images as floats in [0, 1]. Float images pass unchanged."""
    return images if images.is_floating_point() else images.float() / 255


def resized(images: Tensor, side: int, mode: str = "bilinear") -> Tensor:
    if images.shape[-2:] == (side, side):
        return images
    return functional.interpolate(images, (side, side), mode=mode, antialias=images.shape[-1] > side)
