"""Whose shots they are: each client's own, as in UOPP's release, or shared by all."""

import json

import numpy as np
import pytest
import torch

import toy
from ffscil.federation.checkpoint import Checkpoint
from ffscil.plan import SHOT_RULE, plan_run
from ffscil.registry import built_in_methods, find_method
from ffscil.reporting.notes.shots import describe_shots, describe_shots_briefly
from ffscil.runs.record import read_record
from ffscil.sweeps.experiment import Request, load_experiment
from ffscil.sweeps.tune import tune

OWN = {SHOT_RULE: "own"}


@pytest.mark.parametrize(
    ("profile", "dataset", "settings", "rule"),
    [
        ("laptop", "cifar100", {}, "own"),
        ("desk", "miniimagenet", {"shots": 1}, "own"),
        ("paper", "cub200", {}, "own"),
        ("demo", "cifar100", {}, "shared"),
        ("laptop", "folder", {}, "shared"),
        ("laptop", "digits", {}, "shared"),
        ("laptop", "cifar100", {"shots": "all"}, "shared"),
        ("paper", "cifar100", {"data.index_lists": "lists"}, "shared"),
    ],
)
def test_the_default_rule(profile, dataset, settings, rule):
    assert plan_run("fed-ncm", profile, dataset, settings).flat[SHOT_RULE] == rule


@pytest.mark.parametrize(
    ("experiment", "dataset", "rule"),
    [
        ("table1", None, "own"),
        ("table1b", None, "own"),
        ("ablation", None, "own"),
        ("rivals", None, "shared"),
        ("standalone", None, "shared"),
        ("fcil", None, "dirichlet"),
        ("add-ons", "sites", "own"),
    ],
)
def test_each_experiment_has_its_rule(experiment, dataset, rule):
    plans = Request(experiment, load_experiment(experiment), "laptop", dataset, ["fed-ncm"]).plans()
    assert {plan.flat[SHOT_RULE] for plan in plans} == {rule}


def test_presets_for_own_shots_change_only_few_shot_settings_and_only_under_that_rule():
    for name, entry in built_in_methods().items():
        preset = entry.info.presets.get("laptop/own", {})
        own, shared = (plan_run(name, "laptop", None, {SHOT_RULE: rule}).method_settings for rule in ("own", "shared"))
        assert own == shared | preset and set(preset) <= set(entry.info.few_shot_settings), name


def test_a_variant_has_its_own_presets_below_stated_settings(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('methods = ["teen"]\n[[variants]]\nname = "a"\npresets."laptop/own".method.shift = 0.9\n')

    def shift(**overrides):
        (plan,) = Request(str(path), load_experiment(str(path)), "laptop", overrides=overrides).plans()
        return plan.method_settings["shift"]

    assert shift() == 0.9 and shift(**{"method.shift": 0.2}) == 0.2
    assert shift(**{SHOT_RULE: "shared"}) == find_method("teen").info.presets["laptop"]["shift"]


def shots_by_client(lab, shots, seed, label=4):
    partition = lab.untrained("fed-ncm", shots=shots, seed=seed, **OWN).partition
    task = partition.scenario.shape.tasks[1]
    return [partition.holding(task, 0, client, [label]).rows.tolist() for client in range(partition.clients)]


@pytest.mark.parametrize("seed", range(3))
def test_own_shots_are_nested_and_overlap_only_where_the_class_is_too_small(lab, seed):
    # The toy has 8 images of a class, and 4 clients.
    two, five, eight = (shots_by_client(lab, shots, seed) for shots in (2, 5, 8))
    assert len({row for rows in two for row in rows}) == 8
    assert [len(set(rows)) for rows in five] == [5] * 4
    assert [rows[:2] for rows in five] == two and [rows[:5] for rows in eight] == five


def distinct_rows(trace, label):
    task = next(task for task in trace.tasks if task.start <= label < task.stop)
    holders = [client for client, held in trace.partition.task_holdings(task).items() if label in held]
    return np.unique(np.concatenate([trace.partition.holding(task, 0, client, [label]).rows for client in holders]))


@pytest.mark.parametrize("method", ["fed-ncm", "fed-ncm-cnn", "fed3r", "fed-calib", "fed-ncm-lora", "fed-s3c"])
def test_a_statistic_counts_an_image_once_however_many_clients_hold_it(lab, method):
    trace = lab.trace(method, shots=5, **OWN)
    counts = [len(distinct_rows(trace, label)) for label in range(4, 8)]
    assert trace.ended[-1]["counts"][4:].tolist() == counts
    assert [count for task in trace.tasks[1:] for count in trace.record.distinct_images(task)] == counts
    assert sum(held.get(4, 0) for held in trace.record.holdings.values()) > counts[0]


def test_a_class_mean_is_that_of_its_distinct_images(lab):
    trace = lab.trace("fed-ncm", shots=5, **OWN)
    images = toy.image_tensor(trace.partition.scenario.train_images.read(distinct_rows(trace, 5)), torch.device("cpu"))
    torch.testing.assert_close(trace.ended[-1]["means"][5], trace.method.backbone.features(images).mean(0))


def test_privacy_refuses_shots_that_overlap(lab, cli, tmp_path):
    code, _, error = cli(*lab.command("fed-ncm", tmp_path, shots=5, **OWN, **{"privacy.epsilon": 8.0}))
    assert code == 2 and "too few images for disjoint shots" in error


def test_runs_under_both_rules_share_their_base_task_and_end_as_they_would_alone(lab, tmp_path, capsys):
    lab.prepare("fed-dualp", tmp_path).execute()
    sharing = lab.prepare("fed-dualp", tmp_path, **OWN).execute()
    assert "sharing the base task" in capsys.readouterr().err
    assert toy.outcome(sharing) == toy.outcome(lab.prepare("fed-dualp", **OWN).execute())


def test_captions_say_whose_shots_they_are_and_how_many_images_a_class_had(lab):
    everyone = {"federation.clients_per_round": 4, "federation.class_share": 1.0}
    shared, own = (lab.trace("fed-ncm", shots=2, **everyone, **rule).record for rule in ({}, OWN))
    assert describe_shots([shared]) == "2-shot (shared by all clients: 2 distinct images per novel class)"
    assert describe_shots([own]) == "2-shot (each client's own: 8 distinct images per novel class)"
    assert describe_shots_briefly([own]) == "2-shot (each client's own: about 8 images a class)"


@pytest.mark.parametrize(("rule", "is_shown"), [("own", True), ("shared", False)])
def test_a_published_figure_stands_only_beside_runs_under_its_rule(cli, tmp_path, rule, is_shown):
    words = ["--profile", "laptop", "--methods", "uopp", "--set", f"{SHOT_RULE}={rule}"]
    assert cli("report", "table1", *words, "--results", tmp_path, "--out", tmp_path / "out")[0] == 0
    assert ("90.01" in next((tmp_path / "out").rglob("published.md")).read_text()) == is_shown


def test_a_few_shot_search_starts_at_the_preset_and_trains_one_base_task(lab, tmp_path):
    stream = {"tuning.base_classes": 2, "tuning.ways": 1, "tuning.few_shot_tasks": 2}
    settings = toy.settings_for("fed-dualp", **stream, **OWN)
    trials = tune("fed-dualp", "demo", "folder", str(lab.data), settings, tmp_path, 4, few_shot_start={})
    preset = find_method("fed-dualp").info.presets["demo"]["few_shot_rate"]
    assert [trial.settings for trial in trials[:2]] == [{"few_shot_rate": preset}, {"few_shot_rate": 2 * preset}]
    assert len(trials) == 4 and len(list((tmp_path / "tuning" / ".base-tasks").iterdir())) == 1


def test_a_stored_lander_run_that_fell_back_is_not_taken_for_one_with_clip(lab):
    directory = lab.prepare("lander").execute()
    stored = json.loads((directory / "record.json").read_text())
    stored["settings"] |= {"method.text_encoder": "openai/clip-vit-base-patch32", "method.text_fallback": "lab/small"}
    stored["notes"] = ["its label anchors come from lab/small, rescaled, in place of CLIP's text encoder"]
    (directory / "record.json").write_text(json.dumps(stored))
    assert Checkpoint(directory / "checkpoint", torch.device("cpu")).exists
    assert read_record(directory).settings["method.text_encoder"] == "lab/small"
