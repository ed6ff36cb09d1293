"""Sorting records into the rows that an experiment asks for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ffscil.io.console import counted, some_of
from ffscil.plan import RunPlan, describe
from ffscil.registry import MethodInfo, built_in_methods, find_dataset, find_method, method_names
from ffscil.reporting.add_on_notes import add_on_notes, method_notes
from ffscil.reporting.checkpoints import backbone_kind
from ffscil.reporting.reference_rows import MARK, beside_own_runs, marked_variant, reference_notes, same_seeds_advice
from ffscil.reporting.render.table import CEILING
from ffscil.reporting.shots import describe_shots
from ffscil.reporting.sources import on_one_copy, on_one_set_of_weights, on_one_source, weights_names
from ffscil.runs.record import Record
from ffscil.runs.reference import main_weights, other_settings_messages
from ffscil.runs.results import records_like
from ffscil.sweeps.experiment import Request, Variant


@dataclass(frozen=True)
class Entry:
    """One method under one variant, with its records by seed. They share all settings, their data and their weights."""

    plan: RunPlan
    variant: Variant
    records: dict[int, Record]
    missing_seeds: list[int]
    on_other_weights: Sequence[Record] = ()  # left out for that reason alone

    @property
    def has_reference_runs(self) -> bool:
        return any(record.is_reference for record in self.records.values())

    @property
    def method(self) -> MethodInfo:
        """As tables and legends name it. `plan.method` has the label without a mark."""
        method = self.plan.method
        label = method.label + self.ceiling_mark
        return replace(method, label=label + MARK if self.has_reference_runs else label)

    @property
    def ceiling_mark(self) -> str:
        """For the end of the row's name. A table never makes such a row bold."""
        return CEILING if self.plan.method.ceiling else ""

    @property
    def dataset(self) -> str:
        return self.plan.dataset

    @property
    def any_record(self) -> Record | None:
        return next(iter(self.records.values()), None)

    @property
    def dataset_label(self) -> str:
        partial = any(record.partial_data for record in self.records.values())
        return find_dataset(self.dataset).label + (" (partial)" if partial else "")

    def by_seed(self, measure: Callable[[Record], float | None]) -> dict[int, float]:
        figures = {seed: measure(record) for seed, record in self.records.items()}
        return {seed: figure for seed, figure in figures.items() if figure is not None}


def method_of(record: Record) -> MethodInfo:
    """As much as a record tells of a method whose plug-in is not loaded."""
    own = {key.removeprefix("method."): value for key, value in record.settings.items() if key.startswith("method.")}
    # A setting that this run changed had some other default.
    defaults = {key: None if f"method.{key}" in record.variant else value for key, value in own.items()}
    kind = backbone_kind(record)
    return MethodInfo(record.method, record.label, record.method_version, kind, record.trainable, defaults=defaults)


def _floors_to_show(request: Request, asked: Sequence[MethodInfo]) -> list[MethodInfo]:
    """The first floor stands in every table, and the others beside methods on their backbone."""
    floors, kinds = request.experiment.floors(), {method.backbone for method in asked}
    return [*floors[:1], *(floor for floor in floors[1:] if floor.backbone in kinds)]


def _rivals_to_show(request: Request, records: Sequence[Record]) -> set[str]:
    """Where --methods names only plug-ins, the reference adds all of its methods. A built-in name picks the rivals."""
    named = {find_method(name).info.name for name in request.methods}
    if named & built_in_methods().keys():
        return set()
    return {record.method for record in records if record.is_reference}


def _rows(request: Request, records: Sequence[Record]) -> list[tuple[RunPlan, Variant, bool]]:
    """Each row's plan and variant, and whether it was asked for. The others are shown only if they have runs."""
    known = method_names()
    plainest_last = sorted(records, key=lambda record: (-len(record.variant), record.finished))
    strangers = {record.method: method_of(record) for record in plainest_last if record.method not in known}
    rivals, rows = _rivals_to_show(request, records), []
    for variant in request.variants():
        asked = request.methods_of(variant)
        everyone = replace(request, methods=()).methods_of(variant)
        extra = [floor for floor in _floors_to_show(request, asked) if floor in everyone and floor not in asked]
        extra += [method for method in everyone if method.name in rivals and method not in [*asked, *extra]]
        if not (variant.methods or request.methods or request.experiment.methods):
            extra += strangers.values()
        for method in sorted([*asked, *extra], key=lambda method: method.order):
            rows.append((request.plan(variant, method, 0), variant, method in asked))
    return rows


def plans_shown(request: Request, records: Sequence[Record]) -> list[RunPlan]:
    """One for each row that the report may have."""
    return [plan for plan, _, _ in _rows(request, records)]


def collect(
    request: Request, records: Sequence[Record], fingerprints: Mapping[str, Collection[str]]
) -> tuple[list[Entry], list[str]]:
    """The entries, and warnings. Each data set contributes one copy: the one in `fingerprints`, or else the latest."""
    request.check()
    records = sorted(records, key=lambda record: record.finished)
    rows, matching = _rows(request, records), []
    for plan, variant, _ in rows:
        own = records_like(plan, records)
        if request.seeds:
            own = [record for record in own if record.seed in request.wanted_seeds(variant)]
        matching.append(own)
    matching, warnings = on_one_copy([plan for plan, _, _ in rows], matching, fingerprints)
    matching, of_edits = on_one_source(matching, records)
    matching, of_weights = beside_own_runs(matching)
    warnings += [*of_edits, *of_weights]
    if reference := [record for record in records if record.is_reference]:
        unfilled = [plan for (plan, _, _), own in zip(rows, matching, strict=True) if not own]
        # A row that the user has run lacks nothing, unless the reference has no run at all at this scale.
        scales = {(record.profile, record.dataset) for record in reference}
        unfilled += [plan for plan, _, _ in rows if (plan.profile, plan.dataset) not in scales]
        warnings += other_settings_messages(unfilled, reference)
    usual = main_weights([record for own in matching for record in own])
    entries = []
    for (plan, variant, is_asked), own in zip(rows, matching, strict=True):
        kept, left_out = on_one_set_of_weights(own, usual)
        if kept or is_asked:
            by_seed = dict(sorted({record.seed: record for record in kept}.items()))
            entries.append(Entry(plan, variant, by_seed, [], left_out))
    # A seed that some row has is missing from the others, or their means would not be comparable.
    present = sorted({seed for entry in entries for seed in entry.records})
    for entry in entries:
        is_fixed = entry.variant.single_seed or request.seeds or not present
        wanted = request.wanted_seeds(entry.variant) if is_fixed else present
        entry.missing_seeds.extend(seed for seed in wanted if seed not in entry.records)
    return [_with_marked_variant(entry, entries) for entry in entries], warnings


def _with_marked_variant(entry: Entry, entries: Sequence[Entry]) -> Entry:
    """An ablation's rows are named by their variants, each of which has one method."""
    variant = entry.variant
    is_alone = sum(other.variant.name == variant.name for other in entries) == 1
    if not (entry.has_reference_runs and is_alone and variant.methods):
        return entry
    return replace(entry, variant=variant.model_copy(update={"label": marked_variant(variant.label or variant.name)}))


def records_in(entries: Sequence[Entry]) -> list[Record]:
    return [record for entry in entries for record in entry.records.values()]


def row_label(entries: Sequence[Entry]) -> str:
    """For a row that shows one method under several variants. It is marked if any of them is."""
    return max(entries, key=lambda entry: entry.has_reference_runs).method.label


def data_labels(entries: Sequence[Entry]) -> str:
    labels = {entry.dataset: entry.dataset_label for entry in sorted(entries, key=lambda entry: bool(entry.records))}
    return ", ".join(labels.values())


def scale(entries: Sequence[Entry]) -> str:
    return f"{data_labels(entries)}, profile {entries[0].plan.profile}"


def context(entries: Sequence[Entry], profile: str, protocol: str | None, overrides: dict[str, object]) -> str:
    """What every caption says: data, profile, backbones, protocol and seeds."""
    records = records_in(entries)
    counts = sorted({len(entry.records) for entry in entries if entry.records}) or [0]
    seeds = f"{counts[0]} to {counts[-1]} seeds" if len(counts) > 1 else counted(counts[0], "seed")
    parts = [
        ", ".join(filter(None, [data_labels(entries), describe_shots(records)])),
        f"profile {profile}" + (f" with {describe(overrides)}" if overrides else ""),
        "backbones: " + (" and ".join(weights_names(records)) or "none run"),
        f"{protocol} protocol" if protocol else "the same under every protocol",
        seeds,
    ]
    return "; ".join(parts) + "."


def _remedy_notes(method: MethodInfo, record: Record) -> list[str]:
    notes = []
    for setting, effect in method.remedies.items():
        default = method.defaults.get(setting)
        if record.settings.get(f"method.{setting}", default) != default:
            notes.append(f"{effect} (method.{setting})")
    return notes


def record_notes(entries: Sequence[Entry]) -> list[str]:
    notes: list[str] = []
    for entry in entries:
        if (method := entry.plan.method).ceiling:
            notes.append(
                f"{method.label}{CEILING} breaks the protocol to show what is possible, so it is never bold and never "
                f"recommended. It keeps {method.keeps}."
            )
        for record in entry.records.values():
            own = [*method_notes(record), *_remedy_notes(method, record)]
            notes += [f"{entry.method.label}: {note}." for note in own] + record.data_notes
            if copy := find_dataset(entry.dataset).known_copies.get(record.data_fingerprint):
                notes.append(f"This copy of {entry.dataset_label} has {copy}.")
            if record.never_held:
                where = "" if entry.variant.name == "default" else f" ({entry.variant.name})"
                names = ", ".join(record.shape.class_names[label] for label in record.never_held)
                notes.append(
                    f"Seed {record.seed}{where}: no drawn client held these classes, which count as wrong: {names}."
                )
    return [*dict.fromkeys(notes), *add_on_notes(entries)]


def weights_notes(entries: Sequence[Entry], name: Callable[[Entry], str]) -> list[str]:
    """Which rows come from the reference, and where one backbone's name has stood for different weights."""
    rows: dict[str, dict[str, list[str]]] = {}
    for entry in entries:
        if record := entry.any_record:
            rows.setdefault(record.backbone, {}).setdefault(record.weights_hash, []).append(name(entry))
    notes = reference_notes([(name(entry), entry.records.values()) for entry in entries])
    for backbone, by_weights in rows.items():
        if len(by_weights) > 1:
            parts = [f"{weights[:8]} for {some_of(names)}" for weights, names in by_weights.items()]
            notes.append(
                f"These rows ran on different weights of {backbone} (weights_hash in their records), so they do not "
                f"compare the methods alone: {'; '.join(parts)}."
            )
    if left_out := [record for entry in entries for record in entry.on_other_weights]:
        runs = some_of([f"{record.run} ({record.weights_hash[:8]})" for record in left_out], 4)
        notes.append(
            "Runs on other weights than the rest of their row (weights_hash in their records) are left out. A sweep "
            f"repeats them only after you move them out of the results folder: {runs}."
        )
    return notes


def missing_note(request: Request, entries: Sequence[Entry]) -> list[str]:
    missing = [entry for entry in entries if entry.missing_seeds]
    if not missing:
        return []
    methods = list(dict.fromkeys(entry.method.name for entry in missing))
    seeds = sorted({seed for entry in missing for seed in entry.missing_seeds})
    return [
        *same_seeds_advice([entry.records.values() for entry in entries]),
        f"Runs are missing (a dash, or fewer seeds). To fill them: {request.sweep_command(methods, seeds)}",
    ]
