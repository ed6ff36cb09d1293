"""The classifier and the experts, as functions of named tensors."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.tensors import Tensors

TINY = 1e-12


def layer(name: str, inputs: int, outputs: int, *copies: int) -> Tensors:
    bound = inputs**-0.5
    return {
        f"{name}.weight": torch.empty(*copies, outputs, inputs).uniform_(-bound, bound),
        f"{name}.bias": torch.zeros(*copies, outputs),
    }


def linear(weights: Tensors, name: str, x: Tensor) -> Tensor:
    return x @ weights[f"{name}.weight"].mT + weights[f"{name}.bias"].unsqueeze(-2)


def represent(model: Tensors, records: Tensor) -> Tensor:
    """The early hidden layer, which screening, grouping and prototypes share."""
    return linear(model, "first", (records - model["mean"]) / model["deviation"]).relu()


def logits_of(model: Tensors, representations: Tensor) -> Tensor:
    hidden = linear(model, "second", representations).relu()
    return torch.cat([linear(model, name, hidden) for name in ("old", "new") if f"{name}.bias" in model], 1)


def logits(model: Tensors, records: Tensor) -> Tensor:
    return logits_of(model, represent(model, records))


def reconstruction_errors(experts: Tensors, representations: Tensor, noise: float = 0.0) -> Tensor:
    """(record, expert). `noise` is relative to the representations' size."""
    inputs = representations
    if noise:
        inputs = inputs + noise * inputs.square().mean().sqrt() * torch.randn_like(inputs)
    rebuilt = linear(experts, "decoder", functional.gelu(linear(experts, "encoder", inputs)))
    return (rebuilt - representations).square().mean(2).T


def novelty(errors: Tensor, typical: Tensor) -> Tensor:
    """The best expert's error, in units of its typical error on its own class."""
    return (errors / typical.clamp(min=TINY)).amin(1)


def descent(
    weights: Tensors,
    layers: Iterable[str],
    loss: Callable[[Tensors], Tensor],
    steps: int,
    rate: float,
    adam: bool = True,
) -> Iterator[Tensors]:
    """The tensors of these layers after each round of full-batch steps, without end."""
    learned = {name: t.clone().requires_grad_() for name, t in weights.items() if name.partition(".")[0] in layers}
    parameters = list(learned.values())
    optimiser = torch.optim.Adam(parameters, rate, fused=True) if adam else torch.optim.SGD(parameters, rate, 0.9)
    while True:
        for _ in range(steps):
            optimiser.zero_grad()
            loss(weights | learned).backward()
            optimiser.step()
        yield {name: tensor.detach().clone() for name, tensor in learned.items()}
