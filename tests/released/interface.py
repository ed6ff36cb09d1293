"""Reads the installed package's names, arguments, flags and defaults, for comparison with `stored/interface.json`."""

import argparse
import dataclasses
import inspect
from pathlib import Path

from pydantic import BaseModel

from ffscil import registry
from ffscil.cli.main import build_parser
from ffscil.runs.results import COLUMNS
from ffscil.settings import RunSettings
from ffscil.sweeps.experiment import Experiment, Output, Variant, experiment_files

PINNED = Path(__file__).parent / "stored" / "interface.json"
REQUIRED = "(required)"


def arguments(function):
    """Gives each argument's name and kind, whether it is required, and its default if JSON can hold that."""
    found = []
    for one in inspect.signature(function).parameters.values():
        required = one.default is one.empty and not one.kind.name.startswith("VAR_")
        found.append({"name": one.name, "kind": one.kind.name, "required": required})
        if one.default is None or isinstance(one.default, bool | int | float | str):
            found[-1]["default"] = one.default
    return found


def has_member(thing, name):
    """Counts the fields of a class too, although only its instances have them as attributes."""
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return name in fields or name in getattr(thing, "model_fields", ()) or hasattr(thing, name)


def commands(parser=None, words="ffscil"):
    parser = parser or build_parser()
    found = {words: {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                found |= commands(command, f"{words} {name}")
            continue
        # A user never types the name of a positional argument, so it is known by its place.
        place = f"argument {1 + sum(flag.startswith('argument') for flag in found[words])}"
        for flag in action.option_strings or [place]:
            found[words][flag] = {"required": action.required, "choices": list(action.choices or [])}
    return found


def defaults(model, prefix=""):
    found = {}
    for name, field in model.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            found |= defaults(field.annotation, f"{prefix}{name}.")
        else:
            found[prefix + name] = REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
    return found


def all_defaults():
    return {
        "run": defaults(RunSettings),
        **{f"method {name}": entry.info.defaults for name, entry in registry.built_in_methods().items()},
        **{f"study {name}": about["defaults"] for name, about in registry.studies().items()},
    }


def names():
    return {
        "methods": list(registry.built_in_methods()),
        "data sets": list(registry.datasets()),
        "profiles": list(registry.profiles()),
        "experiments": list(experiment_files()),
        "studies": list(registry.studies()),
        "exported columns": COLUMNS,
        "keys of an experiment": list(Experiment.model_fields),
        "keys of a variant": list(Variant.model_fields),
        "keys of an output": list(Output.model_fields),
    }
