"""One run: its identity, its directory, and the way from either to a finished record."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ffscil.addons.chain import add_ons_for
from ffscil.backbones.loading import load_backbone
from ffscil.devices import Compute, choose_compute
from ffscil.errors import UserError
from ffscil.federation.checkpoint import Checkpoint
from ffscil.federation.progress import Progress
from ffscil.federation.simulation import Federation
from ffscil.federation.transport import Holdings, classes_not_held
from ffscil.images.dataset import Dataset, load_dataset
from ffscil.images.decoding import REDUCED_KEY
from ffscil.io.console import say
from ffscil.io.files import require_writable, write_atomic
from ffscil.io.paths import is_local_path, with_paths_hashed
from ffscil.method import Method
from ffscil.plan import FIT, NAMED_SITES, OPERATIONAL, SHOT_RULE, RunPlan
from ffscil.protocol.evaluation import Evaluator
from ffscil.protocol.history import History
from ffscil.protocol.partition import Partition
from ffscil.protocol.returns import kind_of, wrong_return
from ffscil.protocol.scenario import build_scenario
from ffscil.protocol.site_counts import SiteBySite
from ffscil.protocol.site_data import SitesDataset, checked_scenario
from ffscil.protocol.sizes import chosen_split_remark
from ffscil.registry import MethodInfo, built_in_methods, find_method, showing_plugin_errors
from ffscil.runs.identity import CHECKPOINT_DIR, run_identity, run_lock
from ffscil.runs.inputs import Inputs, for_record, noting_reads, require_same_inputs
from ffscil.runs.migrations import SITE_NOISE, mends, retired_settings_in_identity
from ffscil.runs.provenance import provenance
from ffscil.runs.record import FORMAT_VERSION, RECORD_FILE, Record
from ffscil.runs.sharing import Sharing
from ffscil.settings import DataSettings, Section, flatten, validated

LOCAL_PATHS_FILE = "local-paths.json"  # for `predict`, since the record holds no path
BASE_TASKS_DIR = ".base-tasks"
FEW_SHOT_ONLY = ("shots", "federation.rounds", SHOT_RULE)  # runs that differ only in these share their base task

LoadedData = dict[tuple[str, DataSettings], tuple[Dataset, str]]


class _BaseTaskDone(Exception):
    pass


def prepare(plan: RunPlan, data: str | Path | None, results: Path, loaded: LoadedData | None = None) -> "Run":
    """Check the settings and find the data. `loaded` lets the runs of a sweep share their data sets."""
    method_class = find_method(plan.method.name).load()
    if inspect.isabstract(method_class):
        missing = ", ".join(sorted(method_class.__abstractmethods__))
        raise UserError(f"{method_class.__name__} in {inspect.getfile(method_class)} lacks {missing}. Define each.")
    with showing_plugin_errors():
        method_settings = validated(method_class.Settings, plan.method_settings, "method.")
    settings = plan.settings
    precision = plan.method.precision(settings.precision)
    compute = choose_compute(settings.device, precision, settings.tf32, settings.compile)
    with_paths_hashed(plan.flat)  # missing weights files are named before any download of data
    loaded = {} if loaded is None else loaded
    key = plan.dataset, settings.data
    if key not in loaded:
        dataset = load_dataset(plan.dataset, data, settings.data)
        loaded[key] = dataset, dataset.fingerprint()
        for remark in (*dataset.remarks, *chosen_split_remark(dataset, settings.split)):
            say(remark)
    return Run(plan, method_class, method_settings, compute, *loaded[key], results)


@dataclass(frozen=True)
class Run:
    """A planned run with its method's class, its data and its device. It loads no network until it is assembled."""

    plan: RunPlan
    method_class: type[Method]
    method_settings: Section
    compute: Compute
    dataset: Dataset
    fingerprint: str
    results: Path
    spot_checks: bool = True  # `ffscil check` makes a longer test in their place
    checks_declarations: bool = False  # `ffscil check` shares what a plug-in declares, to show where that is wrong
    is_served: bool = False  # whether its sites are real processes

    def _identity(self, ignored: list[str], method: MethodInfo | None = None) -> str:
        plan, method = self.plan, method or self.plan.method
        # A plug-in's defaults may change as its author works, so all of its settings count.
        own = self.method_settings.model_dump(exclude_defaults=plan.method.name in built_in_methods())
        settings = flatten(plan.settings.model_dump(exclude_defaults=True) | {"method": own})
        settings |= retired_settings_in_identity(method.name, settings)
        names = [method.name, method.version, plan.profile, plan.dataset, self.fingerprint]
        sources = sorted({plan.method.source_hash, method.source_hash} - {""})  # a built-in method has none
        # A private run of real sites is never reused, and under a new name it would spend its budget a second time.
        names += [mend for mend in self._mends() if not (self.is_served and mend == SITE_NOISE)]
        return run_identity(names, settings, (*OPERATIONAL, *self._settings_outside_identity(), *ignored), sources)

    def _mends(self) -> list[str]:
        return mends(self.plan.method.name, self.plan.dataset, self.plan.flat)

    def _settings_outside_identity(self) -> list[str]:
        """List the data set's own choices that need not name this run, so that it is found where they do nothing."""
        keys = [] if FIT in self.plan.changed else [FIT]  # the fingerprint holds it if some image is not square
        sites = self.dataset.sites
        if sites is None or sites.max() < self.plan.settings.federation.clients_per_round:
            keys.append(NAMED_SITES)
        return keys

    @property
    def directory(self) -> Path:
        plan = self.plan
        name = "".join(letter if letter.isalnum() else "-" for letter in plan.method.name).strip("-")
        parts = [name, plan.dataset, plan.profile, f"{plan.settings.shots}shot", f"seed{plan.settings.seed}"]
        return self.results / "_".join([*parts, self._identity([])])

    @property
    def checkpoint_dir(self) -> Path:
        return self.directory / CHECKPOINT_DIR

    @property
    def base_task_dir(self) -> Path:
        few_shot_only = [*FEW_SHOT_ONLY, *(f"method.{key}" for key in self.plan.method.few_shot_settings)]
        return self.results / BASE_TASKS_DIR / self._identity(few_shot_only) / CHECKPOINT_DIR

    @property
    def adaptation_dir(self) -> Path | None:
        """Methods that do more in the base task after its rounds share those rounds in this folder."""
        info = self.plan.method
        # Under privacy, the rounds' noise also depends on how much the method uploads after them.
        # The scores after those rounds are one method's own.
        settings = self.plan.settings
        if not info.adaptation_settings or settings.privacy.epsilon or settings.evaluation.every_round:
            return None
        later = [f"method.{key}" for key in self.plan.method_settings if key not in info.adaptation_settings]
        identity = self._identity([*FEW_SHOT_ONLY, *later], find_method(info.control_of or info.name).info)
        return self.results / BASE_TASKS_DIR / f"adaptation-{identity}" / CHECKPOINT_DIR

    def is_finished(self) -> bool:
        """Tell whether the run has its record, and raise UserError if that is of other inputs than today's."""
        if has_record := (self.directory / RECORD_FILE).exists():
            require_same_inputs(self.plan, self.directory, self.compute)
        return has_record

    def assemble(self) -> tuple[Method, Partition]:
        """Build the method and the partition, which reveals the user's remaining mistakes before any training."""
        settings = self.plan.settings
        require_writable(self.results, "--results")
        if isinstance(self.dataset, SitesDataset):
            scenario = checked_scenario(self.dataset, settings)
        else:
            scenario = build_scenario(self.dataset, settings)
        partition = Partition(scenario, settings.federation, settings.seed)
        partition.check()
        scenario.check_images()
        backbone = load_backbone(self.plan.method.backbone, settings.backbone, self.dataset.image_side, self.compute)
        with self.compute.step(0), showing_plugin_errors():
            method = self.method_class(self.method_settings, scenario.shape, backbone)
            method.check()
            add_ons_for(method, settings, partition, self.plan.method.name)  # refuses what one cannot cover
        return method, partition

    def execute(self, wait: bool = True, observe: Callable[[History], None] = lambda history: None) -> Path:
        """Train or resume the run, unless it is finished, and give its directory. `observe` follows each commit."""
        directory = self.directory
        if self.is_finished():
            say(f"{self.plan.title}: already finished")
            return directory
        read: set[str] | None = None
        settings = self.method_settings
        if self.plan.method.source_hash and not self.checks_declarations:
            settings = noting_reads(settings, read := set())
        method, partition = replace(self, method_settings=settings).assemble()
        with run_lock(directory, self.plan.title, wait), showing_plugin_errors():
            if not self.is_finished():
                self._train(method, partition, Inputs(self.plan, method.backbone, read), observe)
        return directory

    def compute_base_task(self) -> None:
        """Train only as far as the base task that other runs can share."""

        def stop(history: History) -> None:
            if history.sessions:
                raise _BaseTaskDone

        with suppress(_BaseTaskDone):
            self.execute(observe=stop)

    def _train(self, method: Method, partition: Partition, inputs: Inputs, observe: Callable[[History], None]) -> None:
        plan, settings, shape = self.plan, self.plan.settings, method.shape
        sharing = Sharing(plan, method, self.compute, inputs, self.base_task_dir, self.adaptation_dir)
        checkpoint = sharing.open(self.checkpoint_dir)
        never_held = [label for task in shape.tasks for label in partition.never_held(task)]
        if never_held:
            names = ", ".join(shape.class_names[label] for label in never_held)
            say(f"{plan.title}: no drawn client holds these classes, so they count as wrong: {names}")

        def after_commit() -> None:
            sharing.offer(checkpoint)
            observe(checkpoint.manifest.history)

        evaluator_class = SiteBySite if isinstance(self.dataset, SitesDataset) else Evaluator
        evaluator = evaluator_class(
            method, partition.scenario, settings.evaluation, settings.seed, self.compute.device, never_held
        )
        progress = Progress(f"{plan.method.name}, seed {settings.seed}", method, partition, checkpoint.manifest)
        add_ons = add_ons_for(method, settings, partition, plan.method.name)
        federation = Federation(method, partition, evaluator, checkpoint, self.compute, self.spot_checks, add_ons)
        with progress.bar:
            federation.run(progress, after_commit)
        self.write_record(
            method, partition, checkpoint, [partition.task_holdings(task) for task in shape.tasks], add_ons.notes()
        )

    def write_record(
        self,
        method: Method,
        partition: Partition,
        checkpoint: Checkpoint,
        holdings: Sequence[Holdings],
        more_notes: Sequence[str],
    ) -> None:
        """Write the record. `holdings` has an entry for each task. It reads no image, since a real server has none."""
        plan, shape = self.plan, method.shape
        never_held: list[int] = []
        by_client: Holdings = {}
        for task, held in zip(shape.tasks, holdings, strict=True):
            never_held += classes_not_held(task, held)
            for client, counts in held.items():
                by_client.setdefault(client, {}).update(counts)
        made_by = provenance(self.compute) | self.dataset.provenance | {"normalisation": method.backbone.normalisation}
        made_by[REDUCED_KEY] = True  # the models of earlier runs go on decoding large JPEGs in full
        if checkpoint_hash := getattr(method.backbone, "checkpoint_hash", ""):  # only a ViT has one
            made_by["checkpoint_hash"] = checkpoint_hash
        if plan.method.source_hash:
            made_by["plugin_source"] = plan.method.source_hash
        manifest = checkpoint.manifest
        made_by["inputs"] = for_record(manifest.made_with, method.backbone.weights_hash, plan.method.source_hash)
        made_by["mends"] = [] if manifest.predates_fit else self._mends()  # those came before data.fit
        notes = method.notes(checkpoint.state())
        if not isinstance(notes, list | tuple) or not all(isinstance(note, str) for note in notes):
            raise wrong_return(method.notes, kind_of(notes), "a list of sentences")

        paths: dict[str, Any] = {
            k: str(Path(v).expanduser().absolute()) for k, v in plan.flat.items() if is_local_path(v)
        }
        if paths:
            write_atomic(self.directory / LOCAL_PATHS_FILE, json.dumps(paths))
        settings = with_paths_hashed(plan.flat)
        if manifest.predates_fit:  # its model keeps the centre crop, as if it had finished then
            del settings[FIT]
        record = Record(
            format_version=FORMAT_VERSION,
            run=self.directory.name,
            method=plan.method.name,
            method_version=plan.method.version,
            label=plan.method.label,
            trainable=plan.method.trainable,
            backbone=method.backbone.description,
            profile=plan.profile,
            dataset=plan.dataset,
            data_fingerprint=self.fingerprint,
            settings=settings,
            variant=plan.variant,
            shape=shape,
            never_held=never_held,
            clients=partition.clients,
            clients_per_round=partition.clients_per_round,
            holdings=by_client,
            overlapping_images=partition.overlapping_images(),
            has_real_sites=self.dataset.sites is not None or self.dataset.named_sites is not None,
            partial_data=self.dataset.partial,
            data_notes=list(self.dataset.notes),
            notes=[*notes, *more_notes],
            provenance=made_by
            | {"weights_hash": method.backbone.weights_hash, "split_hash": partition.scenario.split_hash()},
            finished=datetime.now(UTC).isoformat(timespec="microseconds"),
            **dict(manifest.history),
        )
        write_atomic(self.directory / RECORD_FILE, record.model_dump_json() + "\n")
