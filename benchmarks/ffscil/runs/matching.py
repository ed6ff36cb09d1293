"""Finding the stored records of a planned run, without its data and without torch."""

from collections.abc import Iterable

from ffscil.plan import OPERATIONAL, RunPlan, portable
from ffscil.runs.record import Record


def records_like(plan: RunPlan, records: Iterable[Record]) -> list[Record]:
    """Those of the same method, version and settings, whatever their seed and data."""
    wanted = {key: value for key, value in portable(plan.flat).items() if key not in ("seed", *OPERATIONAL)}
    identity = (plan.method.name, plan.method.version, plan.profile, plan.dataset)
    return [
        record
        for record in records
        if (record.method, record.method_version, record.profile, record.dataset) == identity
        # A record from before a setting existed ran with its default.
        and all(
            record.settings[key] == value if key in record.settings else key not in plan.changed
            for key, value in wanted.items()
        )
        and record.variant.keys() <= wanted.keys()
    ]
