"""How long a run will take, for --dry-run."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from ffscil.plan import RunPlan, plan_run
from ffscil.registry import find_profile
from ffscil.runs.record import Record


def _work(settings: Mapping[str, Any]) -> tuple[float, float]:
    """Of the base task and of a few-shot task, in arbitrary units."""
    clients = settings["federation.clients_per_round"]
    few_shot = settings["federation.rounds"] * settings["shots"] * settings["federation.class_share"]
    return clients * settings["federation.base_rounds"], clients * few_shot


def estimate_seconds(plan: RunPlan, records: Sequence[Record]) -> float:
    """From the method's finished runs in this profile, scaled by rounds, clients and shots; else from the profile."""
    base, few_shot = _work(plan.flat)
    estimates = []
    for record in records:
        if (record.method, record.profile) == (plan.method.name, plan.profile):
            its_base, its_few_shot = _work(record.settings)
            training = (
                record.train_seconds[0] * base / its_base + sum(record.train_seconds[1:]) * few_shot / its_few_shot
            )
            estimates.append(training + sum(record.test_seconds))
    if estimates:
        return median(estimates)
    usual_base, usual_few_shot = _work(plan_run(plan.method, plan.profile, plan.dataset).flat)
    seconds = 60 * find_profile(plan.profile).minutes_per_run
    return seconds * (base / usual_base + few_shot / usual_few_shot) / 2


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 5400
        else f"{seconds / 3600:.1f} h"
    )
