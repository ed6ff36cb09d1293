"""The `ffscil wandb` commands."""

from argparse import Namespace

from ffscil.cli.options import (
    Commands,
    command,
    subcommands,
)
from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.runs.record import Record
from ffscil.runs.results import read_records
from ffscil.tracking.content import curve_id
from ffscil.tracking.project import is_disabled, is_offline
from ffscil.tracking.tracker import Tracker


def _latest(records: list[Record]) -> list[Record]:
    """Of several records of one seed of a curve, a report takes the last to finish."""
    in_order = sorted(records, key=lambda record: record.finished)
    return list({(curve_id(record), record.seed): record for record in in_order}.values())


def sync(args: Namespace) -> None:
    records, tracker = _latest(read_records(*args.all_results)), Tracker(args.results, args.experiment)
    for record in records:
        tracker.log_record(record)
    if tracker.failures:
        causes = {cause: name for name, cause in tracker.failures.items()}
        listed = "; ".join(f"{name}: {cause}" for cause, name in list(causes.items())[:3])
        raise UserError(
            f"{len(tracker.failures)} of {len(records)} runs did not reach wandb ({listed}). "
            "Mend the cause and try again."
        )
    new, old = len(tracker.sent), len(records) - len(tracker.sent)
    if is_disabled():
        say("Nothing was sent, since wandb is disabled by WANDB_MODE or its settings.")
    elif is_offline():
        say(
            f"Nothing was sent, since wandb is offline. Runs written to {tracker.folder / 'wandb'}: {new}. "
            f"Written before: {old}. To upload them, repeat this command online."
        )
    else:
        say(f"Runs sent to wandb: {new}. Already there: {old}.")


def dashboard(args: Namespace) -> None:
    from ffscil.tracking.dashboard import save_dashboard

    print(save_dashboard(args.entity))


def add_commands(commands: Commands) -> None:
    wandb = subcommands(commands, "wandb", "upload to wandb")
    command(wandb, "sync", sync, "upload finished runs", "--results --experiment")
    command(wandb, "dashboard", dashboard, "save a workspace with the paper's panels", "--entity")
