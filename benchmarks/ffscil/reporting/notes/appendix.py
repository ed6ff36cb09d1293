"""The appendix of a paper: all that its reader needs to know of the runs, and that no table has room for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ffscil.io.console import counted
from ffscil.plan import OPERATIONAL, describe
from ffscil.reporting.literature import backbone_name, dataset_citations, method_citations, pretraining_notes
from ffscil.reporting.names import variant_headings
from ffscil.reporting.notes.hardware import arithmetic_note, origin_notes
from ffscil.reporting.notes.rows import add_on_notes, data_notes, departures, tuning_notes
from ffscil.reporting.notes.seeds import seed_notes, seed_words
from ffscil.reporting.notes.shots import describe_images, describe_shots
from ffscil.reporting.render.paper import Paragraph, Section
from ffscil.reporting.render.table import Name
from ffscil.reporting.sources.entry import Entry, Naming, method_settings, records_in, test_images
from ffscil.runs.record import Record
from ffscil.sweeps.experiment import Request

PARTITIONS = {
    "shared": "all holders of a base class have all of its images",
    "even": "a base class's images are divided evenly among the clients",
    "dirichlet": "a base class's images are divided by a Dirichlet distribution with concentration {alpha:g}",
    "quantity": "each client holds {classes} classes of a task, whose images are divided among their holders",
}
EVALUATION = [
    Paragraph(
        "All runs were made with this benchmark. After each task, a session tests the server's model on all classes "
        "seen so far. Runs of one seed share their shots and their draws of clients.",
        Name("ffscil", cites=["ffscil"]),
    ),
    Paragraph("Each test image is classified alone, with no knowledge of its task.", "Strict protocol"),
    Paragraph(
        "As in the code released with UOPP, each test batch holds one task, and methods that choose a prompt vote "
        "over the batch.",
        Name("Released protocol", cites=["ffscil-uopp"]),
    ),
    Paragraph(
        "Avg is the mean over the sessions. PD is the first session's value minus the last's. Gap is the Avg of the "
        "method that the table names minus the row's, seed by seed. Each value is a mean over seeds. Bold is the best "
        "mean of its column within its block. A dagger marks a tie with the best: the 95% Student's t interval of "
        "their difference, paired by seed, does not put the best ahead. One seed gives no such interval. On fewer "
        "than 1,000 test images, and on data that is no public benchmark, intervals also include the sampling error "
        "of the test images.",
        "Metrics",
    ),
]
SEARCH = (
    "Unless stated otherwise, the benchmark's own methods have its presets, and other methods their defaults. Its "
    "search scores trials on held-out training images of the base classes, and never on test images."
)


def _variant_name(entry: Entry) -> str:
    return ", ".join(variant_headings([entry]))


def _first_record(entry: Entry) -> Record:
    return next(iter(entry.records.values()))


def _grouped(entries: Sequence[Entry], key: Callable[[Entry], str]) -> list[list[Entry]]:
    return [[entry for entry in entries if key(entry) == name] for name in dict.fromkeys(map(key, entries))]


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(describe({key: value}) for key, value in settings.items())


def _changes(entries: Sequence[Entry], settings_of: Callable[[Record], Mapping[str, Any]]) -> list[str]:
    """Say how the settings of each further variant differ from those of the first entry."""
    usual, variants = settings_of(_first_record(entries[0])), dict[str, list[str]]()
    for entry in entries[1:]:
        own = settings_of(_first_record(entry))
        if changed := {key: value for key, value in own.items() if usual.get(key, value) != value}:
            variants.setdefault(_listed(changed), []).append(_variant_name(entry))
    return [f"Under {'; '.join(dict.fromkeys(names))}: {changed}." for changed, names in variants.items()]


def _plainest_first(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: len(entry.plan.variant) + len(_first_record(entry).variant))


def _harness_settings(record: Record) -> dict[str, Any]:
    left_out = ("method.", "tuning.", "seed", *OPERATIONAL)
    return {key: value for key, value in record.settings.items() if not key.startswith(left_out)}


def _federation(entry: Entry) -> str:
    record = _first_record(entry)
    settings = entry.plan.flat | record.settings
    base, *later = record.shape.tasks
    sentences = [
        f"There are {counted(record.clients, 'client')}, of which each round draws {record.clients_per_round}. The "
        f"base task has {counted(base.rounds, 'round')}, and each later task {later[0].rounds if later else 0}."
    ]
    if not record.has_real_sites:
        partition = PARTITIONS[settings["federation.base_images"]].format(
            alpha=settings["federation.alpha"], classes=settings["federation.client_classes"]
        )
        share = settings["federation.class_share"]
        sentences.append(f"A drawn client holds {share:.0%} of the task's classes, and {partition}.")
    if most := settings["federation.client_images"]:
        sentences.append(f"A client trains on at most {most} images in a round.")
    return " ".join(sentences)


def _data(entries: Sequence[Entry]) -> Paragraph:
    """Describe the split and the federation of one data set."""
    entries = _plainest_first(entries)
    first, records = entries[0], records_in(entries)
    record = _first_record(first)
    base, *later = record.shape.tasks
    ways = " or ".join(dict.fromkeys(str(task.ways) for task in later))
    changed = {key: value for key, value in first.plan.variant.items() if not key.startswith("method.")}
    sentences = [
        f"A base task of {base.ways} classes is followed by {counted(len(later), 'task')} of {ways}.",
        f"Training uses {describe_images(record)}, and the last session has {test_images(record):,} test images.",
        f"The runs are {describe_shots(records)}.",
        _federation(first),
        f"These are the settings of the profile {record.profile}" + (f", with {_listed(changed)}." if changed else "."),
        *_changes(entries, _harness_settings),
        *data_notes(entries),
        f"The data's fingerprint is {' or '.join(dict.fromkeys(one.data_fingerprint for one in records))}.",
    ]
    return Paragraph(" ".join(sentences), Name(first.dataset_label, cites=dataset_citations(first.dataset)))


def _method(entries: Sequence[Entry], ours: str | None) -> Paragraph:
    """Describe one method under all of its variants."""
    entries = _plainest_first(entries)
    method, sentences = entries[0].method, []
    if method.ceiling:
        sentences.append("It breaks the protocol to show what is possible, so it is never bold.")
    for verb, what in (("Clients send", method.sends), ("Between tasks it keeps", method.keeps)):
        if what != "not stated":
            sentences.append(f"{verb}: {what}.")
    settings = method_settings(_first_record(entries[0]))
    sentences += [f"Settings: {_listed(settings)}." if settings else "It has no settings."]
    sentences += _changes(entries, method_settings)
    if found := dict.fromkeys(departure for entry in entries for departure in departures(entry)):
        sentences += [
            "It departs from its paper as follows, unless a setting above undoes it.",
            *(f"{one[0].upper()}{one[1:]}." for one in found),
        ]
    name = Name(method.label, cites=method_citations(method), is_ours=method.name == ours)
    return Paragraph(" ".join(sentences), name)


def _software(records: Sequence[Record]) -> str:
    versions: dict[str, set[str]] = {}
    for record in records:
        for package, version in record.provenance.get("packages", {}).items():
            versions.setdefault(package, set()).add(str(version))
    return ", ".join(f"{package} {' or '.join(sorted(found))}" for package, found in versions.items()) + "."


def setup_sections(entries: Sequence[Entry], name: Naming, request: Request | None = None) -> list[Section]:
    """Describe the runs of these entries. An audit has no request, and so no section on tuning."""
    entries = [entry for entry in entries if entry.records]
    if not entries:
        return [Section("Evaluation", EVALUATION)]
    records, ours = records_in(entries), request.ours if request else None
    backbones = [
        Paragraph(" ".join(pretraining_notes(records_in(own))), backbone_name(_first_record(own[0]).backbone))
        for own in _grouped(entries, lambda entry: _first_record(entry).backbone)
    ]
    in_order = sorted(entries, key=lambda entry: (entry.method.name != ours, entry.method.order))
    methods = [_method(own, ours) for own in _grouped(in_order, lambda entry: entry.method.label)]
    seeds = seed_notes(entries, name) or [f"Every row has {seed_words(tuple(entries[0].records))}."]
    machines = [*seeds, *origin_notes(entries, name), *arithmetic_note(entries, name)]
    sections = {
        "Data and federation": [_data(own) for own in _grouped(entries, lambda entry: entry.dataset)],
        "Evaluation": EVALUATION,
        "Backbones and what they have seen": backbones,
        "Methods": [*methods, *(Paragraph(note, "Add-on") for note in add_on_notes(entries))],
        "Tuning": [Paragraph(" ".join([SEARCH, *tuning_notes(request, entries)]))] if request else [],
        "Seeds, hardware and software": [*map(Paragraph, machines), Paragraph(_software(records), "Software")],
    }
    return [Section(heading, paragraphs) for heading, paragraphs in sections.items() if paragraphs]
