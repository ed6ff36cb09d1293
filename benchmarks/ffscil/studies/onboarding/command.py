"""`ffscil onboard`: a real joining site, from a bundle and its own unlabelled records."""

import io
from argparse import Namespace
from dataclasses import replace
from itertools import count, islice

import torch
from torch import Tensor

from ffscil.backbones.loading import CPU
from ffscil.errors import UserError, unknown
from ffscil.io.console import say
from ffscil.io.files import require_writable, write_atomic
from ffscil.io.plain_text import write_csv
from ffscil.plan import parse_assignments, with_dotted_keys
from ffscil.settings import validated

from .advice import drift_warning, false_group_warnings, few_familiar_note, prototypes_report
from .answers import answer, group_outlines, lost_prototypes
from .bundle import BUNDLE_FILE, Bundle, read_bundle
from .csv_table import encoding_among, read_table
from .drift import Drift, find_drift
from .drift_search import Extent
from .estimated_summaries import estimated_summaries
from .joining import UNASSIGNED, discover, expand, screen
from .settings import JoiningSettings
from .summaries import ClassSummaries, are_wild, standardised, stored_summaries

ANSWERS_FILE = "answers.csv"


def onboard(args: Namespace) -> None:
    encoding, assignments = encoding_among(args.set)
    bundle, overrides = read_bundle(args.bundle), with_dotted_keys(parse_assignments(assignments))
    stored = bundle.settings.model_dump()
    for key in overrides.keys() - stored.keys():
        raise unknown("setting", key, stored)
    settings = validated(JoiningSettings, stored | overrides)
    if not all(tensor.isfinite().all() for tensor in bundle.state.values()):
        raise UserError(f"The bundle {args.bundle} holds NaN or infinite weights. Make it again, with a lower rate.")
    table = read_table(args.records, encoding)
    values = torch.from_numpy(table.numbers(bundle.columns))
    folder = args.out or args.records.with_name(f"{args.records.stem}-onboarded")
    is_joining = not bundle.is_expanded
    outputs = [ANSWERS_FILE, BUNDLE_FILE] if is_joining else [ANSWERS_FILE]
    inputs = {path.resolve() for path in (args.records, args.bundle, args.bundle / BUNDLE_FILE)}
    if inputs & {(folder / name).resolve() for name in outputs}:
        raise UserError(f"Writing to {folder} would replace an input. Name another folder with --out.")

    with CPU.step(0):
        known = stored_summaries(bundle.state) or estimated_summaries(bundle.federations_state)
        drift = _checked_drift(bundle, known, values, args.correct)
        is_corrected = drift is not None and args.correct and drift.correction_helps
        if drift:
            say(drift_warning(bundle, drift, is_corrected))
            values = drift.corrected if is_corrected else values
        if is_joining:
            bundle, groups = _joined(replace(bundle, settings=settings), known, values, None if is_corrected else drift)
        else:
            say("This bundle is already expanded, so the records are only classified.")
            groups = torch.full((len(values),), UNASSIGNED)
        answers = answer(bundle, values, groups)

    expected = answers.statuses.count("familiar") if is_joining else len(values) - answers.statuses.count("flagged")
    if not drift and (note := few_familiar_note(bundle, known, values, expected)):
        say(note)
    names, novelties = [bundle.classes[label] for label in answers.labels], [f"{n:.3f}" for n in answers.novelties]
    rows = zip(count(1), table.lines, names, answers.statuses, novelties)
    require_writable(folder, "--out")
    if is_joining:
        if drift and is_corrected:
            bundle = _keeping_correction(bundle, drift)
        bundle.write(folder / BUNDLE_FILE)
    write_csv(text := io.StringIO(), [("record", "line", "class", "status", "novelty"), *rows])
    write_atomic(folder / ANSWERS_FILE, text.getvalue())
    print(folder)


def _checked_drift(
    bundle: Bundle, known: ClassSummaries | None, values: Tensor, wants_correction: bool
) -> Drift | None:
    if known is None:
        say(
            "Note: this bundle holds too little to check the records for drift. For that, train it again in another "
            "--results folder."
        )
        return None
    drift = find_drift(bundle.federations_state, known, values)
    if drift is None and wants_correction:
        say("No drift of the known classes was found, so nothing is corrected.")
    return drift


def _joined(
    bundle: Bundle, known: ClassSummaries | None, values: Tensor, uncorrected: Drift | None
) -> tuple[Bundle, Tensor]:
    """The expanded bundle, and each record's group."""
    settings = bundle.settings
    # One wild record would squeeze all the others into a single group. Enough of them may be a class.
    wild = torch.from_numpy(are_wild(standardised(bundle.state, values)))
    used = ~wild if wild.sum() < settings.neighbours else torch.ones_like(wild)
    found = discover(bundle.state, values[used], settings)
    groups = torch.full((len(values),), UNASSIGNED)
    groups[used] = found.groups
    flagged = int(screen(bundle.state, values).flagged.sum())
    *_, model = expand(bundle.state, found.arrivals, found.count, found.kept, settings.configuration, settings)
    unused = (f"new-{number}" for number in count(1) if f"new-{number}" not in bundle.classes)
    names = list(islice(unused, found.count))
    bundle = bundle.expanded(model, names, group_outlines(found))
    say(f"{len(values)} records: {flagged} flagged, of which {len(found.arrivals)} form {found.count} new groups.")
    if uncorrected:
        for warning in false_group_warnings(bundle, uncorrected, groups, names):
            say(warning)
    if found.count:
        say(prototypes_report(bundle, lost_prototypes(bundle, known), uncorrected is not None))
    return bundle, groups


def _keeping_correction(bundle: Bundle, drift: Drift) -> Bundle:
    """One offset and gain for all records can become part of the classifier's standardisation."""
    if drift.moves.columns is None or drift.moves.extent is not Extent.ALL:
        say(
            "The correction differs from record to record, so no bundle can keep it. Give --correct with further files."
        )
        return bundle
    say("The written bundle keeps the correction, so it is for this site's records as they are now.")
    mean, deviation = bundle.state["model/mean"], bundle.state["model/deviation"]
    offsets, gains = torch.from_numpy(drift.moves.columns.offsets), torch.from_numpy(drift.moves.columns.gains)
    moved = {"model/mean": (mean + deviation * offsets).float(), "model/deviation": (deviation * gains).float()}
    return replace(bundle, state=bundle.state | moved)
