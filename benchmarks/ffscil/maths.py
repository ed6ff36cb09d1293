"""Means over the clients' uploads, and a learning-rate schedule. The harness, the methods and the studies share them.

The three means are equal on paper and round differently. Exchanging one for another changes a run's last digits.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ffscil.tensors import Tensors


def fed_avg(messages: Sequence[Tensors], names: Iterable[str] | None = None, weight: str | None = None) -> Tensors:
    """Average each named tensor as FedAvg does (McMahan et al., 2017), weighted by the scalar named `weight`."""
    weights = [float(message[weight]) if weight else 1.0 for message in messages]
    shares = [value / sum(weights) for value in weights]
    if names is None:
        names = [name for name in messages[0] if name != weight]
    merged = {}
    for name in names:
        # As offsets from the first upload, so that values which no client changed keep their bits.
        first = messages[0][name]
        merged[name] = first.clone()
        for message, share in zip(messages[1:], shares[1:], strict=True):
            merged[name].add_(torch.sub(message[name], first), alpha=share)
    return merged


def total_of(messages: Sequence[Tensors], name: str) -> Tensor:
    return torch.stack([message[name] for message in messages]).sum(0)


def mean_of(messages: Sequence[Tensors], name: str, weight: str | None = None) -> Tensor:
    """Average one named tensor over the messages, each weighted by its scalar named `weight`."""
    if weight is None:
        return torch.stack([message[name] for message in messages]).mean(0)
    weighted = [message[weight] * message[name] for message in messages]
    return torch.stack(weighted).sum(0) / total_of(messages, weight)


def mean_of_vectors(vectors: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Take the weighted mean of flat vectors, as one matrix product."""
    return weights @ torch.stack(list(vectors)) / weights.sum()


def cosine(progress: float, end: float = 1.0) -> float:
    """Give a factor that falls along half a cosine wave, from 1 at the start to 0 when `progress` reaches `end`."""
    return (1 + math.cos(math.pi * progress / end)) / 2
