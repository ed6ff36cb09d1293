"""A timm CNN as a function of named tensors, for methods that train the whole network."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ffscil.backbones.cache import FeatureMemo
from ffscil.backbones.cache_keys import Seal
from ffscil.backbones.pixels import resized, unit_range
from ffscil.devices import Compute
from ffscil.settings import BackboneSettings
from ffscil.tensors import Tensors, digest, row_digests

BatchNormInput = tuple[str, Tensor]


class FunctionalCNN:
    """The CNN that a method gets as `self.backbone`. Its module is only a template, and every call brings the weights.

    Keep `backbone.initial_weights()` in the state. `backbone(weights, images, train=True)` gives features with
    gradients to the weights, and `backbone.features(weights, images)` gives cached ones without. Both take uint8
    images, or floats from 0 to 1, as (image, channel, height, width), and resize and normalise them.

    A feature has `width` values, and the network's input has a side of `size` pixels.
    """

    def __init__(
        self,
        model: Any,
        redraw: Callable[[], nn.Module] | None,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        description: str,
        compute: Compute,
        settings: BackboneSettings,
    ) -> None:
        self._norms = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.BatchNorm2d)}
        for layer in self._norms.values():
            layer.num_batches_tracked = None  # unused with a momentum, and not a number to average
        self.weights_hash = "random" if redraw else digest(model.state_dict())
        self.model = model.requires_grad_(False).to(compute.device)
        self.seal = Seal(self.model)
        self.size = size
        self.rate_ratio = settings.cnn_rate_ratio
        self.description = description
        self.normalisation = {"mean": list(mean), "std": list(std)}
        self.width: int = getattr(model, "head_hidden_size", model.num_features)
        self.memo = FeatureMemo(compute.device)
        self.mean, self.std = (torch.tensor(v, device=compute.device).view(3, 1, 1) for v in (mean, std))
        self.signature = f"{model}{size}{list(mean)}{list(std)}"  # the weights are in each feature's key
        self._template_weights: Tensors = dict(self.model.state_dict())
        self._names = list(self._template_weights)
        self._redraw = redraw
        self._frozen_statistics = settings.cnn_statistics == "frozen"
        self._compute = compute

    def initial_weights(self) -> Tensors:
        """Give the pretrained weights, or a fresh draw when training from scratch."""
        weights = (self._redraw() if self._redraw else self.model).state_dict()
        return {name: weights[name].clone() for name in self._names}

    def owns(self, name: str) -> bool:
        """Tell whether a tensor of this name belongs to the CNN, and not to a layer on top of it."""
        return name in self._names

    @staticmethod
    def is_statistic(name: str) -> bool:
        """Tell whether a tensor is one of BatchNorm's running statistics, which no gradient trains."""
        return name.endswith((".running_mean", ".running_var"))

    def __call__(
        self, weights: Mapping[str, Tensor], images: Tensor, train: bool = False, fresh: bool = False
    ) -> Tensor:
        """Give pooled features in fp32. In training mode the running statistics in `weights` are updated in place.

        `fresh` weights have no pretrained statistics to keep, so theirs are updated whatever the settings say.
        """
        if train and len(images) == 1:  # BatchNorm needs two values, and a copy changes no mean or variance
            return self(weights, images.expand(2, -1, -1, -1), train, fresh)[:1]
        x = ((resized(unit_range(images), self.size) - self.mean) / self.std).contiguous(
            memory_format=torch.channels_last
        )
        self.model.train(train and (fresh or not self._frozen_statistics))
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self._compute.dtype == torch.bfloat16):
            return functional_call(self.model, self._own(weights), x, tie_weights=False).float()

    def features(self, weights: Mapping[str, Tensor], images: Tensor) -> Tensor:
        """Give cached features in evaluation mode, without gradients."""

        def compute(chosen: Tensor) -> Tensor:
            return self(weights, images[chosen])

        if not self.seal.is_intact():
            return self.memo.computed(len(images), compute)
        network = digest(self._own(weights)).encode()
        return self.memo.lookup([network + key for key in row_digests(images)], compute)

    def untrained_features(self, images: Tensor) -> Tensor:
        """Give `features` under the pretrained weights, or under one fixed draw where there are none."""
        return self.features(self._template_weights, images)

    @contextmanager
    def batch_norm_inputs(self) -> Iterator[list[BatchNormInput]]:
        """Collect each BatchNorm layer's name and input from the passes made inside."""
        seen: list[BatchNormInput] = []

        def collect(name: str) -> Callable[[nn.Module, tuple[Tensor]], None]:
            return lambda _, inputs: seen.append((name, inputs[0]))

        hooks = [layer.register_forward_pre_hook(collect(name)) for name, layer in self._norms.items()]
        try:
            yield seen
        finally:
            for hook in hooks:
                hook.remove()

    def _own(self, weights: Mapping[str, Tensor]) -> Tensors:
        return {name: weights[name] for name in self._names}
