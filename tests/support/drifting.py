"""Joining sites with and without drift. As a script, it prints the figures of docs/onboarding.md.

python tests/studies/drifting.py DIR/bearings/cwru_features.csv 10 11 12      # the seeds
"""

import contextlib
import csv
import io
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from sklearn import datasets

from ffscil.cli.main import main
from ffscil.studies.onboarding.bundle import read_bundle
from ffscil.studies.onboarding.csv_table import read_table
from ffscil.studies.onboarding.drift import find_drift
from ffscil.studies.onboarding.estimated_summaries import estimated_summaries
from ffscil.studies.onboarding.joining import screen
from ffscil.studies.onboarding.summaries import stored_summaries

STEADY = ["known", "mixed", "mostly new", "only new", "one new", "one known", "skewed", "few"]
DRIFTS = ["offset", "offsets", "all offsets", "gains", "all gains", "unit", "gradual", "half", "ageing"]


def plant(random, classes=8, columns=24):
    """Three loads, heavy tails, a constant column and an alarm. A fault changes a third of the columns."""
    labels = np.repeat(range(classes), 240)
    faults = np.where(random.random((classes, columns)) < 1 / 3, random.normal(0, 4, (classes, columns)), 0)
    loads = random.normal(random.uniform(5, 30, columns), 1, (3, columns))
    values = faults[labels] + random.choice(loads, len(labels)) + 0.7 * random.standard_t(4, (len(labels), columns))
    values[:, 0], values[:, 1] = 5, random.random(len(labels)) < 0.1
    return values, labels


def gas(random):
    """16 sensors with 4 features each. All follow the concentration, which varies more than the gases differ."""
    labels = np.repeat(range(6), 240)
    signatures = random.normal(0, 0.35, (6, 16)).repeat(4, 1) + random.normal(0, 0.12, (6, 64))
    concentrations = random.choice([1, 1.5, 2, 3, 4], (len(labels), 1)) ** random.uniform(0.6, 1, 64)
    noise = random.normal(0, 0.05, (len(labels), 16)).repeat(4, 1) + random.normal(0, 0.04, (len(labels), 64))
    return np.exp(signatures[labels] + noise) * concentrations, labels


def write(path, columns, values, names=None):
    rows = values.tolist() if names is None else [[*row, name] for row, name in zip(values, names, strict=True)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns if names is None else [*columns, "label"], *rows])
    return path


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        assert main([str(word) for word in words]) == 0, err.getvalue()
    return out.getvalue().strip()


@dataclass
class Federation:
    path: Path  # of its bundle
    columns: list
    later: list  # each class's records that it has not seen; the old classes first
    old: int

    @staticmethod
    def trained(folder, values, labels, new, random, *flags):
        """On the first two thirds of the old classes' records."""
        classes = [values[labels == label] for label in random.permutation(np.unique(labels))]
        old, columns = len(classes) - new, [f"sensor {number}" for number in range(values.shape[1])]
        earlier = [part[: 2 * len(part) // 3] for part in classes[:old]]
        names = [f"c{label}" for label, part in enumerate(earlier) for _ in part]
        data = write(folder / "labelled.csv", columns, np.concatenate(earlier), names)
        words = ["--profile", "laptop", "--seeds", 0, "--data", data, "--results", folder, "--set", "arriving=0"]
        path = Path(command("sweep", "onboarding", *words, *flags)) / "bundle.safetensors"
        return Federation(path, columns, [part[2 * len(part) // 3 :] for part in classes], old)

    def site(self, kind, random):
        """Its records, their labels, and the columns that have drifted."""
        classes, old = len(self.later), self.old
        new, one = classes - old, np.eye(classes, dtype=int)
        counts = {
            "known": [80] * old + [0] * new,
            "mostly new": [6] * old + [24] * new,
            "only new": [0] * old + [60] * new,
            "one new": 60 * one[random.integers(old, classes)],
            "one known": 60 * one[random.integers(old)] + ([0] * old + [10] * new),
            "skewed": random.multinomial(200, random.dirichlet([0.4] * classes)),
            "few": random.multinomial(12, [1 / classes] * classes),
        }.get(kind, [25] * classes)
        parts = [random.permutation(part)[:count] for part, count in zip(self.later, counts, strict=True)]
        order = random.permutation(sum(map(len, parts)))
        values, labels = np.concatenate(parts)[order], np.repeat(range(classes), list(map(len, parts)))[order]
        if kind in STEADY:
            return values, labels, []

        deviations = np.concatenate(self.later[:old]).std(0)
        varying = np.flatnonzero(np.concatenate(self.later[:old]).astype(bool).mean(0) > 0.5)
        varying = varying[deviations[varying] > 0]
        count = {"offset": 1, "unit": 1, "gains": 2, "offsets": 3, "gradual": 3, "half": 3}.get(kind, len(varying))
        moved = random.choice(varying, count, replace=False)
        steps, part = deviations[moved] * random.choice([-1, 1], count), values[:, moved]
        ageing = random.normal(-0.25, 0.2, count) + random.normal(0, 0.05, (classes, count))
        values[:, moved] = {
            "offset": part + 1.5 * steps,
            "offsets": part + 3 * steps,
            "all offsets": part + random.uniform(0.5, 1.5, count) * steps,
            "gains": part * 2,
            "all gains": part * random.uniform(1.2, 1.8, count),
            "unit": part * 1000,
            "gradual": part + np.linspace(0, 3, len(part))[:, None] * steps,
            "half": part + random.choice([0, 3], (len(part), 1)) * steps,
            "ageing": part * np.exp(ageing[labels]),
        }[kind]
        return values, labels, moved.tolist()


def without_summaries(bundle):
    return replace(bundle, state={name: t for name, t in bundle.state.items() if not name.startswith("classes/")})


def measure(federation, random, table, figures):
    bundle = read_bundle(federation.path)
    plain = without_summaries(bundle).state
    for kind in STEADY + DRIFTS:
        values, labels, moved = federation.site(kind, random)
        values = torch.tensor(values).float()

        def right(values, labels=labels):
            screening = screen(bundle.state, values)
            return 100 * (~screening.flagged & (screening.logits.argmax(1) == torch.tensor(labels))).numpy()

        if kind == STEADY[0]:
            estimated = estimated_summaries(plain)
        drift = find_drift(bundle.state, stored_summaries(bundle.state), values)
        found = {"warned": drift is not None, "warned, no summaries": find_drift(plain, estimated, values) is not None}
        if moved or kind == "mixed":
            corrected = drift.corrected if drift and drift.correction_helps else values
            found["right"], found["corrected"] = (right(v)[labels < federation.old].mean() for v in (values, corrected))
        if moved and drift:
            named = set(np.flatnonzero(drift.moves.sizes).tolist())
            found["moved that are named"] = 100 * len(named & set(moved)) / len(moved)
            found["named that moved"] = 100 * len(named & set(moved)) / len(named)
        if moved and drift and drift.correction_helps:
            found["offered"], found["harmed"] = True, bool(found["corrected"] < found["right"])
        for row in (kind, f"{table}, {'drift' if moved else 'steady'}"):
            for name, value in found.items():
                figures[row][name].append(value)


def through_the_command(federation, random, folder, figures):
    """Old and new accuracy of answers.csv. A group stands for its commonest class."""
    for kind in ("mixed", "offsets", "all gains", "gradual", "half"):
        values, labels, _ = federation.site(kind, random)
        records, is_old = write(folder / "site.csv", federation.columns, values), labels < federation.old
        for flags in ([], ["--correct"]):
            with Path(command("onboard", federation.path, records, *flags), "answers.csv").open() as file:
                names = np.array([row["class"] for row in csv.DictReader(file)])
            meant = {name: Counter(labels[names == name]).most_common(1)[0][0] for name in set(names) if "new" in name}
            row = figures[" ".join(["command", kind, *flags])]
            row["old"].append(100 * np.mean([names[at] == f"c{labels[at]}" for at in np.flatnonzero(is_old)]))
            row["new"].append(100 * np.mean([meant.get(names[at]) == labels[at] for at in np.flatnonzero(~is_old)]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    file = read_table(Path(sys.argv[1]))
    bearings = file.numbers(file.columns[:-1]).astype(float), np.array(file.texts("fault"))
    figures = defaultdict(lambda: defaultdict(list))
    for seed in map(int, sys.argv[2:]):
        random = np.random.default_rng(seed)
        tables = {"bearings": (*bearings, 3), "plant": (*plant(random), 3), "gas": (*gas(random), 2)}
        for name, new in (("digits", 3), ("wine", 1)):
            values, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
            order = random.permutation(len(labels))  # their files are sorted by writer and by vintage
            tables[name] = values[order], labels[order], new
        for name, table in tables.items():
            with tempfile.TemporaryDirectory() as folder:
                federation = Federation.trained(Path(folder), *table, random)
                measure(federation, random, name, figures)
                if name == "bearings":
                    through_the_command(federation, random, Path(folder), figures)
    for row, cells in figures.items():
        shown = {
            k: f"{sum(v)} of {len(v)}" if isinstance(v[0], bool) else f"{np.mean(v):.0f}" for k, v in cells.items()
        }
        print(f"{row}: {shown}")
