"""The records of one row, and what reports read from a record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ffscil.plan import RunPlan
from ffscil.protocol.history import Breakdown
from ffscil.registry import MethodInfo, find_dataset
from ffscil.runs.record import Record
from ffscil.sweeps.experiment import Variant
from ffscil.sweeps.tuned import Tuned

OWN_DATA = ("folder", "sites")


@dataclass(frozen=True)
class Entry:
    """One method under one variant, with its records by seed. They share all settings, their data and their weights."""

    plan: RunPlan
    variant: Variant
    records: dict[int, Record]
    missing_seeds: list[int]
    on_other_weights: Sequence[Record] = ()  # left out for that reason alone
    tuned: Tuned | None = None  # the choice that --tuned gave for it
    lacks_search: bool = False  # whether its preset has not had the search that the other methods' had

    @property
    def has_reference_runs(self) -> bool:
        return any(record.is_reference for record in self.records.values())

    @property
    def method(self) -> MethodInfo:
        return self.plan.method

    @property
    def dataset(self) -> str:
        return self.plan.dataset

    @property
    def any_record(self) -> Record | None:
        return next(iter(self.records.values()), None)

    @property
    def dataset_label(self) -> str:
        partial = any(record.partial_data for record in self.records.values())
        return find_dataset(self.dataset).label + (" (partial)" if partial else "")

    def by_seed(self, measure: Callable[[Record], float | None]) -> dict[int, float]:
        values = {seed: measure(record) for seed, record in self.records.items()}
        return {seed: value for seed, value in values.items() if value is not None}


Naming = Callable[[Entry], str]  # what a note calls a row


def records_in(entries: Sequence[Entry]) -> list[Record]:
    return [record for entry in entries for record in entry.records.values()]


def entry_in(group: Sequence[Entry], method: str) -> Entry | None:
    return next((entry for entry in group if entry.method.name == method), None)


def backbone_kind(record: Record) -> Literal["vit", "cnn"]:
    """Tell which kind a run used. Its record has the settings of both, and its description begins with the name."""
    cnn = record.settings["backbone.cnn"]
    architecture = cnn.removeprefix("timm/").partition(".")[0]
    return "cnn" if record.backbone.partition(" ")[0] in (cnn, architecture) else "vit"


def method_settings(record: Record) -> dict[str, object]:
    return {key.removeprefix("method."): value for key, value in record.settings.items() if key.startswith("method.")}


def method_of(record: Record) -> MethodInfo:
    """Describe a method whose plug-in is not loaded, as far as its record can."""
    # A setting that this run changed had some other default.
    own = method_settings(record)
    defaults = {key: None if f"method.{key}" in record.variant else value for key, value in own.items()}
    kind = backbone_kind(record)
    return MethodInfo(record.method, record.label, record.method_version, kind, record.trainable, defaults=defaults)


def breakdown_of(record: Record) -> Breakdown | None:
    return record.sessions[-1].breakdown


def test_images(record: Record) -> int:
    return sum(record.sessions[-1].total)


def total_bytes(record: Record) -> int:
    return sum(exchange.bytes_up + exchange.bytes_down for exchange in record.exchanges)


def uploaded_bytes(record: Record) -> int:
    return sum(exchange.bytes_up for exchange in record.exchanges)
