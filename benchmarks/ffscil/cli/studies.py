"""The companion studies' side of `sweep` and `report`, and the command `onboard`."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from ffscil.cli.options import Commands, as_path, command
from ffscil.errors import UserError, match_name
from ffscil.plan import parse_assignments, with_dotted_keys
from ffscil.registry import find_profile, studies
from ffscil.runs.reference import refuse_for_study

if TYPE_CHECKING:
    from ffscil.studies.study import Study, StudyRequest


def is_study(name: str) -> bool:
    try:
        match_name("study", name, studies())
    except UserError:
        return False
    return True


def _study_and_request(args: Namespace) -> tuple[Study, StudyRequest]:
    from ffscil.studies.record import study_class
    from ffscil.studies.study import StudyRequest

    if args.reference:
        refuse_for_study(args.experiment)
    name = match_name("study", args.experiment, studies())
    if getattr(args, "tuned", []) or getattr(args, "ours", None):
        raise UserError(f"{name} is a study, and only experiments take --tuned and --ours. Leave them out.")
    profile = find_profile(args.profile).name
    request = StudyRequest(profile, args.dataset, args.data, args.methods, args.seeds, args.set, args.all_results)
    return study_class(name)(name), request


def sweep_study(args: Namespace) -> int:
    study, request = _study_and_request(args)
    if args.ray or args.cpus or args.gpus or args.memory:
        raise UserError(f"The study {study.name} runs in this process. Leave out --ray and its requests.")
    if args.dry_run:
        study.dry_run(request)
        return 0
    return study.sweep(request)


def report_study(args: Namespace) -> None:
    from ffscil.reporting.render.delivery import DEFAULT_REPORTS, deliver
    from ffscil.tracking.tracker import Tracker

    study, request = _study_and_request(args)
    if args.wrong_images:
        raise UserError(f"{args.experiment} is a study, and has no sheet of wrong images. Leave the flag out.")
    document, folder = study.report(request), args.out or DEFAULT_REPORTS / request.profile / study.name
    deliver(document, folder)
    if args.wandb:
        Tracker(args.results, study.name).log_report(document, folder)


def onboard(args: Namespace) -> None:
    from ffscil.studies.onboarding.command import onboard_records

    folder = args.out or args.records.with_name(f"{args.records.stem}-onboarded")
    onboard_records(args.bundle, args.records, folder, with_dotted_keys(parse_assignments(args.set)), args.correct)
    print(folder)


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
