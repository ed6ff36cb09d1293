"""The Gaussian mechanism: how much noise a privacy budget needs, and noisy class statistics.

One image adds a vector of length at most `clip` to the sums, 1 to the counts, and at most clip^2 to the triangle of the
Gram matrix. Each part's noise is that bound times z / sqrt(share). The shares sum to 1, so the three together are one
Gaussian release with the noise multiplier z. Where a site caps its images, one file more or less may swap one image for
another of its class. That moves the sums by up to 2 clip, and the Gram matrix by up to sqrt(2) clip^2.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ffscil.addons.grams import gram_from_root, scatter_root, triangle
from ffscil.errors import UserError
from ffscil.maths import total_of
from ffscil.tensors import Tensors

RandomBytes = Callable[[int], bytes]
UNIFORM_BITS = 52
# Opacus's own Renyi orders end at 63, which is too few for an epsilon near 0.1.
HIGHER_ORDERS = [2**power for power in range(6, 15)]


@cache
def noise_multiplier(epsilon: float, delta: float, releases: int) -> float:
    """Find the noise's standard deviation, over the sensitivity, with which so many releases keep the budget.

    The server knows which sites it has drawn, so their sampling hides nothing and the sample rate is 1.
    """
    from opacus.accountants import RDPAccountant  # late, since it takes seconds
    from opacus.accountants.utils import get_noise_multiplier

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimal order")  # the bound is then loose, and still holds
            return get_noise_multiplier(
                target_epsilon=epsilon,
                target_delta=delta,
                sample_rate=1.0,
                steps=releases,
                accountant="rdp",
                epsilon_tolerance=epsilon / 1000,
                alphas=[*RDPAccountant.DEFAULT_ALPHAS, *HIGHER_ORDERS],
            )
    except ValueError as error:
        raise UserError(
            f"The accountant finds no noise that meets privacy.epsilon={epsilon:g} with privacy.delta={delta:g}. "
            "Raise one of them."
        ) from error


def noisy(exact: Tensor, deviation: float, random_bytes: RandomBytes) -> Tensor:
    """Add noise in fp64 and round to fp32, so that the last bits of the result say little about the exact value.

    Each draw takes bytes of its own. A generator's seed would be far too short a secret: torch's keeps 32 bits.
    """
    words = np.frombuffer(random_bytes(8 * math.prod(exact.shape)), "<u8") >> np.uint64(64 - UNIFORM_BITS)
    uniform = torch.from_numpy((words + 0.5) / 2**UNIFORM_BITS)
    return (exact.cpu().double() + deviation * torch.special.ndtri(uniform).view(exact.shape)).float()


COUNTS_SHARE, GRAM_SHARE = 0.05, 0.15
SUMS, COUNTS, GRAM = "noisy sums", "noisy counts", "noisy gram"


def deviations(multiplier: float, clip: float, gram: bool, swaps: bool = False) -> dict[str, float]:
    """Return the standard deviation of the noise on each part. With `swaps`, it also covers a replaced image."""
    bounds, shares = {SUMS: clip, COUNTS: 1.0, GRAM: clip**2}, {COUNTS: COUNTS_SHARE}
    if swaps:
        bounds |= {SUMS: 2 * clip, GRAM: math.sqrt(2) * clip**2}
    if gram:
        shares[GRAM] = GRAM_SHARE
    shares[SUMS] = 1 - sum(shares.values())
    return {name: multiplier * bounds[name] / math.sqrt(share) for name, share in shares.items()}


def clipped_statistics(features: Tensor, labels: Tensor, classes: list[int], clip: float, gram: bool) -> Tensors:
    """Sum the clipped features, with a row for each of `classes`, which must include every label."""
    rows = features.cpu().double().flatten(1).nan_to_num(0, 0, 0)
    rows = rows * (clip / rows.norm(dim=1, keepdim=True)).clamp(max=1)
    members = (labels.cpu() == torch.tensor(classes, device="cpu")[:, None]).double()
    statistics = {SUMS: (members @ rows).view(len(classes), *features.shape[1:]), COUNTS: members.sum(1)}
    if gram:
        statistics[GRAM] = triangle(rows.T @ rows)
    return statistics


def noisy_report(statistics: Tensors, classes: list[int], noise: dict[str, float], random: RandomBytes) -> Tensors:
    report = {name: noisy(exact, noise[name], random) for name, exact in statistics.items()}
    return report | {"classes": torch.tensor(classes, dtype=torch.int32)}


def pooled_report(reports: list[Tensors], noise: dict[str, float], clip: float) -> Tensors:
    """Pool noisy reports into one message for the method. That uses only what was released, and costs no privacy."""
    classes, places = torch.cat([report["classes"] for report in reports]).unique(return_inverse=True)

    def by_class(name: str) -> Tensor:
        rows = torch.cat([report[name] for report in reports])
        return rows.new_zeros(len(classes), *rows.shape[1:]).index_add(0, places, rows)

    sums, counts = by_class(SUMS), by_class(COUNTS).round().clamp(min=1)
    means = sums / counts.view(-1, *[1] * (sums.dim() - 1))
    message = {"classes": classes, "counts": counts.int(), "sums": sums, "means": means}
    if GRAM in noise:
        # Noise alone gives eigenvalues up to this size, of either sign, so smaller ones say nothing.
        edge = 2 * noise[GRAM] * math.sqrt(len(reports) * means.shape[1])
        root = scatter_root(total_of(reports, GRAM), means, counts, edge)
        longest = clip * math.sqrt(counts.sum())  # that the root of so many clipped features can be
        root *= longest / max(float(root.norm()), longest)
        message["gram"] = gram_from_root(root, means, counts)
    return message
