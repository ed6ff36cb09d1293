"""What a table says of the rows whose settings come from `--tuned`, and of those that lack a search."""

from collections.abc import Sequence

from ffscil.io.paths import with_paths_hashed
from ffscil.plan import RunPlan, describe, with_dotted_keys
from ffscil.reporting.collect import Entry
from ffscil.sweeps.experiment import Request
from ffscil.sweeps.tuned import Tuned


def _note(request: Request, tuned: Tuned, entries: Sequence[Entry]) -> str:
    count = len(tuned.trials)
    trials = "1 trial" if count == 1 else f"{count} trials"
    chosen = describe(with_paths_hashed(tuned.overrides))
    sentences = [f"{entries[0].method.label} was tuned in {trials} on held-out images of base classes: {chosen}."]

    others = [other for entry in entries for other in tuned.made_for_others(entry.plan)]
    records = [record for entry in entries if entry.dataset == tuned.dataset for record in entry.records.values()]
    if any(record.data_fingerprint != tuned.data_fingerprint for record in records):
        others.append(f"other images of the data set {tuned.dataset}")
    if others:
        sentences.append(f"It was tuned for {' and '.join(dict.fromkeys(others))}.")

    stated = [request.stated_settings(entry.variant) for entry in entries]
    replaced = [
        key
        for key, value in with_dotted_keys(tuned.overrides).items()
        if any(own.get(key, value) != value for own in stated)
    ]
    if replaced:
        sentences.append(f"The experiment or the command replaces the tuned {' and '.join(replaced)}.")
    return " ".join(sentences)


def _lacks_search(plan: RunPlan) -> bool:
    """A profile that borrows another's presets also lacks the searches for own shots that the other lacks."""
    names = {plan.profile, *(name for name in plan.preset_names if "/" in name)}
    return bool(names & set(plan.method.untuned_in))


def _untuned_note(request: Request, entries: Sequence[Entry]) -> list[str]:
    plans = [entry.plan for entry in entries if entry.records and entry.method.name not in request.tuned]
    labels = dict.fromkeys(plan.method.label for plan in plans if _lacks_search(plan))
    if not labels:
        return []
    names = ", ".join(labels)
    return [f"These methods may score too low, since their presets have not had the others' trials: {names}."]


def tuned_notes(request: Request, entries: Sequence[Entry]) -> list[str]:
    """One for each tuned method among the entries, and one for all that lack a search."""
    notes = _untuned_note(request, entries)
    for name, tuned in request.tuned.items():
        if own := [entry for entry in entries if entry.method.name == name]:
            notes.append(_note(request, tuned, own))
    return notes
