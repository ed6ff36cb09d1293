"""Joining sites with and without drift, for the tests and for benchmarks/scripts/onboarding_drift.py."""

import contextlib
import csv
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ffscil.cli.main import main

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
