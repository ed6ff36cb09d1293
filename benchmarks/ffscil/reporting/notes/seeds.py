"""Saying which seeds stand behind each row, where the rows of a table differ in them."""

from collections.abc import Iterable, Sequence

from ffscil.io.console import some_of
from ffscil.reporting.sources.entry import Entry, Naming

Seeds = tuple[int, ...]


def are_uneven(entries: Sequence[Entry]) -> bool:
    """Equal numbers of different seeds are uneven too. A row without a run shows that by its dashes."""
    return len({frozenset(entry.records) for entry in entries if entry.records}) > 1


def seed_counts(rows: Sequence[Sequence[Entry | None]], table: Sequence[Entry]) -> list[str]:
    """Count each row's seeds. A row whose entries differ has a count for each, from left to right: 3/3/1."""
    if not are_uneven(table):
        return []
    texts = []
    for row in rows:
        counts = [str(len(entry.records)) if entry else "0" for entry in row]
        texts.append(counts[0] if len(set(counts)) == 1 else "/".join(counts))
    return texts


def seed_words(seeds: Seeds) -> str:
    if not seeds:
        return "no seed"
    return f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {some_of([str(seed) for seed in seeds], 20)}"


def by_seeds(rows: Iterable[tuple[Seeds, str]]) -> str:
    """List named rows under their seeds. Where one group is the largest, it goes unnamed."""
    groups: dict[Seeds, list[str]] = {}
    for seeds, name in rows:
        groups.setdefault(seeds, []).append(name)
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    parts = [f"{seed_words(seeds)} for {some_of(names, 6)}" for seeds, names in ordered]
    if len(ordered) > 1 and len(ordered[-1][1]) > len(ordered[-2][1]):
        parts[-1] = f"{seed_words(ordered[-1][0])} for the rest"
    return "; ".join(parts)


def seed_notes(entries: Sequence[Entry], name: Naming) -> list[str]:
    if not are_uneven(entries):
        return []
    rows = [(tuple(sorted(entry.records)), name(entry)) for entry in entries if entry.records]
    return [f"The means are over different seeds: {by_seeds(rows)}."]


def gap_notes(pairs: Sequence[tuple[Entry, Entry]], name: Naming) -> list[str]:
    """Say which seeds Gap uses, where an entry and its reference, which `pairs` holds, differ in theirs."""
    uneven = [(entry, reference) for entry, reference in pairs if are_uneven([entry, reference])]
    if not uneven:
        return []
    groups: dict[Seeds, list[str]] = {}
    for entry, reference in uneven:
        groups.setdefault(tuple(sorted(entry.records.keys() & reference.records.keys())), []).append(name(entry))
    parts = [f"{seed_words(seeds)} for {some_of(names, 6)}" for seeds, names in groups.items()]
    return [
        "Gap uses only the seeds that a row shares with the reference, so it may differ from the difference of their "
        f"Avgs: {'; '.join(parts)}."
    ]
