"""The one-round study: each run trains one method, and scores its accuracy, calibration or risk on fresh episodes."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from ffscil.errors import UserError
from ffscil.method import Phase
from ffscil.protocol.history import Stored, Tally
from ffscil.studies.findings import Findings
from ffscil.studies.record import StudyRecord
from ffscil.studies.run import Trial
from ffscil.studies.sources import Setup, Source
from ffscil.studies.study import Changes, Study
from ffscil.tensors import Tensors

from .data import Classes, Episode, Pools, Population, Purpose, Synthetic, load_source
from .learners import LEARNERS, Learner
from .report import add_results
from .settings import OneRoundSettings, comparisons, law, sweeps

BINS = 10
Bin = Annotated[list[float], Field(min_length=3, max_length=3)]
LEAST_WIDTH = 8  # the law's largest rank


def reliability(confidence: Tensor, right: Tensor) -> list[list[float]]:
    """Give each of ten equal bins of confidence its count, and its sums of confidence and of right answers."""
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
    """Give the predictions and the targets, as (client, query, output)."""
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


class Figures(Stored):
    mean: float
    tail: float
    flops: Tally
    episodes: Annotated[Tally, Field(gt=0)]


class RiskFigures(Figures):
    span: float


class AccuracyFigures(Figures):
    nll: float
    brier: float
    ece: float
    reliability: Annotated[list[Bin], Field(min_length=BINS, max_length=BINS)]


class OneRound(Study):
    Settings = OneRoundSettings
    own_datasets = ("synthetic", "clinc150")

    def dataset_at(self, data: Path) -> str | None:
        return "clinc150" if (data / "data_full.json").is_file() else None

    def cases(self, setup: Setup) -> list[Changes]:
        swept = [case for group in sweeps(setup.settings).values() for case in group]
        of_law = law() if setup.dataset == "synthetic" else []
        return [*comparisons(), *swept, *of_law]

    def source(self, setup: Setup, settings: OneRoundSettings) -> Source:
        if setup.dataset == "synthetic" and max(2 * settings.rank, settings.true_rank, LEAST_WIDTH) > settings.width:
            raise UserError(f"width must be at least {LEAST_WIDTH}, true_rank and twice rank. Raise it.")
        return load_source(setup, settings)

    def measure(self, trial: Trial, settings: OneRoundSettings, content: Pools | None) -> dict[str, Any]:
        with trial.seeded("population"):
            population: Population = (
                Classes(settings, trial.seed, content, trial.compute.device)
                if content
                else Synthetic(settings, trial.seed)
            )
        learner = LEARNERS[settings.method](settings, population)

        def episodes(clients: list[int], phase: Phase) -> list[Episode]:
            with trial.compute.device:
                return [population.episode(client, phase.round, "train") for client in clients]

        def clients(phase: Phase) -> Iterator[tuple[int, list[Episode]]]:
            if settings.method == "oracle":
                yield 0, episodes(list(range(settings.clients)), phase)
            else:
                yield from ((client, episodes([client], phase)) for client in population.drawn(phase.round))

        phases = learner.phases()
        state = trial.federate(learner, learner.initial_state, phases, clients)
        with trial.seeded("scoring"):
            figures = evaluate(learner, state)
            with FlopCounterMode(display=False) as counter:
                for phase in phases[: len(phases) // settings.rounds]:
                    learner.client_update(learner.broadcast(state, phase), {}, episodes([0], phase), phase)
        return figures | {"flops": counter.get_total_flops(), "episodes": settings.rounds * len(population.drawn(0))}

    @staticmethod
    def check_figures(record: StudyRecord) -> None:
        model = RiskFigures if record.dataset == "synthetic" else AccuracyFigures
        model.model_validate(record.figures, strict=True)

    def describe(self, findings: Findings) -> None:
        add_results(findings)
