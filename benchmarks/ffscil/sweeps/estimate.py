"""How long runs will take, for --dry-run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from ffscil.plan import RunPlan
from ffscil.runs.record import Record
from ffscil.runs.results import settings_of
from ffscil.sweeps.hardware import Hardware, planned_hardware, recorded_hardware
from ffscil.sweeps.work import assumptions, count_work, pass_gflop

LEAST_SECONDS = 2.0  # loading and checkpoints
WARM_SHARE = 0.2  # a run that was quicker than this share of its frozen passes' time found them in the cache


def modelled_seconds(plan: RunPlan, settings: Mapping[str, Any], hardware: Hardware) -> tuple[float, float]:
    """Of the plan's method under these settings: for the frozen backbone's features, and for all else."""
    kind = plan.method.backbone
    work, speed = count_work(plan.method, plan.dataset, settings), assumptions()["speeds"][hardware.kind][kind]
    rate = speed["gflops"][hardware.precision] * (hardware.threads if hardware.kind == "cpu" else 1)
    per_pass = pass_gflop(kind, plan.dataset, settings) / rate
    overhead = work.steps * speed["step"] + work.client_rounds * speed["client"] + work.operations * speed["operation"]
    return work.frozen_passes * per_pass, LEAST_SECONDS + work.passes * per_pass + overhead


def _correction(plan: RunPlan, records: Sequence[Record], hardware: Hardware) -> float:
    """Measured over modelled time, from the method's runs in this profile on this kind of device."""
    ratios = []
    for record in records:
        its_hardware = recorded_hardware(record)
        is_alike = (record.method, record.profile, record.dataset) == (plan.method.name, plan.profile, plan.dataset)
        if not is_alike or its_hardware.kind != hardware.kind:
            continue
        try:
            frozen, rest = modelled_seconds(plan, plan.flat | settings_of(record, plan.method), its_hardware)
        except (TypeError, ValueError, ArithmeticError):  # another version's settings may mean something else
            continue
        measured = sum(record.train_seconds) + sum(record.test_seconds)
        if rest > frozen or measured > WARM_SHARE * frozen:
            ratios.append(measured / (frozen + rest))
    return median(ratios) if ratios else 1.0


def estimate_seconds(plan: RunPlan, records: Sequence[Record]) -> float:
    """Of one run on this machine, from a cold feature cache."""
    return Estimator(records).seconds(plan)


@dataclass
class Estimator:
    """For a sweep's runs, in order. The first that needs a backbone's frozen features pays for them."""

    records: Sequence[Record]
    threads: int | None = None
    gpus: float | None = None
    hardware: list[Hardware] = field(default_factory=list)  # what the estimates so far were for
    _paid: dict[tuple[Any, ...], float] = field(default_factory=dict)

    def seconds(self, plan: RunPlan) -> float:
        hardware = planned_hardware(plan.settings, self.threads, self.gpus)
        if hardware not in self.hardware:
            self.hardware.append(hardware)
        frozen, rest = modelled_seconds(plan, plan.flat, hardware)
        features = plan.method.backbone, plan.settings.backbone, plan.dataset, hardware
        paid = self._paid.get(features, 0.0)
        self._paid[features] = max(paid, frozen)
        return (max(0.0, frozen - paid) + rest) * _correction(plan, self.records, hardware)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
