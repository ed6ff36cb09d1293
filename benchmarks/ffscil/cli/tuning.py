"""`ffscil tune`."""

import json
import shlex
from argparse import Namespace

from ffscil.cli.starting import import_networks
from ffscil.console import say
from ffscil.errors import UserError
from ffscil.plan import describe, parse_assignments, plan_run, regime
from ffscil.sweeps.search import FEW_SHOT_TRIALS, TRIALS


def tune(args: Namespace) -> None:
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
        print(
            f"# {'diverged' if trial.score is None else f'{trial.score:8.2f}'}  {describe(trial.settings)}"
            + ("" if trial.is_balanced else "  (unbalanced)")
        )
    print(f'[presets."{plan.profile}/{kind}"]' if (kind := regime(plan.flat)) else f"[presets.{plan.profile}]")
    for key, value in tuning.best_trial(trials).settings.items():
        print(f"{key} = {json.dumps(value)}", flush=True)
    say(f"To use this choice in run, sweep or report, add: --tuned {shlex.quote(str(out))}")
