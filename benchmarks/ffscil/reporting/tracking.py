"""Mirroring records to wandb. Nothing here runs unless it is asked for, and no failure of it stops a run."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ffscil.console import say
from ffscil.files import hash_json
from ffscil.protocol.metrics import SESSION_METRICS
from ffscil.runs.record import History, Record

if TYPE_CHECKING:
    from ffscil.reporting.document import Document

TIMEOUT_SECONDS = 20


def project_name() -> str:
    return os.environ.get("WANDB_PROJECT", "ffscil")


def events(history: History) -> Iterator[dict[str, float]]:
    """What to log, in the order that it happened. A longer history only adds to the end."""
    rounds: dict[tuple[int, int], int] = {}
    for task in range(len(history.sessions) + 1):
        for exchange in (exchange for exchange in history.exchanges if exchange.task == task):
            figures = {f"loss/{name}": value for name, value in exchange.losses.items()}
            figures |= {
                f"bytes/{exchange.phase}/up": exchange.bytes_up,
                f"bytes/{exchange.phase}/down": exchange.bytes_down,
            }
            yield {"round": rounds.setdefault((task, exchange.round), len(rounds) + 1), "task": task} | figures
        if task < len(history.sessions):
            yield {"session": task} | {
                f"{protocol}/{name}": value
                for protocol in history.sessions[task].protocols
                for name, value in history.metrics_at(task, protocol).items()
                if value is not None
            }


def require_account() -> Any:
    """The wandb module, if it can work without asking for a login."""
    import wandb

    if os.environ.get("WANDB_MODE") not in ("offline", "dryrun", "disabled") and not wandb.setup().settings._offline:
        from requests.utils import get_netrc_auth

        if not (os.environ.get("WANDB_API_KEY") or get_netrc_auth(wandb.setup().settings.base_url)):
            raise RuntimeError("no account is set up; run `wandb login`, or set WANDB_MODE=offline")
    return wandb


class Tracker:
    def __init__(self, results: Path, experiment: str) -> None:
        self.results = results
        self.experiment = experiment
        self.failed = False
        self._run: Any = None
        self._next_step = 0

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                cause = str(error).strip().partition("\n")[0]
                say(f"Warning: going on without wandb ({cause}). `ffscil wandb sync` uploads finished runs later.")
            self.failed = True

    @contextmanager
    def _opened(self, name: str, job_type: str, config: dict[str, Any]) -> Iterator[None]:
        if not self.failed:
            with self._guarded():
                wandb = require_account()
                self._run = wandb.init(
                    project=project_name(),
                    id=hash_json(name),  # so that a resumed run continues its own wandb run
                    resume="allow",
                    name=name,
                    group=self.experiment,
                    job_type=job_type,
                    config=config | {"experiment": self.experiment},
                    dir=os.environ.get("WANDB_DIR") or self.results,
                    settings=wandb.Settings(
                        init_timeout=TIMEOUT_SECONDS,
                        finish_timeout=6 * TIMEOUT_SECONDS,
                        finish_timeout_raises=True,
                        console="off",
                        silent=True,
                    ),
                )
        code = 1
        try:
            yield
            code = 0
        finally:
            run, self._run = self._run, None
            if run is not None:
                with self._guarded():
                    run.finish(code)

    @contextmanager
    def following(self, name: str, config: dict[str, Any]) -> Iterator[None]:
        """Within this, `log` mirrors the named run."""
        with self._opened(name, config["method"], config):
            if self._run is not None:
                with self._guarded():
                    self._next_step = self._run.step  # what the service already has
                    for pattern in ("loss/*", "bytes/*", "task"):
                        self._run.define_metric(pattern, step_metric="round")
                    for pattern in ("strict/*", "released/*", "task-given/*"):
                        self._run.define_metric(pattern, step_metric="session")
            yield

    def log(self, history: History) -> None:
        if self._run is not None and not self.failed:
            with self._guarded():
                for event in list(events(history))[self._next_step :]:
                    self._run.log(event, step=self._next_step, commit=True)
                    self._next_step += 1

    def log_record(self, record: Record) -> None:
        with self.following(record.run, run_config(record.method, record.profile, record.dataset, record.settings)):
            self.log(record)
            self.summarise(record)

    def summarise(self, record: Record) -> None:
        if self._run is not None and not self.failed:
            with self._guarded():
                for protocol in record.sessions[0].protocols:
                    for metric in SESSION_METRICS:
                        row = record.row(protocol, metric)
                        self._run.summary[f"avg/{protocol}/{metric}"] = sum(row) / len(row)

    def log_report(self, document: Document, folder: Path) -> None:
        from ffscil.reporting.table import Number, Table

        with self._opened(f"report: {document.title}", "report", {}):
            if self._run is not None:
                with self._guarded():
                    import wandb

                    media: dict[str, Any] = {}
                    for content in (item.content for item in document.items):
                        if isinstance(content, Table):
                            rows = [
                                [(c.mean if c.values else None) if isinstance(c, Number) else c for c in row]
                                for row in content.rows
                            ]
                            media[f"tables/{content.name}"] = wandb.Table(
                                content.flat_headings(), rows, allow_mixed_types=True
                            )
                        else:
                            media[f"figures/{content.name}"] = wandb.Image(
                                str(folder / f"{content.name}.png"), caption=content.context
                            )
                    self._run.log(media)


def run_config(method: str, profile: str, dataset: str, settings: dict[str, Any]) -> dict[str, Any]:
    # wandb reads a dot in a key as nesting, under which "method" could not also be a name.
    return {"method": method, "profile": profile, "dataset": dataset} | {
        key.replace(".", "/"): value for key, value in settings.items()
    }
