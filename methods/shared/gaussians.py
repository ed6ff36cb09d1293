"""Gaussians of each class's features, and a linear head that the server trains on draws from them."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.method import Tensors

from .prototypes import class_means

STATISTICS = ("classes", "counts", "means", "spreads")
LEAST_VARIANCE = 1e-8
LOGIT_TEMPERATURE = 0.1


def class_statistics(features: Tensor, labels: Tensor, full: bool) -> Tensors:
    """Compute each class's count, mean and unbiased variances, or with `full` its covariance's upper triangle.

    They are in the column "spreads", and are zero for one image.
    """
    classes, means, counts = class_means(features, labels)
    centred = features - means[torch.searchsorted(classes, labels)]
    members = (labels == classes[:, None]).to(features.dtype)
    if full:
        rows, columns = torch.triu_indices(features.shape[1], features.shape[1])
        scatters = torch.stack([(centred[member > 0].T @ centred[member > 0])[rows, columns] for member in members])
    else:
        scatters = members @ centred.square()
    spreads = scatters / (counts - 1).clamp(min=1)[:, None]
    return {"classes": classes.int(), "counts": counts.int(), "means": means, "spreads": spreads}


def joined(tables: list[Tensors], names: tuple[str, ...]) -> Tensors:
    """Join the tables' rows, one after another."""
    return {name: torch.cat([table[name] for table in tables]) for name in names}


def rows_where(table: Tensors, mask: Tensor) -> Tensors:
    rows = mask.nonzero()[:, 0]
    return {name: column[rows] for name, column in table.items()}


def within_class_spread(statistics: Tensors) -> Tensor:
    """Pool the rows' variances or covariances, each weighted by its count less one. Single images give zero."""
    weights = (statistics["counts"] - 1).float()
    return weights @ statistics["spreads"] / weights.sum().clamp(min=1)


def covariance_root(triangle: Tensor, width: int) -> Tensor:
    """Find a matrix R with R^T R = the covariance. Unlike Cholesky's factor, it exists for few images too."""
    rows, columns = torch.triu_indices(width, width, device="cpu")
    covariance = torch.zeros(width, width, dtype=torch.float64, device="cpu")
    covariance[rows, columns] = triangle.cpu().double()
    values, vectors = torch.linalg.eigh(covariance, UPLO="U")
    return (vectors * (values.clamp(min=0) + LEAST_VARIANCE).sqrt()).T.float().to(triangle.device)


def gaussians_of(statistics: Tensors, full: bool, widening: float = 1.0) -> Tensors:
    """Replace the rows' variances or covariances by their square roots. `widening` multiplies only variances."""
    spreads, width = statistics["spreads"], statistics["means"].shape[1]
    if full:
        roots = spreads.new_empty(len(spreads), width, width)
        for row, triangle in enumerate(spreads):
            roots[row] = covariance_root(triangle, width)
    else:
        roots = (widening * (spreads + LEAST_VARIANCE)).sqrt()
    return {name: statistics[name] for name in ("classes", "counts", "means")} | {"roots": roots}


def draw(gaussians: Tensors, count: int) -> tuple[Tensor, Tensor]:
    """Draw features and their classes: a class uniformly, one of its Gaussians by its count, and a point from that."""
    classes, counts, roots = gaussians["classes"].long(), gaussians["counts"].float(), gaussians["roots"]
    images_of_class = (classes == classes[:, None]).float() @ counts
    chosen = torch.multinomial(counts / images_of_class, count, replacement=True)
    noise = torch.randn(count, roots.shape[1])
    if roots.dim() == 2:
        noise *= roots[chosen]
    else:
        for row, root in enumerate(roots):
            noise[chosen == row] = noise[chosen == row] @ root
    return gaussians["means"][chosen] + noise, classes[chosen]


def drawn_batches(gaussians: Tensors, classes: Tensor, per_class: int, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield one epoch of new draws. The labels are positions in `classes`, which is sorted."""
    features, labels = draw(gaussians, per_class * len(classes))
    yield from zip(features.split(size), torch.searchsorted(classes, labels).split(size), strict=True)


def normalised_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute CE(z / (0.1 |z|), c). No head can lower it by making its rows longer."""
    return functional.cross_entropy(functional.normalize(logits) / LOGIT_TEMPERATURE, labels)
