"""`ffscil fetch` and `ffscil doctor`."""

import json
import shlex
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict

from ffscil.io.files import require_writable
from ffscil.plan import parse_assignments
from ffscil.registry import find_profile


def fetch(args: Namespace) -> None:
    from ffscil.sweeps.experiment import Experiment, Request

    profile, overrides = find_profile(args.profile).name, parse_assignments(args.set)
    plans = Request("fetch", Experiment(), profile, args.dataset, args.methods, [0], overrides).plans()
    require_writable(args.to, "--to")
    from ffscil.tools import fetch as fetching

    to = args.to.resolve()
    fetched = fetching.fetch(plans, args.data, to)
    for folder in fetched.folders:
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        print(f"{size / 1e6:8,.0f} MB  {folder.relative_to(to)}")
    print("The folder can be moved. Runs find all of this with:")
    print(f"export FFSCIL_CACHE={shlex.quote(str(to))}")
    if fetched.flags:
        print("In place of your own paths, give them:")
    for flag, path in fetched.flags.items():
        print(f'{flag}"$FFSCIL_CACHE"/{shlex.quote(str(path.relative_to(to)))}')


def doctor(args: Namespace) -> int:
    from ffscil.tools.doctor import examine

    findings, terminal = {}, sys.stdout
    with redirect_stdout(sys.stderr):  # what a library or a plug-in prints must not spoil the JSON
        for name, finding in examine(args.device, args.results):
            findings[name] = finding
            if not args.json:
                print(f"{finding.status:<9}{name:<16} {finding.detail}", file=terminal, flush=True)
                if finding.cure:
                    print(f"{'':<26}{finding.cure}", file=terminal)
    failed = [name for name, finding in findings.items() if finding.status == "failed"]
    if args.json:
        checks = [{"name": name} | asdict(finding) for name, finding in findings.items()]
        print(json.dumps({"ok": not failed, "checks": checks}, indent=2))
    else:
        print(f"Runs will fail here until these are mended: {', '.join(failed)}." if failed else "Runs will work here.")
    return 1 if failed else 0
