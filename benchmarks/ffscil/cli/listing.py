"""`ffscil list`."""

import sys
from argparse import Namespace

from ffscil import registry


def _described(kind: str) -> dict[str, list[str]]:
    if kind == "methods":
        known = registry.loaded_methods()
        return {
            name: [f"sends: {known[name].info.sends}", f"keeps: {known[name].info.keeps}"]
            if name in known
            else ["an installed plug-in"]
            for name in registry.method_names()
        }
    if kind == "datasets":
        return {name: [dataset.about] for name, dataset in registry.datasets().items()}
    if kind == "profiles":
        return {name: [profile.about] for name, profile in registry.profiles().items()}
    from ffscil.sweeps.experiment import experiment_files, load_experiment

    described = {name: [load_experiment(name).about] for name in experiment_files()}
    return described | {name: [study["about"]] for name, study in registry.studies().items()}


def list_names(args: Namespace) -> None:
    described = _described(args.kind)
    width = max(map(len, described)) + 2
    for name, lines in described.items():
        print(f"{name:{width}}" + f"\n{'':{width}}".join(lines) if args.long or sys.stdout.isatty() else name)
