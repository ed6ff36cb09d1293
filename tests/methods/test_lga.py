import math

import pytest
import torch
from torch.nn import functional

import toy
from ffscil.method import Phase
from ffscil.methods.lga import herding, joined_memory, sample_weights, weighted_bce
from ffscil.methods.lga_proxy import GradientEncoder, augmented
from ffscil.methods.shared.lbfgs import BatchedLBFGS
from ffscil.tasks import Task
from ffscil.tensors import digest, group_of, value_count


def gradient_of(encoder, image, label):
    return encoder.gradients(image[None], label[None])[0]


@pytest.mark.parametrize("side", [32, 64, 84, 128])
def test_the_proxy_recovers_every_label(side):
    weights = GradientEncoder.draw_weights(100)
    assert value_count(weights) == 85_036
    encoder = GradientEncoder(weights, side)
    for label in torch.arange(0, 100, 7):
        assert encoder.label_of(gradient_of(encoder, torch.rand(3, side, side), label)) == label


def test_the_proxy_rebuilds_an_image_from_its_gradient(lab):
    encoder, label = GradientEncoder(GradientEncoder.draw_weights(100), 32), torch.tensor(3)
    image = lab.trace("lga").test_images()[0] / 255
    gradient = gradient_of(encoder, image, label)
    rebuilt, start = encoder.reconstruct_all(gradient[None], 80, 1)[0][0] / 255, torch.randn(3, 32, 32).clamp(0, 1)
    assert (rebuilt - image).square().mean() < 0.25 * (start - image).square().mean()
    mismatch = [(gradient_of(encoder, one, label) - gradient).square().sum() for one in (rebuilt, start)]
    assert mismatch[0] < 0.1 * mismatch[1]


@pytest.mark.parametrize(("side", "stride", "padding"), [(32, 2, 2), (64, 4, 2), (84, 4, 1)])
def test_each_gradient_of_a_batch_is_that_of_its_image_alone(side, stride, padding):
    encoder = GradientEncoder(GradientEncoder.draw_weights(5), side)
    images, labels, weights = torch.rand(3, 3, side, side), torch.tensor([4, 0, 4]), encoder.weights
    for image, label, gradient in zip(images, labels, encoder.gradients(images, labels), strict=True):
        x = image[None]
        for layer, step in (("conv1", stride), ("conv2", 2), ("conv3", 1)):
            x = functional.conv2d(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"], step, padding).sigmoid()
        logits = functional.linear(x.flatten(), weights["linear.weight"], weights["linear.bias"])
        parts = torch.autograd.grad(functional.cross_entropy(logits, label), list(weights.values()))
        torch.testing.assert_close(gradient, torch.cat([part.flatten() for part in parts]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("history", [3, 100])
def test_each_row_of_the_batch_moves_as_torchs_lbfgs_does_alone(history, request):
    torch.set_default_dtype(torch.float64)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    starts, mixing = 2 * torch.randn(4, 12), torch.randn(12, 12) / 3
    starts[0], starts[1] = 0, 1e-4  # one is at its minimum, and one stops within every step

    def losses(points):  # not convex, so some pairs are refused
        return (1 - (points @ mixing).cos()).sum(-1) + 0.05 * points.square().sum(-1)

    batch = BatchedLBFGS(starts, 0.1, history)
    for _ in range(2):
        batch.step(lambda points: (losses(points), torch.func.grad(lambda x: losses(x).sum())(points)))
    for start, reached in zip(starts, batch.points, strict=True):
        point = start.clone().requires_grad_()
        alone = torch.optim.LBFGS([point], 0.1, history_size=history)

        def closure(point=point):
            point.grad = torch.func.grad(losses)(point.detach())
            return losses(point.detach())

        for _ in range(2):
            alone.step(closure)
        torch.testing.assert_close(reached, point.detach(), atol=1e-8, rtol=1e-6)


def test_an_inversion_that_diverges_keeps_its_earlier_iterates_and_spoils_no_other(monkeypatch):
    encoder = GradientEncoder(GradientEncoder.draw_weights(5), 32)
    gradients, step, steps = encoder.gradients(torch.rand(2, 3, 32, 32), torch.tensor([1, 3])), BatchedLBFGS.step, []

    def diverging(self, objective):
        steps.append(step(self, objective))
        if len(steps) == 2:
            self.points[0] = math.inf

    torch.manual_seed(1)
    whole, labels = encoder.reconstruct_all(gradients, 3, 4)
    assert labels.tolist() == [1, 1, 1, 1, 3, 3, 3, 3]
    monkeypatch.setattr(BatchedLBFGS, "step", diverging)
    torch.manual_seed(1)
    images, labels = encoder.reconstruct_all(gradients, 3, 3)
    assert labels.tolist() == [1, 1, 3, 3, 3] and torch.equal(images, whole[[0, 1, 5, 6, 7]])


def test_inversion_phases_share_the_gradients_and_send_nothing(lab):
    trace = lab.trace("lga", inversion_phases=3, inversions_per_class=0)
    calls = [call for call in trace.aggregates if call.phase.task.is_base and call.phase.round == 0][-4:]
    assert [call.phase.name for call in calls] == ["train", "inversion 1", "inversion 2", "inversion 3"]
    assert [len(call.after.get("waiting/gradients", ())) for call in calls] == [6, 4, 2, 0]
    assert [len(call.after.get("monitor/labels", ())) for call in calls] == [0, 4, 8, 12]
    assert ["best_now/head.bias" in call.after for call in calls] == [False, False, False, True]
    inversions = [one for one in trace.record.exchanges if one.phase.startswith("inversion")]
    assert not any(one.bytes_up or one.bytes_down for one in inversions)


def test_without_the_new_settings_a_checkpoints_phase_index_keeps_its_meaning(lab):
    trace = lab.untrained("lga", inversion_phases=0, start_from_means=False)
    assert [phase.name for phase in trace.method.phases(trace.tasks[0])] == ["entropy", "train"] * 3 + ["exemplars"]


def test_sample_weights_by_hand():
    hardness = torch.tensor([0.1, 0.3, 0.2, 0.6])  # g, which is (1 - p)^(1/2) in task 1
    logits, labels = torch.logit(1 - hardness**2)[:, None], torch.zeros(4, dtype=torch.int64)
    weights = sample_weights(logits, labels, torch.tensor([0, 0, 1, 1]), Task(1, 4, 6, 1))
    torch.testing.assert_close(weights, torch.tensor([0.5, 1.5, 0.5, 1.5]))


@pytest.mark.parametrize(("disjoint", "expected"), [(False, [2, 1, 1]), (True, [1, 1, 1])])
def test_groups_of_earlier_tasks(disjoint, expected):
    weights = sample_weights(
        torch.zeros(3, 1), torch.zeros(3, dtype=torch.int64), torch.arange(3), Task(2, 6, 8, 1), disjoint
    )
    assert weights.tolist() == pytest.approx(expected)


def test_losses_by_hand(lab):
    assert weighted_bce(torch.zeros(2, 3), torch.eye(3)[:2], torch.tensor([1.0, 3.0])).item() == pytest.approx(
        2 * math.log(2)
    )
    trace = lab.trace("lga")
    logits, labels = torch.full((2, 6), math.log(3)), torch.tensor([0, 5])
    losses = trace.method.losses(logits, labels, torch.zeros(2, 4), False, trace.tasks[1])
    hit, miss = -math.log(0.75), -math.log(0.25)
    assert losses["compensation"].item() == pytest.approx((hit + 5 * miss) / 6)
    assert losses["distillation"].item() == pytest.approx((8 * (hit + miss) / 2 + hit + 3 * miss) / 12)


def test_weights_are_clipped(lab):
    trace = lab.trace("lga")
    logits = torch.full((10, 6), 30.0).index_fill(0, torch.tensor([0]), 0).requires_grad_()  # one hard sample of ten
    trace.method.losses(logits, torch.full((10,), 4), None, True, trace.tasks[1])["compensation"].backward()
    assert (60 * logits.grad[:2, 0]).tolist() == pytest.approx([5 * 0.5, 0.5 * 1])


def test_herding_starts_nearest_the_mean_and_may_repeat():
    assert herding(torch.tensor([[1.0, 0], [5, 5], [0, 1]]), 1).tolist() == [1]
    assert sorted(herding(torch.eye(2), 4).tolist()) == [0, 0, 1, 1]


def test_memory_keeps_each_lists_prefix_within_its_budget(lab):
    def lists(labels):
        return {"labels": torch.tensor(labels), "images": 10 * torch.tensor(labels) + torch.arange(len(labels)) % 3}

    assert joined_memory(lists([0, 0, 0, 1, 1, 1]), lists([2, 2, 2]), 7)["images"].tolist() == [0, 1, 10, 11, 20, 21]
    assert joined_memory(lists([0, 1]), lists([2]), 2)["labels"].tolist() == [1, 2]
    sizes = [len(call.private.get("memory/labels", ())) for call in lab.trace("lga").updates]
    assert 0 < max(sizes) <= lab.trace("lga").method.settings.memory_size


@pytest.mark.parametrize(("rise", "signals"), [(1.3, True), (1.1, False)])
def test_a_rise_in_entropy_signals(lab, rise, signals):
    call = lab.trace("lga").updates_of(1, "entropy")[0]
    method = lab.untrained("lga", known_boundary=False, entropy_images=0).method
    now = method.client_update(call.message, {}, call.data, call.phase).private["entropy"]
    assert (
        method.client_update(call.message, {"entropy": now - rise}, call.data, call.phase).private["signal"] == signals
    )


def test_gradients_go_only_with_a_signal_and_no_image_or_label_leaves(lab):
    trace = lab.trace("lga")
    calls = trace.updates_of(1)
    assert {bool(call.private["signal"]) for call in calls} == {True, False}
    for call in calls:
        extra = call.update.message.keys() - group_of(call.message, "model").keys()
        assert extra == ({"gradients"} if call.private["signal"] else set())
    assert calls[0].update.message["gradients"].shape == (2, value_count(group_of(trace.ended[0], "encoder")))
    assert trace.ended[1]["monitor/labels"].unique().tolist() == [4, 5]
    assert all("distillation" in call.update.losses for call in calls)


def test_the_next_teacher_is_the_best_scored_model_and_not_the_last(lab, monkeypatch):
    scores = iter([0.2, 0.9, 0.5, 0, 0, 0, 0])
    monkeypatch.setattr(type(lab.trace("lga").method), "score", lambda *_: torch.tensor(float(next(scores))))
    trace = lab.trace("lga", unscored_share=0.0)
    peak = [call for call in trace.aggregates if call.phase.name == "train"][1]
    for call in trace.updates_of(1):
        teacher = group_of(call.message, "best_now" if call.private["signal"] else "best_old")
        assert digest(teacher) == digest(group_of(peak.after, "model"))


@pytest.mark.parametrize(
    ("persist", "rates"), [(False, [2] * 5 + [0.4, 2, 2, 2, 0.016]), (True, [2] * 5 + [0.4, 0.4, 0.4, 0.08, 0.016])]
)
def test_the_rate_in_each_rounds_first_epoch(persist, rates):
    method = toy.paper_sized("lga")
    method.settings = method.settings.model_copy(update={"rate_cuts_persist": persist})
    assert [method._rate(Phase(method.shape.tasks[0], index), 0) for index in range(10)] == pytest.approx(rates)


def test_prototype_noise_is_bounded():
    features = 3 * torch.randn(6, 5)
    noise = augmented(features, torch.zeros(6), torch.tensor(9.0)) - features
    assert noise.shape == (5, 6, 5) and noise.any()
    assert (noise.square().sum(2) <= 0.1001 * (features.var(0, correction=0) ** 2).sum()).all()
