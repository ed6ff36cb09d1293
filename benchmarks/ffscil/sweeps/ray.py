"""A sweep on Ray. Each run is a task, which follows the task for the base task that it shares."""

import os
import platform
import tempfile
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ffscil.deploy.calibration_run import execute_and_calibrate
from ffscil.errors import RunFailed, UserError
from ffscil.federation.checkpoint import MANIFEST
from ffscil.io.console import say
from ffscil.io.files import write_atomic
from ffscil.io.locks import file_lock
from ffscil.io.paths import INDEX_LISTS, is_local_path
from ffscil.plan import RunPlan, plan_run
from ffscil.registry import load_plugins, plugin_sources
from ffscil.runs.identity import LOCK_FILE
from ffscil.runs.runner import Run, prepare
from ffscil.sweeps.cluster import Resources, connected, environment_with
from ffscil.sweeps.hardware import requested_device
from ffscil.sweeps.local import Failure, checked_runs

Files = dict[str, bytes]  # by path below the results folder
DATA_VARIABLE, CACHE_VARIABLE = "FFSCIL_DATA", "FFSCIL_CACHE"


def packed(results: Path, folders: Iterable[Path]) -> Files:
    paths = (path for folder in folders for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(results).as_posix(): path.read_bytes() for path in paths}


def unpack(files: Mapping[str, bytes], results: Path) -> None:
    """Write tensors, then the manifests that name them, then records, so that nothing is ever half valid."""
    for name in sorted(files, key=lambda name: (name.endswith("record.json"), name.endswith("manifest.json"))):
        (results / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(results / name, files[name])


def absolute_settings(plan: RunPlan) -> dict[str, Any]:
    """Give the settings with absolute paths, since a worker has another working directory."""
    return {
        key: str(Path(value).expanduser().absolute()) if key == INDEX_LISTS or is_local_path(value) else value
        for key, value in plan.changed.items()
    }


def named_folders() -> dict[str, str]:
    """Give the driver's variables that name folders, since a worker has the environment of `ray start`."""
    names = [name for name in (DATA_VARIABLE, CACHE_VARIABLE) if os.environ.get(name)]
    return {name: str(Path(os.environ[name]).expanduser().absolute()) for name in names}


@dataclass(frozen=True)
class Job:
    method: str
    profile: str
    dataset: str
    settings: dict[str, Any]
    data: str | None
    plugins: dict[str, bytes]
    directory: str  # its name holds the run's identity, as the driver sees it
    threads: int
    base_task_only: bool
    files: Files
    folders: dict[str, str] = field(default_factory=dict)  # the driver's `named_folders`
    has_gpu: bool = True  # whether Ray has set one aside for it
    plugin_parts: Files = field(default_factory=dict)  # every file of the plug-ins' sources


@dataclass(frozen=True)
class Outcome:
    files: Files = field(default_factory=dict)
    error: Exception | None = None


def worker_environment(job: Job) -> dict[str, str]:
    """Give the driver's folders, where this node has them. A cache that the node names itself stays."""
    values = {name: folder for name, folder in job.folders.items() if os.path.exists(folder)}
    if os.path.isabs(os.environ.get(CACHE_VARIABLE, "")):
        values.pop(CACHE_VARIABLE, None)
    if not job.has_gpu:
        values["CUDA_VISIBLE_DEVICES"] = ""
    return values


def _with_missing_data_named(message: str, job: Job) -> str:
    folder = job.folders.get(DATA_VARIABLE)
    if job.data or not folder or os.path.exists(folder):
        return message
    return f"{message} The worker {platform.node()} does not have the driver's {DATA_VARIABLE}, {folder}."


def work(job: Job) -> Outcome:
    """Do a job on a worker. A failure comes back as a value, so that Ray retries only lost workers."""
    torch.set_num_threads(job.threads)
    with environment_with(worker_environment(job)), tempfile.TemporaryDirectory(prefix="ffscil-job-") as scratch:
        results = Path(scratch) / "results"
        try:
            unpack(job.plugins | job.plugin_parts, Path(scratch) / "plugins")
            load_plugins(Path(scratch) / "plugins" / name for name in job.plugins)
            run = prepare(plan_run(job.method, job.profile, job.dataset, job.settings), job.data, results)
            if run.directory.name != job.directory:
                raise UserError(
                    f"The worker {platform.node()} has other data, weights or presets than the driver. Give every "
                    "node the same ffscil, and the same files at the same paths."
                )
            unpack(job.files, results)
            run.compute_base_task() if job.base_task_only else execute_and_calibrate(run)
        except UserError as error:
            return Outcome(error=UserError(_with_missing_data_named(str(error), job)))
        except RunFailed as error:
            return Outcome(error=RunFailed(str(error)))
        except Exception:
            return Outcome(error=RunFailed(traceback.format_exc()))
        made = packed(results, [run.base_task_dir] if job.base_task_only else [run.base_task_dir, run.directory])
        has_base_task = any(name.startswith(".") for name in job.files)
        return Outcome({name: content for name, content in made.items() if not (has_base_task and name[0] == ".")})


RETRIES = 3  # of a run whose worker is lost


class Driver:
    def __init__(self, ray: Any, data: str | None, resources: Resources, finished: Callable[[Run], Path]) -> None:
        self._ray, self._resources, self._finished = ray, resources, finished
        self._data = data and str(Path(data).expanduser().absolute())
        sources = list(enumerate(plugin_sources()))
        self._plugins = {f"{number}/{source.main.name}": source.files[source.main] for number, source in sources}
        self._plugin_parts = {
            f"{number}/{path.relative_to(source.folder).as_posix()}": content
            for number, source in sources
            for path, content in source.files.items()
        }
        self._nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        # A process for each run, which then has its GPU, its plug-ins and its peak memory to itself.
        self._work = ray.remote(max_calls=1, max_retries=RETRIES)(work)
        self._pending: dict[Any, list[Run]] = {}  # a task with several runs is their base task
        self._left = 0
        self.failures: list[Failure] = []

    def sweep(self, runs: Sequence[Run]) -> None:
        sharing: dict[Path, list[Run]] = {}
        for run in runs:
            self._request(run)
            is_under_way = any((folder / MANIFEST).exists() for folder in (run.base_task_dir, run.checkpoint_dir))
            sharing.setdefault(run.directory if is_under_way else run.base_task_dir, []).append(run)
        self._left = len(runs)
        for group in sorted(sharing.values(), key=len, reverse=True):
            self._submit(group)
        while self._pending:
            (task,), _ = self._ray.wait(list(self._pending), num_returns=1)
            try:
                outcome = self._ray.get(task)
            except self._ray.exceptions.RayError as error:
                outcome = Outcome(error=RunFailed(f"Ray could not finish it in {1 + RETRIES} tries: {error}"))
            self._receive(self._pending.pop(task), outcome)

    def _request(self, run: Run) -> dict[str, float]:
        return self._resources.request(self._nodes, wants_gpu=run.plan.settings.device.lower() != "cpu")

    def _submit(self, group: list[Run]) -> None:
        run, plan = group[0], group[0].plan
        request = self._request(run)
        job = Job(
            method=plan.method.name,
            profile=plan.profile,
            dataset=plan.dataset,
            settings=absolute_settings(plan) | {"device": requested_device(plan.settings.device, self._resources.gpus)},
            data=self._data,
            plugins=self._plugins,
            plugin_parts=self._plugin_parts,
            directory=run.directory.name,
            threads=self._resources.cpus,
            base_task_only=len(group) > 1,
            files=packed(run.results, [f for f in (run.base_task_dir, run.checkpoint_dir) if (f / MANIFEST).exists()]),
            folders=named_folders(),
            has_gpu=request["num_gpus"] > 0,
        )
        self._pending[self._work.options(name=plan.title, **request).remote(job)] = group

    def _receive(self, group: list[Run], outcome: Outcome) -> None:
        first = group[0]
        if outcome.error is not None:
            self._left -= len(group)
            say(f"Failed: {first.plan.title}: {outcome.error}")
            self.failures += [Failure(run.plan, outcome.error) for run in group]
            return
        first.directory.mkdir(parents=True, exist_ok=True)
        with file_lock(first.directory / LOCK_FILE):
            if not first.is_finished():  # as another process may have done meanwhile
                has_base_task = (first.base_task_dir / MANIFEST).exists()
                unpack({k: v for k, v in outcome.files.items() if not (has_base_task and k[0] == ".")}, first.results)
        if len(group) > 1:
            say(f"{first.plan.title}: the base task of {len(group)} runs is ready")
            for run in group:
                self._submit([run])
        else:
            self._left -= 1
            say(f"{first.plan.title}: finished, {self._left} to go")
            print(self._finished(first), flush=True)


def sweep(
    plans: Sequence[RunPlan],
    data: str | None,
    results: Path,
    address: str,
    resources: Resources,
    finished: Callable[[Run], Path],
) -> list[Failure]:
    for plan in plans:  # a contradiction is named before any data is read
        requested_device(plan.settings.device, resources.gpus)
    # The driver only checks the runs, and may lack the workers' GPUs. The device is no part of a run's identity.
    on_cpu = [replace(plan, settings=plan.settings.model_copy(update={"device": "cpu"})) for plan in plans]
    runs = [replace(run, plan=plan) for run, plan in zip(checked_runs(on_cpu, data, results), plans, strict=True)]
    left = [run for run in runs if not run.is_finished()]
    for run in runs:
        if run.is_finished():
            print(finished(run), flush=True)
    if not left:
        return []
    with connected(address) as ray:
        driver = Driver(ray, data, resources, finished)
        say(f"Sending {len(left)} runs to Ray.")
        driver.sweep(left)
    return driver.failures
