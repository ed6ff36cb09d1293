"""Labelled records, and their split among the sites."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash
from sklearn.datasets import load_digits
from torch import Tensor

from ffscil.errors import UserError, unknown
from ffscil.io import limits
from ffscil.io.files import hash_json
from ffscil.io.paths import data_dir
from ffscil.io.spellings import require_one_spelling
from ffscil.plan import describe
from ffscil.randomness import stream
from ffscil.studies.sources import ImageFeatures, Setup, Source

from .csv_table import folded, read_table
from .federation import Records
from .settings import OnboardingSettings

BEARINGS_FILE = "cwru_features.csv"
MOST_ARRIVING = 5  # every subset of them is an arrival pattern
OTHER_BLOCKS = 3  # test, validation and the joining site's
LEAST_PER_BLOCK = 2


@dataclass(frozen=True)
class Table:
    columns: list[str]
    names: list[str]  # old classes first
    by_class: list[Tensor]  # in the file's order
    old: int


def arranged(columns: list[str], by_name: dict[str, Tensor], settings: OnboardingSettings) -> Table:
    names = list(by_name)[: settings.classes or None]
    if isinstance(settings.arriving, int):
        arriving = names[max(0, len(names) - settings.arriving) :]
    else:
        arriving = list(dict.fromkeys(map(str, settings.arriving)))
    for name in arriving:
        if name not in names:
            raise unknown("arriving class", name, names)
    old = [name for name in names if name not in arriving]
    if len(old) < 2 or len(arriving) > MOST_ARRIVING:
        raise UserError(
            f"The data has {len(names)} classes, of which {len(arriving)} would arrive. At least 2 must be old, and at "
            f"most {MOST_ARRIVING} new. Change that with --set arriving=N."
        )
    least = LEAST_PER_BLOCK * (settings.sites + OTHER_BLOCKS)
    for name in names:
        if len(by_name[name]) < least:
            raise UserError(
                f"The class '{name}' has {len(by_name[name])} records, but {settings.sites} sites need {least}. Add "
                "records, lower sites, or check label_column."
            )
    return Table(columns, old + arriving, [by_name[name] for name in old + arriving], len(old))


def _csv_path(setup: Setup) -> Path:
    if setup.dataset == "csv" and not setup.data:
        raise UserError("Name the CSV file with --data.")
    root = data_dir(setup.data)
    places = [root]
    if setup.dataset == "bearings":
        places += [root / BEARINGS_FILE, root / "bearings" / BEARINGS_FILE]
    for path in places:
        if path.is_file():
            return path
    wanted = f"bearings/{BEARINGS_FILE}" if setup.dataset == "bearings" else "CSV file"
    raise setup.absent(f"There is no {wanted} at {root}. Give --data a CSV file of features with a label column.")


def load_source(setup: Setup, settings: OnboardingSettings) -> Source:
    if setup.dataset == "digits":
        digits = load_digits()
        values, labels = digits.data.astype(np.float32), digits.target.astype(str)
        return _table_source("digits' pixels", list(digits.feature_names), values, labels, settings)
    if setup.dataset in ("csv", "bearings"):
        return _csv_source(setup, settings)
    return _image_source(setup, settings)


def _csv_source(setup: Setup, settings: OnboardingSettings) -> Source:
    table = read_table(_csv_path(setup), setup.reading.encoding)
    label_column = table.label_column(settings.label_column, settings.ignore_columns)
    for name in settings.ignore_columns:
        if table.position(name) is None:
            raise unknown("column", name, table.columns)
    left_out = {folded(name) for name in (label_column, *settings.ignore_columns)}
    # A column with no heading is a spreadsheet's margin or pandas' row number, which would give the labels away.
    columns = [name for name in table.columns if name and folded(name) not in left_out and name[:8] != "Unnamed:"]
    if not columns:
        raise UserError(f"{table.path} has no column of features beside its labels.")
    values, labels = table.numbers(columns), table.texts(label_column)
    require_one_spelling(table.path, "label", zip(table.lines, labels, strict=True))
    label = "CWRU bearings" if setup.dataset == "bearings" else table.path.name
    return _table_source(label, columns, values, np.array(labels), settings)


def _table_source(
    label: str, columns: list[str], values: np.ndarray, labels: np.ndarray, settings: OnboardingSettings
) -> Source:
    limits.require_at_most(len(set(labels.tolist())), limits.CSV_CLASSES, "classes", label, "Check label_column.")
    by_name = {name: torch.from_numpy(values[labels == name]) for name in sorted(set(labels.tolist()))}
    content = arranged(columns, by_name, settings)
    _refuse_counters(content, settings)
    fingerprint = hash_json([columns, labels.tolist(), xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values).data)])
    return Source(label, fingerprint, lambda: content)


def _refuse_counters(table: Table, settings: OnboardingSettings) -> None:
    """Refuse ids and times. They give the labels away, and make every later record look new."""
    steps = torch.cat([values.diff(dim=0) for values in table.by_class])
    is_ordered = (steps >= 0).all(0) | (steps <= 0).all(0)
    # Long numbers, such as Unix times, lose their last digits in float32, and then repeat.
    is_long = torch.cat(table.by_class).abs().amin(0) > 2**24
    changes = (steps != 0).float().mean(0) > torch.where(is_long, 0, 0.5)
    if counters := [name for name, counts in zip(table.columns, is_ordered & changes, strict=True) if counts]:
        ignored = shlex.quote(describe({"ignore_columns": [*settings.ignore_columns, *counters]}))
        raise UserError(
            f"The column '{counters[0]}' only counts the rows: within each class it moves one way, as an id or a time "
            f"does. Leave it out with --set {ignored}. If it is a measurement, undo the sorting of the rows by it."
        )


def _image_source(setup: Setup, settings: OnboardingSettings) -> Source:
    images = ImageFeatures(setup)

    def content() -> Table:
        features = images.by_class("train", settings.images, classes=settings.classes)
        columns = [f"feature{number}" for number in range(features[0].shape[1])]
        return arranged(columns, dict(zip(images.dataset.class_names, features, strict=False)), settings)

    return images.source(content)


@dataclass(frozen=True)
class Split:
    sites: list[Records]
    pool: Records  # the joining site's
    validation: Records
    test: Records


def split(table: Table, settings: OnboardingSettings, seed: int, device: torch.device) -> Split:
    """Each class is cut into consecutive blocks, since neighbouring rows may be correlated. The seed rotates them."""
    count = settings.sites + OTHER_BLOCKS
    sites: list[list[Records]] = [[] for _ in range(settings.sites)]
    pool, validation, test = [], [], []
    for label, values in enumerate(table.by_class):
        records = Records(values.to(device), torch.full((len(values),), label, device=device))
        blocks = [records[rows] for rows in torch.arange(len(values), device=device).tensor_split(count)]
        own_test, own_validation, *others = (blocks[(seed + step) % count] for step in range(count))
        test.append(own_test)
        validation.append(own_validation)
        is_old = label < table.old
        if is_old:
            for site, block in zip(sites, others[1:], strict=True):
                site.append(block)
        offered = others[0] if is_old else Records.joined(others)
        chosen = stream(seed, f"pool {label}").permutation(len(offered))
        pool.append(offered[torch.from_numpy(chosen[: settings.pool_familiar if is_old else settings.pool_new])])
    return Split([Records.joined(site) for site in sites], *map(Records.joined, (pool, validation, test)))


def all_at_sites(table: Table, settings: OnboardingSettings, device: torch.device) -> list[Records]:
    """Give each site one consecutive block of each class, so that together they hold every record."""
    sites: list[list[Records]] = [[] for _ in range(settings.sites)]
    for label, values in enumerate(table.by_class):
        for site, block in zip(sites, values.to(device).tensor_split(settings.sites), strict=True):
            site.append(Records(block, torch.full((len(block),), label, device=device)))
    return [Records.joined(site) for site in sites]
