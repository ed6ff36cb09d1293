"""Tables of where the final model goes wrong: by class, by site and by pair of classes."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from ffscil.io.console import some_of
from ffscil.protocol.metrics import STRICT
from ffscil.reporting.names import variant_headings
from ffscil.reporting.render.table import SEEDS, Block, Column, Name, Number, Row, Table
from ffscil.reporting.sources.entry import Entry, breakdown_of, entry_in, records_in, test_images
from ffscil.reporting.statistics.intervals import sampling_error
from ffscil.reporting.view import View
from ffscil.runs.record import Record

PAIRS_SHOWN = 5  # for each method
OWN_IMAGES, ITS_CLASSES = "its own images", "its classes"


class Count(NamedTuple):
    correct: int
    total: int
    about: str = ""  # a class's task, or which test images stand for a site


Counts = Callable[[Record], dict[str, Count]]


def accuracy_cell(counts: dict[int, Count]) -> Number:
    """Turn each seed's count into an accuracy."""
    if not counts:
        return Number()
    error = sampling_error(fmean(one.correct for one in counts.values()), fmean(one.total for one in counts.values()))
    return Number.by_seed({seed: 100 * one.correct / one.total for seed, one in counts.items()}, 1, error)


def class_counts(record: Record) -> dict[str, Count]:
    last, names = record.sessions[-1], record.shape.class_names
    return {
        names[label]: Count(last.protocols[STRICT].correct[label], last.total[label], str(task.index))
        for task in record.shape.tasks
        for label in range(len(names))[task.classes]
    }


def names_sites(record: Record) -> bool:
    """Tell whether the data names sites, for its training images or only for its test images."""
    breakdown = breakdown_of(record)
    return record.has_real_sites or bool(breakdown and breakdown.sites)


def site_counts(record: Record) -> dict[str, Count]:
    """A site without test images of its own is scored on all test images of the classes that it held."""
    last, breakdown = record.sessions[-1], breakdown_of(record)
    correct, sites = last.protocols[STRICT].correct, breakdown.sites if breakdown else []
    counts = {}
    for client in range(len(sites)) if sites else sorted(record.holdings):
        name = sites[client].name if sites else f"client {client}"
        # Where only test images name their sites, the simulated clients have nothing to do with those.
        held = record.holdings.get(client, {}) if not sites or len(sites) >= record.clients else {}
        if sites and sites[client].total:
            counts[name] = Count(sites[client].correct, sites[client].total, OWN_IMAGES)
        elif held:
            counts[name] = Count(sum(correct[at] for at in held), sum(last.total[at] for at in held), ITS_CLASSES)
    placed = sum(site.total for site in sites)
    if 0 < placed < sum(last.total):
        right = sum(correct) - sum(site.correct for site in sites)
        counts["(no site)"] = Count(max(0, min(right, sum(last.total) - placed)), sum(last.total) - placed)
    return counts


def counts_by_name(entry: Entry | None, counts_of: Counts) -> dict[str, dict[int, Count]]:
    """Arrange an entry's counts by class or site, and then by seed."""
    by_name: dict[str, dict[int, Count]] = {}
    for seed, record in entry.records.items() if entry else ():
        for name, count in counts_of(record).items():
            by_name.setdefault(name, {})[seed] = count
    return by_name


def _accuracy_by(view: View, counts_of: Counts, headings: Sequence[str]) -> Table | None:
    """Make a row for each class or site, a column for each method that has run, and a block for each variant."""
    methods = [entries for entries in view.by_method() if records_in(entries)]
    groups, blocks = view.by_variant(), []
    for group in groups:
        columns = [counts_by_name(entry_in(group, entries[0].method.name), counts_of) for entries in methods]
        rows: list[Row] = []
        for name in dict.fromkeys(name for column in columns for name in column):
            counts = [count for column in columns for count in column.get(name, {}).values()]
            about = "/".join(dict.fromkeys(count.about for count in counts))
            images = Number([fmean(count.total for count in counts)], 0)
            rows.append([name, about, images, *(accuracy_cell(column.get(name, {})) for column in columns)])
        if rows:
            blocks.append(Block(rows, Name.joined(variant_headings(group)) if len(groups) > 1 else "", ranked=False))
    accuracies = [Column(view.method_name(entries), ("Accuracy after the last task (%)",)) for entries in methods]
    return Table([*map(Column, headings), Column("Test images"), *accuracies], blocks) if blocks else None


def lacking_notes(view: View) -> list[str]:
    older = [view.name_in_notes(entry) for entry in view.entries if not all(map(breakdown_of, entry.records.values()))]
    if not older:
        return []
    return [
        f"An earlier ffscil made runs of {some_of(older)}. They lack the confused pairs, the sites' own counts and "
        "the list of wrong images. To get those, repeat the runs in another --results folder."
    ]


def classes_table(view: View) -> Table | None:
    return _accuracy_by(view, class_counts, ["Class", "Task"])


def sites_table(view: View) -> Table | None:
    table = _accuracy_by(view, site_counts, ["Site", "Scored on"])
    if table and any(ITS_CLASSES in str(row[1]) for row in table.rows):
        table.key.append(f"{ITS_CLASSES}: all test images of the classes that the site held.")
        table.notes.append(
            f"{ITS_CLASSES}: no test image is known to be this site's, so the value is that of all test images of the "
            "classes that it held. It cannot show that the site's own images are harder. For that, fill the "
            "manifest's client column in the test rows too."
        )
    return table


class Confusion(NamedTuple):
    true: str
    answer: str
    images: float  # a mean over the seeds
    percent: float  # of the true class's test images


def confusions(entry: Entry) -> list[Confusion]:
    """List the confused pairs, the commonest first. Classes go by name, since seeds may shuffle them."""
    images: Counter[tuple[str, str]] = Counter()
    totals: Counter[str] = Counter()
    seeds = 0
    for record in entry.records.values():
        if breakdown := breakdown_of(record):
            names, seeds = record.shape.class_names, seeds + 1
            totals.update(dict(zip(names, record.sessions[-1].total, strict=True)))
            for true, answer, count in breakdown.confusions:
                images[names[true], names[answer]] += count
    return [
        Confusion(true, answer, count / seeds, 100 * count / totals[true])
        for (true, answer), count in images.most_common()
    ]


def _is_cut_short(record: Record) -> bool:
    breakdown, wrong = breakdown_of(record), test_images(record) - sum(record.sessions[-1].protocols[STRICT].correct)
    return breakdown is not None and sum(count for _, _, count in breakdown.confusions) < wrong


def confusions_table(view: View) -> Table | None:
    rows: list[Row] = []
    flawless = []
    for entry in view.entries:
        name, pairs, seeds = view.name_in_notes(entry), confusions(entry)[:PAIRS_SHOWN], Number([len(entry.records)], 0)
        rows += [
            [name, one.true, one.answer, Number([one.images], 1), Number([one.percent], 1), seeds] for one in pairs
        ]
        if not pairs and entry.records:
            flawless.append(name)
    key = f"Each method's {PAIRS_SHOWN} commonest mistakes after the last task, as a mean over its seeds."
    notes = [key]
    if flawless:
        notes.append(f"No test image was wrong for {some_of(flawless)}.")
    if any(len(entry.records) > 1 and any(map(_is_cut_short, entry.records.values())) for entry in view.entries):
        notes.append("A run keeps only its commonest pairs, so a mean over seeds may be a little low.")
    columns = [*map(Column, ["Method", "True class", "Taken for", "Images", "Share of the class (%)", SEEDS])]
    return Table(columns, [Block(rows, ranked=False)], notes, key=[key]) if rows else None
