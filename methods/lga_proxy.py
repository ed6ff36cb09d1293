"""LGA's proxy server: it rebuilds images from LeNet gradients, and scores global models on them."""

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.pixels import resized
from ffscil.method import Tensors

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

    def gradient(self, image: Tensor, label: Tensor) -> Tensor:
        """Of the cross-entropy on one image, flattened, with the last layer's weights at the end."""
        first_stride, padding = FIRST_STRIDE_AND_PADDING[self.side]
        x, weights = resized(image[None], self.side), self.weights
        for layer, stride in (("conv1", first_stride), ("conv2", 2), ("conv3", 1)):
            x = functional.conv2d(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"], stride, padding).sigmoid()
        loss = functional.cross_entropy(
            functional.linear(x.flatten(1), weights["linear.weight"], weights["linear.bias"]), label[None]
        )
        parts = torch.autograd.grad(loss, list(weights.values()), create_graph=image.requires_grad)
        return torch.cat([part.flatten() for part in parts])

    def label_of(self, gradient: Tensor) -> Tensor:
        """Sigmoid features are positive, so only the true class's row is negative."""
        last = self.weights["linear.weight"]
        return gradient[-last.numel() :].view_as(last).sum(1).argmin()

    def reconstruct(self, gradient: Tensor, steps: int, kept: int) -> Tensor:
        """The last iterates of L-BFGS on the gradient mismatch, as uint8 images."""
        label = self.label_of(gradient)
        image = torch.randn(3, self.side, self.side, requires_grad=True)
        optimiser = torch.optim.LBFGS([image], lr=0.1)
        iterates = [image.detach().clone()]

        def mismatch() -> Tensor:
            loss = ((self.gradient(image, label) - gradient) ** 2).sum()
            image.grad = torch.autograd.grad(loss, image)[0].contiguous()
            return loss.detach()

        for _ in range(steps):
            optimiser.step(mismatch)
            if not image.isfinite().all():  # without a line search it may diverge; the iterates before that remain
                break
            iterates.append(image.detach().clone())
        return (torch.stack(iterates[-kept:]).clamp(0, 1) * 255).round().to(torch.uint8)


def augmented(features: Tensor, labels: Tensor, rho: Tensor) -> Tensor:
    """(copy, image, feature): noisy copies, whose noise follows the square of each class's variance."""
    spread = torch.zeros_like(features)
    for label in labels.unique():
        spread[labels == label] = features[labels == label].var(0, correction=0) ** 2
    limit = 0.1 * spread.sum(1, keepdim=True)
    noise = rho * spread * torch.randn(NOISY_COPIES, *features.shape)
    for _ in range(REDRAWS):
        noise = torch.where(noise.square().sum(2, keepdim=True) > limit, rho * spread * torch.randn_like(noise), noise)
    # Redrawing need not end, so what is still too long is shortened.
    return features + noise * (limit / noise.square().sum(2, keepdim=True).clamp(min=1e-30)).sqrt().clamp(max=1)
