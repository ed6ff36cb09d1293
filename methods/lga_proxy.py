"""LGA's proxy server: it rebuilds images from LeNet gradients, and scores global models on them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.pixels import resized
from ffscil.method import Tensors

from .shared.lbfgs import HISTORY, ITERATIONS_PER_STEP, BatchedLBFGS

KERNEL = 5
INVERSION_RATE = 0.1
FIRST_STRIDE_AND_PADDING = {32: (2, 2), 64: (4, 2), 84: (4, 1)}  # by input side; each gives 768 features
NOISY_COPIES = 5
REDRAWS = 10


class GradientEncoder:
    """A LeNet that is never trained and that all parties share."""

    def __init__(self, weights: Tensors, image_side: int) -> None:
        self.weights = {name: tensor.detach().requires_grad_() for name, tensor in sorted(weights.items())}
        self.side = max((side for side in FIRST_STRIDE_AND_PADDING if side <= image_side), default=32)

    @staticmethod
    def draw_weights(classes: int) -> Tensors:
        shapes = {"conv1": (12, 3, 5, 5), "conv2": (12, 12, 5, 5), "conv3": (12, 12, 5, 5), "linear": (classes, 768)}
        sizes = {
            f"{layer}.{part}": size
            for layer, shape in shapes.items()
            for part, size in (("weight", shape), ("bias", shape[:1]))
        }
        return {name: torch.empty(size).uniform_(-0.5, 0.5) for name, size in sizes.items()}

    def gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        """Compute the gradient of each image's own cross-entropy, flattened, with the last layer's weights at the end.

        Every layer is written as a product with columns of inputs. An image's gradient for the layer's weights is
        then the product of those columns with the gradient for the layer's outputs.
        """
        first_stride, padding = FIRST_STRIDE_AND_PADDING[self.side]
        x, inputs, outputs = resized(images, self.side), [], []
        for layer, stride in (("conv1", first_stride), ("conv2", 2), ("conv3", 1)):
            # As channels of one image, since unfold takes the images of a batch in turn.
            columns = functional.unfold(x.flatten(0, 1)[None], KERNEL, padding=padding, stride=stride)
            inputs.append(columns.view(len(x), -1, columns.shape[-1]))
            outputs.append(self._layer(layer, inputs[-1]))
            x = outputs[-1].sigmoid().unflatten(2, (math.isqrt(columns.shape[-1]), -1))
        inputs.append(x.flatten(1)[:, :, None])
        outputs.append(self._layer("linear", inputs[-1]))
        loss = functional.cross_entropy(outputs[-1][:, :, 0], labels, reduction="sum")
        errors = torch.autograd.grad(loss, outputs, create_graph=images.requires_grad)
        parts = []
        for error, columns in zip(errors, inputs, strict=True):
            parts += [error.sum(2), (error @ columns.mT).flatten(1)]
        gradients = torch.cat(parts, 1)
        return gradients if images.requires_grad else gradients.detach()

    def _layer(self, name: str, columns: Tensor) -> Tensor:
        weight = self.weights[f"{name}.weight"].flatten(1).expand(len(columns), -1, -1)
        return torch.baddbmm(self.weights[f"{name}.bias"][:, None], weight, columns)

    def label_of(self, gradient: Tensor) -> Tensor:
        """Read each gradient's label. Sigmoid features are positive, so only the true class's row is negative."""
        last = self.weights["linear.weight"]
        return gradient[..., -last.numel() :].unflatten(-1, last.shape).sum(-1).argmin(-1)

    def reconstruct_all(self, gradients: Tensor, steps: int, kept: int) -> tuple[Tensor, Tensor]:
        """Invert each gradient by L-BFGS, and return the last `kept` iterates as uint8 images, with their labels."""
        labels, size = self.label_of(gradients), (3, self.side, self.side)
        starts = torch.stack([torch.randn(math.prod(size)) for _ in range(len(gradients))])
        optimiser = BatchedLBFGS(starts, INVERSION_RATE, min(HISTORY, 1 + steps * ITERATIONS_PER_STEP))

        def mismatch(points: Tensor) -> tuple[Tensor, Tensor]:
            points = points.detach().requires_grad_()
            losses = (self.gradients(points.unflatten(1, size), labels) - gradients).square().sum(1)
            return losses.detach(), torch.autograd.grad(losses.sum(), points)[0]

        iterates, finite = [_as_bytes(starts)], [torch.ones(len(starts), dtype=torch.bool)]
        for _ in range(steps):
            optimiser.step(mismatch)
            iterates.append(_as_bytes(optimiser.points))
            finite.append(optimiser.points.isfinite().all(1))
        # Without a line search an image may diverge. Its last iterates before that are kept.
        usable = torch.stack(finite, 1)
        chosen = usable & (torch.arange(steps + 1) >= usable.sum(1, keepdim=True) - kept)
        return torch.stack(iterates, 1)[chosen].unflatten(1, size), labels[:, None].expand_as(chosen)[chosen]


def _as_bytes(pixels: Tensor) -> Tensor:
    return (pixels.clamp(0, 1) * 255).round().to(torch.uint8)


def augmented(features: Tensor, labels: Tensor, rho: Tensor) -> Tensor:
    """Make noisy copies, as (copy, image, feature). The noise follows the square of each class's variance."""
    scale = torch.zeros_like(features)
    for label in labels.unique():
        scale[labels == label] = features[labels == label].var(0, correction=0) ** 2
    limit = 0.1 * scale.sum(1, keepdim=True)
    noise = rho * scale * torch.randn(NOISY_COPIES, *features.shape)
    for _ in range(REDRAWS):
        noise = torch.where(noise.square().sum(2, keepdim=True) > limit, rho * scale * torch.randn_like(noise), noise)
    # Redrawing need not end, so what is still too long is shortened.
    return features + noise * (limit / noise.square().sum(2, keepdim=True).clamp(min=1e-30)).sqrt().clamp(max=1)
