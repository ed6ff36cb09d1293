"""What a study declares, and how a command's flags become its runs and its report."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from ffscil.devices import choose_compute
from ffscil.errors import UserError, match_name
from ffscil.images.dataset import DataAbsent
from ffscil.io.console import say
from ffscil.io.files import hash_json, require_writable
from ffscil.io.paths import with_paths_hashed
from ffscil.plan import checked_overrides, parse_assignments, with_dotted_keys
from ffscil.registry import datasets, find_profile, studies
from ffscil.reporting.render.delivery import DEFAULT_REPORTS, deliver
from ffscil.reporting.render.document import Document
from ffscil.reporting.sources import other_copy_warning
from ffscil.runs.identity import finished_copy
from ffscil.runs.on_disk import copies_meant, is_named, read_if_present
from ffscil.settings import DataSettings, Section, validated
from ffscil.studies.findings import Findings
from ffscil.studies.record import StudyRecord, read_study_records
from ffscil.studies.run import StudyRun
from ffscil.studies.trial import Trial
from ffscil.sweeps.dry_run import absence_remark, check_could_write, check_device_name
from ffscil.sweeps.local import conclude, run_in_turn
from ffscil.sweeps.request_checks import stated_seeds
from ffscil.tracking.tracker import Tracker

Changes = dict[str, Any]
READING_KEYS = ("order", "pixel_range")  # of `data.*`; the fingerprint holds what they change


@dataclass(frozen=True)
class Source:
    """A study's data. `content` may be costly, and is asked for only if a run is left to make."""

    label: str
    fingerprint: str
    content: Callable[[], Any]
    notes: list[str] = field(default_factory=list)

    @cached_property
    def loaded(self) -> Any:
        return self.content()


@dataclass(frozen=True)
class Setup:
    """A study on one data set, as one command asks for it."""

    profile: str
    dataset: str
    data: str | None
    settings: dict[str, Any]
    overrides: dict[str, Any]
    seeds: list[int]
    device: str
    reading: DataSettings = field(default_factory=DataSettings)  # of images


class Study(ABC):
    Settings: ClassVar[type[Section]]
    own_datasets: ClassVar[tuple[str, ...]] = ()  # beside the harness's image data sets
    version: ClassVar[int] = 1  # raise it when the mathematics changes, so that stored runs are not reused

    def __init__(self, name: str) -> None:
        self.name = name
        self.description = studies()[name]

    def dataset_names(self) -> list[str]:
        return [*self.own_datasets, *datasets()]

    def dataset_at(self, data: Path) -> str | None:
        """The kind of data set that --data alone implies, if it does."""
        return None

    def cases(self, setup: Setup) -> list[Changes]:
        """The runs of one seed, each as its changes to the settings."""
        return [{}]

    @abstractmethod
    def source(self, setup: Setup, settings: Any) -> Source: ...

    @abstractmethod
    def measure(self, trial: Trial, settings: Any, content: Any) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self, findings: Findings) -> None:
        """Add the tables and figures."""

    def setups(self, args: Namespace) -> list[Setup]:
        if getattr(args, "tuned", []) or getattr(args, "ours", None):
            raise UserError(f"{self.name} is a study, and only experiments take --tuned and --ours. Leave them out.")
        profile = find_profile(args.profile).name
        scale, overrides = self.description["profiles"][profile], with_dotted_keys(parse_assignments(args.set))
        seeds = stated_seeds(args.seeds, overrides) or scale["seeds"]
        overrides.pop("seed", None)
        device = str(overrides.pop("device", "auto"))
        given = {key: overrides.pop(f"data.{key}") for key in READING_KEYS if f"data.{key}" in overrides}
        reading = validated(DataSettings, given, "data.")
        named = args.dataset or (args.data and self.dataset_at(Path(args.data).expanduser()))
        setups = []
        for dataset in [match_name("data set", named, self.dataset_names())] if named else scale["datasets"]:
            defaults = self.description["defaults"] | self.description.get("datasets", {}).get(dataset, {})
            defaults |= scale.get("settings", {})
            changes = checked_overrides(overrides, defaults, self.name)
            validated(self.Settings, defaults | changes)
            setups.append(Setup(profile, dataset, args.data, defaults | changes, changes, seeds, device, reading))
        return setups

    def planned(self, setup: Setup, methods: Sequence[str]) -> list[Changes]:
        """Each distinct case once."""
        if "method" in setup.overrides:
            raise UserError("Choose methods with --methods, and not with --set.")
        cases = list({hash_json(setup.settings | case): case for case in self.cases(setup)}.values())
        for case in cases:
            validated(self.Settings, setup.settings | case)
        known = list(dict.fromkeys(case["method"] for case in cases if "method" in case))
        if methods and not known:
            raise UserError(f"A run of {self.name} compares all of its methods. Leave --methods out.")
        wanted = [match_name("method", name, known) for name in methods]
        return [case for case in cases if not wanted or case["method"] in wanted]

    def stored(self, setup: Setup, results: Path | Sequence[Path]) -> list[StudyRecord]:
        return [
            record
            for record in read_study_records(results, self.name)
            if (record.version, record.profile, record.dataset) == (self.version, setup.profile, setup.dataset)
        ]

    def sweep(self, args: Namespace) -> int:
        if args.ray or args.cpus or args.gpus or args.memory:
            raise UserError(f"The study {self.name} runs in this process. Leave out --ray and its requests.")
        plans = [(setup, self.planned(setup, args.methods)) for setup in self.setups(args)]
        if args.dry_run:
            self._dry_run(plans, args.all_results)
            return 0
        require_writable(args.results, "--results")
        runs = []
        for setup, cases in plans:
            choose_compute(setup.device, "fp32")  # a missing device is named before any download
            source = self.source(setup, validated(self.Settings, setup.settings))
            runs += self._runs(setup, cases, source, args.all_results)
        for run in runs:
            if not run.is_finished():
                _ = run.source.loaded  # so that a mistake in any data set shows before the first run trains
        return conclude(len(runs), run_in_turn([(run, run.execute) for run in runs]))

    def _runs(self, setup: Setup, cases: list[Changes], source: Source, folders: Sequence[Path]) -> list[StudyRun]:
        """Each in the results folder that holds it finished, or else in the last."""
        runs = [StudyRun(self, setup, source, case, seed, folders[-1]) for seed in setup.seeds for case in cases]
        return [finished_copy(run, reversed(folders)) or run for run in runs]

    def _source_at(self, setup: Setup, reading: DataSettings, data: str | None) -> Source:
        """For a look at the data, which needs no device."""
        on_cpu = replace(setup, data=data, reading=reading, device="cpu")
        return self.source(on_cpu, validated(self.Settings, setup.settings))

    def _dry_run(self, plans: Sequence[tuple[Setup, list[Changes]]], folders: Sequence[Path]) -> None:
        check_could_write(folders[-1])
        lines = []
        for setup, cases in plans:
            check_device_name(setup.device)
            try:
                source, records = read_if_present(partial(self._source_at, setup, setup.reading), setup.data), []
            except DataAbsent as absence:
                say(absence_remark(setup.dataset, absence))
                source = Source(setup.dataset, "absent", lambda: None)
                # Where the user names a place without the data, the stored runs were made on something else.
                records = [] if is_named(setup.data) else self.stored(setup, folders)
            stored = {hash_json([record.seed, record.settings]) for record in records}
            for run in self._runs(setup, cases, source, folders):
                is_done = run.is_finished() or hash_json([run.seed, with_paths_hashed(run.settings)]) in stored
                lines.append(f"{'done' if is_done else 'to do':<8}{run.title}")
        print("\n".join(lines))

    def _on_one_copy(self, setup: Setup, records: list[StudyRecord]) -> tuple[list[StudyRecord], list[str]]:
        """The records on the data that the user names, or else on the cache's copy, or else on the latest."""

        def fingerprint(reading: DataSettings, data: str | None) -> str:
            return self._source_at(setup, reading, data).fingerprint

        copies = {record.data_fingerprint for record in records}
        here = copies_meant(setup.dataset, [setup.reading], copies, setup.data, fingerprint)
        wanted = here or {records[-1].data_fingerprint}
        warnings = [] if copies == wanted else [other_copy_warning(setup.dataset, is_checked=bool(here))]
        return [record for record in records if record.data_fingerprint in wanted], warnings

    def report(self, args: Namespace) -> None:
        setups = self.setups(args)
        document = Document(f"{self.name}, profile {setups[0].profile}", self.description["about"])
        seeds = stated_seeds(args.seeds, with_dotted_keys(parse_assignments(args.set)))
        folders = " or ".join(map(str, args.all_results))
        for setup in setups:
            cases = {hash_json(with_paths_hashed(setup.settings | case)) for case in self.planned(setup, args.methods)}
            records = [
                record
                for record in self.stored(setup, args.all_results)
                if hash_json(record.settings) in cases and (not seeds or record.seed in seeds)
            ]
            if not records:
                say(f"{self.name} has no run on {setup.dataset} with these settings in {folders}.")
                continue
            kept, warnings = self._on_one_copy(setup, records)
            if kept:
                self.describe(Findings(document, setup.settings, setup.overrides, kept, len(cases), warnings))
            else:
                say(f"{self.name} has no run on this data in {folders}. {warnings[0]}")
        if not document.items:
            raise UserError(f"There is nothing to report. Run `ffscil sweep {self.name}` with the same options first.")
        folder = args.out or DEFAULT_REPORTS / setups[0].profile / self.name
        deliver(document, folder)
        if args.wandb:
            Tracker(args.results, self.name).log_report(document, folder)
