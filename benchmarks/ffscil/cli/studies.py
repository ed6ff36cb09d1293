"""The commands that only a companion study has. `sweep` and `report` serve the studies too."""

from argparse import Namespace
from importlib import import_module
from typing import Any

from ffscil.cli.options import (
    Commands,
    as_path,
    command,
)
from ffscil.errors import UserError, match_name
from ffscil.registry import studies
from ffscil.runs.reference import refuse_for_study


def is_study(name: str) -> bool:
    try:
        match_name("study", name, studies())
    except UserError:
        return False
    return True


def _study(args: Namespace) -> Any:
    if args.reference:
        refuse_for_study(args.experiment)
    name = match_name("study", args.experiment, studies())
    module, _, kind = studies()[name]["class"].rpartition(".")
    return getattr(import_module(module), kind)(name)


def sweep_study(args: Namespace) -> int:
    return _study(args).sweep(args) or 0


def report_study(args: Namespace) -> None:
    study = _study(args)
    if args.wrong_images:
        raise UserError(f"{args.experiment} is a study, and has no sheet of wrong images. Leave the flag out.")
    study.report(args)


def onboard(args: Namespace) -> int | None:
    from ffscil.studies.onboarding.command import onboard as onboard_records

    return onboard_records(args)


def add_commands(commands: Commands) -> None:
    onboard_parser = command(commands, "onboard", onboard, "admit a site's unlabelled records", "--set")
    onboard_parser.add_argument("bundle", type=as_path, metavar="BUNDLE", help="from a run of the onboarding study")
    onboard_parser.add_argument("records", type=as_path, metavar="RECORDS.csv")
    onboard_parser.add_argument(
        "--out", type=as_path, metavar="DIR", help="default: RECORDS-onboarded, beside the records"
    )
    onboard_parser.add_argument(
        "--correct", action="store_true", help="undo a drift of the known classes, if one is found"
    )
