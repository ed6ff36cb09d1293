"""What a finished run of the one-round study must hold."""

from typing import Annotated

from pydantic import Field

from ffscil.protocol.history import Stored, Tally
from ffscil.studies.record import StudyRecord

from .scoring import BINS

Bin = Annotated[list[float], Field(min_length=3, max_length=3)]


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


def check_figures(record: StudyRecord) -> None:
    model = RiskFigures if record.dataset == "synthetic" else AccuracyFigures
    model.model_validate(record.figures, strict=True)
