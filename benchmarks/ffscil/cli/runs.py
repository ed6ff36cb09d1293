"""The commands that train: `run`, `sweep` and `tune`. Names and settings are checked before torch is imported."""

from __future__ import annotations

import json
import shlex
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ffscil.cli.arguments import experiment_request, print_run, run_plan
from ffscil.cli.options import (
    EXPERIMENT_HELP,
    SCENARIO,
    Commands,
    as_count,
    as_path,
    command,
    require_one_results_folder,
)
from ffscil.cli.starting import import_networks, load_data_ahead
from ffscil.cli.studies import is_study, sweep_study
from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.io.paths import with_paths_hashed
from ffscil.plan import RunPlan, describe, parse_assignments, plan_run, regime
from ffscil.registry import find_profile
from ffscil.runs.identity import finished_copy
from ffscil.runs.record import Record, read_record
from ffscil.runs.reference import reference_records
from ffscil.runs.results import read_records, require_folders
from ffscil.sweeps.cluster import Resources, check_address
from ffscil.sweeps.estimate import duration, like_runs, total_in_words, typical_seconds
from ffscil.sweeps.experiment import Request
from ffscil.sweeps.hardware import planned_device_kind, requested_device
from ffscil.sweeps.search import FEW_SHOT_TRIALS, TRIALS
from ffscil.sweeps.tuned import tuned_by_method
from ffscil.tracking.content import run_config
from ffscil.tracking.tracker import Tracker

if TYPE_CHECKING:
    from ffscil.runs.runner import Run


def execute(run: Run, wait: bool, tracker: Tracker | None) -> Path:
    from ffscil.deploy.calibration_run import execute_and_calibrate

    if tracker is None:
        return execute_and_calibrate(run, wait)
    plan = run.plan
    # The tracker opens nothing until the run reports progress, which it does only while it holds its lock.
    with tracker.following(
        run.directory.name, run_config(plan.method.name, plan.profile, plan.dataset, with_paths_hashed(plan.flat))
    ):
        tracker.summarise(read_record(execute_and_calibrate(run, wait, tracker.log)))
    return run.directory


def run(args: Namespace) -> None:
    plan = run_plan(args)
    require_folders(args.all_results[:-1])
    load_data_ahead(plan, args.data)
    import_networks()
    from ffscil.runs.runner import prepare

    wanted = prepare(plan, args.data, args.results)
    chosen = finished_copy(wanted, args.all_results[:-1]) or wanted
    directory = execute(chosen, True, Tracker(args.results, "runs") if args.wandb else None)
    for tuned in tuned_by_method(args.tuned).values():
        if others := tuned.made_on_others([read_record(directory)]):
            say(f"Note: {tuned.method} was tuned for {' and '.join(others)}. Its choice was used all the same.")
    print_run(plan, directory)


def _stored(args: Namespace) -> list[Record]:
    return read_records(*(folder for folder in args.all_results if folder.is_dir()))


def _on_data_at_hand(plans: list[RunPlan], args: Namespace) -> list[RunPlan]:
    from ffscil.sweeps.covered import data_sets_left_out

    if len({plan.dataset for plan in plans}) < 2:
        return plans
    left_out = data_sets_left_out(plans, reference_records(plans), args.data)
    for message in left_out.values():
        say(message)
    return [plan for plan in plans if plan.dataset not in left_out]


def _not_in_reference(plans: list[RunPlan], args: Namespace) -> list[RunPlan]:
    """Give the plans that the reference lacks. Name the others, and say what keeps its runs from standing in."""
    from ffscil.sweeps.covered import Coverage

    coverage = Coverage(plans, _stored(args), reference_records(plans), args.data, args.dry_run)
    left = []
    for plan, stand_in in zip(plans, coverage.stand_ins(), strict=True):
        if stand_in is None:
            left.append(plan)
        elif args.dry_run:
            print(f"{'reference':<16}{plan.title}")
        else:
            say(f"{plan.title}: in the reference")
    for message in coverage.messages:
        say(message)
    return left


def _counts(total: int, in_reference: int, to_do: int) -> str:
    covered = f"{in_reference} in the reference, " if in_reference else ""
    return f"{total} runs: {covered}{total - in_reference - to_do} done, {to_do} to do"


def _dry_run(all_plans: list[RunPlan], args: Namespace) -> None:
    from ffscil.sweeps.dry_run import DryRun

    plans = _not_in_reference(all_plans, args) if args.reference else all_plans
    records = _stored(args)
    judge = DryRun(args.data, args.all_results, records)
    verdicts = [judge.is_done(plan) for plan in plans]
    timed, left = list(records), []
    if not all(verdicts):
        with suppress(UserError):  # an installation without the reference only has fewer estimates
            timed += reference_records()
    for plan, is_done in zip(plans, verdicts, strict=True):
        if is_done:
            print(f"{'done':<16}{plan.title}")
            continue
        device_kind = planned_device_kind(plan.settings.device, args.gpus)
        left.append(like_runs(plan, timed, device_kind, judge.fingerprint(plan)))
        estimate = duration(typical_seconds(left[-1])) if left[-1] else "unknown"
        print(f"{'to do, ' + estimate:<15} {plan.title}")
    for sentence in judge.unchecked:
        say(sentence)
    counts = _counts(len(all_plans), len(all_plans) - len(plans), len(left))
    print(f"{counts}, {total_in_words(left)}.")


def _not_in_other_folders(plans: list[RunPlan], args: Namespace) -> list[RunPlan]:
    """Give the plans that no earlier --results holds, and print the directories of the others."""
    from ffscil.sweeps.local import finished_in

    left = []
    for plan, found in zip(plans, finished_in(args.all_results[:-1], plans, args.data), strict=True):
        if found:
            say(f"{plan.title}: already finished")
            print(found.directory)
        else:
            left.append(plan)
    return left


def _plans_with_costs(request: Request) -> list[RunPlan]:
    """List the first seed's plan for each row of a table of costs. FLOPs hardly depend on the seed."""
    outputs = [output for output in request.experiment.outputs if output.kind == "costs"]
    return [
        request.plan(variant, method, request.wanted_seeds(variant)[0])
        for variant in request.variants()
        if any(variant.name in output.variants or not output.variants for output in outputs)
        for method in request.methods_of(variant)
    ]


def sweep(args: Namespace) -> int:
    require_folders(args.all_results[:-1])
    if is_study(args.experiment):
        if (args.jobs or 1) > 1:
            raise UserError("A study makes one run at a time. Leave out --jobs.")
        return sweep_study(args)
    request = experiment_request(args)
    plans = request.plans()
    if not args.ray and any(value is not None for value in (args.cpus, args.gpus, args.memory)):
        raise UserError("--cpus, --gpus and --memory are a run's request to Ray. Add --ray local, or leave them out.")
    if args.ray and args.jobs:
        raise UserError("--jobs is for a sweep without Ray. With --ray, use --cpus and --gpus.")
    for plan in plans if args.ray else ():
        requested_device(plan.settings.device, args.gpus)
    if args.reference:
        plans = _on_data_at_hand(plans, args)
    if args.dry_run:
        _dry_run(plans, args)
        return 0
    if not plans:
        say(f"The experiment {request.name} has no run of {', '.join(args.methods)}.")
        return 0
    if args.ray:
        check_address(args.ray)
    if args.reference:
        plans = _not_in_reference(plans, args)
        if not plans:
            say("The reference has every run, so there is nothing to do.")
            return 0
    load_data_ahead(plans[0], args.data)
    import_networks()
    from ffscil.sweeps import local, parallel, ray

    tracker = Tracker(args.results, request.name) if args.wandb else None
    left = _not_in_other_folders(plans, args)
    if args.ray and left:
        memory = find_profile(request.profile).gigabytes_per_run if args.memory is None else args.memory
        resources = Resources(args.cpus or 1, args.gpus, memory)
        failures = ray.sweep(
            left,
            args.data,
            args.results,
            args.ray,
            resources,
            lambda run: execute(run, True, tracker) if tracker else run.directory,
        )
    else:
        # A table of costs shows times, which other runs would lengthen.
        jobs = args.jobs or (1 if _plans_with_costs(request) else None)
        failures = parallel.sweep(left, args.data, args.results, partial(execute, tracker=tracker), jobs)
    to_count = [plan for plan in _plans_with_costs(request) if plan in left]
    if not args.ray:
        failures += local.count_missing_flops(to_count, args.data, args.results)
    elif to_count:
        say("To count the FLOPs for the table of costs, repeat the command without --ray. It trains no run again.")
    return local.conclude(len(plans), failures)


def tune(args: Namespace) -> None:
    require_one_results_folder(args, "tune")
    overrides = parse_assignments(args.set)
    plan = plan_run(args.method, args.profile, args.dataset, overrides)
    if args.start and not args.few_shot:
        raise UserError("--start says where a search with --few-shot begins. Add --few-shot, or leave it out.")
    start = {key.removeprefix("method."): value for key, value in parse_assignments(args.start).items()}
    limit = args.trials or (FEW_SHOT_TRIALS if args.few_shot else TRIALS)
    import_networks()
    from ffscil.sweeps import tune as tuning

    out = args.out or tuning.default_file(plan, args.results)
    trials = tuning.tune(
        args.method,
        args.profile,
        args.dataset,
        args.data,
        overrides,
        args.results,
        limit,
        out,
        start if args.few_shot else None,
    )
    print(f"# {plan.method.name}: strict Avg on held-out training images of the base-class stream of {plan.dataset}")
    for trial in trials:
        score = "diverged" if trial.score is None else f"{trial.score:8.2f}"
        print(f"# {score}  {describe(trial.settings)}" + ("" if trial.is_balanced else "  (unbalanced)"))
    print(f'[presets."{plan.profile}/{kind}"]' if (kind := regime(plan.flat)) else f"[presets.{plan.profile}]")
    for key, value in tuning.best_trial(trials).settings.items():
        print(f"{key} = {json.dumps(value)}", flush=True)
    say(f"To use this choice in run, sweep or report, add: --tuned {shlex.quote(str(out))}")


def add_commands(commands: Commands) -> None:
    options = f"--method {SCENARIO} --shots --all-images --seed --tuned --wandb"
    command(commands, "run", run, "train and evaluate one method", options)
    options = f"{SCENARIO} --methods --seeds --reference --ours --tuned --dry-run --wandb --ray --cpus --gpus --memory"
    sweep_parser = command(commands, "sweep", sweep, "make all runs of an experiment", options)
    sweep_parser.add_argument("experiment", help=EXPERIMENT_HELP)
    sweep_parser.add_argument(
        "--jobs",
        type=as_count,
        metavar="N",
        help="the runs to make at once (default: as many as cores and memory allow)",
    )
    tune_parser = command(
        commands, "tune", tune, "search a method's grid on the base-class stream", f"--method {SCENARIO} --trials"
    )
    tune_parser.add_argument(
        "--few-shot", action="store_true", help="search only the few-shot settings, around the preset, on one base task"
    )
    tune_parser.add_argument(
        "--start",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="with --few-shot: where a setting's search starts, in place of its preset",
    )
    tune_parser.add_argument(
        "--out", type=as_path, metavar="FILE", help="for --tuned (default: a file in the results folder)"
    )
