"""A study's record.json: the only source of its tables."""

import json
from pathlib import Path
from typing import Any

from ffscil.errors import UserError
from ffscil.runs.record import RECORD_FILE, Stored

FORMAT_VERSION = 1
STUDIES_DIR = "studies"  # below the results folder


class StudyRecord(Stored):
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
    messages: int  # uploads
    bytes_down: int
    bytes_up: int
    losses: list[float]  # of each exchange that has any
    notes: list[str]
    provenance: dict[str, Any]
    finished: str


def read_study_record(path: Path) -> StudyRecord:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format {stored['format_version']}, from a newer ffscil. Upgrade to read it.")
        return StudyRecord.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"The record {path} is damaged. Restore it, or delete it and repeat the sweep.") from error


def read_study_records(results: Path, study: str) -> list[StudyRecord]:
    """Oldest first."""
    paths = (results / STUDIES_DIR / study).glob(f"*/{RECORD_FILE}")
    return sorted(map(read_study_record, paths), key=lambda record: record.finished)
