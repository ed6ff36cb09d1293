"""Executing a run for a command, mirrored to wandb where that is asked for."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ffscil.io.paths import with_paths_hashed
from ffscil.runs.record import read_record
from ffscil.tracking.content import run_config
from ffscil.tracking.tracker import Tracker

if TYPE_CHECKING:
    from ffscil.runs.runner import Run


def execute(run: Run, wait: bool, tracker: Tracker | None) -> Path:
    from ffscil.deploy.calibration_run import execute_and_calibrate

    if tracker is None:
        return execute_and_calibrate(run, wait)
    plan = run.plan
    # The tracker opens nothing until the run reports progress, which it does only while it holds its lock.
    with tracker.following(
        run.directory.name, run_config(plan.method.name, plan.profile, plan.dataset, with_paths_hashed(plan.flat))
    ):
        tracker.summarise(read_record(execute_and_calibrate(run, wait, tracker.log)))
    return run.directory
