"""Later code must offer what the user docs of commit 9113dcd show. `released/9113dcd/pin_interface.py` listed it."""

import inspect
import json
from pkgutil import resolve_name

import pytest

import toy
from released import interface, probe

PINNED = json.loads(interface.PINNED.read_text())


def assert_offers(thing, released, where):
    """A callable may have gained optional arguments, and an object may have gained members."""
    if "arguments" in released:
        then, now = released["arguments"], {one["name"]: one for one in interface.arguments(thing)}
        by_position = [one["name"] for one in then if one["kind"] == "POSITIONAL_OR_KEYWORD"]
        assert list(now)[: len(by_position)] == by_position, where
        for one in then:
            assert one["name"] in now, f"{where} has lost {one['name']}"
            assert now[one["name"]]["kind"] in (one["kind"], inspect.Parameter.POSITIONAL_OR_KEYWORD.name), where
            if "default" in one:
                assert now[one["name"]].get("default", interface.REQUIRED) == one["default"], (where, one["name"])
        required = {one["name"] for one in then if one["required"]}
        assert {name for name, one in now.items() if one["required"]} <= required, where
    for name, member in released.get("members", {}).items():
        assert interface.has_member(thing, name), f"{where} has lost {name}"
        assert_offers(getattr(thing, name, None), member, f"{where}.{name}")


@pytest.mark.parametrize("path", PINNED["python"])
def test_a_documented_name_stays(path):
    assert_offers(resolve_name(path), PINNED["python"][path], path)


@pytest.mark.parametrize("module", sorted({path.rpartition(".")[0] for path in PINNED["shared parts"]}))
def test_the_shared_parts_stay(module):
    for path, released in PINNED["shared parts"].items():
        if path.startswith(f"{module}."):
            assert_offers(resolve_name(path), released, path)


def test_the_objects_that_a_user_meets_keep_their_members(tmp_path):
    met = probe.met_objects(toy.write_folders(tmp_path / "images"), tmp_path / "results", toy.SETTINGS)
    for name, released in PINNED["objects"].items():
        assert_offers(met[name], released, name)


def test_names_stay():
    now = interface.names()
    for kind, names in PINNED["names"].items():
        assert set(names) <= set(now[kind]), kind


def test_settings_keep_their_defaults():
    now = json.loads(json.dumps(interface.all_defaults()))
    for owner, released in PINNED["defaults"].items():
        assert {key: now[owner].get(key, "(gone)") for key in released} == released, owner


def test_commands_keep_their_flags():
    now = interface.commands()
    for command, released in PINNED["commands"].items():
        for flag, about in released.items():
            assert set(about["choices"]) <= set(now[command][flag]["choices"]), (command, flag)
        required = {flag for flag, about in released.items() if about["required"]}
        assert {flag for flag, about in now[command].items() if about["required"]} <= required, command
