"""The Python interface. Heavy imports wait for the first call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from ffscil.deploy.model import Model

DEFAULT_RESULTS = Path("results/local")


def run(
    method: str,
    profile: str,
    *,
    dataset: str | None = None,
    data: str | Path | None = None,
    shots: int | str | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    results: str | Path = DEFAULT_RESULTS,
    plugins: Iterable[str | Path] = (),
) -> Path:
    """Train and evaluate one method, or resume it, or find it finished. Returns the run's directory.

    `settings` takes the dotted keys of `--set`, such as {"federation.rounds": 5}.
    """
    from ffscil.deploy.calibration_run import execute_and_calibrate
    from ffscil.plan import plan_run
    from ffscil.registry import load_plugins
    from ffscil.runs.runner import prepare

    load_plugins(plugins)
    named = {key: value for key, value in (("shots", shots), ("seed", seed)) if value is not None}
    plan = plan_run(method, profile, dataset, {**(settings or {}), **named})
    return execute_and_calibrate(prepare(plan, data, Path(results)))


def load_results(results: str | Path = DEFAULT_RESULTS) -> pd.DataFrame:
    """One row per finished run, protocol and session, in percent: the rows of `ffscil export`."""
    import pandas as pd

    from ffscil.runs.results import COLUMNS, FIGURE_COLUMNS, read_records, result_rows

    frame = pd.DataFrame(list(result_rows(read_records(Path(results)))), columns=COLUMNS)
    return frame.astype(dict.fromkeys(FIGURE_COLUMNS, float))


def load_model(path: str | Path, *, device: str = "auto", plugins: Iterable[str | Path] = ()) -> Model:
    """The model of a finished run, or a packed model. A plug-in's method needs its file in `plugins`."""
    from ffscil.deploy import opening

    return opening.load_model(path, device=device, plugins=plugins)
