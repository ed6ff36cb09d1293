"""The Python interface. Heavy imports wait for the first call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from avalanche.benchmarks import CLScenario

    from ffscil.deploy.model import Model

DEFAULT_RESULTS = Path("results/local")


def _overrides(settings: Mapping[str, Any] | None, shots: int | str | None, seed: int | None) -> dict[str, Any]:
    from ffscil.plan import with_class_order

    named = {key: value for key, value in (("shots", shots), ("seed", seed)) if value is not None}
    return with_class_order(settings or {}) | named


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
    """Train and evaluate one method, or resume it, or find it finished. Return the run's directory.

    `settings` takes the dotted keys of `--set`, such as {"federation.rounds": 5}.
    """
    from ffscil.deploy.calibration_run import execute_and_calibrate
    from ffscil.plan import plan_run
    from ffscil.registry import load_plugins
    from ffscil.runs.runner import prepare

    load_plugins(plugins)
    plan = plan_run(method, profile, dataset, _overrides(settings, shots, seed))
    return execute_and_calibrate(prepare(plan, data, Path(results)))


def load_results(results: str | Path = DEFAULT_RESULTS) -> pd.DataFrame:
    """Read the rows of `ffscil export`: one for each finished run, protocol and session, in percent."""
    import pandas as pd

    from ffscil.runs.results import COLUMNS, FIGURE_COLUMNS, read_records, result_rows

    frame = pd.DataFrame(list(result_rows(read_records(Path(results)))), columns=COLUMNS)
    return frame.astype(dict.fromkeys(FIGURE_COLUMNS, float))


def load_model(path: str | Path, *, device: str = "auto", plugins: Iterable[str | Path] = ()) -> Model:
    """Open the model of a finished run, or a packed model. A plug-in's method needs its file in `plugins`."""
    from ffscil.deploy import opening

    return opening.load_model(path, device=device, plugins=plugins)


def as_avalanche(
    profile: str,
    *,
    dataset: str | None = None,
    data: str | Path | None = None,
    shots: int | str | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    transform: Callable[[Any], Any] | None = None,
) -> CLScenario:
    """Give a task split as an Avalanche benchmark, whose `train_stream` and `test_stream` have an experience per task.

    The arguments are those of `run`. Avalanche has no clients, so shots are shared unless `settings` says otherwise.
    An example is a float image between 0 and 1, shaped (channel, height, width), which `transform` may change. Its
    class is numbered in order of arrival, and its task label is always 0, as class-incremental learning asks.
    """
    from ffscil.images.dataset import load_dataset
    from ffscil.plan import SHOT_RULE, plan_run, with_dotted_keys
    from ffscil.protocol.avalanche_benchmark import avalanche_benchmark
    from ffscil.protocol.scenario import build_scenario
    from ffscil.registry import MethodInfo

    overrides = {SHOT_RULE: "shared"} | with_dotted_keys(_overrides(settings, shots, seed))
    plan = plan_run(MethodInfo("an Avalanche benchmark"), profile, dataset, overrides)
    scenario = build_scenario(load_dataset(plan.dataset, data, plan.settings.data), plan.settings)
    scenario.check_images()
    return avalanche_benchmark(scenario, transform)
