"""The backbones in plain tensor operations, with no cached features or packed weights, for export to ONNX."""

from collections.abc import Mapping

from torch import Tensor

from ffscil.backbones.blocks import PlainBlock
from ffscil.backbones.cnn import FunctionalCNN
from ffscil.backbones.pixels import resizing_matrix, unit_range
from ffscil.backbones.vit import EMPTY, PromptedViT, Slots


class TraceableViT(PromptedViT):
    def __init__(self, backbone: PromptedViT) -> None:
        vars(self).update(vars(backbone))
        self._blocks = [PlainBlock(block) for block in self.model.blocks]

    def features(self, images: Tensor, slots: Slots = EMPTY) -> Tensor:
        return self(images, slots)


class TraceableCNN(FunctionalCNN):
    def __init__(self, backbone: FunctionalCNN) -> None:
        vars(self).update(vars(backbone))

    def features(self, weights: Mapping[str, Tensor], images: Tensor) -> Tensor:
        # As two products, so that the result does not rest on how a runtime resizes.
        matrix = resizing_matrix(images.shape[-1], self.size, "bilinear", images.device)
        return self(weights, matrix @ unit_range(images) @ matrix.T)


def traceable(backbone: PromptedViT | FunctionalCNN) -> PromptedViT | FunctionalCNN:
    """Give a copy that can be exported. It shares the weights of `backbone`, which must be in fp32."""
    return TraceableViT(backbone) if isinstance(backbone, PromptedViT) else TraceableCNN(backbone)
