"""Runs of equal settings may differ in their data, their weights or a plug-in's source. A row takes one of each."""

from collections.abc import Collection, Mapping, Sequence

from ffscil.plan import RunPlan
from ffscil.registry import loaded_methods
from ffscil.runs.record import Record
from ffscil.runs.reference import Weights, other_data_message, other_weights_message, own_weights
from ffscil.settings import DataSettings


def on_one_copy(
    plans: Sequence[RunPlan], rows: Sequence[Sequence[Record]], fingerprints: Mapping[str, Collection[str]]
) -> tuple[list[list[Record]], list[str]]:
    """Keep each plan's records on one copy of its data set, with warnings. It is in `fingerprints`, or the latest.

    The user's own runs choose the copy before any reference run does.
    The fingerprint covers how the data was read, so one copy has several if the plans' `data.*` settings differ.
    """
    candidates: dict[str, dict[DataSettings, list[Record]]] = {}
    for plan, records in zip(plans, rows, strict=True):
        wanted = fingerprints.get(plan.dataset)
        if own := [record for record in records if wanted is None or record.data_fingerprint in wanted]:
            candidates.setdefault(plan.dataset, {}).setdefault(plan.settings.data, []).extend(own)
    chosen = {
        dataset: {reading: _copy_used_last(own) for reading, own in readings.items()}
        for dataset, readings in candidates.items()
    }
    warnings = [
        f"The variants read {dataset} with different settings, so their records cannot show that they used one copy "
        "of it. To check that, name the copy with --data."
        for dataset, readings in chosen.items()
        if dataset not in fingerprints and len(set(readings.values())) > 1
    ]
    kept = []
    for plan, records in zip(plans, rows, strict=True):
        copy = chosen.get(plan.dataset, {}).get(plan.settings.data)
        kept.append([record for record in records if record.data_fingerprint == copy])
        left_out = [record for record in records if record.data_fingerprint != copy]
        if not all(record.is_reference for record in left_out):
            warnings.append(other_copy_warning(plan.dataset, is_checked=plan.dataset in fingerprints))
        if reference := [record for record in left_out if record.is_reference]:
            warnings.append(other_data_message(reference, [copy] if copy else sorted(fingerprints[plan.dataset])))
    return kept, list(dict.fromkeys(warnings))


def _copy_used_last(records: Sequence[Record]) -> str:
    return max(records, key=lambda record: (not record.is_reference, record.finished)).data_fingerprint


def other_copy_warning(dataset: str, is_checked: bool) -> str:
    rule = "the files that the data's folder holds now" if is_checked else "the copy that was used last"
    return f"Runs on another copy of {dataset} are left out: only those on {rule} count. Choose the copy with --data."


def on_one_set_of_weights(records: Sequence[Record], preferred: list[str]) -> tuple[list[Record], list[Record]]:
    """Split a row's records into those on the most preferred weights that it has, and the rest."""
    chosen = min((record.weights_hash for record in records), key=preferred.index, default=None)
    return [r for r in records if r.weights_hash == chosen], [r for r in records if r.weights_hash != chosen]


def _under_hash(record: Record, weights_hash: str) -> Record:
    """Let the rest of the report take one checkpoint, loaded on two machines, for the same weights."""
    if record.weights_hash == weights_hash:
        return record
    return record.model_copy(update={"provenance": record.provenance | {"weights_hash": weights_hash}})


def beside_own_runs(rows: Sequence[Sequence[Record]]) -> tuple[list[list[Record]], list[str]]:
    """Leave out the reference runs that the user has repeated or that had other weights, with warnings."""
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


def _named(source: str) -> str:
    return f"source {source[:8]}" if source else "an unrecorded source"


def _loaded_source(method: str) -> str | None:
    """Give its source's hash, which is None for a plug-in that is not loaded, and empty for a built-in method."""
    entry = loaded_methods().get(method)
    return entry.info.source_hash if entry else None


def _newest(records: Sequence[Record]) -> Record:
    return max(records, key=lambda record: record.finished)


def _choice(shown: Sequence[Record], stored: Sequence[Record]) -> tuple[str, list[str]]:
    """Choose one method's source, and say what a reader must know of that choice."""
    method, label = shown[0].method, _newest(shown).label
    loaded, sources = _loaded_source(method), {record.plugin_source for record in shown}
    # After an edit is undone, a sweep has nothing to do, so the loaded source's runs come before newer ones.
    chosen = loaded if loaded is not None and loaded in sources else _newest(shown).plugin_source
    notes = []
    if len(sources) > 1:
        which = "the source that is loaded" if chosen == loaded else "its newest source"
        others = sum(record.plugin_source != chosen for record in shown)
        notes.append(
            f"{label} has been edited between its runs. The results are those of {which} "
            f"({chosen[:8] or 'unrecorded'}), and leave out {others} run{'s' if others > 1 else ''} of other sources."
        )
    if loaded is not None and loaded != chosen:
        now = _named(loaded) if loaded else "the built-in method"
        notes.append(
            f"The results of {label} are from {_named(chosen)}, and not from {now}, which is loaded now. "
            "A sweep runs it again."
        )
    latest = _newest([record for record in stored if record.method == method]).plugin_source
    if loaded is None and latest != chosen:
        notes.append(
            f"The results of {label} are from {_named(chosen)}. It has been edited since, but its runs of "
            f"{_named(latest)} have other settings, seeds or data."
        )
    return chosen, notes


def on_one_source(rows: Sequence[Sequence[Record]], stored: Sequence[Record]) -> tuple[list[list[Record]], list[str]]:
    """Keep each row's records of its method's one source, with warnings. `stored` holds all runs, shown or not."""
    by_method: dict[str, dict[int, Record]] = {}  # two variants may share a run
    for record in (record for row in rows for record in row):
        by_method.setdefault(record.method, {})[id(record)] = record
    chosen, warnings = {}, []
    for method, shown in by_method.items():
        chosen[method], notes = _choice(list(shown.values()), stored)
        warnings += notes
    return [[record for record in row if record.plugin_source == chosen[record.method]] for row in rows], warnings
