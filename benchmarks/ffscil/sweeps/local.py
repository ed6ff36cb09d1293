"""A sweep on this machine, one run after another."""

import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ffscil.console import say
from ffscil.errors import RunFailed, UserError
from ffscil.plan import RunPlan
from ffscil.runs.runner import LoadedData, Run, RunBusy, prepare


@dataclass(frozen=True)
class Failure:
    plan: RunPlan
    error: Exception


def checked_runs(plans: Sequence[RunPlan], data: str | None, results: Path) -> list[Run]:
    """Every run is checked before the first one trains."""
    loaded: LoadedData = {}
    runs = [prepare(plan, data, results, loaded) for plan in plans]
    for run in runs:
        try:
            if not run.is_finished():
                run.assemble()
        except UserError:
            raise
        except Exception:  # a fault of one method, which its own turn reports
            continue
    return runs


def sweep(
    plans: Sequence[RunPlan], data: str | None, results: Path, execute: Callable[[Run, bool], Path]
) -> list[Failure]:
    """A run that fails does not stop the others."""
    runs = checked_runs(plans, data, results)
    failures = []
    queue = deque((number, run, False) for number, run in enumerate(runs, 1))
    while queue:
        number, run, wait = queue.popleft()
        say(f"[{number}/{len(runs)}] {run.plan.title}")
        try:
            print(execute(run, wait), flush=True)
        except RunBusy:
            say("Another process is computing it, so it goes to the end of the queue.")
            queue.append((number, run, True))
        except Exception as error:
            say(f"Failed: {error}" if isinstance(error, (RunFailed, UserError)) else traceback.format_exc())
            failures.append(Failure(run.plan, error))
    return failures
