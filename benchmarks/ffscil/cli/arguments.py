"""From parsed arguments to the run or the experiment that they ask for, and what a command prints of a finished run."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from ffscil.api import DEFAULT_RESULTS
from ffscil.errors import UserError
from ffscil.io.console import say
from ffscil.plan import RunPlan, parse_assignments, plan_run, with_dotted_keys
from ffscil.protocol.metrics import average
from ffscil.registry import find_method, find_profile
from ffscil.runs.record import read_record
from ffscil.sweeps.experiment import Request, load_experiment
from ffscil.sweeps.request_checks import idle_settings
from ffscil.sweeps.tuned import Tuned, read_tuned, tuned_by_method


def _say_if_made_for_others(tuned: Tuned, plans: Iterable[RunPlan]) -> None:
    if others := dict.fromkeys(other for plan in plans for other in tuned.made_for_others(plan)):
        say(f"Note: {tuned.method} was tuned for {' and '.join(others)}. Its choice is used all the same.")


def _tuned_choices(paths: Iterable[Path]) -> list[Tuned]:
    found: dict[tuple[str, str], Tuned] = {}
    for path in paths:
        tuned = read_tuned(path)
        if found.setdefault((tuned.method, tuned.dataset), tuned) != tuned:
            raise UserError(
                f"{path} is the second file that --tuned gives for {tuned.method} on {tuned.dataset}. Leave one of "
                "them out."
            )
    return list(found.values())


def _remark_on_tuned(request: Request) -> None:
    for tuned in request.tuned:
        method = find_method(tuned.method).info
        variants = [variant for variant in request.variants() if method in request.methods_of(variant)]
        if not variants and method.name != request.ours:
            say(f"Note: {method.name} is not among the methods here, so its --tuned file changes nothing.")
        plans = [request.plan(variant, method, 0) for variant in variants]
        _say_if_made_for_others(
            tuned, (plan for plan in plans if request.tuned_for(method.name, plan.dataset) is tuned)
        )


def run_plan(args: Namespace) -> RunPlan:
    named = {key: value for key in ("shots", "seed") if (value := getattr(args, key)) is not None}
    method, stated = find_method(args.method).info, with_dotted_keys(parse_assignments(args.set) | named)
    choices = tuned_by_method(getattr(args, "tuned", []))
    if strangers := [name for name in choices if name != method.name]:
        raise UserError(f"--tuned gives a choice for {strangers[0]}, but the run is of {method.name}. Leave it out.")
    if not choices:
        return plan_run(method, args.profile, args.dataset, stated)
    tuned = choices[method.name]
    plan = plan_run(method, args.profile, args.dataset, tuned.overrides | stated)
    _say_if_made_for_others(tuned, [plan])
    return plan


def experiment_request(args: Namespace) -> Request:
    further = []
    if args.results != DEFAULT_RESULTS:
        further += ["--results", str(args.results)]
    if args.data:
        further += ["--data", args.data]
    further += [word for plugin in (*args.first_plugins, *args.plugin) for word in ("--plugin", plugin)]
    tuned_files = getattr(args, "tuned", [])
    further += [word for path in tuned_files for word in ("--tuned", str(path))]
    request = Request(
        source=args.experiment,
        experiment=load_experiment(args.experiment),
        profile=find_profile(args.profile).name,
        dataset=args.dataset,
        methods=args.methods,
        seeds=args.seeds,
        overrides=parse_assignments(args.set),
        arguments=further,
        ours=find_method(args.ours).info.name if getattr(args, "ours", None) else None,
        tuned=_tuned_choices(tuned_files),
    ).with_stated_seed()
    request = request.including_ours()
    request.check()
    for key in idle_settings(request):
        say(f"Note: no method of {request.name} has the setting {key}, so it changes nothing here.")
    _remark_on_tuned(request)
    return request


def print_run(plan: RunPlan, directory: Path) -> None:
    record = read_record(directory)
    print(f"Accuracy in each session (%): {plan.title}; profile {plan.profile}; {record.backbone}")
    for protocol in record.sessions[0].protocols:
        row = record.row(protocol)
        print(f"{protocol:<11}{' '.join(f'{value:6.2f}' for value in row)}   Avg {average(row):.2f}")
    for note in (*record.data_notes, *(f"{record.label}: {note}." for note in record.notes)):
        print(note)
    print(directory)
