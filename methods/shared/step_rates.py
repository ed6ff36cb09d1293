"""A learning rate that changes at every step, in one schedule that runs through the rounds of a task."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from .training import cosine, set_rate

Batch = TypeVar("Batch")


def cosine_rates(peak: float, steps: int, warm_up: int = 0, last_share: float = 0.0) -> list[float]:
    """List learning rates along a cosine from `peak` to `last_share` of it.

    The linear warm-up takes a tenth of the steps at most.
    """
    warm_up = min(warm_up, steps // 10)
    rates = [peak * (last_share + (1 - last_share) * cosine(step / steps)) for step in range(steps)]
    return [rate * min(1.0, (step + 1) / (warm_up + 1)) for step, rate in enumerate(rates)]


def part_of_round(rates: list[float], index: int, rounds: int) -> list[float]:
    """Select the learning rates of one round, where the rounds share a schedule evenly."""
    return rates[index * len(rates) // rounds : (index + 1) * len(rates) // rounds]


def paced(optimiser: torch.optim.Optimizer, rates: list[float], batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield one batch for each learning rate, which the optimiser has while that batch is in use."""
    for rate, batch in zip(rates, batches, strict=False):
        set_rate(optimiser, rate)
        yield batch
