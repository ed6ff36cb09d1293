"""Mirroring records to wandb. Nothing here runs unless it is asked for, and no failure of it stops a run."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ffscil.io.console import say
from ffscil.io.files import hash_json
from ffscil.io.locks import file_lock
from ffscil.protocol.history import History
from ffscil.runs.record import Record
from ffscil.tracking.content import CHECKSUM, averages, curve_id, curve_name, report_row, run_config, run_rows
from ffscil.tracking.project import (
    FINISHED,
    REPLACED,
    UNFINISHED,
    Mirror,
    OfflineProject,
    Project,
    client,
    is_disabled,
    is_offline,
    open_run,
)

if TYPE_CHECKING:
    from ffscil.reporting.render.document import Document

NO_EXPERIMENT = "runs"
LONGEST_TAG = 64  # wandb's limit
PAUSE_SECONDS = 600  # after wandb could not be reached, or else each run of a sweep would wait for it in vain

Rows = list[dict[str, Any]]


@dataclass
class _Followed:
    """The run or report that is being mirrored. Nothing is opened until there is something to send."""

    name: str
    config: dict[str, Any]
    cleanup: ExitStack
    is_locked: bool = False
    given_up: bool = False
    mirror: Mirror | None = None
    run: Any = None  # the client's, while it is open
    next_step: int = 0


def _rows_held(mirror: Mirror, rows: Rows) -> int:
    """Count a mirror's rows by its checksum, since the client's `step` does not tell where a resumed run stands."""
    return next((count for count, row in enumerate(rows, 1) if row[CHECKSUM] == mirror.checksum), 0)


def _resumable(mirrors: list[Mirror], rows: Rows) -> Mirror:
    """Find the mirror that holds the longest start of these rows, or make one: wandb cannot take rows back."""
    fitting = [mirror for mirror in mirrors if mirror.checksum is None or _rows_held(mirror, rows)]
    return max(fitting, key=lambda one: (_rows_held(one, rows), one.config["status"] == FINISHED), default=Mirror())


class Tracker:
    def __init__(self, results: Path, experiment: str) -> None:
        self.results = results
        self.experiment = experiment
        self.folder = Path(os.environ.get("WANDB_DIR") or results)
        self.failed = False
        self.failures: dict[str, str] = {}  # the cause, by the run's name
        self.sent: set[str] = set()  # the names of those that wandb lacked, wholly or in part
        self._results_id = hash_json(str(results.absolute()))
        self._followed: _Followed | None = None
        self._project: Project | OfflineProject | None = None
        self._paused_until, self._cause_of_pause = 0.0, ""

    @contextmanager
    def following(self, name: str, config: dict[str, Any]) -> Iterator[None]:
        """Within this, `log` and `summarise` mirror the named run."""
        with ExitStack() as cleanup:
            followed = self._followed = _Followed(name, config, cleanup)
            code = 1
            try:
                yield
                code = int(followed.given_up)
            finally:
                self._followed = None
                if followed.run is not None:
                    with self._guarded(followed):
                        followed.run.finish(code)

    def log(self, history: History) -> None:
        """Send a run's progress. Offline nobody can watch it and the client cannot resume, so it waits for the end."""
        followed = self._followed
        if isinstance(history, Record):
            self.summarise(history)
        elif followed and not followed.given_up:
            with self._guarded(followed):
                if is_offline() or is_disabled():
                    return
                rows = run_rows(history)
                if followed.run is None:
                    mirrors = self._find(followed, run=followed.name)
                    # Its own curve, since no report averages an unfinished run.
                    config = {"status": UNFINISHED, "curve": f"unfinished: {followed.name}", "curve_id": ""}
                    mirror = _resumable(mirrors, rows)
                    followed.next_step = _rows_held(mirror, rows)
                    self._open(followed, self._updated(mirror, followed, config, mirrors))
                self._send(followed, rows)

    def summarise(self, record: Record) -> None:
        """Complete the mirror of a finished run, which then counts in its curve."""
        followed = self._followed
        if followed and not followed.given_up:
            with self._guarded(followed):
                config = {"curve_id": curve_id(record), "curve": curve_name(record), "seed": record.seed}
                self._complete(followed, config, run_rows(record), averages(record))

    def log_record(self, record: Record) -> None:
        with self.following(record.run, run_config(record.method, record.profile, record.dataset, record.settings)):
            self.summarise(record)

    def log_report(self, document: Document, folder: Path) -> None:
        name = f"report: {document.title}"
        with self.following(name, {}):
            assert self._followed
            with self._guarded(self._followed):
                client()
                row = report_row(document, folder)
                config = {"curve_id": name, "curve": name, "report": document.title, "kind": "report"}
                self._complete(self._followed, config | {"media": [key for key in row if key != CHECKSUM]}, [row], {})

    @contextmanager
    def _guarded(self, followed: _Followed) -> Iterator[None]:
        """A failure ends the mirroring of one run. The next run is tried afresh."""
        try:
            yield
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if not self.failed:
                say(f"Warning: going on without wandb ({cause}). `ffscil wandb sync` uploads finished runs later.")
            self.failures.setdefault(followed.name, cause)
            self.failed = followed.given_up = True

    def _find(self, followed: _Followed, **config: Any) -> list[Mirror]:
        if time.monotonic() < self._paused_until:
            raise RuntimeError(self._cause_of_pause)
        if not followed.is_locked:
            # A run's own lock is free as soon as its record is written, while its upload still goes on.
            path = self.folder / "wandb" / "ffscil" / f"{hash_json([self._results_id, followed.name])}.lock"
            followed.cleanup.enter_context(file_lock(path))
            followed.is_locked = True
        try:
            if self._project is None:
                self._project = OfflineProject(self.folder) if is_offline() else Project()
            mirrors = self._project.find(**config)
        except Exception as error:
            self._paused_until, self._cause_of_pause = time.monotonic() + PAUSE_SECONDS, str(error)
            raise
        # One that runs from another results folder is another process's. One from ours was killed, or we hold it.
        return [one for one in mirrors if not one.is_running or one.config.get("results_id") == self._results_id]

    def _updated(self, mirror: Mirror, followed: _Followed, config: dict[str, Any], earlier: list[Mirror]) -> Mirror:
        """Update a mirror, keeping every experiment that has had the run. wandb has one group, so tags name them."""
        experiments = [name for one in earlier for name in one.config.get("experiments", [])]
        if self.experiment != NO_EXPERIMENT or not experiments:
            experiments.append(self.experiment)
        first = mirror.config.get("experiment", experiments[0])
        own = {"run": followed.name, "experiment": first, "experiments": sorted(set(experiments))}
        tags = {
            *mirror.tags,
            *(name[:LONGEST_TAG] for name in experiments),
            *(client().setup().settings.run_tags or ()),
        }
        return replace(mirror, config=followed.config | mirror.config | config | own, tags=sorted(tags))

    def _open(self, followed: _Followed, mirror: Mirror) -> None:
        mirror.config["results_id"] = self._results_id
        followed.mirror, followed.run = mirror, open_run(mirror, self.folder)

    def _send(self, followed: _Followed, rows: Rows) -> None:
        for row in rows[followed.next_step :]:
            followed.run.log(row, step=followed.next_step, commit=True)
            followed.next_step += 1

    def _complete(self, followed: _Followed, config: dict[str, Any], rows: Rows, summary: dict[str, Any]) -> None:
        """Afterwards one whole mirror stands for this seed of this curve, and any other is marked as replaced."""
        if is_disabled():
            return
        found = self._find(followed, run=followed.name, curve_id=config["curve_id"])
        if followed.mirror and followed.mirror.id not in {one.id for one in found}:  # deleted while it was live
            run, followed.run, followed.mirror = followed.run, None, None
            with suppress(Exception):
                run.finish(1)
        curve = [one for one in found if one.config["curve_id"] == config["curve_id"]]
        unfinished = [one for one in found if not one.config["curve_id"]]
        rivals = unfinished + [one for one in curve if one.config.get("seed") == config.get("seed")]
        # The dashboard groups by the curve's name, whose words depend on the presets of the day. So the first stays.
        names = [one.config["curve"] for one in curve if one.config["status"] == FINISHED]
        config = config | {"status": FINISHED, "curve": names[0] if names else config["curve"]}

        before = followed.mirror or _resumable([one for one in rivals if one.config["run"] == followed.name], rows)
        after = self._updated(before, followed, config, [*rivals, before])
        after.summary = summary | {CHECKSUM: rows[-1][CHECKSUM]}
        if (after.config, after.tags, after.checksum) != (before.config, before.tags, before.checksum):
            if followed.run is None:
                followed.next_step = _rows_held(before, rows)
                self._open(followed, after)
            self._send(followed, rows)
            run, followed.run = followed.run, None
            self._close(run, after)
            self.sent.add(followed.name)
        for rival in rivals:
            if rival.id != after.id and rival.config["status"] != REPLACED:
                rival.config |= {"status": REPLACED, "curve": f"replaced: {rival.id}"}
                self._close(open_run(rival, self.folder), rival)

    def _close(self, run: Any, mirror: Mirror) -> None:
        assert self._project
        with run:
            run.config.update(mirror.config, allow_val_change=True)
            run.tags = mirror.tags
            run.summary.update(mirror.summary)
        self._project.confirm(mirror)
