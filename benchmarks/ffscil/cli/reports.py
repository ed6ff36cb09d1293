"""The commands that read records. None of them imports torch, unless it must ask a run's model, as for t-SNE."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import replace

from ffscil.api import DEFAULT_RESULTS
from ffscil.cli.arguments import experiment_request
from ffscil.cli.options import (
    EXPERIMENT_HELP,
    SCENARIO,
    Commands,
    command,
)
from ffscil.cli.studies import is_study, report_study
from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.io.plain_text import write_csv
from ffscil.reporting.render.delivery import DEFAULT_REPORTS, deliver
from ffscil.runs.reference import reference_records
from ffscil.runs.results import COLUMNS, mixture_warnings, read_records, require_folders, result_rows
from ffscil.tracking.tracker import Tracker


def report(args: Namespace) -> None:
    from ffscil.reporting.render.table import Style
    from ffscil.reporting.report import best_of_asked, build_report
    from ffscil.reporting.sources.collect import plans_shown
    from ffscil.reporting.sources.run_files import RunFiles
    from ffscil.runs.on_disk import wanted_fingerprints

    if len(args.all_results) > 1:
        require_folders(args.all_results)
    style = Style(args.decimals, args.spread, args.second_best, not args.no_citations)
    if is_study(args.experiment):
        if style != Style():
            raise UserError(
                "Only experiments take --decimals, --spread, --second-best and --no-citations. Leave them out."
            )
        report_study(args)
        return
    request = experiment_request(args)
    if len(args.all_results) > 1:  # the commands in the notes must read the same folders, in the same order
        # The request's own arguments name the last folder, unless it is the default one.
        folders = args.all_results if args.results == DEFAULT_RESULTS else args.all_results[:-1]
        words = [word for folder in folders for word in ("--results", str(folder))]
        request = replace(request, arguments=[*words, *request.arguments])
    plans = request.plans()  # mistakes in the settings come first
    # Before any run, a report is all dashes, with the command that fills them.
    records = read_records(*args.all_results) if args.results.exists() else []
    if args.reference:
        records += reference_records(plans)
        request = replace(request, arguments=[*request.arguments, "--reference"])
    fingerprints = wanted_fingerprints(plans_shown(request, records), records, args.data)
    document = build_report(request, records, fingerprints, style, RunFiles(args.all_results, args.data))
    if args.wrong_images:
        from ffscil.reporting.wrong_images import FILES, wrong_images

        if (best := best_of_asked(request, records, fingerprints)) is None:
            raise UserError(
                "--wrong-images needs a finished run on this data and these settings, of a method that is no upper "
                "bound. Run the sweep first."
            )
        document.sheet = wrong_images(best, args.data)
        document.stale += FILES
    folder = args.out or DEFAULT_REPORTS / request.profile / request.name
    deliver(document, folder)
    if document.sheet:
        say("\n".join([document.sheet.caption, *(str(folder / name) for name in document.sheet.files)]))
    if args.wandb:
        Tracker(args.results, request.name).log_report(document, folder)


def audit(args: Namespace) -> None:
    from ffscil.reporting.audit import build_audit
    from ffscil.reporting.sources.run_files import RunFiles

    if args.reference and len(args.all_results) == 1 and not args.results.exists():
        say(f"There is no results folder {args.results}, so the audit shows the reference runs alone.")
        records = []
    else:
        records = read_records(*args.all_results)
    if args.reference:
        records += reference_records()
    deliver(build_audit(records, RunFiles(args.all_results, args.data)), args.out or DEFAULT_REPORTS / "audit")


def export(args: Namespace) -> None:
    records = read_records(*args.all_results)
    write_csv(sys.stdout, [COLUMNS, *([row[column] for column in COLUMNS] for row in result_rows(records))])
    for warning in mixture_warnings(records):
        say(warning)


def add_commands(commands: Commands) -> None:
    options = f"{SCENARIO} --methods --seeds --reference --ours --tuned --out --wrong-images --wandb"
    report_parser = command(commands, "report", report, "write an experiment's tables and figures", options)
    report_parser.add_argument("experiment", help=EXPERIMENT_HELP)
    look = report_parser.add_argument_group("the look of the tables")
    look.add_argument("--decimals", type=int, choices=range(5), default=2, help="of accuracies (default: %(default)s)")
    look.add_argument(
        "--spread", choices=["sd", "ci"], default="", help="add each mean's standard deviation or 95%% interval"
    )
    look.add_argument("--second-best", action="store_true", help="underline the second best of each column")
    look.add_argument("--no-citations", action="store_true", help="cite nothing in the LaTeX files")
    command(
        commands,
        "audit",
        audit,
        "show how much of each row comes from the evaluation",
        "--results --reference --data --out",
    )
    command(commands, "export", export, "print every finished run's figures as CSV", "--results")
