"""A results folder as records and as rows, and the records that match a planned run. It needs no data and no torch."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.io.paths import with_paths_hashed
from ffscil.plan import CLIENTS_PER_ROUND, FIT, NAMED_SITES, SAME_RESULTS, RunPlan, describe
from ffscil.protocol.metrics import SESSION_METRICS
from ffscil.registry import MethodInfo
from ffscil.runs.migrations import OUTDATED, known_faults, with_later_settings
from ffscil.runs.record import RECORD_FILE, Record, read_record

FIGURE_COLUMNS = [*SESSION_METRICS, "routing", "novel_loss"]
COLUMNS = ["run", "method", "variant", "dataset", "profile", "shots", "seed", "protocol", "session", *FIGURE_COLUMNS]


def require_folders(folders: Iterable[Path]) -> None:
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"There is no results folder {folder}. Run something first, or name it with --results.")


def read_records(*folders: Path, named: str = "*") -> list[Record]:
    """Read the records of the runs that are `named` so. One that is stored twice counts once, by its later copy."""
    require_folders(folders)
    records: dict[tuple[object, ...], Record] = {}
    for path in (path for folder in folders for path in sorted(folder.glob(f"{named}/{RECORD_FILE}"))):
        record = read_record(path.parent)
        run = record.run, record.method, record.seed, record.data_fingerprint, record.weights_hash
        if run not in records or record.finished > records[run].finished:
            records[run] = record
    return _with_outdated_marked(list(records.values()))


def _with_outdated_marked(records: list[Record]) -> list[Record]:
    """Mark and name the runs that no table may use: those known to be wrong, and those on inputs of an earlier day."""
    latest_inputs: dict[str, str] = {}
    for record in sorted(records, key=lambda record: record.finished, reverse=True):
        causes = known_faults(record)
        if any(latest_inputs.get(name, content) != content for name, content in record.inputs.items()):
            causes.append("a later run had another config.json, text encoder or data file of the plug-in")
        if causes:
            record.variant[OUTDATED] = True
            say(f"The run {record.run} is outdated and fills no row, since {causes[0]}. Make it again.")
        else:
            latest_inputs |= record.inputs
    return records


def mixture_warnings(records: Iterable[Record]) -> list[str]:
    """Warn of rows that would look alike, although they must not be averaged."""
    copies: dict[tuple[str, ...], set[str]] = {}
    weights: dict[tuple[str, ...], set[str]] = {}
    sources: dict[tuple[str, ...], set[str]] = {}
    for record in records:
        scenario = record.dataset, record.profile, describe(record.variant)
        copies.setdefault(scenario, set()).add(record.data_fingerprint)
        weights.setdefault((record.backbone, *scenario), set()).add(record.weights_hash)
        sources.setdefault((record.method, *scenario), set()).add(record.plugin_source)
    mixed = [f"different copies of {key[0]}" for key, found in copies.items() if len(found) > 1]
    mixed += [f"different weights of {key[0]}" for key, found in weights.items() if len(found) > 1]
    mixed += [f"different edits of {key[0]}" for key, found in sources.items() if len(found) > 1]
    return [f"These rows come from {what}. Only their runs' records tell them apart." for what in dict.fromkeys(mixed)]


def result_rows(records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    for record in records:
        run = {
            "run": record.run,
            "method": record.method,
            "variant": describe(record.variant),
            "dataset": record.dataset,
            "profile": record.profile,
            "shots": record.settings["shots"],
            "seed": record.seed,
        }
        for protocol in record.sessions[0].protocols:
            for session in range(len(record.sessions)):
                yield run | {"protocol": protocol, "session": session} | record.metrics_at(session, protocol)


def settings_that_count(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the seed, and the settings that cannot move a figure of this run."""
    counted = {key: value for key, value in settings.items() if key not in ("seed", *SAME_RESULTS)}
    if counted["tuning.enabled"]:
        return counted
    return {key: value for key, value in counted.items() if not key.startswith("tuning.")} | {"tuning.enabled": False}


def settings_of(record: Record, method: MethodInfo) -> dict[str, Any]:
    """Give all the settings that can have moved a figure of the record's run."""
    return settings_that_count(with_later_settings(record.settings, method))


def differences(plan: RunPlan, record: Record) -> dict[str, Any]:
    """Give the record's value of each setting in which it departs from the plan."""
    wanted, own = settings_that_count(with_paths_hashed(plan.flat)), settings_of(record, plan.method)
    differing = {key: value for key, value in own.items() if key in wanted and value != wanted[key]}
    if FIT not in record.settings:  # a run from before the choice, whose fingerprint tells whether it matters
        differing.pop(FIT, None)
    if not record.has_real_sites or record.clients <= record.settings[CLIENTS_PER_ROUND]:  # no site could be left out
        differing.pop(NAMED_SITES, None)
    # A setting that the plan does not know counts only if the run changed it.
    return differing | {key: own[key] for key in record.variant if key in own and key not in wanted}


def records_of_method(plan: RunPlan, records: Iterable[Record]) -> list[Record]:
    """Keep the records of the plan's method, version, profile and data set, under any settings."""
    identity = (plan.method.name, plan.method.version, plan.profile, plan.dataset)
    same = (r for r in records if (r.method, r.method_version, r.profile, r.dataset) == identity)
    return [record for record in same if OUTDATED not in record.variant]


def records_like(plan: RunPlan, records: Iterable[Record]) -> list[Record]:
    """Keep the records of the plan's method, version and settings, whatever their seed and data."""
    return [record for record in records_of_method(plan, records) if not differences(plan, record)]
