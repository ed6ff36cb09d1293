"""Nearest class mean on the frozen CNN: the lower bound for the methods that train that CNN."""

from torch import Tensor

from ffscil.backbones.cnn import FunctionalCNN

from .fed_ncm import FedNCM


class FedNCMOnCNN(FedNCM):
    backbone: FunctionalCNN  # type: ignore[assignment]

    def frozen_features(self, images: Tensor) -> Tensor:
        return self.backbone.untrained_features(images)
