"""For rows without a run: how to report the runs that their method has under other settings."""

import shlex
from collections.abc import Sequence
from typing import Any

from ffscil.plan import describe, with_dotted_keys
from ffscil.reporting.collect import Entry
from ffscil.runs.record import Record
from ffscil.runs.results import differences, records_of_method


def _nearest_settings(entry: Entry, records: Sequence[Record]) -> dict[str, Any]:
    """Preferably those of a run that was asked for in the same way, before a preset or a profile changed."""
    fixed = with_dotted_keys(entry.variant.settings).keys()  # they win over --set
    options = []
    for record in records_of_method(entry.plan, records):
        values = differences(entry.plan, record)
        if values and values.keys() <= entry.plan.flat.keys() - fixed:
            is_same_request = record.variant == entry.plan.variant and "shots" not in values
            options.append((not is_same_request, len(values), describe(values), values))
    return min(options, key=lambda option: option[:3])[-1] if options else {}


def other_settings_notes(entries: Sequence[Entry], unshown: Sequence[Record]) -> list[str]:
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
