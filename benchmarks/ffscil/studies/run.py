"""One run of a study: its directory, and the way to a finished record."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ffscil.devices import choose_compute
from ffscil.errors import RunFailed, UserError
from ffscil.io.console import say
from ffscil.io.files import write_atomic
from ffscil.io.paths import with_paths_hashed
from ffscil.plan import describe
from ffscil.runs.identity import run_identity, run_lock
from ffscil.runs.provenance import provenance
from ffscil.runs.record import RECORD_FILE
from ffscil.settings import validated
from ffscil.studies.record import FORMAT_VERSION, STUDIES_DIR, StudyRecord, read_study_record, stored_checks
from ffscil.studies.trial import Trial

if TYPE_CHECKING:
    from ffscil.studies.study import Changes, Setup, Source, Study


@dataclass(frozen=True)
class StudyRun:
    study: Study
    setup: Setup
    source: Source
    case: Changes
    seed: int
    results: Path

    @property
    def settings(self) -> dict[str, Any]:
        return self.setup.settings | self.case

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.study.name, self.setup.dataset, f"seed {self.seed}", describe(self.case)]))

    @property
    def directory(self) -> Path:
        """A setting counts only where it departs from its default, so a new one leaves stored runs valid."""
        about, setup = self.study.description, self.setup
        at_default = {key for key, value in about["defaults"].items() if self.settings[key] == value}
        ignored = at_default - set(about.get("first_settings", []))
        identity = run_identity([self.study.version, self.source.fingerprint], self.settings, ignored)
        name = f"{setup.dataset}_{setup.profile}_seed{self.seed}_{identity}"
        return self.results / STUDIES_DIR / self.study.name / name

    def is_finished(self) -> bool:
        """With its record, and with the other files that a run leaves."""
        if not (self.directory / RECORD_FILE).exists():
            return False
        read_study_record(self.directory / RECORD_FILE)
        try:
            if check_files := getattr(stored_checks(self.study.name), "check_files", None):
                check_files(self.directory)
        except UserError:
            return False
        return True

    def execute(self, wait: bool = True) -> Path:
        if not self.is_finished():
            with run_lock(self.directory, self.title, wait):
                if not self.is_finished():  # another process may have made it meanwhile
                    self._measure(Trial(self.directory, self.seed, choose_compute(self.setup.device, "fp32")))
        return self.directory

    def _measure(self, trial: Trial) -> None:
        figures = self.study.measure(trial, validated(self.study.Settings, self.settings), self.source.loaded)
        if (trial.directory / RECORD_FILE).exists():
            say("A file of this finished run was missing or damaged, and is rebuilt. Its record stays as it is.")
            return
        exchanges = trial.checkpoint.manifest.history.exchanges
        record = StudyRecord(
            format_version=FORMAT_VERSION,
            run=trial.directory.name,
            study=self.study.name,
            version=self.study.version,
            profile=self.setup.profile,
            dataset=self.setup.dataset,
            data_label=self.source.label,
            data_fingerprint=self.source.fingerprint,
            seed=self.seed,
            settings=with_paths_hashed(self.settings),
            figures=figures,
            messages=sum(len(exchange.clients) for exchange in exchanges),
            bytes_down=sum(exchange.bytes_down for exchange in exchanges),
            bytes_up=sum(exchange.bytes_up for exchange in exchanges),
            losses=[float(f"{sum(one.losses.values()):.4g}") for one in exchanges if one.losses],
            notes=self.source.notes,
            provenance=provenance(trial.compute),
            finished=datetime.now(UTC).isoformat(timespec="microseconds"),
        )
        try:
            stored_checks(self.study.name).check_figures(record)
        except ValueError as error:
            raise RunFailed("Some of its figures are not finite numbers. Lower the learning rates.") from error
        write_atomic(trial.directory / RECORD_FILE, record.model_dump_json() + "\n")
