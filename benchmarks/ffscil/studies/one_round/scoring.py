"""Accuracy, calibration and risk on fresh episodes."""

import math
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional

from ffscil.tensors import Tensors

from .learners import Learner
from .population import Purpose

BINS = 10


def reliability(confidence: Tensor, right: Tensor) -> list[list[float]]:
    """For each of ten equal bins of confidence: the count, and the sums of confidence and of right answers."""
    members = functional.one_hot((confidence * BINS).ceil().long().clamp(1, BINS) - 1, BINS).double()
    return (
        members.T @ torch.stack([torch.ones_like(confidence), confidence, right.to(confidence)], 1).double()
    ).tolist()


def calibration_error(bins: list[list[float]]) -> float:
    return sum(abs(confidence - right) for _, confidence, right in bins) / sum(count for count, _, _ in bins)


def probability_scores(logits: Tensor, labels: Tensor) -> dict[str, Any]:
    probabilities = logits.softmax(1)
    confidence, answers = probabilities.max(1)
    bins = reliability(confidence, answers == labels)
    return {
        "nll": float(functional.cross_entropy(logits, labels)),
        "brier": float((probabilities - functional.one_hot(labels, logits.shape[1])).square().sum(1).mean()),
        "ece": calibration_error(bins),
        "reliability": [[round(value, 2) for value in one] for one in bins],
    }


def fitted_scale(scores: Tensor, labels: Tensor) -> float:
    """Square-loss outputs are no logits, so they get the scale with the least log loss."""
    found = minimize_scalar(
        lambda power: float(functional.cross_entropy(math.exp(power) * scores, labels)),
        bounds=(-3, 9),
        method="bounded",
    )
    return math.exp(found.x)


@torch.no_grad()
def _answers(learner: Learner, state: Tensors, purpose: Purpose) -> tuple[Tensor, Tensor]:
    """Predictions and targets, as (client, query, output)."""
    settings = learner.settings
    count = settings.test_episodes if purpose == "test" else max(1, settings.test_episodes // 3)
    episodes = [
        learner.population.episode(c, number, purpose) for c in range(settings.clients) for number in range(count)
    ]
    predictions = torch.cat([learner.personalised(state, episode) for episode in episodes])
    targets = torch.cat([episode.query_targets for episode in episodes])
    return predictions.cpu().unflatten(0, (settings.clients, -1)), targets.cpu().unflatten(0, (settings.clients, -1))


def evaluate(learner: Learner, state: Tensors) -> dict[str, Any]:
    (checked, expected), (predictions, targets) = (_answers(learner, state, one) for one in ("validation", "test"))
    if truth := learner.population.truth:
        risks = (predictions - targets).square().mean((1, 2)).numpy()
        return {
            "validation": float((checked - expected).square().mean()),
            "mean": float(risks.mean()),
            "tail": float(np.percentile(risks, 90)),
            "span": float((state["basis"].T @ truth["basis"]).square().sum() / truth["basis"].shape[1]),
        }
    labels, scale = targets.argmax(2), fitted_scale(checked.flatten(0, 1), expected.argmax(2).flatten())
    accuracies = 100 * (predictions.argmax(2) == labels).double().mean(1).numpy()
    return {
        "validation": 100 * float((checked.argmax(2) == expected.argmax(2)).double().mean()),
        "mean": float(accuracies.mean()),
        "tail": float(np.percentile(accuracies, 10)),
    } | probability_scores(scale * predictions.flatten(0, 1), labels.flatten())
