"""What a finished run of the onboarding study must hold."""

from pathlib import Path

from ffscil.protocol.history import Stored
from ffscil.runs.record import require_keys
from ffscil.studies.record import StudyRecord

from .bundle import BUNDLE_FILE, read_bundle
from .report import LABELS


class Scores(Stored):
    old: float
    new: float
    validation: float
    rounds: float


class WeightedScores(Scores):
    weight: float


class Screening(Stored):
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
    screening: Screening
    grouping: Grouping
    sweeps: dict[str, list[WeightedScores]]
    labelled: dict[str, Scores]
    end_to_end: dict[str, Scores]
    grid: list[list[Scores]]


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


def check_files(directory: Path) -> None:
    read_bundle(directory / BUNDLE_FILE)
