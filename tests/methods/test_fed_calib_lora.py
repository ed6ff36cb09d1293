import math

import pytest
import torch
from torch.nn import functional

import toy
from ffscil.methods.fed_calib_lora import anchor_loss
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
