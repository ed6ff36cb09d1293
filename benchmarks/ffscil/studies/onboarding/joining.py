"""What the joining site does alone: screen, group and expand. No step here sees a label of its pool."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from sklearn.cluster import DBSCAN
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score
from sklearn.neighbors import NearestNeighbors
from torch import Tensor
from torch.nn import functional

from ffscil.errors import RunFailed
from ffscil.io import limits
from ffscil.tensors import Tensors, group_of

from .federation import Records, descent, layer, logits, logits_of, novelty, reconstruction_errors, represent
from .settings import JoiningSettings

UNASSIGNED = -1
SAMPLE = 300  # points in a Gaussian draw, at most
LWF_TEMPERATURE = 2.0
EVERY_LAYER = ("first", "second", "old", "new")
# Prototypes live in the representation, so it must stay as it is wherever they are used.
TRAINED = {"global": ("second", "new"), "dual": ("second", "new"), "local": ("first", "second", "new")}


@dataclass(frozen=True)
class Screening:
    scores: Tensor
    flagged: Tensor
    representations: Tensor
    logits: Tensor


def screen(state: Tensors, values: Tensor) -> Screening:
    model = group_of(state, "model")
    representations = represent(model, values)
    scores = novelty(reconstruction_errors(group_of(state, "experts"), representations), state["screen/typical"])
    return Screening(scores, scores > state["screen/threshold"], representations, logits_of(model, representations))


def group(representations: Tensor, settings: JoiningSettings) -> Tensor:
    """Give each flagged record's group, or UNASSIGNED.

    A few points of one long cloud also fall into groups by chance. So the groups must stand apart better than those of
    every draw from a Gaussian of the same shape, or else the records form a single group.
    """
    cure = "Onboard a sample, and classify the rest with the expanded bundle."
    limits.require_at_most(len(representations), limits.GROUPED_RECORDS, "unfamiliar records", "The site", cure)
    points = representations.cpu().double().numpy()
    groups = np.full(len(points), UNASSIGNED)
    if len(points) >= settings.neighbours:
        if np.ptp(points, axis=0).any():
            points = PCA(min(settings.components, *points.shape), svd_solver="full").fit_transform(points)
        candidates = partitions(points, settings.neighbours)
        groups = max(candidates, key=partial(separation, points))
        size = (settings.chance_draws, min(len(points), SAMPLE), points.shape[1])
        clouds = np.random.default_rng(0).normal(size=size) * points.std(0)
        by_chance = (separation(cloud, one) for cloud in clouds for one in partitions(cloud, settings.neighbours))
        if separation(points, groups) <= max(by_chance):
            groups = np.minimum(candidates[-3], 0)  # the sparsest tenth may stay out
    return torch.from_numpy(groups).to(representations.device)


def partitions(points: np.ndarray, neighbours: int) -> list[np.ndarray]:
    """Run DBSCAN at radii that span the points' own spacing."""
    spacing = NearestNeighbors(n_neighbors=neighbours).fit(points).kneighbors(points)[0][:, -1]
    radii = np.quantile(spacing, np.linspace(0.2, 1, 17)) * (1 + 1e-6) + 1e-9
    return [DBSCAN(radius, min_samples=neighbours).fit_predict(points) for radius in radii]


def separation(points: np.ndarray, groups: np.ndarray) -> float:
    """Give the mean silhouette, where an unassigned record counts as 0."""
    assigned = groups != UNASSIGNED
    if not 0 < groups.max() < assigned.sum() - 1:
        return 0.0
    return float(silhouette_score(points[assigned], groups[assigned]) * assigned.mean())


def retain(values: Tensor, screening: Screening, per_class: int) -> Records:
    """Keep the most familiar of the accepted records, under the model's own labels."""
    order = screening.scores.argsort(stable=True)
    accepted = Records(values, screening.logits.argmax(1))[order[~screening.flagged[order]]]
    return accepted[accepted.places() < per_class] if len(accepted) else accepted


def lwf_loss(new_logits: Tensor, old_logits: Tensor) -> Tensor:
    """Compute the distillation loss on the old outputs (Li and Hoiem, 2016), as the mean KL divergence."""
    student = (new_logits[:, : old_logits.shape[1]] / LWF_TEMPERATURE).log_softmax(1)
    teacher = (old_logits / LWF_TEMPERATURE).log_softmax(1)
    return (teacher.exp() * (teacher - student)).sum(1).mean()


def ewc_loss(weights: Tensors, anchors: Tensors, fisher: Tensors) -> Tensor:
    """Compute EWC's penalty (Kirkpatrick et al., 2017). Its factor of one half is left to the weight."""
    return torch.stack([(fisher[name] * (weights[name] - anchors[name]) ** 2).sum() for name in fisher]).sum()


def expand(
    state: Tensors,
    arrivals: Records,
    outputs: int,
    kept: Records,
    method: str,
    settings: JoiningSettings,
    weight: float = 0.0,
) -> list[Tensors]:
    """Add `outputs` outputs, and give the model after each round. The arrivals' labels follow the old classes'."""
    model = group_of(state, "model")
    if not outputs:
        return [model] * settings.adaptation_rounds
    old_logits, fisher = logits(model, arrivals.values), group_of(state, "fisher")
    sites, classes, _ = state["prototypes"].shape
    prototypes = Records(state["prototypes"].flatten(0, 1), torch.arange(classes).repeat(sites))

    terms: list[Callable[[Tensors, Tensor], Tensor]] = [lambda _, z: functional.cross_entropy(z, arrivals.labels)]
    if method in ("global", "dual"):
        terms.append(
            lambda weights, _: (
                settings.prototype_weight
                * functional.cross_entropy(logits_of(weights, prototypes.values), prototypes.labels)
            )
        )
    if method in ("local", "dual") and len(kept):
        terms.append(lambda weights, _: functional.cross_entropy(logits(weights, kept.values), kept.labels))
    if method == "lwf":
        terms.append(lambda _, z: weight * lwf_loss(z, old_logits))
    if method == "ewc":
        terms.append(lambda weights, _: weight * ewc_loss(weights, model, fisher))

    def loss(weights: Tensors) -> Tensor:
        z = logits(weights, arrivals.values)
        return torch.stack([term(weights, z) for term in terms]).sum()

    grown = model | layer("new", len(model["second.bias"]), outputs)
    rounds = descent(grown, TRAINED.get(method, EVERY_LAYER), loss, settings.adaptation_steps, settings.adaptation_rate)
    models = [grown | learned for learned in islice(rounds, settings.adaptation_rounds)]
    # Weights may be finite, and yet so large that the outputs are not.
    if not all(tensor.isfinite().all() for tensor in (*models[-1].values(), logits(models[-1], arrivals.values))):
        rate = "adaptation_rate" if method in TRAINED else "baseline_rate"
        raise RunFailed(f"The expanded model is NaN or infinite, so there is no result. Lower {rate}.")
    return models


@dataclass(frozen=True)
class Discovery:
    """What screening and grouping have found in a site's records."""

    screening: Screening
    groups: Tensor  # for each record of the pool
    count: int
    arrivals: Records
    kept: Records


def discover(state: Tensors, values: Tensor, settings: JoiningSettings) -> Discovery:
    screening = screen(state, values)
    groups = torch.full((len(values),), UNASSIGNED)
    groups[screening.flagged] = group(screening.representations[screening.flagged], settings)
    return discovery(values, screening, groups, settings)


def discovery(values: Tensor, screening: Screening, groups: Tensor, settings: JoiningSettings) -> Discovery:
    """Collect the records that an expansion trains on, given each record's group."""
    arrivals = Records(values, screening.logits.shape[1] + groups)[groups != UNASSIGNED]
    return Discovery(screening, groups, int(groups.max()) + 1, arrivals, retain(values, screening, settings.retained))
