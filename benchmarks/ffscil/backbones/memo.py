"""Features that are computed once per image and weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

CAPACITY = 120_000  # features; at most 370 MB for a ViT-B


class FeatureMemo:
    """Every pass has one batch size, padded if need be, because kernels round differently at other sizes.

    So a feature has the same bits whether it was remembered or not, and whichever images came with it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._batch_size = 16 if device.type == "cpu" else 128
        self._features: dict[bytes, Tensor] = {}

    def clear(self) -> None:
        self._features.clear()

    @torch.no_grad()
    def lookup(self, keys: Sequence[bytes], compute: Callable[[Tensor], Tensor]) -> Tensor:
        """The feature of each key. `compute` takes positions in `keys`."""
        if len(self._features) > CAPACITY:
            self.clear()
        missing = list({key: position for position, key in enumerate(keys) if key not in self._features}.values())
        for start in range(0, len(missing), self._batch_size):
            positions = missing[start : start + self._batch_size]
            padded = positions + positions[-1:] * (self._batch_size - len(positions))
            features = compute(torch.tensor(padded, device=self._device)).cpu()
            self._features.update(zip((keys[position] for position in positions), features, strict=False))
        return torch.stack([self._features[key] for key in keys]).to(self._device)
