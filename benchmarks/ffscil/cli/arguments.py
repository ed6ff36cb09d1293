"""From parsed arguments to requests."""

from argparse import Namespace

from ffscil.api import DEFAULT_RESULTS
from ffscil.plan import parse_assignments
from ffscil.registry import find_profile
from ffscil.sweeps.experiment import Request, load_experiment


def experiment_request(args: Namespace) -> Request:
    further = ["--results", str(args.results)] * (args.results != DEFAULT_RESULTS) + ["--data", args.data] * bool(
        args.data
    )
    further += [word for plugin in (*args.first_plugins, *args.plugin) for word in ("--plugin", plugin)]
    return Request(
        source=args.experiment,
        experiment=load_experiment(args.experiment),
        profile=find_profile(args.profile).name,
        dataset=args.dataset,
        methods=args.methods,
        seeds=args.seeds,
        overrides=parse_assignments(args.set),
        arguments=further,
    )
