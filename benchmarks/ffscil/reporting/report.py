"""An experiment's tables and figures."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from matplotlib.figure import Figure

from ffscil.io.paths import with_paths_hashed
from ffscil.plan import with_dotted_keys
from ffscil.protocol.metrics import RELEASED, STRICT
from ffscil.registry import find_method
from ffscil.reporting import figures, grid_figure
from ffscil.reporting.checkpoints import pretraining_notes
from ffscil.reporting.collect import (
    Entry,
    collect,
    context,
    missing_note,
    record_notes,
    records_in,
    scale,
    weights_notes,
)
from ffscil.reporting.guard import Guard
from ffscil.reporting.hardware import arithmetic_note
from ffscil.reporting.other_settings import other_settings_notes
from ffscil.reporting.ranking import Candidate, best_of, rankings
from ffscil.reporting.render.document import Document, Plot
from ffscil.reporting.render.table import Table
from ffscil.reporting.sampling import OWN_DATA, older_runs_note
from ffscil.reporting.seeds import gap_notes, seed_notes
from ffscil.reporting.tables import accuracy, add_ons, breakdowns, costs, fcil, paired, published
from ffscil.reporting.tables.accuracy import View, name_in_notes, variants_compete
from ffscil.reporting.tables.recommendation import recommendation
from ffscil.reporting.tuned_notes import tuned_notes
from ffscil.runs.record import Record
from ffscil.sweeps.experiment import Output, Request
from ffscil.sweeps.ours import including_ours

TABLES: dict[str, Callable[[View], Table | None]] = {
    "sessions": lambda view: (published.sessions_with_published if view.output.published else accuracy.sessions_table)(
        view
    ),
    "summary": accuracy.summary_table,
    "fcil": fcil.fcil_table,
    "paired": paired.paired_table,
    "ablation": costs.ablation_table,
    "times": costs.times_table,
    "costs": costs.costs_table,
    "client-memory": costs.client_memory_table,
    "server-memory": costs.server_memory_table,
    "published": published.comparison_table,
    "grid": grid_figure.grid_table,
    "classes": breakdowns.classes_table,
    "sites": breakdowns.sites_table,
    "confusions": breakdowns.confusions_table,
    "add-ons": add_ons.add_ons_table,
    "upload-bytes": add_ons.add_ons_table,
    "epsilon": add_ons.add_ons_table,
}
FIGURES: dict[str, Callable[[View], Figure]] = {
    "curves": figures.curves,
    "heatmap": figures.heatmap,
    "bytes": figures.accuracy_against_bytes,
    "partition": figures.partition_map,
    "grid": grid_figure.metric_against_setting,
    "upload-bytes": add_ons.accuracy_against_uploads,
    "epsilon": add_ons.accuracy_against_epsilon,
}
ONCE = ("times", "costs", "client-memory", "server-memory", "partition", "published")  # not once for each protocol
# These show the final model under the strict protocol. A report on a user's own data always has them.
BREAKDOWNS = {
    "classes": "Accuracy on each class",
    "sites": "Accuracy at each site",
    "confusions": "The most confused pairs of classes",
}
RECOMMENDATION = "recommendation"


def _gap_notes(view: View) -> list[str]:
    """What Gap is measured from, unless it is the experiment's usual one, and on which seeds."""
    notes = gap_notes(view.with_references(), partial(name_in_notes, view=view))
    if not view.ours and view.output.kind != "paired":
        return notes
    references = [entry for group in view.rival_groups() if (entry := view.reference_among(group)) and entry.records]
    if not references:
        return [f"Gap is measured from {view.reference}, which has no run in this table."]
    name = name_in_notes(references[0], view) if variants_compete(view.output) else references[0].plan.method.label
    return [f"Ours is {name}. Gap is its Avg minus the row's, seed by seed.", *notes]


def _own_note(output: Output) -> list[str]:
    """As one paragraph, however the experiment's file breaks its lines."""
    words = output.note.split()
    return [" ".join(words)] if words else []


def _notes(table: Table, view: View) -> list[str]:
    """On the runs that a table shows. The marks are explained first, so that they stand next to it."""
    entries, name = view.entries, partial(name_in_notes, view=view)
    is_checked = any(block.checks for block in table.blocks)
    return [
        *(view.guard.notes(entries, view.protocol, name) if is_checked else []),
        *seed_notes(entries, name),
        *(older_runs_note(entries, name) if is_checked else []),
        *(_gap_notes(view) if any(column.heading == "Gap" for column in table.columns) else []),
        *weights_notes(entries, name),
        *_own_note(view.output),
        *table.notes,
        *record_notes(entries),
        *pretraining_notes(records_in(entries)),
        *arithmetic_note(entries, name),
    ]


def _plot_context(setting: str, view: View) -> str:
    """A figure has no notes, so its caption says what a table's would of seeds and weights."""
    name = partial(name_in_notes, view=view)
    if view.output.kind == "partition":
        notes = ["Each panel shows the one seed in its title."]
    else:
        notes = [*seed_notes(view.entries, name), *weights_notes(view.entries, name)]
    return " ".join([setting, *notes, *_own_note(view.output)])


def _setting(request: Request, entries: Sequence[Entry], protocol: str | None) -> str:
    """For a caption. A variant's own settings win over the experiment's and the command's, so it says where they do."""
    shared, replaced = {}, []
    for key, value in (with_dotted_keys(request.experiment.settings) | with_dotted_keys(request.overrides)).items():
        values = [with_dotted_keys(entry.variant.settings).get(key, value) for entry in entries]
        if value in values:
            shared[key] = value
            if values.count(value) < len(values):
                replaced.append(key)
    text = context(entries, request.profile, protocol, with_paths_hashed(shared))
    return f"{text} Some variants set their own {' and '.join(replaced)}." if replaced else text


def _entries_of(output: Output, request: Request, all_entries: Sequence[Entry]) -> list[Entry]:
    """In the output's order of variants, with ours last among the rows that it competes with."""

    def ours_last(entries: Iterable[Entry]) -> list[Entry]:
        return sorted(entries, key=lambda entry: entry.method.name == request.ours)

    entries = []
    for name in output.variants or [variant.name for variant in request.experiment.variants]:
        entries += ours_last(entry for entry in all_entries if entry.variant.name == name)
    return ours_last(entries) if variants_compete(output) else entries


def _outputs(request: Request) -> list[Output]:
    if not request.ours:
        return request.experiment.outputs
    return paired.with_paired_outputs(request.experiment.outputs, find_method(request.ours).info.label)


def _protocols(output: Output) -> list[str | None]:
    if output.kind in ONCE:
        return [None]
    if output.kind in BREAKDOWNS or output.kind == "fcil":  # the FCIL papers never tell a model the task
        return [STRICT]
    return [STRICT, RELEASED]


def _with_breakdowns_first(outputs: Sequence[Output], best: Entry) -> list[Output]:
    """Those that the experiment does not ask for show the variant of the best row."""
    first = [output for output in outputs if output.kind in BREAKDOWNS]
    for kind, title in BREAKDOWNS.items():
        has_nothing = kind == "sites" and not any(map(breakdowns.has_real_sites, best.records.values()))
        if not has_nothing and all(output.kind != kind and output.name.lower() != kind for output in outputs):
            first.append(
                Output.model_validate({"name": kind, "kind": kind, "title": title, "variants": [best.variant.name]})
            )
    first.sort(key=lambda output: list(BREAKDOWNS).index(output.kind))
    return [*first, *(output for output in outputs if output.kind not in BREAKDOWNS)]


def _opening(request: Request, ranked: Mapping[str, Sequence[Candidate]], guard: Guard, advice: Sequence[str]) -> Table:
    names = {id(one.entry): one.name for ranking in ranked.values() for one in ranking}
    entries = [one.entry for ranking in ranked.values() for one in ranking]

    def name(entry: Entry) -> str:
        return names[id(entry)]

    table = recommendation(ranked, guard)
    notes = [*guard.notes(entries, STRICT, name), *table.notes, *seed_notes(entries, name)]
    notes += [*weights_notes(entries, name), *record_notes(entries), *pretraining_notes(records_in(entries))]
    notes += [*tuned_notes(request, entries), *advice]
    setting = _setting(request, entries, STRICT)
    return replace(table, name=RECOMMENDATION, title="Recommendation", context=setting, protocol=STRICT, notes=notes)


def best_of_asked(
    request: Request, records: Sequence[Record], fingerprints: Mapping[str, Collection[str]]
) -> Candidate | None:
    """The best row, less any floor that the report shows although --methods does not name it."""
    entries, _ = collect(including_ours(request.with_stated_seed()), records, fingerprints)
    asked = {find_method(name).info.name for name in request.methods}
    ranked = rankings([entry for entry in entries if not asked or entry.method.name in asked])
    return best_of(ranked) if ranked else None


def build_report(request: Request, records: Sequence[Record], fingerprints: Mapping[str, Collection[str]]) -> Document:
    request = including_ours(request.with_stated_seed())
    all_entries, warnings = collect(request, records, fingerprints)
    experiment = request.experiment
    document = Document(f"{request.name}, profile {request.profile}", experiment.about)
    guard = Guard(experiment.floors(), records, request.arguments)
    shown = {id(record) for record in records_in(all_entries)}
    unshown = [record for record in records if id(record) not in shown]
    outputs = _outputs(request)
    if on_own_data := [entry for entry in all_entries if entry.dataset in OWN_DATA]:
        for name in (RECOMMENDATION, *(f"{kind}_{STRICT}" for kind in BREAKDOWNS)):
            document.drop_table(name)  # unless it is added below
    if ranked := rankings(on_own_data):
        document.add_table(_opening(request, ranked, guard, [*warnings, *missing_note(request, all_entries)]), True)
        outputs = _with_breakdowns_first(outputs, best_of(ranked).entry)
    for output in outputs:
        entries = _entries_of(output, request, all_entries)
        advice = [*warnings, *missing_note(request, entries), *other_settings_notes(entries, unshown)]
        for protocol in _protocols(output):
            view = View(output, entries, protocol or STRICT, request.ours or experiment.reference, guard, request.ours)
            name, title = "_".join(filter(None, [output.name, protocol])), output.title or output.name
            named = f"{RELEASED} and {STRICT}" if output.kind == "published" else protocol
            setting = _setting(request, entries, named)
            if table := TABLES[output.kind](view) if output.kind in TABLES and entries else None:
                notes = [*_notes(table, view), *tuned_notes(request, entries), *advice]
                table = replace(table, name=name, title=title, context=setting, protocol=protocol, notes=notes)
                document.add_table(table, output.show)
            elif output.kind in BREAKDOWNS:
                document.drop_table(name)
            if output.kind in FIGURES and any(view.rows(entry) for entry in entries):
                plot = Plot(name, title, _plot_context(setting, view), protocol, scale(entries))
                document.add_plot(plot, FIGURES[output.kind], view)
            elif output.kind in FIGURES or not entries:
                document.empty.append(name)
    return document
