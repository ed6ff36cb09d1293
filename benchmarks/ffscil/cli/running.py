"""The commands that train. Names and settings are checked before torch is imported."""

from __future__ import annotations

from argparse import Namespace

from ffscil.cli.arguments import experiment_request, run_plan
from ffscil.cli.executing import execute
from ffscil.cli.starting import import_networks
from ffscil.cli.summary import print_run
from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.plan import RunPlan
from ffscil.registry import find_profile, study_command
from ffscil.runs.identity import finished_copy
from ffscil.runs.record import Record
from ffscil.runs.reference import reference_records, refuse_for_study
from ffscil.runs.results import read_records, require_folders
from ffscil.sweeps.cluster import Resources, check_address
from ffscil.sweeps.estimate import Estimator, duration
from ffscil.sweeps.hardware import requested_device
from ffscil.tracking.tracker import Tracker


def run(args: Namespace) -> None:
    plan = run_plan(args)
    require_folders(args.all_results[:-1])
    import_networks()
    from ffscil.runs.runner import prepare

    wanted = prepare(plan, args.data, args.results)
    chosen = finished_copy(wanted, args.all_results[:-1]) or wanted
    directory = execute(chosen, True, Tracker(args.results, "runs") if args.wandb else None)
    print_run(plan, directory)


def _stored(args: Namespace) -> list[Record]:
    return read_records(*(folder for folder in args.all_results if folder.is_dir()))


def _not_in_reference(plans: list[RunPlan], args: Namespace) -> list[RunPlan]:
    """Names the runs that the reference has, and says what keeps its other runs from standing in."""
    from ffscil.sweeps.covered import Coverage

    coverage = Coverage(plans, _stored(args), reference_records(), args.data, args.dry_run)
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
    estimator = Estimator(records, args.cpus or 1, args.gpus) if args.ray else Estimator(records)
    left = []
    for plan, is_done in zip(plans, verdicts, strict=True):
        if is_done:
            print(f"{'done':<16}{plan.title}")
        else:
            left.append(estimator.seconds(plan))
            print(f"{'to do, ' + duration(left[-1]):<15} {plan.title}")
    for sentence in judge.unchecked:
        say(sentence)
    where = f" in turn, on {' or '.join(map(str, estimator.hardware))}" if left else ""
    counts = _counts(len(all_plans), len(all_plans) - len(plans), len(left))
    print(f"{counts}, an estimated {duration(sum(left))}{where}.")


def _not_in_other_folders(plans: list[RunPlan], args: Namespace) -> list[RunPlan]:
    """Prints the directories of the runs that an earlier --results holds."""
    from ffscil.sweeps.local import finished_in

    left = []
    for plan, found in zip(plans, finished_in(args.all_results[:-1], plans, args.data), strict=True):
        if found:
            say(f"{plan.title}: already finished")
            print(found.directory)
        else:
            left.append(plan)
    return left


def sweep(args: Namespace) -> int:
    require_folders(args.all_results[:-1])
    if command := study_command(args.experiment, "sweep"):
        if args.reference:
            refuse_for_study(args.experiment)
        return command(args) or 0
    request = experiment_request(args)
    plans = request.plans()
    if not args.ray and any(value is not None for value in (args.cpus, args.gpus, args.memory)):
        raise UserError("--cpus, --gpus and --memory are a run's request to Ray. Add --ray local, or leave them out.")
    for plan in plans if args.ray else ():
        requested_device(plan.settings.device, args.gpus)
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
    import_networks()
    from ffscil.sweeps import local, ray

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
        failures = local.sweep(left, args.data, args.results, lambda run, wait: execute(run, wait, tracker))
    return local.conclude(len(plans), failures)
