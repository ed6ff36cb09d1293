"""Reference runs in a report: which of them may stand beside the user's own, and how their rows are marked."""

from collections.abc import Collection, Sequence

from ffscil.io.console import some_of
from ffscil.runs.record import Record
from ffscil.runs.reference import Weights, other_weights_message, own_weights

MARK = " [ref]"
NamedRow = tuple[str, Collection[Record]]


def marked_variant(label: str) -> str:
    """The mark stands before a remark in brackets, which an ablation's table cuts off."""
    name, bracket, remark = label.partition(" (")
    return f"{name}{MARK}{bracket}{remark}"


def _under_hash(record: Record, weights_hash: str) -> Record:
    """So that the rest of the report takes one checkpoint, loaded on two machines, for the same weights."""
    if record.weights_hash == weights_hash:
        return record
    return record.model_copy(update={"provenance": record.provenance | {"weights_hash": weights_hash}})


def beside_own_runs(rows: Sequence[Sequence[Record]]) -> tuple[list[list[Record]], list[str]]:
    """The rows without the reference runs that the user has repeated or that had other weights, and warnings."""
    weights = own_weights(record for row in rows for record in row)
    kept: list[list[Record]] = []
    warnings = []
    for row in rows:
        own_seeds = {record.seed for record in row if not record.is_reference}
        # A row of the user's on other weights than the usual ones must not give way to the reference.
        is_usual = any(weights[one.backbone].are_those_of(one) for one in row if not one.is_reference)
        wanted = weights if is_usual else weights | own_weights(row)
        kept.append([])
        for record in row:
            yours = wanted.get(record.backbone, Weights.of(record))
            if not record.is_reference:
                kept[-1].append(record)
            elif not yours.are_those_of(record):
                warnings.append(other_weights_message(record, yours.weights_hash))
            elif record.seed not in own_seeds:
                kept[-1].append(_under_hash(record, yours.weights_hash))
    return kept, list(dict.fromkeys(warnings))


def _commit(record: Record) -> str:
    name, dash, state = str(record.provenance.get("commit") or "unknown").partition("-")
    return f"{name[:7]}{dash}{state}"


def _origin(name: str, records: Sequence[Record], is_whole_row: bool) -> str:
    seeds = "" if is_whole_row else f" in seed {' and '.join(str(record.seed) for record in records)}"
    commits = list(dict.fromkeys(map(_commit, records)))
    return f"{name.replace(MARK, '')}{seeds} at commit{'s' if len(commits) > 1 else ''} {' and '.join(commits)}"


def reference_notes(rows: Sequence[NamedRow]) -> list[str]:
    by_hardware: dict[str, list[str]] = {}
    for name, records in rows:
        reference = [record for record in records if record.is_reference]
        for hardware in dict.fromkeys(record.hardware for record in reference):
            made_there = [record for record in reference if record.hardware == hardware]
            by_hardware.setdefault(hardware, []).append(_origin(name, made_there, len(made_there) == len(records)))
    if not by_hardware:
        return []
    parts = [f"Run with {hardware}: {some_of(origins, 25, '; ')}." for hardware, origins in by_hardware.items()]
    return [" ".join([f"{MARK.strip()} marks the reference runs that come with ffscil.", *parts])]


def same_seeds_advice(rows: Sequence[Collection[Record]]) -> list[str]:
    """Where the user's rows and the reference's differ in their seeds, but have some in common."""
    seeds = [{record.seed for record in row} for row in rows if row]
    origins = {record.is_reference for row in rows for record in row}
    if len(origins) < 2:
        return []
    shared = set.intersection(*seeds)
    if not shared or shared == set.union(*seeds):
        return []
    return [f"To compare all rows on the same seeds, add: --seeds {','.join(map(str, sorted(shared)))}"]
