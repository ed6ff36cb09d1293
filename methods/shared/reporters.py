"""Gram matrices from clients that hold the same images.

A Gram matrix cannot be split by class once it is summed. So holders first offer their classes, and the server picks one
reporter for each.
"""

import torch
from torch import Tensor

from ffscil.method import LocalData, Tensors

OFFER = "offer"
NOBODY = -1


def no_reporters(classes: int) -> Tensor:
    return torch.full((classes,), NOBODY, dtype=torch.int32)


def offer(data: LocalData) -> Tensors:
    return {"classes": data.labels.unique().int(), "client": torch.tensor(data.client, dtype=torch.int32)}


def pick_reporters(reporter: Tensor, offers: list[Tensors]) -> Tensor:
    reporter = reporter.clone()
    for message in reversed(offers):  # the first to offer a class gets it
        reporter[message["classes"].long()] = message["client"]
    return reporter


def assigned(data: LocalData, reporter: Tensor) -> LocalData:
    return data.subset(reporter[data.labels] == data.client)


def upper(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device="cpu").triu()


def gram_triangle(features: Tensor) -> Tensor:
    exact = features.cpu().double()
    return (exact.T @ exact)[upper(features.shape[1])].float()
