"""An experiment's tables and figures."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from matplotlib.figure import Figure

from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.protocol.metrics import RELEASED, STRICT
from ffscil.registry import find_method
from ffscil.reporting.figures import curves, maps, tradeoffs, tsne
from ffscil.reporting.literature import bibliography
from ffscil.reporting.notes.advice import missing_note, other_settings_notes
from ffscil.reporting.notes.appendix import setup_sections
from ffscil.reporting.notes.captions import request_context, short_context
from ffscil.reporting.notes.rows import tuning_notes, weights_notes
from ffscil.reporting.notes.seeds import seed_notes
from ffscil.reporting.notes.tables import add_with_notes
from ffscil.reporting.render.document import Document, Plot
from ffscil.reporting.render.table import Style, Table
from ffscil.reporting.sources.collect import collect
from ffscil.reporting.sources.entry import OWN_DATA, Entry, breakdown_of, records_in
from ffscil.reporting.sources.run_files import RunFiles
from ffscil.reporting.statistics.guard import Guard
from ffscil.reporting.statistics.ranking import Candidate, best_of, rankings
from ffscil.reporting.tables import accuracy, add_ons, breakdowns, costs, fcil, grid, paired, published
from ffscil.reporting.tables.recommendation import recommendation
from ffscil.reporting.view import View, variants_compete
from ffscil.runs.record import Record
from ffscil.sweeps.experiment import Output, Request


def _sessions_table(view: View) -> Table:
    return published.sessions_with_published(view) if view.output.published else accuracy.sessions_table(view)


TABLES: dict[str, Callable[[View], Table | None]] = {
    "sessions": _sessions_table,
    "summary": accuracy.summary_table,
    "fcil": fcil.fcil_table,
    "paired": paired.paired_table,
    "ablation": costs.ablation_table,
    "times": costs.times_table,
    "costs": costs.costs_table,
    "client-memory": costs.client_memory_table,
    "server-memory": costs.server_memory_table,
    "published": published.comparison_table,
    "grid": grid.grid_table,
    "classes": breakdowns.classes_table,
    "sites": breakdowns.sites_table,
    "confusions": breakdowns.confusions_table,
    "add-ons": add_ons.add_ons_table,
    "upload-bytes": add_ons.add_ons_table,
    "epsilon": add_ons.add_ons_table,
}
FIGURES: dict[str, Callable[[View], Figure]] = {
    "curves": curves.curves,
    "loss": curves.losses,
    "heatmap": maps.heatmap,
    "confusion-matrix": maps.confusion_matrix,
    "partition": maps.partition_map,
    "bytes": tradeoffs.accuracy_against_bytes,
    "grid": tradeoffs.metric_against_setting,
    "upload-bytes": tradeoffs.accuracy_against_uploads,
    "epsilon": tradeoffs.accuracy_against_epsilon,
}
# These are made once, and not once for each protocol.
ONCE = ("times", "costs", "client-memory", "server-memory", "partition", "published", "loss")
# These show the final model under the strict protocol. A report on a user's own data always has them.
BREAKDOWNS = {
    "classes": "Accuracy on each class",
    "sites": "Accuracy at each site",
    "confusions": "The most confused pairs of classes",
}
OF_CONFUSIONS = ("confusions", "confusion-matrix")
RECOMMENDATION = "recommendation"


def _figure_key(view: View) -> list[str]:
    """Say in a figure's caption what its signs mean."""
    kind, has_seeds = view.output.kind, any(len(entry.records) > 1 for entry in view.entries)
    bands, bars = [curves.BAND] * has_seeds, [tradeoffs.BARS] * has_seeds
    match kind:
        case "curves":
            return bands
        case "loss":
            whose = (
                f"The loss of {view.panel_title(view.entries[0])}" if len(view.entries) == 1 else "Each method's loss"
            )
            scored = [curves.ROUND_ACCURACY] * any(map(curves.round_accuracies_by_seed, view.entries))
            return [f"{whose} is averaged over the clients.", *scored, "Vertical lines part the tasks.", *bands]
        case "heatmap":
            return ["The number in each panel is the forgetting, in points."]
        case "confusion-matrix":
            return [maps.confusion_caption(view)]
        case "partition":
            return [maps.partition_caption(view)]
        case "upload-bytes":
            return ["Each point is marked with its bits per value.", *bars]
        case "epsilon":
            return ["Dotted levels are without privacy.", *bars]
    return bars


def _protocols(output: Output) -> list[str | None]:
    if output.kind in ONCE:
        return [None]
    if output.kind in (*BREAKDOWNS, *OF_CONFUSIONS, "fcil"):  # the FCIL papers never tell a model the task
        return [STRICT]
    return [STRICT, RELEASED]


def _with_breakdowns_first(outputs: Sequence[Output], best: Entry) -> list[Output]:
    """Add the breakdowns that the experiment does not ask for, which show the variant of the best row."""
    first = [output for output in outputs if output.kind in BREAKDOWNS]
    for kind, title in BREAKDOWNS.items():
        has_nothing = kind == "sites" and not any(map(breakdowns.names_sites, best.records.values()))
        if not has_nothing and all(output.kind != kind and output.name.lower() != kind for output in outputs):
            first.append(
                Output.model_validate({"name": kind, "kind": kind, "title": title, "variants": [best.variant.name]})
            )
    first.sort(key=lambda output: list(BREAKDOWNS).index(output.kind))
    return [*first, *(output for output in outputs if output.kind not in BREAKDOWNS)]


def _with_confusions(entry: Entry) -> Entry:
    """Keep the seeds whose records have their confusions, so that a caption counts only those."""
    return replace(entry, records={seed: record for seed, record in entry.records.items() if breakdown_of(record)})


@dataclass(frozen=True)
class Report:
    """A request with the entries that its records gave, on its way into a document."""

    request: Request
    document: Document
    entries: Sequence[Entry]
    warnings: Sequence[str]
    unshown: Sequence[Record]
    guard: Guard
    files: RunFiles

    def view(self, output: Output) -> View:
        """Order the entries as the output orders its variants, with ours last among the rows that it competes with."""
        request = self.request

        def ours_last(entries: Iterable[Entry]) -> list[Entry]:
            return sorted(entries, key=lambda entry: entry.method.name == request.ours)

        entries = []
        for name in output.variants or [variant.name for variant in request.experiment.variants]:
            entries += ours_last(entry for entry in self.entries if entry.variant.name == name)
        if variants_compete(output):
            entries = ours_last(entries)
        reference = published.PAPER_METHOD if output.published else request.ours or request.experiment.reference
        return View(output, entries, STRICT, reference, self.guard, request.ours)

    def add_recommendation(self, ranked: Mapping[str, Sequence[Candidate]]) -> None:
        candidates = [one for ranking in ranked.values() for one in ranking]
        names, entries = {id(one.entry): one.name for one in candidates}, [one.entry for one in candidates]
        table = recommendation(ranked, self.guard)
        table.name, table.title, table.protocol = RECOMMENDATION, "Recommendation", STRICT
        table.context = request_context(self.request, entries, STRICT)
        table.short_context = short_context(entries, STRICT)
        view = View(Output(name=RECOMMENDATION, kind="summary", show=True), entries, STRICT, "", self.guard)
        advice = [*self.warnings, *missing_note(self.request, self.entries)]
        tuning = tuning_notes(self.request, entries)
        add_with_notes(self.document, table, view, lambda entry: names[id(entry)], tuning, advice)

    def add_output(self, output: Output) -> None:
        view = self.view(output)
        if output.kind == "tsne":
            self._add_tsne(view)
            return
        advice = [*self.warnings, *missing_note(self.request, view.entries)]
        advice += other_settings_notes(view.entries, self.unshown)
        if output.kind in (*BREAKDOWNS, *OF_CONFUSIONS):
            advice += breakdowns.lacking_notes(view)
        if output.kind in OF_CONFUSIONS:
            view = replace(view, entries=list(map(_with_confusions, view.entries)))
        for protocol in _protocols(output):
            name = "_".join(filter(None, [output.name, protocol]))
            self.document.drop(name)  # if there is nothing to show now
            if view.entries and output.kind in TABLES:
                self._add_table(replace(view, protocol=protocol or STRICT), name, protocol, advice)
            if view.entries and output.kind in FIGURES:
                self._add_figure(replace(view, protocol=protocol or STRICT), name, protocol)

    def _add_table(self, view: View, name: str, protocol: str | None, advice: Sequence[str]) -> None:
        output, table = view.output, TABLES[view.output.kind](view)
        if table is None:
            return
        named = f"{RELEASED} and {STRICT}" if output.kind == "published" else protocol
        table.name, table.title, table.protocol = name, output.title or output.name, protocol
        table.context = request_context(self.request, view.entries, named)
        table.short_context = short_context(view.entries, named)
        tuning = tuning_notes(self.request, view.entries)
        add_with_notes(self.document, table, view, view.name_in_notes, tuning, advice)

    def _add_tsne(self, view: View) -> None:
        """Draw the rows whose models and data are here, and say why each of the others is left out."""
        output, panels, shown = view.output, {}, []
        self.document.drop(output.name)
        for entry in view.scored(view.entries):
            try:
                features = panels[view.panel_title(entry)] = self.files.features(entry)
                shown.append(replace(entry, records={features.record.seed: features.record}))
            except UserError as error:
                say(f"The t-SNE picture '{output.name}' leaves out {view.name_in_notes(entry)}. {error}")
        if panels:
            key = " ".join(filter(None, [tsne.tsne_caption(panels), output.note]))
            context, short = request_context(self.request, shown, None), short_context(shown, None)
            plot = Plot(output.name, output.title or output.name, f"{context} {key}", None, "", f"{short} {key}")
            self.document.add_plot(plot, tsne.tsne_figure, panels)
            self.document.add_notes(plot.title, filter(None, [output.details]))

    def _add_figure(self, view: View, name: str, protocol: str | None) -> None:
        output = view.output
        entries = curves.with_rounds(view.entries) if output.kind == "loss" else view.scored(view.entries)
        if not entries:
            return
        key = [*_figure_key(replace(view, entries=entries)), *filter(None, [output.note])]
        details = [*seed_notes(entries, view.name_in_notes), *weights_notes(entries, view.name_in_notes)]
        details += filter(None, [output.details])
        context = " ".join([request_context(self.request, entries, protocol), *key, *details])
        short = " ".join([short_context(entries, protocol), *key])
        plot = Plot(name, output.title or output.name, context, protocol, short_context=short)
        self.document.add_plot(plot, FIGURES[output.kind], view)
        self.document.add_notes(plot.title, details)


def best_of_asked(
    request: Request, records: Sequence[Record], fingerprints: Mapping[str, Collection[str]]
) -> Candidate | None:
    """Find the best row, leaving out any class means that the report shows although --methods does not name them."""
    entries, _ = collect(request.with_stated_seed().including_ours(), records, fingerprints)
    asked = {find_method(name).info.name for name in request.methods}
    ranked = rankings([entry for entry in entries if not asked or entry.method.name in asked])
    return best_of(ranked) if ranked else None


def build_report(
    request: Request,
    records: Sequence[Record],
    fingerprints: Mapping[str, Collection[str]],
    style: Style | None = None,
    files: RunFiles | None = None,
) -> Document:
    request = request.with_stated_seed().including_ours()
    entries, warnings = collect(request, records, fingerprints)
    experiment, outputs = request.experiment, request.experiment.outputs
    document = Document(f"{request.name}, profile {request.profile}", experiment.about, style or Style())
    guard = Guard(experiment.floors(), records, request.arguments)
    shown = {id(record) for record in records_in(entries)}
    unshown = [record for record in records if id(record) not in shown]
    report = Report(request, document, entries, warnings, unshown, guard, files or RunFiles())

    if request.ours:
        outputs = paired.with_paired_outputs(outputs, find_method(request.ours).info.label)
    if on_own_data := [entry for entry in entries if entry.dataset in OWN_DATA]:
        for name in (RECOMMENDATION, *(f"{kind}_{STRICT}" for kind in BREAKDOWNS)):
            document.drop(name)  # unless it is added below
    if ranked := rankings(on_own_data):
        report.add_recommendation(ranked)
        outputs = _with_breakdowns_first(outputs, best_of(ranked).entry)
    for output in outputs:
        report.add_output(output)

    everything = report.view(Output(name="setup", kind="summary"))
    document.setup = setup_sections(everything.entries, everything.name_in_notes, request)
    document.bibliography = bibliography(entry.method for entry in entries)
    return document
