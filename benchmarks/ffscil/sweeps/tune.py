"""Choosing a method's settings on the base-class stream, which holds no test image and no novel class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ffscil.console import say
from ffscil.errors import RunFailed, UserError
from ffscil.files import write_atomic
from ffscil.plan import describe, plan_run
from ffscil.protocol.metrics import STRICT, average
from ffscil.registry import find_method, find_profile
from ffscil.runs.record import read_record
from ffscil.runs.runner import LoadedData, prepare
from ffscil.settings import flatten

TRIALS = 6
TUNING_DIR = "tuning"  # below the results folder, where reports and exports do not look
ON_THE_STREAM = {"tuning.enabled": True, "evaluation.released": False}


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]
    score: float | None  # strict Avg on held-out training images; None if training diverged


def best_trial(trials: list[Trial]) -> Trial:
    """The earliest of those with the highest score."""
    return max(trials, key=lambda trial: -1 if trial.score is None else trial.score)


def search(grid: Mapping[str, list[Any]], score: Callable[[dict[str, Any]], float | None], limit: int) -> list[Trial]:
    """From each setting's first value, try one setting's values after another's, keeping the best so far."""
    trials: list[Trial] = []
    best = {key: values[0] for key, values in grid.items()}
    for key, values in grid.items():
        for candidate in (best | {key: value} for value in values):
            if len(trials) < limit and all(candidate != trial.settings for trial in trials):
                trials.append(Trial(candidate, score(candidate)))
        best = best_trial(trials).settings
    return trials


def tune(
    method: str,
    profile: str,
    dataset: str | None,
    data: str | None,
    overrides: Mapping[str, Any],
    results: Path,
    limit: int = TRIALS,
) -> list[Trial]:
    info = find_method(method).info
    if not info.grid:
        raise UserError(f"{info.name} declares no grid, so there is nothing to tune. Run it as it is.")
    loaded: LoadedData = {}

    def score(candidate: dict[str, Any]) -> float | None:
        settings = {**flatten(find_profile(profile).tuning), **overrides, **ON_THE_STREAM, "method": candidate}
        run = prepare(plan_run(info, profile, dataset, settings), data, results / TUNING_DIR, loaded)
        diverged = run.directory / "diverged.txt"
        say(f"Trial: {describe(candidate)}")
        if not diverged.exists():
            try:
                return average(read_record(run.execute()).row(STRICT))
            except RunFailed as error:
                write_atomic(diverged, f"{error}\n")
        say(diverged.read_text().strip())
        return None

    trials = search(info.grid, score, limit)
    if best_trial(trials).score is None:
        raise RunFailed(f"Every trial of {info.name} diverged. Lower the rates in its grid.")
    return trials
