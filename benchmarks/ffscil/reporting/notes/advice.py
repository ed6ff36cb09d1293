"""The notes for whoever runs a report: which runs are missing or left out, and the command that mends it."""

import shlex
from collections.abc import Sequence
from typing import Any

from ffscil.io.console import some_of
from ffscil.plan import describe, with_dotted_keys
from ffscil.reporting.sources.entry import Entry, records_in
from ffscil.runs.record import Record
from ffscil.runs.results import differences, records_of_method
from ffscil.sweeps.experiment import Request


def _same_seeds_advice(entries: Sequence[Entry]) -> list[str]:
    """Offer the common seeds, where the user's rows and the reference's differ in theirs."""
    if len({record.is_reference for record in records_in(entries)}) < 2:
        return []
    seeds = [set(entry.records) for entry in entries if entry.records]
    shared = set.intersection(*seeds)
    if not shared or shared == set.union(*seeds):
        return []
    return [f"To compare all rows on the same seeds, add: --seeds {','.join(map(str, sorted(shared)))}"]


def missing_note(request: Request, entries: Sequence[Entry]) -> list[str]:
    missing = [entry for entry in entries if entry.missing_seeds]
    if not missing:
        return []
    methods = list(dict.fromkeys(entry.method.name for entry in missing))
    seeds = sorted({seed for entry in missing for seed in entry.missing_seeds})
    return [
        *_same_seeds_advice(entries),
        f"Runs are missing (a dash, or fewer seeds). To fill them: {request.sweep_command(methods, seeds)}",
    ]


def left_out_note(entries: Sequence[Entry]) -> list[str]:
    left_out = [record for entry in entries for record in entry.on_other_weights]
    if not left_out:
        return []
    runs = some_of([f"{record.run} ({record.weights_hash[:8]})" for record in left_out], 4)
    return [
        "Runs on other weights than the rest of their row (weights_hash in their records) are left out. A sweep "
        f"repeats them only after you move them out of the results folder: {runs}."
    ]


def _nearest_settings(entry: Entry, records: Sequence[Record]) -> dict[str, Any]:
    """Find the settings of the nearest run, preferably one that was asked for alike before a preset changed."""
    fixed = with_dotted_keys(entry.variant.settings).keys()  # they win over --set
    options = []
    for record in records_of_method(entry.plan, records):
        values = differences(entry.plan, record)
        if values and values.keys() <= entry.plan.flat.keys() - fixed:
            is_same_request = record.variant == entry.plan.variant and "shots" not in values
            options.append((not is_same_request, len(values), describe(values), values))
    return min(options, key=lambda option: option[:3])[-1] if options else {}


def other_settings_notes(entries: Sequence[Entry], unshown: Sequence[Record]) -> list[str]:
    """Say, for rows without a run, how to report the runs that their method has under other settings."""
    nearest: dict[str, dict[str, Any]] = {}
    own = [record for record in unshown if not record.is_reference]  # another note says how the reference differs
    for entry in entries:
        if not entry.records and (values := _nearest_settings(entry, own)):
            nearest.setdefault(entry.method.name, values)
    methods: dict[str, list[str]] = {}
    for name, values in nearest.items():
        pairs = [f'{key}=""' if value == "" else describe({key: value}) for key, value in sorted(values.items())]
        methods.setdefault(" ".join(f"--set {shlex.quote(pair)}" for pair in pairs), []).append(name)
    return [
        f"There are runs under other settings. To report them, add: --methods {shlex.quote(','.join(names))} {flags}"
        for flags, names in methods.items()
    ]
