"""`ffscil check` and the spot check of real runs, on methods with known faults. test_contract.py has the built-in."""

import re
from dataclasses import replace

import pytest

import toy
from ffscil import registry
from ffscil.backbones.loading import forget_backbones
from ffscil.contract.rules import Rule
from ffscil.contract.suite import check_method
from ffscil.errors import RunFailed
from ffscil.protocol.spot_check import EARLIER_CALLS, OTHER_IMAGES, SIZE_OR_PLACE
from paths import SUPPORT

FAULTY = SUPPORT / "faulty_methods.py"
SHORT = {"federation.base_rounds": 2, "federation.rounds": 1, "split.few_shot_tasks": 1}
LEAKS = {
    "small-term": OTHER_IMAGES,
    "small-term-in-bf16": OTHER_IMAGES,
    "later-sessions": OTHER_IMAGES,
    "vote": OTHER_IMAGES,
    "hooked": OTHER_IMAGES,
    "position": SIZE_OR_PLACE,
    "size": SIZE_OR_PLACE,
    "dropout": SIZE_OR_PLACE,
    "unseeded-scores": EARLIER_CALLS,
    "adapting": EARLIER_CALLS,
}


@pytest.fixture(autouse=True)
def faulty():
    registry.load_plugins([FAULTY])


def breaches(name):
    return check_method(name, SHORT).breaches


@pytest.mark.parametrize("name", LEAKS)
def test_check_finds_a_leak(name):
    (found,) = [breach for breach in breaches(name) if breach.rule is Rule.IGNORES_BATCH]
    assert f"predict ({FAULTY}, line " in found.what and LEAKS[name] in found.what


@pytest.mark.parametrize("name", LEAKS)
def test_a_real_run_fails_on_a_leak_and_leaves_no_record(lab, name, monkeypatch, tmp_path):
    monkeypatch.setenv("FFSCIL_FEATURE_CACHE_MB", "10")
    monkeypatch.setenv("FFSCIL_CACHE", str(tmp_path))
    run = lab.prepare(name, **SHORT | {"split.few_shot_tasks": 2})
    with pytest.raises(RunFailed, match=LEAKS[name]):
        run.execute()
    forget_backbones()  # with the features of the hooked one
    assert not run.is_finished()


@pytest.mark.parametrize(
    ("name", "rule", "step", "words"),
    [
        ("nested", Rule.KEEPS_NOTHING, "client_update", "self.parts['bank'].counts"),
        ("on-class", Rule.KEEPS_NOTHING, "aggregate", "OnClass.tally"),
        ("global", Rule.KEEPS_NOTHING, "predict", "faulty_methods.SEEN"),
        ("closure", Rule.REPEATS, "end_task", "in a second run"),
        ("counts-passes", Rule.CACHES, "client_update", "feature cache switched off"),
        ("own-generator", Rule.KEEPS_NOTHING, "broadcast", "self.random"),
        ("on-backbone", Rule.KEEPS_NOTHING, "start_task", "self.backbone.task"),
        ("weights", Rule.KEEPS_NOTHING, "client_update", "self.backbone.model.norm.bias"),
        ("download", Rule.COPIES, "client_update", "'sums' of its download"),
        ("state", Rule.COPIES, "end_task", "'sums' of the state"),
        ("images", Rule.COPIES, "predict", "its images"),
        ("voted-routes", Rule.IGNORES_BATCH, "route", "routes"),
        ("python-random", Rule.REPEATS, "client_update", "Python's random numbers"),
        ("numpy-random", Rule.REPEATS, "aggregate", "NumPy's random numbers"),
        ("entropy", Rule.REPEATS, "end_task", "in task 0"),
        ("in-a-cache", Rule.RESUMES, "aggregate", "resumed"),
        ("falsely-few-shot", Rule.SHARES, "end_task", "few-shot settings"),
        ("backwards", Rule.LEARNS, "", "It gets 0%"),
        ("needs-two", Rule.SURVIVES, "", "ZeroDivisionError"),
    ],
)
def test_check_names_the_one_rule_and_step(name, rule, step, words):
    (found,) = breaches(name)
    assert (found.rule, found.step) == (rule, step) and words in found.what


@pytest.mark.parametrize("name", ["pixels", "rounding", "ill-conditioned", "seeds-numpy"])
def test_an_honest_method_passes(name):
    verdict = check_method(name, SHORT)
    assert verdict.breaches == [] and verdict.tested == set(Rule)


@pytest.mark.parametrize("name", ["uncached", "fed-codap"])
def test_the_spot_check_allows_for_bf16_and_changes_nothing(lab, name):
    checked, unchecked = (lab.prepare(name, precision="bf16", **SHORT) for _ in range(2))
    assert toy.outcome(checked.execute()) == toy.outcome(replace(unchecked, spot_checks=False).execute())


def test_the_commands_exit_with_1_and_say_how_to_mend_it(lab, cli, tmp_path):
    code, out, _ = cli("check", "--method", "adapting", "--plugin", FAULTY)
    assert code == 1 and re.findall("FAILED +(.*)", out) == [Rule.COPIES.value, Rule.IGNORES_BATCH.value]
    assert out.count("To mend it") == 2
    code, out, _ = cli("check", "--method", "Pixels", "--plugin", FAULTY)
    assert code == 0 and "pixels keeps the contract" in out and out.count("ok  ") == len(Rule)
    assert cli("check", "--method", "pixels", "--plugin", FAULTY, "--set", "method.rate=1")[0] == 2
    code, _, err = cli(*lab.command("size", tmp_path, **SHORT), "--plugin", FAULTY)
    assert code == 1 and "breaks the strict protocol" in err
