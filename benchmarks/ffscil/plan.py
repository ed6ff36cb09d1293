"""Resolving the settings of one run from names and overrides. It needs no torch."""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time
from pathlib import Path
from typing import Any

from ffscil.errors import UserError, unknown
from ffscil.io import limits
from ffscil.io.console import shots_in_words
from ffscil.io.paths import (
    PATH_SETTINGS,
    with_paths_hashed,
    with_slashes,
)
from ffscil.io.text import parse_toml, read_text
from ffscil.registry import MethodInfo, Profile, find_dataset, find_method, find_profile
from ffscil.settings import RunSettings, flatten, nest, validated

# They say where a run computes and which data it accepts. The data's fingerprint holds what that changes.
OPERATIONAL = ("device", "compile", "data.allow_partial", "data.skip_unreadable", "data.encoding", "data.order")
EVERY_ROUND = "evaluation.every_round"  # it gives a run a folder of its own, since that run records more
SAME_RESULTS = (*OPERATIONAL, EVERY_ROUND)  # runs that differ only in these fill the same row of a table
CLASS_ORDER = "split.class_order"
PADDING = ' \t\xa0,;"'  # around a name in a class order
OWN_COLUMNS = ("seed", "shots", *SAME_RESULTS)  # never part of a variant
SHOT_RULE = "federation.few_shot_images"
# Under shots=all, or where each client draws its own shots, the preset "PROFILE/<this>" has the last word.
MANY_SHOT, OWN = "many-shot", "own"
FIT = "data.fit"
CLIENTS_PER_ROUND, NAMED_SITES = "federation.clients_per_round", "federation.named_sites"

ALL_IMAGES = "all_images"
# What that setting fixes. One client holds all the images, unless the data names its sites, which then all take part.
NOTHING_LEFT_OUT: dict[str, Any] = {
    "shots": "all",
    "data.index_lists": "",
    "split.base_images": 0,
    "split.few_shot_tasks": 0,
    "federation.clients": 1,
    CLIENTS_PER_ROUND: 1,
    NAMED_SITES: "all",
    "federation.class_share": 1.0,
    "federation.class_share_max": 0.0,
    "federation.client_images": 0,
    "federation.base_images": "shared",
    SHOT_RULE: "shared",
    "federation.dropout": 0.0,
    "tuning.enabled": False,
}
# The card's accuracy needs a test, and the check of the calibration reads no more images of a class than this.
SMALL_TEST = {"data.held_out_images": 100, "split.test_images": 100}


@dataclass(frozen=True)
class RunPlan:
    """A run with every setting resolved, before any data or weights are loaded."""

    method: MethodInfo
    profile: str
    dataset: str
    settings: RunSettings
    method_settings: dict[str, Any]
    changed: dict[str, Any]  # the settings that differ from the profile's and the method's

    @property
    def flat(self) -> dict[str, Any]:
        return flatten(self.settings.model_dump() | {"method": self.method_settings})

    @property
    def variant(self) -> dict[str, Any]:
        return with_paths_hashed({key: value for key, value in self.changed.items() if key not in OWN_COLUMNS})

    @property
    def preset_names(self) -> list[str]:
        return preset_names(find_profile(self.profile), self.dataset, self.flat)

    @property
    def title(self) -> str:
        parts = [self.method.name, self.dataset, shots_in_words(self.settings.shots), f"seed {self.settings.seed}"]
        return ", ".join(filter(None, [*parts, describe_briefly(self.variant)]))

    @property
    def command(self) -> str:
        return run_command(self.method.name, self.profile, self.dataset, self.changed)


def run_command(method: str, profile: str, dataset: str | None, changed: Mapping[str, Any]) -> str:
    """Write the command of a run with these changed settings. With no `dataset`, it is the server's for real sites."""
    words = ["ffscil", "run" if dataset else "serve", "--method", method, "--profile", profile]
    words += ["--dataset", dataset] if dataset else []
    for key, value in changed.items():
        if key == ALL_IMAGES:
            words.append("--all-images")
        else:
            words += [f"--{key}", str(value)] if key in ("seed", "shots") else ["--set", describe({key: value})]
    return shlex.join(words)


def with_all_images(changed: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a run's changed settings into those of the run that trains the same method on all images."""
    return {key: value for key, value in changed.items() if key not in NOTHING_LEFT_OUT} | {ALL_IMAGES: True}


def describe(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in sorted(settings.items()))


def describe_briefly(settings: Mapping[str, Any]) -> str:
    """Describe settings for a title, which has room for only the start of a class order."""
    if names := settings.get(CLASS_ORDER):
        return describe({**settings, CLASS_ORDER: ",".join([*names[:3], "..."])})
    return describe(settings)


def _listed_names(text: str) -> list[str]:
    """Read names that stand on a line each, or all on one line. A spreadsheet may add quotes and empty cells."""
    lines = [line for line in text.split("\n") if line.strip(PADDING) and not line.startswith("#")]
    names = re.split("[,;\t]", lines[0]) if len(lines) == 1 else lines
    return [name.strip(PADDING) for name in names if name.strip(PADDING)]


def with_class_order(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the file of a class order by its names, so that a run depends on no path.

    Only a user's own settings come here. `plan_run` opens no file, since a site also gives it its server's settings.
    """
    settings = with_dotted_keys(settings)
    if isinstance(given := settings.get(CLASS_ORDER), str | Path):
        path = Path(os.path.expanduser(with_slashes(str(given))))
        is_list = "," in str(given) and not os.path.exists(path)
        settings[CLASS_ORDER] = _listed_names(str(given) if is_list else read_text(path, most_bytes=limits.TOML_BYTES))
        if not settings[CLASS_ORDER]:
            raise UserError(f"{CLASS_ORDER} is {given}, which names no class. Write one class on each line.")
    return settings


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse KEY=VALUE pairs. A value is read as in TOML, or else as plain text."""
    parsed = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise UserError(f"'{assignment}' is not a setting. Write it as KEY=VALUE, such as federation.rounds=5.")
        parsed[key] = _typed_value(key, text)
    return with_class_order(parsed) if CLASS_ORDER in with_dotted_keys(parsed) else parsed


def _typed_value(key: str, text: str) -> Any:
    literal = text
    if text.lower() in ("true", "false"):
        literal = text.lower()
    elif text.startswith("."):  # TOML wants a digit before the point
        literal = f"0{text}"
    try:
        # In a list, nothing can follow the value unnoticed: neither a comment nor a second key.
        values = parse_toml(f"value = [{literal}]", f"The setting {key}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    return values[0] if len(values) == 1 and not isinstance(values[0], date | time) else text


def with_dotted_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Put nested settings under dotted keys in lower case, and refuse one that is given twice."""
    flat: dict[str, Any] = {}
    for name, content in settings.items():
        key = name.lower().replace("-", "_")
        if isinstance(content, Mapping):
            inner = {f"{key}.{inner_key}": value for inner_key, value in with_dotted_keys(content).items()}
        else:
            inner = {key: content}
        for key, value in inner.items():
            if key in flat and flat[key] != value:
                raise UserError(f"The setting {key} is given twice, in two spellings. Remove one.")
            flat[key] = value
    return flat


def _checked_value(key: str, value: Any, default: Any) -> Any:
    """Convert a value to the setting's type, and refuse what no record could hold."""
    if isinstance(value, Path):
        return str(value.absolute())
    if isinstance(value, date | time):
        raise UserError(f"{key} is {value}, but no setting is a date or a time. Put it in quotes if it is text.")
    if key == CLASS_ORDER and isinstance(value, list | tuple):
        return [str(name) if type(name) is int else name for name in value]  # digits are names too
    if isinstance(value, list):
        limits.require_at_most(len(value), limits.LIST_ITEMS, "items", f"The setting {key}", "Shorten it.")
        return [_checked_value(key, item, None) for item in value]
    if isinstance(value, Mapping):
        return {name: _checked_value(key, item, None) for name, item in value.items()}
    if type(value) is int and abs(value) > limits.REAL:
        raise UserError(f"{key} is past the limit of {limits.REAL} for any number. Lower it.")
    if type(value) is int and isinstance(default, float):
        return float(value)
    if isinstance(value, str) and key in PATH_SETTINGS:
        return with_slashes(value)
    return value


def checked_overrides(overrides: Mapping[str, Any], defaults: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Check the user's settings for `owner`, a method or a study that has only the keys of `defaults`."""
    checked = {}
    for key, value in with_dotted_keys(overrides).items():
        if key not in defaults:
            raise unknown(f"setting for {owner}:", key, defaults)
        checked[key] = _checked_value(key, value, defaults[key])
    return checked


def shot_rule(profile: Profile, dataset: str, overrides: Mapping[str, Any]) -> dict[str, str]:
    """Give the profile's rule for whose shots they are, as a setting, or nothing where it does not apply.

    Many-shot tasks have no shots to draw, and the community's index lists name the same shots for everyone.
    """
    draws_shots = not (_is_many_shot(overrides) or overrides.get("data.index_lists"))
    return {SHOT_RULE: profile.benchmark_shots} if find_dataset(dataset).is_benchmark and draws_shots else {}


def _is_many_shot(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("shots")).lower() == "all"


def regime(settings: Mapping[str, Any]) -> str:
    """Name the kind of later tasks that may have presets of its own. Shared shots have the plain presets."""
    if _is_many_shot(settings):
        return MANY_SHOT
    return OWN if settings.get(SHOT_RULE) == OWN else ""


def preset_names(profile: Profile, dataset: str, settings: Mapping[str, Any]) -> list[str]:
    """List the presets that apply to a run. A later one overrides an earlier one."""
    kinds = dataset, regime(settings), "all-images" if settings.get(ALL_IMAGES) is True else ""
    suffixes = ["", *(f"/{kind}" for kind in kinds if kind)]
    return [name + suffix for name in (profile.presets_of, profile.name) if name for suffix in suffixes]


def preset(method: MethodInfo, names: Sequence[str]) -> dict[str, Any]:
    if method.control_of:
        original = preset(find_method(method.control_of).info, names)
        return {key: value for key, value in original.items() if key in method.defaults}
    return {key: value for name in names for key, value in method.presets.get(name, {}).items()}


def default_settings(
    method: MethodInfo, profile: Profile, dataset: str, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Give every setting's value before the user's `overrides`, which only choose among sets of defaults."""
    stated = with_dotted_keys(overrides or {})
    harness = flatten(find_dataset(dataset).settings) | flatten(profile.settings)
    harness |= shot_rule(profile, dataset, stated) | flatten(profile.datasets.get(dataset, {}))
    if method.backbone == "cnn" and (harness | stated).get(FIT) == "squash":  # these methods crop under any `augment`
        harness["crops"] = "whole"
    if stated.get(ALL_IMAGES) is True:
        harness |= NOTHING_LEFT_OUT | SMALL_TEST
    elif CLIENTS_PER_ROUND in stated:  # whoever states this number wants sites to be drawn
        harness[NAMED_SITES] = "drawn"
    own = method.defaults | {key: value for key, value in profile.training.items() if key in method.defaults}
    own |= preset(method, preset_names(profile, dataset, harness | stated))
    return flatten(validated(RunSettings, nest(harness)).model_dump() | {"method": own})


def plan_run(
    method: str | MethodInfo, profile: str, dataset: str | None = None, overrides: Mapping[str, Any] | None = None
) -> RunPlan:
    """Resolve a run's settings. The data set's come first, then the profile's, the presets and the user's."""
    info = find_method(method).info if isinstance(method, str) else method
    scale = find_profile(profile)
    dataset = find_dataset(dataset or scale.dataset).name
    defaults = default_settings(info, scale, dataset, overrides)
    given = checked_overrides(overrides or {}, defaults, info.name)
    if given.get("follow") == "release":
        if info.release:
            defaults |= with_dotted_keys(info.release)
        else:  # nothing would differ, so it is the usual run
            del given["follow"]
    for key, needed in info.only_with.items():
        # Where a setting does nothing, its preset must not set the run apart from the same run without it.
        if any((defaults | given)[f"method.{other}"] != value for other, value in needed.items()):
            defaults[f"method.{key}"] = info.defaults[key]
    nested = nest(defaults | given)
    method_settings = nested.pop("method", {})
    changed = {key: value for key, value in sorted(given.items()) if value != defaults[key]}
    if given.get(ALL_IMAGES) is True and (clashes := [key for key in changed if key in NOTHING_LEFT_OUT]):
        raise UserError(
            f"--all-images needs {describe({clashes[0]: defaults[clashes[0]]})}, so that no image is left out, but the "
            f"command has {describe({clashes[0]: given[clashes[0]]})}. Leave out one of the two."
        )
    usual_sites = flatten(find_dataset(dataset).settings).get(NAMED_SITES, "drawn")
    if CLIENTS_PER_ROUND in given and defaults[NAMED_SITES] != usual_sites:
        changed[CLIENTS_PER_ROUND] = given[CLIENTS_PER_ROUND]  # even at its default, it made the sites drawn
    settings = validated(RunSettings, nested)
    for key in ("split.base_classes", "split.ways"):
        if settings.split.tasks and key in changed:
            raise UserError(
                f"split.tasks={settings.split.tasks} cuts the classes into equal tasks, so {key} would do nothing. "
                "Leave it out, or set split.tasks=0."
            )
    return RunPlan(info, scale.name, dataset, settings, method_settings, changed)
