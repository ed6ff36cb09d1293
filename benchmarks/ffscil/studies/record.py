"""A study's record.json: the only source of its tables."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ffscil.protocol.history import Stored, Tally
from ffscil.registry import studies
from ffscil.runs.record import RECORD_FILE, damaged, read_stored, require_keys

if TYPE_CHECKING:
    from ffscil.studies.study import Study

FORMAT_VERSION = 1
STUDIES_DIR = "studies"  # below the results folder
CURE = "Restore it, or delete it and repeat the sweep."


class StudyRecord(Stored):
    """A finished run of a study. Each study decides what its `figures` hold."""

    format_version: int
    run: str
    study: str
    version: int
    profile: str
    dataset: str
    data_label: str
    data_fingerprint: str
    seed: int
    settings: dict[str, Any]
    figures: dict[str, Any]
    messages: Tally  # uploads
    bytes_down: Tally
    bytes_up: Tally
    losses: list[float]  # of each exchange that has any
    notes: list[str]
    provenance: dict[str, Any]
    finished: str

    @property
    def inputs_hash(self) -> str:
        """Give the run's `Source.inputs_hash`, which is empty if it had none or did not record it."""
        return str(self.provenance.get("inputs_hash", ""))


def study_class(name: str) -> "type[Study]":
    """Import the class that a study's TOML file names."""
    module, _, kind = studies()[name]["class"].rpartition(".")
    return getattr(import_module(module), kind)


def read_study_record(path: Path) -> StudyRecord:
    record = read_stored(path, StudyRecord, FORMAT_VERSION, CURE)
    try:
        if record.study not in studies():
            raise ValueError(f"there is no study '{record.study}'")
        about = studies()[record.study]
        require_keys("settings", record.settings, about.get("first_settings", []))
        # A record from before a setting existed ran with its default.
        record = record.model_copy(update={"settings": about["defaults"] | record.settings})
        study_class(record.study).check_figures(record)
    except ValueError as error:
        raise damaged(path, error, CURE) from error
    return record


def read_study_records(results: Path | Sequence[Path], study: str) -> list[StudyRecord]:
    """Read a study's records, oldest first. A run that is stored twice counts once, by the copy that finished last."""
    folders = [results] if isinstance(results, Path) else results
    paths = [path for folder in folders for path in (folder / STUDIES_DIR / study).glob(f"*/{RECORD_FILE}")]
    records = sorted(map(read_study_record, paths), key=lambda record: record.finished)
    latest = {(record.run, record.seed, record.data_fingerprint): record for record in records}
    return sorted(latest.values(), key=lambda record: record.finished)
