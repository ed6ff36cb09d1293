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
    """Make the server's table of each class's reporter, before any offer."""
    return torch.full((classes,), NOBODY, dtype=torch.int32)


def offer(data: LocalData) -> Tensors:
    """Make a client's offer to report the classes that it holds."""
    return {"classes": data.labels.unique().int(), "client": torch.tensor(data.client, dtype=torch.int32)}


def pick_reporters(reporter: Tensor, offers: list[Tensors]) -> Tensor:
    """Give each offered class to the first client that offers it."""
    reporter = reporter.clone()
    for message in reversed(offers):  # the first to offer a class gets it
        reporter[message["classes"].long()] = message["client"]
    return reporter


def assigned(data: LocalData, reporter: Tensor) -> LocalData:
    """Select the images of the classes that this client must report."""
    return data.subset(reporter[data.labels] == data.client)


def upper(size: int) -> Tensor:
    """Return the mask of a square matrix's upper triangle, on the CPU."""
    return torch.ones(size, size, dtype=torch.bool, device="cpu").triu()


def mirrored(upper_part: Tensor) -> Tensor:
    """Complete a matrix of which only the upper triangle is filled."""
    return upper_part + upper_part.triu(1).T


def gram_triangle(features: Tensor) -> Tensor:
    """Sum the features' outer products in fp64, and return the upper triangle in fp32."""
    exact = features.cpu().double()
    return (exact.T @ exact)[upper(features.shape[1])].float()
