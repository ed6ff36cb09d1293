"""The onboarding study: each run is one seed of the whole procedure, with all its baselines.

Only here do the labels of the joining site's pool count, and only for scoring.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from torch import Tensor

from ffscil.protocol.history import Stored
from ffscil.protocol.metrics import harmonic
from ffscil.runs.record import require_keys
from ffscil.studies.findings import Findings
from ffscil.studies.record import StudyRecord
from ffscil.studies.run import Trial
from ffscil.studies.sources import Setup, Source
from ffscil.studies.study import Study
from ffscil.tensors import Tensors, group_of

from .bundle import BUNDLE_FILE, Bundle, class_summaries, read_bundle
from .data import Split, Table, all_at_sites, load_source, split
from .federation import BaseFederation, Records, logits
from .joining import TRAINED, UNASSIGNED, Discovery, discover, expand, retain
from .report import LABELS, add_results
from .settings import OnboardingSettings

METHODS = ("fine-tuning", "lwf", "ewc", "global", "local", "dual")
Scores = dict[str, float]
ALL_RECORDS_DIR = "all-records"  # below the run, for the checkpoint of the federation that has every record


def matched_classes(groups: Tensor, labels: Tensor, count: int, arriving: Sequence[int]) -> list[int]:
    """Find the class that each group stands for, by Hungarian matching. A spare group stands for none."""
    overlap = [[int(((groups == group) & (labels == label)).sum()) for label in arriving] for group in range(count)]
    classes = [UNASSIGNED] * count
    if not count:
        return []
    for group, at in zip(*linear_sum_assignment(overlap, maximize=True), strict=True):
        classes[group] = arriving[at] if overlap[group][at] else UNASSIGNED
    return classes


def percent(right: Tensor) -> float:
    return 100 * float(right.float().mean())


@dataclass(frozen=True)
class Scorer:
    trial: Trial
    state: Tensors
    split: Split
    old: int
    settings: OnboardingSettings

    def figures(self) -> dict[str, Any]:
        test, pool = self.split.test, self.split.pool
        familiar = test[test.labels < self.old]
        found = discover(self.state, pool.values, self.settings)
        figures: dict[str, Any] = {
            "before": percent(logits(group_of(self.state, "model"), familiar.values).argmax(1) == familiar.labels),
            "acceptance": percent(~found.screening.flagged[pool.labels < self.old]),
        }
        arriving = pool.labels[pool.labels >= self.old].unique().tolist()
        if not arriving:
            return figures
        patterns = [pattern for size in range(len(arriving)) for pattern in combinations(arriving, size + 1)]

        def over_patterns(method: str, weight: float = 0.0) -> Scores:
            curves = [self._labelled(pattern, len(pool), found.kept, method, weight) for pattern in patterns]
            by_round = [
                {key: fmean(s[key] for s in scores) for key in scores[0]} for scores in zip(*curves, strict=True)
            ]
            return max(by_round, key=itemgetter("validation")) | {"weight": weight}

        weights = {"lwf": self.settings.lwf_weights, "ewc": self.settings.ewc_weights}
        sweeps = {name: [over_patterns(name, weight) for weight in values] for name, values in weights.items()}
        labelled = {
            method: max(sweeps[method], key=itemgetter("validation")) if method in sweeps else over_patterns(method)
            for method in METHODS
        }
        classes = matched_classes(found.groups, pool.labels, found.count, arriving)

        def end_to_end(method: str) -> Scores:
            curve = self._adapted(found.arrivals, classes, arriving, found.kept, method, labelled[method]["weight"])
            return next(scores for scores in curve if scores["rounds"] == labelled[method]["rounds"])

        def budget(labelled_records: int, retained: int) -> Scores:
            kept = retain(pool.values, found.screening, retained)
            return self._labelled(arriving, labelled_records, kept, "local")[-1]

        side = self.settings.grid_side
        return figures | {
            "screening": self._screening(found),
            "grouping": self._grouping(found) | {"arriving": len(arriving)},
            "sweeps": sweeps,
            "labelled": labelled,
            "end_to_end": {method: end_to_end(method) for method in METHODS},
            "grid": [[budget(n, b) for n in range(1, side + 1)] for b in range(side + 1)],
        }

    def _labelled(
        self, pattern: Sequence[int], most: int, kept: Records, method: str, weight: float = 0.0
    ) -> list[Scores]:
        pool = self.split.pool
        parts = [pool.values[pool.labels == label][:most] for label in pattern]
        arrivals = Records.joined(
            [Records(part, torch.full((len(part),), self.old + at)) for at, part in enumerate(parts)]
        )
        return self._adapted(arrivals, pattern, pattern, kept, method, weight)

    def _adapted(
        self,
        arrivals: Records,
        classes: Sequence[int],
        arriving: Sequence[int],
        kept: Records,
        method: str,
        weight: float,
    ) -> list[Scores]:
        """Score the last round. A baseline may stop after any, since its loss lets new outputs swamp the old."""
        settings, is_baseline = self.settings, method not in TRAINED
        if is_baseline:
            settings = settings.model_copy(update={"adaptation_rate": settings.baseline_rate})
        with self.trial.seeded("new outputs"):
            models = list(enumerate(expand(self.state, arrivals, len(classes), kept, method, settings, weight), 1))
        meanings = torch.tensor([*range(self.old), *classes])

        def accuracies(model: Tensors, records: Records) -> tuple[float, float]:
            right = meanings[logits(model, records.values).argmax(1)] == records.labels
            is_new = torch.isin(records.labels, torch.tensor(arriving))
            return percent(right[records.labels < self.old]), percent(right[is_new])

        def scores(rounds: int, model: Tensors) -> Scores:
            old, new = accuracies(model, self.split.test)
            validation = harmonic(*accuracies(model, self.split.validation))
            return {"old": round(old, 4), "new": round(new, 4), "validation": round(validation, 4), "rounds": rounds}

        return [scores(*one) for one in (models if is_baseline else models[-1:])]

    def _screening(self, found: Discovery) -> Scores:
        screening, is_new = found.screening, self.split.pool.labels >= self.old
        scores = {
            "experts": screening.scores,
            "softmax": -screening.logits.cpu().double().log_softmax(1).amax(1),  # in fp32, confident answers all tie
            "energy": -screening.logits.logsumexp(1),
        }
        areas = {name: float(roc_auc_score(is_new.cpu(), score.cpu())) for name, score in scores.items()}
        return areas | {"recall": percent(screening.flagged[is_new])}

    def _grouping(self, found: Discovery) -> dict[str, float | None]:
        assigned, flagged = found.groups != UNASSIGNED, int(found.screening.flagged.sum())
        agreement = adjusted_rand_score(self.split.pool.labels[assigned].cpu(), found.groups[assigned].cpu())
        return {
            "flagged": flagged,
            "groups": found.count,
            "unassigned": flagged - int(assigned.sum()),
            "ari": float(agreement) if found.count else None,
        }


class StoredScores(Stored):
    old: float
    new: float
    validation: float
    rounds: float


class WeightedScores(StoredScores):
    weight: float


class ScreeningScores(Stored):
    experts: float
    softmax: float
    energy: float
    recall: float


class Grouping(Stored):
    arriving: int
    flagged: int
    groups: int
    unassigned: int
    ari: float | None


class BaseFigures(Stored):
    before: float
    acceptance: float
    old_classes: list[str]
    arriving_classes: list[str]


class ArrivalFigures(Stored):
    screening: ScreeningScores
    grouping: Grouping
    sweeps: dict[str, list[WeightedScores]]
    labelled: dict[str, StoredScores]
    end_to_end: dict[str, StoredScores]
    grid: list[list[StoredScores]]


def _federated(trial: Trial, settings: OnboardingSettings, table: Table, sites: list[Records]) -> Tensors:
    federation = BaseFederation(settings, len(table.columns), table.old)
    return trial.federate(federation, federation.initial_state, federation.phases(), lambda _: enumerate(sites))


class Onboarding(Study):
    Settings = OnboardingSettings
    own_datasets = ("csv", "bearings")

    def dataset_at(self, data: Path) -> str | None:
        return "csv" if data.is_file() or data.suffix.lower() in (".csv", ".tsv") else None

    def source(self, setup: Setup, settings: OnboardingSettings) -> Source:
        source = load_source(setup, settings)
        return source if settings.arriving else replace(source, extras=["bundle of all records"])

    def measure(self, trial: Trial, settings: OnboardingSettings, content: Table) -> dict[str, Any]:
        parts = split(content, settings, trial.seed, trial.compute.device)
        state, sites = _federated(trial, settings, content, parts.sites), parts.sites
        shipped = state
        if not settings.arriving:
            # This run is for its bundle. Half of the records would miss some of the conditions that the file covers.
            sites = all_at_sites(content, settings, trial.compute.device)
            (folder := trial.directory / ALL_RECORDS_DIR).mkdir(exist_ok=True)
            shipped = _federated(replace(trial, directory=folder), settings, content, sites)
        disclosed = shipped | class_summaries(shipped, sites)
        Bundle(disclosed, content.columns, content.names[: content.old], settings).write(trial.directory / BUNDLE_FILE)
        with trial.seeded("scoring"):
            figures = Scorer(trial, state, parts, content.old, settings).figures()
        return figures | {"old_classes": content.names[: content.old], "arriving_classes": content.names[content.old :]}

    @staticmethod
    def check_figures(record: StudyRecord) -> None:
        if not BaseFigures.model_validate(record.figures, strict=True).arriving_classes:
            return
        figures, settings = ArrivalFigures.model_validate(record.figures, strict=True), record.settings
        require_keys("labelled", figures.labelled, LABELS)
        require_keys("end_to_end", figures.end_to_end, LABELS)
        weights = {name: [scores.weight for scores in sweep] for name, sweep in figures.sweeps.items()}
        if weights != {"lwf": settings["lwf_weights"], "ewc": settings["ewc_weights"]}:
            raise ValueError("its sweeps do not match its settings")
        widths = {len(row) for row in figures.grid}
        if widths != {len(figures.grid) - 1} or len(figures.grid) - 1 != settings["grid_side"]:
            raise ValueError("its grid does not match its settings")

    def check_files(self, directory: Path) -> None:
        read_bundle(directory / BUNDLE_FILE)

    def describe(self, findings: Findings) -> None:
        add_results(findings)
