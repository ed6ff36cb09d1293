"""What a finished run of the FedTPG study must hold."""

from typing import Annotated

from pydantic import Field

from ffscil.protocol.history import Stored, Tally
from ffscil.studies.record import StudyRecord


class Scores(Stored):
    local: float
    base: float
    new: float


class Figures(Stored):
    accuracy: Annotated[dict[str, Scores], Field(min_length=1)]  # by data set
    clients: Tally
    parameters: Tally


def check_figures(record: StudyRecord) -> None:
    Figures.model_validate(record.figures, strict=True)
