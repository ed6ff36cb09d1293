"""What every registered method must do."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import toy
from ffscil import registry
from ffscil.contract.rules import Rule
from ffscil.contract.suite import check_method
from ffscil.contract.toy import Toy, toy_settings
from ffscil.errors import RunFailed
from ffscil.plan import plan_run
from ffscil.sweeps.search import TRIALS, search

every_method = pytest.mark.parametrize("name", registry.built_in_methods())


def check_batch_independence(trace):
    method, state, latest, images = trace.method, trace.ended[-1], trace.tasks[-1], trace.test_images()

    def scores(batch):
        for memo in (method.backbone.memo, getattr(method.backbone, "query_memo", method.backbone.memo)):
            memo.clear()  # or the comparison would be with cached features
        with torch.no_grad():
            return method.predict(state, batch, latest)

    together = scores(images)
    assert together.shape == (len(images), latest.stop)
    for size in (1, 3):
        torch.testing.assert_close(
            torch.cat([scores(batch) for batch in images.split(size)]), together, atol=1e-4, rtol=1e-4
        )
    for neighbours in (images[-1:].expand(20, -1, -1, -1), torch.randint_like(images, 256)):
        torch.testing.assert_close(scores(torch.cat([neighbours, images[:2]]))[-2:], together[:2], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@every_method
def test_passes_ffscil_check(name, tmp_path):
    """It learns, repeats, resumes, shares its base task, and changes no frozen weight: see `Rule`."""
    verdict = check_method(name)
    excused = {Rule.LEARNS} if registry.find_method(name).info.needs_pretraining else set()
    assert verdict.breaches == [] and verdict.tested == set(Rule) - excused
    assert excused or verdict.record.row("strict")[0] >= 70  # chance is 25
    assert verdict.kills >= len(verdict.record.exchanges) // 2 + 1 and verdict.shared_base_task

    harsh = verdict.harsh_record
    _, partition = Toy(name, tmp_path, {}).run(toy_settings("harsh")).assemble()
    rounds = [(task, index) for task in harsh.shape.tasks for index in range(task.rounds)]
    assert harsh.never_held and any(not partition.audience(*one, "drawn") for one in rounds)
    assert [task.ways for task in harsh.shape.tasks] == [4, 3, 1]
    for score in harsh.sessions[-1].protocols.values():
        assert not any(score.correct[label] for label in harsh.never_held)


@every_method
def test_strict_scores_ignore_the_batch(lab, name):
    check_batch_independence(lab.trace(name))


@every_method
def test_has_valid_presets_everywhere(name):
    entry = registry.find_method(name)
    for key in entry.info.presets:
        profile, _, dataset = key.partition("/")
        assert profile in registry.profiles() and dataset in (
            "",
            "many-shot",
            "own",
            "all-images",
            *registry.datasets(),
        )
    assert {*entry.info.grid, *entry.info.few_shot_settings} <= entry.info.defaults.keys()
    for profile, dataset, shots in itertools.product(registry.profiles(), registry.datasets(), (5, "all")):
        settings = plan_run(name, profile, dataset, {"shots": shots}).method_settings
        assert entry.load().Settings(**settings).model_dump().items() >= settings.items()


@every_method
def test_gets_as_many_trials_as_the_others(name):
    info = registry.find_method(name).info
    assert info.grid or info.control_of or not info.defaults
    if info.grid:
        for seed in range(20):
            draw = random.Random(seed).random
            assert len(search(info.grid, lambda settings, draw=draw: draw(), TRIALS)) == TRIALS == 8
        assert len(search(info.grid, lambda settings: 0.0, limit=100)) == TRIALS


@every_method
def test_runs_as_its_release_does(lab, name):
    plan, usual = (lab.prepare(name, follow=follow).plan for follow in ("release", "paper"))
    if not plan.method.release:
        assert plan == usual
        return
    assert plan.variant == usual.variant | {"follow": "release"}
    short = {"base_epochs": 1} if "base_epochs" in plan.method_settings else {}
    trace, as_the_paper = (lab.trace(name, follow=follow, augment="crop", **short) for follow in ("release", "paper"))
    assert len(trace.record.sessions) == len(trace.tasks) and trace.record.settings["follow"] == "release"
    assert toy.outcome(trace.directory) != toy.outcome(as_the_paper.directory)
    check_batch_independence(trace)


def test_a_leaky_method_fails_the_contract(lab, plugins):
    trace = lab._traced(replace(lab.prepare("leaky"), spot_checks=False))
    with pytest.raises(AssertionError, match="not close"):
        check_batch_independence(trace)


@pytest.mark.parametrize(
    ("name", "cause"), [("leaky", "strict"), ("meddling", "in place"), ("diverging", "NaN"), ("nan-scores", "NaN")]
)
def test_a_faulty_method_leaves_no_record(lab, plugins, name, cause):
    run = lab.prepare(name)
    with pytest.raises(RunFailed, match=cause):
        run.execute()
    assert not run.is_finished()
