"""FedAvg (McMahan et al., 2017)."""

from collections.abc import Iterable, Sequence

import torch

from ffscil.method import Tensors


def fed_avg(messages: Sequence[Tensors], names: Iterable[str] | None = None, weight: str | None = None) -> Tensors:
    """The mean of each named tensor, weighted by the messages' scalar of the name `weight`."""
    weights = [float(message[weight]) if weight else 1.0 for message in messages]
    shares = [value / sum(weights) for value in weights]
    merged = {}
    for name in [name for name in messages[0] if name != weight] if names is None else names:
        # As offsets from the first upload, so that values which no client changed keep their bits.
        first = messages[0][name]
        merged[name] = first.clone()
        for message, share in zip(messages[1:], shares[1:], strict=True):
            merged[name].add_(torch.sub(message[name], first), alpha=share)
    return merged
