"""record.json: all that is kept of a finished run, and the only source of tables."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ffscil.errors import UserError
from ffscil.protocol import metrics
from ffscil.protocol.shape import Shape

FORMAT_VERSION = 1
RECORD_FILE = "record.json"


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Score(Stored):
    correct: list[int]  # per class
    routed: int | None  # test images sent to their own task's prompt
    novel_loss: float | None


class Session(Stored):
    total: list[int]  # test images per class
    protocols: dict[str, Score]
    by_batch_size: dict[int, Score]  # `released` in the last session, for methods that it affects

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        for score in (*self.protocols.values(), *self.by_batch_size.values()):
            if not all(0 <= right <= total > 0 for right, total in zip(score.correct, self.total, strict=True)):
                raise ValueError("the counts of correct and total images disagree")
        return self


class Exchange(Stored):
    task: int
    round: int
    phase: str
    clients: list[int]
    bytes_down: int  # summed over the clients
    bytes_up: int
    trained_values: int  # the most of any one client
    shared_values: int
    losses: dict[str, float]  # mean over the clients


class History(Stored):
    """What has been measured so far."""

    sessions: list[Session] = []
    exchanges: list[Exchange] = []
    train_seconds: list[float] = []  # per task
    test_seconds: list[float] = []
    peak_memory_bytes: int = 0
    peak_device_bytes: int = 0
    shared_cores: bool = False  # other work used the processor, so the times are too long

    def metrics_at(self, session: int, protocol: str) -> dict[str, float | None]:
        total, score = self.sessions[session].total, self.sessions[session].protocols[protocol]
        routing = None if score.routed is None else 100 * score.routed / sum(total)
        figures = metrics.session_metrics(score.correct, total, len(self.sessions[0].total))
        return figures | {"routing": routing, "novel_loss": score.novel_loss}


class Record(History):
    format_version: int
    run: str
    method: str
    method_version: int
    label: str
    trainable: str
    backbone: str
    profile: str
    dataset: str
    data_fingerprint: str
    settings: dict[str, Any]
    variant: dict[str, Any]
    shape: Shape
    never_held: list[int]
    clients: int
    clients_per_round: int
    holdings: dict[int, dict[int, int]]  # by client and class, the images held in the rounds that drew it
    partial_data: bool
    data_notes: list[str]
    notes: list[str]
    provenance: dict[str, Any]
    finished: str

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if [len(session.total) for session in self.sessions] != [task.stop for task in self.shape.tasks]:
            raise ValueError("its sessions do not match its tasks")
        if not {"seed", "shots"} <= self.settings.keys() or any(
            metrics.STRICT not in s.protocols for s in self.sessions
        ):
            raise ValueError("settings or scores are missing")
        return self

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    def row(self, protocol: str, metric: str = "accuracy") -> list[float]:
        """The metric in each session that has it."""
        figures = (self.metrics_at(session, protocol)[metric] for session in range(len(self.sessions)))
        return [figure for figure in figures if figure is not None]

    def task_matrix(self, protocol: str) -> list[list[float]]:
        stops = [task.stop for task in self.shape.tasks]
        return [metrics.task_accuracies(s.protocols[protocol].correct, s.total, stops) for s in self.sessions]


def read_record(run_dir: Path) -> Record:
    path = run_dir / RECORD_FILE
    if not path.is_file():
        raise UserError(f"{run_dir} has no {RECORD_FILE}. Name the directory of a finished run, which `run` prints.")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format {stored['format_version']}, from a newer ffscil. Upgrade to read it.")
        return Record.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        cause = repr(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
        raise UserError(
            f"The record {path} is damaged ({cause}). Restore it, or delete that file and repeat the run's command, "
            "which rebuilds it from the checkpoint if there is one."
        ) from error
