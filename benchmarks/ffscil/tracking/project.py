"""A wandb project: which runs it already holds, and opening one of them."""

import json
import os
import time
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ffscil.io.files import hash_json, write_atomic
from ffscil.protocol.metrics import PROTOCOLS
from ffscil.tracking.content import CHECKSUM

TIMEOUT_SECONDS = 20
RETRIES = 3  # of a request; the client would otherwise ask for minutes about a run that was deleted
CONFIRMATION_WAITS = (0, 1, 2, 4, 8)  # seconds; the service may list an upload a little after it has taken it
UNFINISHED, FINISHED, REPLACED = "unfinished", "finished", "replaced"  # the values of `status` in a run's config
AXES = {"round": ["loss/*", "bytes/*", "task"], "session": ["traffic/*", *(f"{name}/*" for name in PROTOCOLS)]}


def project_name() -> str:
    return os.environ.get("WANDB_PROJECT") or "ffscil"


def client() -> Any:
    """Import wandb, with its error reports and usage telemetry off unless the user has switched them on."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def is_offline() -> bool:
    return client().setup().settings.mode in ("offline", "dryrun")


def is_disabled() -> bool:
    return client().setup().settings.mode == "disabled"


def require_account() -> Any:
    """Import wandb, if it can work without asking for a login."""
    wandb = client()
    if not (is_offline() or is_disabled() or wandb.login(prompt=False, verify=False)):
        raise RuntimeError("no account is set up; run `wandb login`, or set WANDB_MODE=offline")
    return wandb


@dataclass
class Mirror:
    """One wandb run. Its id is random, since wandb never accepts the id of a deleted run again."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    config: dict[str, Any] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    is_running: bool = False

    @property
    def checksum(self) -> str | None:
        return self.summary.get(CHECKSUM)


def _own_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Leave out of a summary what the client derives from the rows."""
    return {key: value for key, value in summary.items() if key == CHECKSUM or key.startswith("avg/")}


class Project:
    """A project on the service. It is asked each time, since people delete runs there and other machines add some."""

    def __init__(self, entity: str | None = None) -> None:
        self.api = require_account().Api(timeout=TIMEOUT_SECONDS)
        self.entity = entity or self.api.settings["entity"] or self.api.default_entity

    def find(self, **config: Any) -> list[Mirror]:
        """List the runs, oldest first, whose config has any one of these values."""
        filters = {"$or": [{f"config.{key}": value} for key, value in config.items()]}
        self.api.flush()
        try:
            runs = list(self.api.runs(f"{self.entity}/{project_name()}", filters, lazy=False))
        except ValueError as error:
            if "Could not find project" in str(error):  # its first run creates it
                return []
            raise
        return [
            Mirror(run.id, run.config, sorted(run.tags), _own_summary(run.summary_metrics), run.state == "running")
            for run in runs
            if "results_id" in run.config  # the project may hold other people's runs too
        ]

    def confirm(self, mirror: Mirror) -> None:
        """The client finishes without an error when the service refuses rows, so the run is read back."""
        for seconds in CONFIRMATION_WAITS:
            time.sleep(seconds)
            stored = next((one for one in self.find(run=mirror.config["run"]) if one.id == mirror.id), Mirror())
            if (stored.checksum, stored.config.get("status")) == (mirror.checksum, mirror.config["status"]):
                return
        raise RuntimeError("the service does not show all that was sent")


class OfflineProject:
    """Files for `wandb sync`. The offline client remembers nothing, so a note of each run is kept beside them."""

    def __init__(self, folder: Path) -> None:
        self.notes = folder / "wandb" / "ffscil" / hash_json([client().setup().settings.entity, project_name()])

    def find(self, **config: Any) -> list[Mirror]:
        paths = {path for value in config.values() for path in self.notes.glob(f"*{hash_json(value)}*.json")}
        return [Mirror(**json.loads(path.read_bytes())) for path in sorted(paths)]

    def confirm(self, mirror: Mirror) -> None:
        self.notes.mkdir(parents=True, exist_ok=True)
        name = "-".join([hash_json(mirror.config["run"]), hash_json(mirror.config["curve_id"]), mirror.id])
        write_atomic(self.notes / f"{name}.json", json.dumps(asdict(mirror)))


def open_run(mirror: Mirror, folder: Path) -> Any:
    """Open the client's run, new or resumed, with the mirror's config and tags."""
    wandb = client()
    run = wandb.init(
        project=project_name(),
        id=mirror.id,
        resume=None if is_offline() else "allow",
        reinit="create_new",  # a wandb run of the caller's own is left alone
        name=mirror.config["run"],
        group=mirror.config["experiment"],
        job_type=mirror.config.get("method", "report"),
        config=mirror.config,
        tags=mirror.tags,
        dir=folder,
        settings=wandb.Settings(
            init_timeout=TIMEOUT_SECONDS,
            finish_timeout=6 * TIMEOUT_SECONDS,
            finish_timeout_raises=True,
            x_graphql_retry_max=RETRIES,
            console="off",
            silent=True,
            # A mirror holds what a record holds. These would add paths, the command line and the machine's load.
            program="ffscil",
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        ),
    )
    for axis, patterns in AXES.items():
        for pattern in patterns:
            run.define_metric(pattern, step_metric=axis)
    return run
