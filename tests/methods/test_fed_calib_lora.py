import copy
import math

import pytest
import torch
from torch.nn import functional

import ffscil
import toy
from ffscil import registry
from ffscil.deploy.learning import learn
from ffscil.methods.shared.adaptation import AdaptationSettings, anchor_loss, first_of_each_class, lora_of
from ffscil.methods.shared.drift import carried, drift_map
from ffscil.methods.shared.prototypes import cosines, means_message
from ffscil.methods.shared.reporters import gram_triangle
from ffscil.plan import plan_run
from ffscil.tensors import group_of

NAME = "fed-calib-lora"


def test_the_anchor_loss_by_hand():
    # Cosines of 1 and 0. The third class has no anchor yet, so it does not compete.
    anchors, counts = torch.tensor([[2.0, 0], [0, 5], [1, 0]]), torch.tensor([3, 1, 0])
    loss = anchor_loss(torch.tensor([[7.0, 0]]), torch.tensor([0]), anchors, counts, math.log(3))
    assert loss == pytest.approx(math.log(4 / 3))


@pytest.mark.parametrize("deal", ["shared", "even", "dirichlet"])
def test_anchors_are_the_frozen_class_means_and_count_each_image_once(lab, deal):
    everyone = {"federation.class_share": 1.0, "federation.clients_per_round": 4, "federation.base_images": deal}
    trace = lab.trace(NAME, **everyone)
    anchors, features = group_of(trace.ended[0], "anchors"), trace.method.backbone.features
    assert anchors["counts"].tolist() == [8] * 4
    means = [functional.normalize(trace.data([label]).map(features)).mean(0) for label in range(4)]
    torch.testing.assert_close(anchors["means"], torch.stack(means))


def test_the_first_images_of_each_class_by_hand():
    kept = first_of_each_class(torch.tensor([4, 1, 4, 4, 7, 1, 1]), 2)
    assert kept.tolist() == [True, True, True, False, True, True, False]


@pytest.mark.parametrize("name", [NAME, "fed-ncm-lora"])
def test_a_cap_on_the_anchors_images_leaves_the_class_means_all_of_theirs(lab, name):
    trace = lab.trace(name, anchor_images=3, **{"federation.class_share": 1.0})
    state, features = trace.ended[0], trace.method.backbone.features
    assert state["anchors/counts"].tolist() == [3] * 4
    assert state["counts"][:4].tolist() == [8] * 4
    means = [functional.normalize(trace.data([label]).map(features))[:3].mean(0) for label in range(4)]
    torch.testing.assert_close(state["anchors/means"], torch.stack(means))


@pytest.mark.parametrize("name", [NAME, "fed-ncm-lora"])
@pytest.mark.parametrize(("decay", "shares"), [(False, [1, 1, 1]), (True, [1, 0.75, 0.25])])
def test_the_rate_of_each_round_by_hand(lab, name, decay, shares):
    # Adam's first step moves a value by the rate, and with one batch a client takes no other.
    settings = {"federation.base_rounds": 3, "base_epochs": 1, "batch_size": 64, "anchor_scale": 1.0}
    trace = lab.trace(name, anneal_rate=decay, base_rate=0.01, **settings)
    calls = [call for call in trace.updates if "up" in call.update.message]
    assert {call.phase.round for call in calls} == {0, 1, 2}
    for call in calls:
        moved = (call.update.message["up"] - call.message["lora/up"]).abs().max()
        assert moved.item() == pytest.approx(0.01 * shares[call.phase.round], rel=0.01)


@pytest.mark.parametrize("name", [NAME, "fed-ncm-lora"])
def test_a_subclass_whose_settings_lack_the_round_settings_has_their_defaults(lab, name):
    trace = lab.trace(name)
    method = copy.copy(trace.method)
    method.settings = AdaptationSettings(**method.settings.model_dump(include=set(AdaptationSettings.model_fields)))
    assert method.adaptation.rate(trace.tasks[0], 1) == method.settings.base_rate
    assert method.adaptation.rounds.anchor_images == 0


def test_the_base_task_adapts_every_block_and_later_tasks_only_add_means(lab):
    trace = lab.trace(NAME)
    assert toy.changed_rows(trace.started[0]["lora/up"], trace.ended[0]["lora/up"]) == list(
        range(trace.method.backbone.depth)
    )
    assert toy.changed(trace.ended[0], trace.ended[-1]) == {"means", "counts", "head"}
    calls = [call for call in trace.updates if not call.phase.task.is_base]
    assert len({(call.phase.task.index, call.data.client) for call in calls}) == len(calls) > 0
    assert all(call.update.message.keys() == {"classes", "means", "counts"} for call in calls)


@pytest.mark.parametrize("join", [False, True])
def test_statistics_are_of_the_final_features(lab, join):
    trace = lab.trace(NAME, join_frozen=join, anchor_scale=16.0)  # low enough to leave a loss to learn from
    state, method = trace.ended[-1], trace.method
    for label in (0, 7):
        images = trace.data([label]).images()
        torch.testing.assert_close(state["means"][label], method.embed(state, images).mean(0))
        assert not torch.allclose(state["means"][label], method.features(images).mean(0), atol=1e-3)


def test_without_training_it_is_fed_calib(lab):
    plain, idle = lab.trace("fed-calib"), lab.trace(NAME, base_rate=1e-20)
    scores = [one.method.predict(one.ended[-1], plain.test_images(), plain.tasks[-1]) for one in (plain, idle)]
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


def test_the_control_is_plain_class_means_on_the_same_adaptation(lab):
    ours, control = lab.trace(NAME), lab.trace("fed-ncm-lora")
    state, images = control.ended[-1], control.test_images()
    assert not toy.changed(group_of(ours.ended[-1], "lora"), group_of(state, "lora"))
    means = torch.stack([ours.method.embed(state, ours.data([label]).images()).mean(0) for label in range(8)])
    expected = 10 * cosines(ours.method.embed(state, images), means)
    torch.testing.assert_close(control.method.predict(state, images, control.tasks[-1]), expected)


@pytest.mark.parametrize(("first", "second"), [(NAME, "fed-ncm-lora"), ("fed-ncm-lora", NAME)])
def test_sharing_an_adaptation_changes_no_figure(lab, tmp_path, capsys, first, second):
    lab.prepare(first, tmp_path, join_frozen=True, shots=1).execute()
    assert toy.outcome(lab.prepare(second, tmp_path).execute()) == toy.outcome(lab.trace(second).directory)
    assert capsys.readouterr().err.count("sharing the adaptation") == 1


@pytest.mark.parametrize(
    "change",
    [
        {"base_rate": 0.5},
        {"rank": 2},
        {"seed": 1},
        {"augment": "none"},
        {"anneal_rate": True},
        {"anchor_images": 2},
    ],
)
def test_another_training_shares_no_adaptation(lab, tmp_path, change):
    assert lab.prepare(NAME, tmp_path).adaptation_dir != lab.prepare(NAME, tmp_path, **change).adaptation_dir


@pytest.mark.parametrize("profile", registry.profiles())
def test_the_control_has_the_methods_settings(profile):
    ours, control = (plan_run(name, profile).method_settings for name in (NAME, "fed-ncm-lora"))
    assert control.items() <= ours.items() and not ours["second_view"]


ADAPT = {"later_tasks": "adapt", "few_shot_rate": 0.01, "anchor_scale": 16.0, "shots": "all"}


def test_the_drift_map_by_hand():
    # One image moves from (1, 0) to (0, 1), and the ridge weighs as much. No image shows the second axis, so it stays.
    x, y = torch.tensor([[1.0, 0]]), torch.tensor([[0, 1.0]])
    assert drift_map(x.T @ x, x.T @ y, 1.0).tolist() == [[0.5, 0.5], [0, 1]]


@pytest.mark.parametrize("seed", range(5))
def test_a_linear_drift_is_carried_exactly(seed):
    random = torch.Generator().manual_seed(seed)
    old, current, drift = (torch.randn(rows, 4, generator=random) for rows in (6, 20, 4))
    state = {"means": torch.stack([old.mean(0), torch.zeros(4)]), "moments/gram": (old.T @ old).double().triu()}
    pairs = torch.cat([current, current @ drift], 1).split([7, 13])
    reports = [means_message(one, torch.ones(len(one))) | {"gram": gram_triangle(one)} for one in pairs]
    state, cut = carried(state, [*reports, {}], 1e-9)
    every = torch.cat([old, current]) @ drift
    torch.testing.assert_close(state["moments/gram"].float(), (every.T @ every).triu(), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(state["means"], torch.stack([every[:6].mean(0), torch.zeros(4)]))
    torch.testing.assert_close(cut[1]["means"][0], every[13:].mean(0))


@pytest.mark.parametrize("deal", ["shared", "dirichlet"])
def test_refitting_counts_each_image_of_every_task_once(lab, deal):
    everyone = {"federation.class_share": 1.0, "federation.clients_per_round": 4, "federation.few_shot_images": deal}
    trace = lab.trace(NAME, later_tasks="refit", shots="all", **everyone)
    state = trace.ended[-1]
    features = trace.method.embed(state, trace.data(range(8)).images()).double()
    torch.testing.assert_close(state["moments/gram"], (features.T @ features).triu(), atol=1e-4, rtol=0)
    assert len(state["space/spread"]) == 8 and not toy.changed(lora_of(trace.ended[0]), lora_of(state))


@pytest.mark.parametrize("join", [False, True])
@pytest.mark.parametrize("deal", ["shared", "dirichlet"])
def test_old_means_follow_a_lora_that_goes_on_learning(lab, deal, join):
    trace = lab.trace(NAME, join_frozen=join, drift_ridge=0.01, **ADAPT | {"federation.few_shot_images": deal})
    first, last = trace.ended[0], trace.ended[-1]
    true = torch.stack([trace.method.embed(last, trace.data([label]).images()).mean(0) for label in range(4)])
    assert (last["means"][:4] - true).norm() < (first["means"][:4] - true).norm()
    assert last.keys() == first.keys()
    torch.testing.assert_close(trace.ended[1]["anchors/means"][:4], first["means"][:4])


def test_without_a_later_step_adapting_is_refitting(lab):
    idle, refit = (lab.trace(NAME, **ADAPT | one) for one in ({"few_shot_rate": 1e-20}, {"later_tasks": "refit"}))
    scores = [one.method.predict(one.ended[-1], idle.test_images(), idle.tasks[-1]) for one in (idle, refit)]
    torch.testing.assert_close(*scores, atol=1e-2, rtol=0)


def test_a_lesson_changes_neither_the_features_nor_the_old_classes(lab):
    trace = lab.trace(NAME, **ADAPT)
    model = ffscil.load_model(trace.directory)
    pixels = trace.test_images()[:3].permute(0, 2, 3, 1).numpy()
    taught, _ = learn(model, {"new": pixels})
    assert toy.changed(model.state, taught.state) == {"means", "counts", "head"}
    torch.testing.assert_close(taught.state["head"][:8], model.state["head"])


@pytest.mark.parametrize(
    ("settings", "later"), [({}, "means"), ({"shots": "all"}, "adapt"), ({"all_images": True}, "means")]
)
def test_later_tasks_train_only_at_the_scale_of_their_trials(settings, later):
    assert plan_run(NAME, "laptop", "folder", settings).method_settings["later_tasks"] == later
