"""What a caption says after its title: in full for whoever ran the report, and in short for a paper's reader."""

from collections.abc import Mapping, Sequence

from ffscil.io.console import counted
from ffscil.io.paths import with_paths_hashed
from ffscil.plan import describe, with_dotted_keys
from ffscil.reporting.literature import backbone_name
from ffscil.reporting.notes.shots import describe_shots, describe_shots_briefly
from ffscil.reporting.sources.entry import Entry, records_in
from ffscil.runs.record import Record
from ffscil.sweeps.experiment import Request

FULL_SCALE = "paper"  # the profile that shrinks nothing


def _data_labels(entries: Sequence[Entry]) -> str:
    """Name the data sets in the table's order. Only an entry with runs knows whether its copy is partial."""
    labels = {entry.dataset: entry.dataset_label for entry in entries}
    labels |= {entry.dataset: entry.dataset_label for entry in entries if entry.records}
    return ", ".join(labels.values())


def _seeds(entries: Sequence[Entry]) -> str:
    counts = sorted({len(entry.records) for entry in entries if entry.records}) or [0]
    return f"{counts[0]} to {counts[-1]} seeds" if len(counts) > 1 else counted(counts[0], "seed")


def _backbones(records: Sequence[Record]) -> list[str]:
    """Name the backbones, with the start of each hash where a name alone is ambiguous."""
    hashes: dict[str, set[str]] = {}
    for record in records:
        hashes.setdefault(record.backbone, set()).add(record.weights_hash[:8])
    return [
        name if len(found) == 1 else f"{name} (different weights: {', '.join(sorted(found))})"
        for name, found in sorted(hashes.items())
    ]


def context(entries: Sequence[Entry], profile: str, protocol: str | None, overrides: Mapping[str, object]) -> str:
    """Name the data, the profile with its changed settings, the backbones, the protocol and the seeds."""
    records = records_in(entries)
    parts = [
        ", ".join(filter(None, [_data_labels(entries), describe_shots(records)])),
        f"profile {profile}" + (f" with {describe(overrides)}" if overrides else ""),
        "backbones: " + (" and ".join(_backbones(records)) or "none run"),
        f"{protocol} protocol" if protocol else "the same under every protocol",
        _seeds(entries),
    ]
    return "; ".join(parts) + "."


def request_context(request: Request, entries: Sequence[Entry], protocol: str | None) -> str:
    """Give the context, and say where a variant's own settings win over the experiment's and the command's."""
    shared, replaced = {}, []
    for key, value in (with_dotted_keys(request.experiment.settings) | with_dotted_keys(request.overrides)).items():
        values = [with_dotted_keys(entry.variant.settings).get(key, value) for entry in entries]
        if value in values:
            shared[key] = value
            if values.count(value) < len(values):
                replaced.append(key)
    text = context(entries, request.profile, protocol, with_paths_hashed(shared))
    return f"{text} Some variants set their own {' and '.join(replaced)}." if replaced else text


def short_context(entries: Sequence[Entry], protocol: str | None) -> str:
    """Name the data, the shots, the backbones, the protocol and the seeds, without a key or a hub name."""
    records = records_in(entries)
    data = _data_labels(entries) + ("" if entries[0].plan.profile == FULL_SCALE else " at reduced scale")
    names = (backbone_name(record.backbone).printed.partition(" at ")[0].partition(" (")[0] for record in records)
    parts = [
        ", ".join(filter(None, [data, describe_shots_briefly(records)])),
        " and ".join(dict.fromkeys(names)),
        protocol and f"{protocol} protocol",
        _seeds(entries) if len({record.seed for record in records}) < 2 else f"mean of {_seeds(entries)}",
    ]
    text = "; ".join(filter(None, parts)) + "."
    return text[0].upper() + text[1:] if text.startswith(("digits", "own ")) else text
