"""Joint, the ceiling."""

import pytest
import torch

import site_lab
import toy
from ffscil.errors import UserError
from ffscil.methods.joint import whitening
from ffscil.sites.policy import agreed_plan, plan_for_sites
from ffscil.tensors import group_of, row_digests

DEALT_OUT = {
    "shots": "all",
    "federation.clients_per_round": 4,
    "federation.class_share": 1.0,
    "federation.base_images": "dirichlet",
    "federation.alpha": 0.05,
    "federation.few_shot_images": "dirichlet",
}


def labelled(images, labels):
    return sorted(zip(labels.tolist(), row_digests(images), strict=True))


def test_the_whitening_by_hand():
    # The variances are 2 and 1/2, so a shrinkage of 0.8 adds 1 to each.
    matrix = whitening(torch.tensor([[2.0, 0], [-2, 0], [0, 1], [0, -1]]), 0.8)
    torch.testing.assert_close(matrix @ matrix.T, torch.tensor([[1 / 3, 0], [0, 2 / 3]]))


def test_single_images_are_whitened_alike_in_every_direction():
    matrix = whitening(torch.zeros(3, 2), 1.0)
    torch.testing.assert_close(matrix @ matrix.T / matrix[:, 0].square().sum(), torch.eye(2))


@pytest.mark.parametrize("changes", [{}, DEALT_OUT], ids=["shared", "dealt out"])
def test_every_image_travels_once_and_is_kept_until_the_end(lab, changes):
    trace = lab.trace("joint", **changes)
    for task in trace.tasks:
        everything = trace.data(range(task.start, task.stop))
        sent = [call.update.message for call in trace.updates_of(task.index, "images") if call.update.message]
        pools = [{part: torch.cat([message[part] for message in sent]) for part in ("images", "labels")}]
        if task != trace.tasks[-1]:
            pools.append(group_of(trace.ended[-2], f"pool{task.index}"))
        for pool in pools:
            assert labelled(**pool) == labelled(everything.images(), everything.labels)
    assert not any(tensor.dtype == torch.uint8 for tensor in trace.ended[-1].values())
    assert trace.record.row("strict")[-1] == 100


def test_the_last_task_trains_on_every_image_so_far(lab, monkeypatch):
    trace, seen = lab.trace("joint"), []
    method = lab.untrained("joint", few_shot_epochs=1).method

    def watched_view(images, *_):
        seen.append(images)
        return images

    monkeypatch.setattr("ffscil.methods.joint.vit_view", watched_view)
    after = method.end_task(trace.aggregates[-1].after, trace.tasks[-1])
    assert sorted(row_digests(torch.cat(seen))) == sorted(row_digests(trace.data(range(8)).images()))
    assert {"lora/down", "lora/up"} <= toy.changed(trace.ended[-2], after)


def test_the_classifier_is_that_of_the_final_network_on_all_images(lab):
    trace = lab.trace("joint")
    state, data, tests = trace.ended[-1], trace.data(range(8)), trace.test_images()
    features = trace.method.embed(state, data.images()).double()
    means = torch.stack([features[data.labels == label].mean(0) for label in range(8)])
    covariance = (features - means[data.labels]).T.cov(correction=0)
    metric = torch.linalg.inv(covariance + covariance.diag().mean() * torch.eye(len(covariance)))
    own, classes = trace.method.embed(state, tests).double() - means.mean(0), means - means.mean(0)
    lengths = [((rows @ metric) * rows).sum(1).sqrt() for rows in (own, classes)]
    expected = 10 * (own @ metric @ classes.T) / torch.outer(*lengths)
    torch.testing.assert_close(trace.method.predict(state, tests, trace.tasks[-1]), expected.float(), atol=2e-3, rtol=0)


def test_neither_the_server_nor_a_site_agrees_to_send_real_images():
    with pytest.raises(UserError, match=r"joint is a ceiling.* sends its images"):
        plan_for_sites(site_lab.plan_for("joint"))
    asked = plan_for_sites(site_lab.plan_for("fed-ncm")).model_copy(update={"method": "joint"})
    for allowed in ([], ["joint"]):
        with pytest.raises(UserError, match="joint is a ceiling"):
            agreed_plan(asked, {}, allowed)


@pytest.mark.parametrize("setting", [{"privacy.epsilon": 8.0}, {"client.proximal": 0.1}, {"server.optimiser": "adam"}])
def test_add_ons_that_cannot_cover_it_refuse_it(lab, setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        lab.untrained("joint", **setting)
