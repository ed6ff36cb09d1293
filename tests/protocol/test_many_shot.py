"""shots=all, equal tasks, and the partitions of the FCIL papers."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import site_lab
import toy
from ffscil import load_results, registry
from ffscil.errors import UserError
from ffscil.plan import plan_run
from ffscil.protocol.partition import Partition
from ffscil.protocol.scenario import build_scenario
from ffscil.protocol.sizes import equal_task_sizes, split_sizes
from ffscil.runs.record import read_record
from ffscil.tracking.content import curve_name
from numbered import numbered, quick

EVERYONE = {"federation.clients": 10, "federation.clients_per_round": 10, "federation.class_share": 1.0}


def dealt_by(rule):
    return {"federation.base_images": rule, "federation.few_shot_images": rule}


def partition(changes):
    run = plan_run("fed-ncm", "laptop", None, {"shots": "all", "split.tasks": 4} | EVERYONE | changes).settings
    return Partition(build_scenario(numbered(train=40, test=1), run), run.federation, run.seed)


def rows_by_client(dealt, task, round_index=0):
    held = dealt.audience(task, round_index, "all")
    return {client: dealt.holding(task, round_index, client, held[client]).rows.tolist() for client in held}


@pytest.mark.parametrize(("cap", "images"), [(30, 30), (0, 40), (99, 40)])
def test_every_task_has_all_its_images_up_to_the_cap_whatever_the_seed(cap, images):
    one, other = (partition({"split.base_images": cap, "seed": seed}).scenario for seed in (0, 1))
    assert [task.ways for task in one.shape.tasks] == [5] * 4
    assert [len(rows) for rows in one.train_rows] == [images] * 20 and one.split_hash() == other.split_hash()


@quick
@given(st.sampled_from(["even", "dirichlet", "quantity"]), st.sampled_from(["all", 5]), st.integers(0, 99))
def test_each_image_has_one_client_in_every_round(rule, shots, seed):
    dealt = partition(dealt_by(rule) | {"shots": shots, "seed": seed})
    for task in dealt.scenario.shape.tasks:
        held = rows_by_client(dealt, task)
        every_row = np.concatenate(dealt.scenario.train_rows[task.classes]).tolist()
        assert not task.shared_images and sorted(row for rows in held.values() for row in rows) == sorted(every_row)
        assert held == rows_by_client(dealt, task, 1)


@pytest.mark.parametrize("alpha", [0.05, 0.5, 50.0])
def test_later_tasks_are_as_skewed_as_alpha_says(alpha):
    """Two images of a class share a client with the chance (alpha + 1) / (clients * alpha + 1)."""
    chances = []
    for seed in range(8):
        held = partition(dealt_by("dirichlet") | {"federation.alpha": alpha, "seed": seed}).holdings().values()
        chances += [sum(n * (n - 1) for own in held if (n := own.get(label))) / (30 * 29) for label in range(5, 20)]
    assert np.mean(chances) == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.1)


@quick
@given(st.integers(1, 7), st.integers(1, 10), st.integers(0, 99))
def test_quantity_skew_gives_each_client_its_number_of_classes_and_covers_them_all(each, clients, seed):
    changes = {"federation.clients": clients, "federation.clients_per_round": clients, "federation.class_share": 0.2}
    changes |= dealt_by("quantity") | {"federation.client_classes": each, "seed": seed}
    if each * clients < 5:
        with pytest.raises(UserError, match="5 classes of task 0 would have no holder"):
            partition(changes)
        return
    dealt = partition(changes)
    for task in dealt.scenario.shape.tasks:
        assert [len(held) for held in dealt.task_holdings(task).values()] == [min(each, 5)] * clients
        assert dealt.never_held(task) == []


def test_equal_tasks_by_hand():
    assert equal_task_sizes(100, 10) == [10] * 10 and equal_task_sizes(10, 5) == [2] * 5
    assert equal_task_sizes(11, 4) == [3, 3, 3, 2] and equal_task_sizes(11, 4, few_shot_tasks=1) == [3, 3]


def test_equal_tasks_may_repeat_a_task_column_but_not_contradict_it():
    split = plan_run("fed-ncm", "demo", "folder", {"split.tasks": 2}).settings.split
    assert split_sizes(replace(numbered(4, 1, 1), task_sizes=[2, 2]), split) == [2, 2]
    with pytest.raises(UserError, match="asks for 2 equal tasks"):
        split_sizes(replace(numbered(4, 1, 1), task_sizes=[3, 1]), split)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shots": "many"}, "shots is 'many', but it should be a whole number of at least 1, or all"),
        ({"shots": 0}, "shots is 0"),
        ({"shots": True}, "shots is True"),
        ({"shots": 2**40}, "and the limit is"),
        ({"split.tasks": 1}, "at least 2"),
        ({"split.tasks": 21}, "only 20 classes"),
        ({"split.ways": 2}, "split.ways would do nothing"),
        ({"split.base_classes": 2}, "split.base_classes would do nothing"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        partition(changes)


@pytest.mark.parametrize("name", registry.built_in_methods())
def test_every_method_runs_on_many_shot_tasks_of_one_class(lab, name):
    """As `fcil` cuts the digits."""
    split = {"split.base_classes": "auto", "split.ways": "auto", "split.tasks": 8, "split.few_shot_tasks": 1}
    brief = {"federation.base_rounds": 1, "federation.rounds": 1, "federation.clients": 2, "evaluation.released": False}
    record = read_record(lab.prepare(name, shots="all", **split | brief | dealt_by("dirichlet")).execute())
    assert [sum(held.get(label, 0) for held in record.holdings.values()) for label in (0, 1)] == [8, 8]
    assert [session.total for session in record.sessions] == [[5], [5, 5]]
    assert np.isfinite(record.row("strict", "novel_loss")).all()


def test_all_shots_beside_a_number_from_the_command_to_the_export(lab, cli, tmp_path):
    few, many, again = (
        cli(*lab.command("fed-ncm", tmp_path), "--shots", shots)[1].splitlines()[-1] for shots in ("5", "all", "All")
    )
    assert "_5shot_" in few and "_allshot_" in many and again == many
    assert "many-shot" in curve_name(read_record(tmp_path / many))
    exported = csv.DictReader(io.StringIO(cli("export", "--results", tmp_path)[1]))
    assert {row["shots"] for row in exported} == {"5", "all"} and set(load_results(tmp_path)["shots"]) == {5, "all"}
    code, _, error = cli(*lab.command("fed-ncm", tmp_path), "--shots", "five")
    assert code == 2 and "or all" in error


def test_a_data_check_asks_for_no_number_of_shots(lab, cli, tmp_path):
    out = cli("data", "check", lab.data, "--dataset", "folder", "--set", "shots=all", "--out", tmp_path)[1]
    assert "Classes with too few images for training and a test: 0" in out


def test_real_sites_use_all_their_images_as_the_simulation_does(tmp_path):
    sites = site_lab.SiteLab(site_lab.write_sites(tmp_path / "images"), tmp_path)
    changes = {"shots": "all", "split.base_classes": "auto", "split.ways": "auto", "split.tasks": 2}
    real, simulated = sites.serve("fed-ncm", **changes), sites.simulate("fed-ncm", **changes)
    assert toy.outcome(real) == toy.outcome(simulated)
    assert read_record(simulated).holdings[2] == dict.fromkeys(site_lab.HELD["c"], site_lab.TRAIN_IMAGES)


@pytest.mark.parametrize("profile", ["laptop", "desk"])
@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ({}, 2),
        ({"shots": 30}, 2),
        ({"shots": "all"}, 3),
        ({"Shots": "ALL"}, 3),
        ({"shots": "all", "method.rate": 2}, 2),
    ],
)
def test_a_many_shot_preset_holds_under_all_shots_alone_and_yields_to_the_user(profile, overrides, rate):
    presets = {"laptop": {"rate": 1, "other": 1}, "laptop/cifar100": {"rate": 2}, "laptop/many-shot": {"rate": 3}}
    method = registry.MethodInfo("mine", defaults={"rate": 0, "other": 0}, presets=presets)
    plan = plan_run(method, profile, "cifar100", overrides)
    assert plan.method_settings == {"rate": rate, "other": 1}
    assert ("method.rate" in plan.variant) == ("method.rate" in overrides)
    assert plan_run(method, "paper", "cifar100", {"shots": "all"}).method_settings == method.defaults


def test_a_search_on_many_shot_tasks_prints_a_many_shot_preset(lab, cli, tmp_path):
    code, out, _ = cli("tune", *lab.command("pilora", tmp_path)[1:], "--set", "shots=all", "--trials", "1")
    assert code == 0 and '[presets."demo/many-shot"]\nbase_rate = ' in out
