"""Sorting records into the rows that an experiment asks for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ffscil.plan import EVERY_ROUND, RunPlan
from ffscil.registry import MethodInfo, built_in_methods, find_method, method_names
from ffscil.reporting.sources.entry import Entry, method_of
from ffscil.reporting.sources.matching import beside_own_runs, on_one_copy, on_one_set_of_weights, on_one_source
from ffscil.runs.record import Record
from ffscil.runs.reference import main_weights, other_settings_messages
from ffscil.runs.results import records_like
from ffscil.sweeps.experiment import Request, Variant


def _floors_to_show(request: Request, asked: Sequence[MethodInfo]) -> list[MethodInfo]:
    """The first lower bound stands in every table, and the others beside methods on their backbone."""
    floors, kinds = request.experiment.floors(), {method.backbone for method in asked}
    return [*floors[:1], *(floor for floor in floors[1:] if floor.backbone in kinds)]


def _rivals_to_show(request: Request, records: Sequence[Record]) -> set[str]:
    """Where --methods names only plug-ins, the reference adds all of its methods. A built-in name picks the rivals."""
    named = {find_method(name).info.name for name in request.methods}
    if named & built_in_methods().keys():
        return set()
    return {record.method for record in records if record.is_reference}


def _rows(request: Request, records: Sequence[Record]) -> list[tuple[RunPlan, Variant, bool]]:
    """List each row's plan and variant, and whether it was asked for. The others are shown only if they have runs."""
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
    """List a plan for each row that the report may have."""
    return [plan for plan, _, _ in _rows(request, records)]


def _lacks_search(plan: RunPlan) -> bool:
    """A profile that borrows another's presets also lacks the searches for own shots that the other lacks."""
    names = {plan.profile, *(name for name in plan.preset_names if "/" in name)}
    return bool(names & set(plan.method.untuned_in))


def collect(
    request: Request, records: Sequence[Record], fingerprints: Mapping[str, Collection[str]]
) -> tuple[list[Entry], list[str]]:
    """Make the entries, with warnings. Each data set has one copy: the one in `fingerprints`, or else the latest."""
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
            # A seed may have been run with and without scores after each round. The run that was asked for wins.
            kept = sorted(
                kept, key=lambda record: record.full_settings[EVERY_ROUND] == plan.settings.evaluation.every_round
            )
            by_seed = dict(sorted({record.seed: record for record in kept}.items()))
            tuned = request.tuned_for(plan.method.name, plan.dataset)
            entries.append(Entry(plan, variant, by_seed, [], left_out, tuned, not tuned and _lacks_search(plan)))
    # A seed that some row has is missing from the others, or their means would not be comparable.
    present = sorted({seed for entry in entries for seed in entry.records})
    for entry in entries:
        is_fixed = entry.variant.single_seed or request.seeds or not present
        wanted = request.wanted_seeds(entry.variant) if is_fixed else present
        entry.missing_seeds.extend(seed for seed in wanted if seed not in entry.records)
    return entries, warnings
