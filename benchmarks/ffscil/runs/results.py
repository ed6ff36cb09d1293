"""A results folder as records and as rows."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ffscil.errors import UserError
from ffscil.plan import describe
from ffscil.protocol.metrics import SESSION_METRICS
from ffscil.runs.record import RECORD_FILE, Record, read_record

FIGURE_COLUMNS = [*SESSION_METRICS, "routing", "novel_loss"]
COLUMNS = ["run", "method", "variant", "dataset", "profile", "shots", "seed", "protocol", "session", *FIGURE_COLUMNS]


def read_records(results: Path) -> list[Record]:
    if not results.is_dir():
        raise UserError(f"There is no results folder {results}. Run something first, or name it with --results.")
    return [read_record(path.parent) for path in sorted(results.glob(f"*/{RECORD_FILE}"))]


def result_rows(records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    for record in records:
        run = {
            "run": record.run,
            "method": record.method,
            "variant": describe(record.variant),
            "dataset": record.dataset,
            "profile": record.profile,
            "shots": record.settings["shots"],
            "seed": record.seed,
        }
        for protocol in record.sessions[0].protocols:
            for session in range(len(record.sessions)):
                yield run | {"protocol": protocol, "session": session} | record.metrics_at(session, protocol)
