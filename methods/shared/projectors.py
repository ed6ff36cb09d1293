"""Parts of the methods that train a small network, the projector, to take each class's features to a fixed target."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ffscil.method import Tensors

START_NOTE = "its projector starts the base task from a fit to federated class means (method.start_from_means)"
START_LENGTH = 10.0  # of a fitted output; as long as a random NC-FSCIL projector's, so one learning rate suits both
RIDGE = 1.0  # as a share of the class means' mean squared distance from their centre


def linear_layer(name: str, inputs: int, outputs: int, bias: bool = True) -> Tensors:
    """Draw NAME.weight and NAME.bias, as torch draws a linear layer's."""
    return {f"{name}.{part}": tensor.detach() for part, tensor in nn.Linear(inputs, outputs, bias).named_parameters()}


def through(weights: Tensors, name: str, inputs: Tensor) -> Tensor:
    return functional.linear(inputs, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def steering(means: Tensor, outputs: Tensor, targets: Tensor, is_new: Tensor) -> Tensor:
    """Find the change of a last layer's weights that moves new classes' outputs to their targets, and no others.

    `means` are that layer's inputs. It is a ridge regression with one example per class.
    """
    moves = torch.where(is_new[:, None], START_LENGTH * targets - outputs, 0).cpu().double()
    inputs = means.cpu().double()
    variance = (inputs - inputs.mean(0)).square().sum(1).mean()
    ridge = RIDGE * variance + 1e-6 * inputs.square().sum(1).mean() + 1e-12  # a single class has no variance
    gram = inputs @ inputs.T + ridge * torch.eye(len(inputs), dtype=torch.float64, device="cpu")
    return (moves.T @ torch.linalg.solve(gram, inputs)).float().to(means.device)


def some_of_each_class(labels: Tensor, most: int) -> Tensor:
    """Draw the positions of up to `most` random members of each class. Labels and positions are on the CPU."""
    order = torch.randperm(len(labels), device="cpu")
    return torch.cat([order[labels[order] == label][:most] for label in labels.unique()])
