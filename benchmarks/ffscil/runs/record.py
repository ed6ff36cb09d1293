"""record.json holds all that is kept of a finished run, and is the only source of tables."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from ffscil.errors import UserError
from ffscil.io.files import write_atomic
from ffscil.protocol import metrics
from ffscil.protocol.history import History, Tally
from ffscil.runs.migrations import FIRST_SETTINGS, code_defaults, migrated_record, with_later_settings
from ffscil.tasks import Shape, Task

MOST_RECORD_BYTES = 200 * 10**6  # a run of the paper profile takes under 1 MB

M = TypeVar("M", bound=BaseModel)


def damaged(path: Path, error: Exception, cure: str) -> UserError:
    cause = str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))} {first['msg'].removeprefix('Value error, ')}".strip()
    elif isinstance(error, RecursionError):
        cause = "it is nested too deeply"
    return UserError(f"The record {path} is damaged ({cause}). {cure}")


def read_stored(path: Path, model: type[M], format_version: int, cure: str) -> M:
    """Read a JSON file strictly: text is not taken for a number, nor a number for a flag."""
    if path.stat().st_size > MOST_RECORD_BYTES:
        raise UserError(f"The record {path} is over the limit of {MOST_RECORD_BYTES // 10**6} MB. {cure}")
    content = path.read_bytes()
    with suppress(ValueError):  # a sound file, just as it was written, is parsed only once
        sound = model.model_validate_json(content, strict=True)
        if dict(sound)["format_version"] <= format_version:
            return sound
    try:
        stored = json.loads(content)
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > format_version:
            raise UserError(f"{path} has format {version}, from a newer ffscil. Upgrade to read it.")
        # As JSON again, since only there does strict validation take an object's keys for numbers.
        return model.model_validate_json(json.dumps(stored), strict=True)
    except (ValueError, RecursionError) as error:
        raise damaged(path, error, cure) from error


def require_keys(part: str, values: Iterable[str], keys: Iterable[str]) -> None:
    if missing := sorted(set(keys) - set(values)):
        raise ValueError(f"{part} lacks {', '.join(missing)}")


def require_types(part: str, values: Mapping[str, Any], examples: Mapping[str, Any]) -> None:
    """Each value that has an example must be of its type. A whole number may stand for a fraction."""
    for key in sorted(values.keys() & examples.keys()):
        found, wanted = type(values[key]), type(examples[key])
        if found is not wanted and (found, wanted) != (int, float):
            raise ValueError(f"{key} in {part} should be of type {wanted.__name__}")


FORMAT_VERSION = 1
RECORD_FILE = "record.json"
PROVENANCE_EXAMPLE = {"device": "cpu", "processor": "", "precision": "fp32", "threads": 1, "weights_hash": ""}
LATER_PROVENANCE = {"plugin_source": "", "checkpoint_hash": "", "inputs": {}, "mends": []}  # which a record may lack


class TaskFlops(BaseModel):
    """The operations of a task that has one round, with the work that opens and closes it."""

    client: Tally  # of one client that takes part in every exchange
    server: Tally


class Flops(BaseModel):
    """A run's floating-point operations, as `runs/flops.py` counts them."""

    base: TaskFlops
    few_shot: TaskFlops  # of the first such task
    prediction: Tally  # of one image, after that task


class Record(History):
    """A finished run: what was asked for, what it ran on, and what was measured."""

    is_reference: ClassVar[bool] = False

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
    settings: dict[str, Any]  # as stored, since the names of a report's files are made from them
    variant: dict[str, Any]
    shape: Shape
    never_held: list[int]
    clients: Tally
    clients_per_round: Tally
    holdings: dict[int, dict[int, Tally]]  # by client and class, the images held in the rounds that drew it
    # By class, how many distinct images those were, only where clients' own shots overlap.
    overlapping_images: dict[int, Tally] = Field(default={})
    has_real_sites: bool = False  # whether the data names its sites, so that they are not simulated clients
    partial_data: bool
    data_notes: list[str]
    notes: list[str]
    provenance: dict[str, Any]
    finished: str
    flops: Flops | None = None  # counted after the run, by a sweep whose report has a table of costs

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        require_keys("it", self.model_fields_set, History.model_fields.keys() - {"round_scores"})
        require_keys("provenance", self.provenance, PROVENANCE_EXAMPLE)
        require_types("provenance", self.provenance, PROVENANCE_EXAMPLE | LATER_PROVENANCE)
        self._check_settings()
        self._check_sessions()
        self._check_federation()
        return self

    def _check_settings(self) -> None:
        require_keys("settings", self.settings, FIRST_SETTINGS)
        sizes: dict[str, Any] = {key: 1 for key in ("split.base_classes", "split.ways") if self.settings[key] != "auto"}
        if self.settings["shots"] == "all":
            sizes["shots"] = "all"
        require_types("settings", self.settings, code_defaults() | sizes)
        if not all(type(size) is int for size in self.settings["evaluation.curve_batch_sizes"]):
            raise ValueError("evaluation.curve_batch_sizes should hold whole numbers")

    def _check_sessions(self) -> None:
        stops = [task.stop for task in self.shape.tasks]
        if not stops or stops != sorted(set(stops) - {0}) or stops[-1] != self.shape.class_count:
            raise ValueError("its tasks do not match its classes")
        if [len(session.total) for session in self.sessions] != stops:
            raise ValueError("its sessions do not match its tasks")
        protocols = metrics.PROTOCOLS if self.settings["evaluation.released"] else (metrics.STRICT, metrics.TASK_GIVEN)
        for number, session in enumerate(self.sessions):
            require_keys(f"session {number}", session.protocols, [*protocols, *self.sessions[0].protocols])

    def _check_federation(self) -> None:
        if not self.clients_per_round or any(task.rounds < 1 for task in self.shape.tasks):
            raise ValueError("it has no clients or no rounds")
        labels = set(self.never_held).union(*self.holdings.values())
        if not all(0 <= label < self.shape.class_count for label in labels):
            raise ValueError("never_held or holdings names a class that it does not have")
        if not all(0 <= client < self.clients for client in self.holdings):
            raise ValueError("holdings names a client that it does not have")

    @property
    def full_settings(self) -> dict[str, Any]:
        """These are the settings with those of the harness that came after this run, at the values that it ran with."""
        return with_later_settings(self.settings)

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def weights_hash(self) -> str:
        """It hashes the backbone as the run loaded it, since a name may stand for other weights another day."""
        return self.provenance["weights_hash"]

    @property
    def checkpoint_hash(self) -> str:
        """It hashes a ViT's weights without their resampled positions. It is empty for a CNN, and where unknown."""
        return self.provenance.get("checkpoint_hash", "")

    @property
    def plugin_source(self) -> str:
        """It hashes the plug-in's code. It is empty for a built-in method, and where it is unknown."""
        return self.provenance.get("plugin_source", "")

    @property
    def inputs(self) -> dict[str, str]:
        """These hash what else the figures depend on, such as a plug-in's data files. `runs/inputs.py` names them."""
        return self.provenance.get("inputs", {})

    @property
    def hardware(self) -> str:
        return "{device} on {processor}".format_map(self.provenance)

    @property
    def device_kind(self) -> str:
        """The kind is cpu, mps or cuda. The provenance has a CUDA GPU by its name."""
        return self.provenance["device"] if self.provenance["device"] in ("cpu", "mps") else "cuda"

    def distinct_images(self, task: Task) -> list[int]:
        """Count, for each class of the task, the distinct training images that drawn clients held."""
        combine = max if task.shared_images else sum
        clients = self.holdings.values()
        return [
            self.overlapping_images.get(label) or combine([held[label] for held in clients if label in held] or [0])
            for label in range(task.start, task.stop)
        ]

    def row(self, protocol: str, metric: str = "accuracy") -> list[float]:
        """Give the metric in each session that has it."""
        figures = (self.metrics_at(session, protocol)[metric] for session in range(len(self.sessions)))
        return [figure for figure in figures if figure is not None]

    def task_matrix(self, protocol: str) -> list[list[float]]:
        stops = [task.stop for task in self.shape.tasks]
        return [metrics.task_accuracies(s.protocols[protocol].correct, s.total, stops) for s in self.sessions]


class ReferenceRecord(Record):
    """The record of a run that comes with ffscil, and that the user did not make."""

    is_reference: ClassVar[bool] = True


def read_record(run_dir: Path) -> Record:
    path = run_dir / RECORD_FILE
    if not path.is_file():
        raise UserError(f"{run_dir} has no {RECORD_FILE}. Name the directory of a finished run, which `run` prints.")
    cure = (
        "Restore it, or delete that file and repeat the run's command, which rebuilds it from the checkpoint if there "
        "is one."
    )
    return migrated_record(read_stored(path, Record, FORMAT_VERSION, cure))


@contextmanager
def amending(directory: Path) -> Iterator[dict[str, Any]]:
    """Give a finished run's record as plain JSON, and store it again. What the block leaves alone stays as it was."""
    path = directory / RECORD_FILE
    stored = json.loads(path.read_bytes())
    yield stored
    write_atomic(path, json.dumps(stored, ensure_ascii=False, separators=(",", ":")) + "\n")
