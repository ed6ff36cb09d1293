import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torchdiffeq import odeint

import toy
from ffscil.methods.gradnet import (
    END_TIME,
    KEPT_SAMPLES,
    Estimator,
    GradNet,
    fuse,
    pair_layer,
    sample_weights,
    scores_of,
    solve,
)
from ffscil.methods.shared.prototypes import cosines
from ffscil.methods.uopp import PaperUOPP, draw, merge_prototypes, static_prototypes
from ffscil.methods.uopp_release import ReleaseEstimator, fixed_prototype_loss, mirrored_draws
from ffscil.tensors import group_of


def test_static_prototypes_by_hand():
    classes, means, variances = static_prototypes(torch.tensor([[1.0, 0], [5, 5], [3, 4]]), torch.tensor([7, 9, 7]))
    assert (classes.tolist(), means.tolist(), variances.tolist()) == ([7, 9], [[2, 2], [5, 5]], [[1, 4], [0, 0]])


def test_a_task_changes_only_its_own_prompt_key_and_prototypes(lab):
    trace = lab.trace("uopp")
    for task in trace.tasks[1:]:
        before, after = trace.ended[task.index - 1], trace.ended[task.index]
        assert toy.changed(before, after) == {"prompts", "keys", "means", "variances", "known"}
        for name in ("prompts", "keys"):
            assert toy.changed_rows(before[name], after[name]) == [task.index]
        for name in ("means", "variances"):
            assert toy.changed_rows(before[name], after[name]) == list(range(task.start, task.stop))
        assert torch.equal(trace.started[task.index]["prompts"][task.index], before["prompts"][task.index - 1])


@pytest.mark.parametrize("adjoint", [False, True])
def test_the_loss_reaches_every_layer_of_gradnet(lab, adjoint):
    call = lab.trace("uopp").updates_of(1)[0]
    method = lab.untrained("uopp", ode_adjoint=adjoint, ode_steps=3).method
    gradnet, features = method.gradnet({}), call.data.map(method.backbone.features).requires_grad_()
    method.prototype_loss(gradnet, features, call.data.labels, call.message, call.phase.task).backward()
    assert all(parameter.grad.any() for name, parameter in gradnet.named_parameters() if not name.endswith("bias"))
    assert features.grad.any()


def test_uploads_are_rectified_and_gradnet_stays_private(lab):
    trace = lab.trace("uopp")
    for call in trace.updates_of(1):
        upload = call.update.message
        assert upload.keys() == {"prompt", "key", "weight", "classes", "means", "variances"}
        assert not torch.allclose(
            upload["means"], trace.method.client_prototypes(upload["prompt"], call.data)["means"], atol=1e-4
        )
        assert group_of(call.update.private, "gradnet")["gate"] != trace.method.settings.gradnet_gate


def test_the_solver_on_exponential_decay():
    start = torch.tensor([1.0, -2.0], dtype=torch.float64)
    torch.testing.assert_close(solve(lambda s, p: -p, start, 400), start * math.exp(-END_TIME), rtol=1e-4, atol=0)


def first_layer(estimator, a, b):
    return pair_layer(estimator.embed.weight, estimator.embed.bias, b)(a)


def weights_of(estimator, a, b):
    """One estimator on its own."""
    scores = scores_of([estimator], [functional.elu(first_layer(estimator, a, b)).flatten(0, 1)])
    return sample_weights(scores.view(len(a), len(b), -1))


def test_the_factorised_first_layer_equals_the_plain_one():
    estimator, a, b = Estimator(6, 8, 4), torch.randn(3, 6), torch.randn(5, 6)
    x, y = torch.broadcast_tensors(a[:, None], b)
    torch.testing.assert_close(first_layer(estimator, a, b), estimator.embed(torch.cat([x * y, x * x, y * y, x, y], 2)))


def test_an_estimator_keeps_the_top_samples_and_normalises_them():
    weights = weights_of(Estimator(6, 8, 4), torch.randn(3, 6), torch.randn(50, 6))
    assert ((weights > 0).sum(1) == KEPT_SAMPLES).all()
    torch.testing.assert_close(weights.sum(1), torch.ones(3, 4))


def test_fusion_by_hand():
    assert fuse(torch.tensor([0.0, 4.0]), torch.tensor([1.0, 3.0])).item() == pytest.approx(1.0, abs=1e-5)


def gaussian_episode(width=8, ways=3):
    """One shot of each class, and a query set around the mean of other clients' independent shots."""
    population = 1.5 * torch.randn(ways, width)
    own, others = population + torch.randn(ways, width), population + torch.randn(ways, width) / 5
    small = torch.full((ways, width), 0.05)
    return population, own, draw(own, small, 5), draw(others, small, 5).flatten(0, 1)


def test_untrained_rectification_keeps_nearest_prototype_accuracy():
    gradnet, gaps = GradNet(8, 3, 2, 8, gate=0.01), []
    for _ in range(10):
        population, own, support, query = gaussian_episode()
        points, labels = draw(population, torch.ones(3, 8), 300), torch.arange(3)[:, None]
        rectified = gradnet.rectify(own, torch.arange(3), support, query, 2)
        plain, after = ((cosines(points, means).argmax(2) == labels).float().mean() for means in (own, rectified))
        gaps.append(100 * (after - plain))
    assert abs(sum(gaps) / len(gaps)) < 1


def test_trained_rectification_moves_prototypes_towards_the_population():
    """Trained here on the distance itself: this shows what the flow can learn, not what Eq. 10 teaches it."""
    gradnet = GradNet(8, 3, 1, 8, gate=0.01)
    optimiser = torch.optim.Adam(gradnet.parameters(), 0.01)

    def errors():
        population, own, support, query = gaussian_episode()
        rectified = gradnet.rectify(own, torch.arange(3), support, query, 1)
        return torch.stack([functional.mse_loss(means, population) for means in (own, rectified)])

    for _ in range(150):
        optimiser.zero_grad()
        errors()[1].backward()
        optimiser.step()
    plain, rectified = torch.stack([errors() for _ in range(40)]).mean(0)
    assert rectified < 0.9 * plain


def test_eq_8_by_hand_with_a_class_that_one_client_lacks(lab):
    def upload(weight, classes, means, variances):
        tensors = {"weight": weight, "classes": classes, "means": means, "variances": variances}
        return {name: torch.tensor(value) for name, value in tensors.items()}

    state = {
        "means": torch.full((3, 1), 9.0),
        "variances": torch.full((3, 1), 9.0),
        "known": torch.zeros(3, dtype=bool),
    }
    merged = merge_prototypes(
        state, [upload(1.0, [0, 1], [[0.0], [5.0]], [[1.0], [2.0]]), upload(3.0, [0], [[4.0]], [[1.0]])]
    )
    # Class 0: mean (0 + 3 x 4) / 4 = 3; second moment (1 + 3 x 17) / 4 = 13, so variance 4.
    assert merged["means"].flatten().tolist() == [3, 5, 9]
    assert merged["variances"].flatten().tolist() == [4, 2, 9]
    assert merged["known"].tolist() == [True, True, False]


def test_clients_weigh_as_many_rounds_of_the_task_as_they_took_part_in(lab):
    trace = lab.trace("uopp")
    for task in trace.tasks:
        clients = [call.data.client for call in trace.updates_of(task.index)]
        weights = [call.update.message["weight"] for call in trace.updates_of(task.index)]
        assert weights == [clients[: at + 1].count(client) for at, client in enumerate(clients)]
    last = trace.aggregates[-1]
    messages = [
        message | {"weight": torch.tensor(w), "key": torch.full((64,), k)}
        for message, w, k in zip(last.messages, (1.0, 3.0), (0.0, 8.0), strict=True)
    ]
    assert (trace.method.aggregate(last.before, messages, last.phase)["keys"][-1] == 6).all()


@pytest.mark.parametrize(("static_prototypes", "learns"), [(True, True), (False, False)])
def test_prototypes_teach_a_client_the_class_that_it_lacks(lab, static_prototypes, learns):
    trace = lab.untrained("uopp", static_prototypes=static_prototypes, base_epochs=10, decay_over_rounds=False)
    method, (first, train, *_) = trace.method, trace.method.phases(trace.tasks[0])
    state = {name: tensor.detach() for name, tensor in method.initial_state().items()}
    prototypes = method.client_update(method.broadcast(state, first), {}, trace.data([0, 1, 2, 3]), first).message
    state = method.aggregate(state, [prototypes], first)
    upload = method.client_update(method.broadcast(state, train), {}, trace.data([0, 1, 2]), train).message
    answers = method.predict(method.aggregate(state, [upload], train), trace.data([3]).images(), trace.tasks[0]).argmax(
        1
    )
    assert (answers == 3).float().mean() == float(learns)


def test_ablation_a_leaves_earlier_classes_out_of_the_few_shot_loss(lab):
    call = lab.trace("uopp").updates_of(1)[0]

    def loss(static_prototypes, earlier):
        method = lab.untrained("uopp", static_prototypes=static_prototypes).method
        features = call.data.map(method.backbone.features)
        torch.manual_seed(0)
        return method.prototype_loss(
            None, features, call.data.labels, call.message | {"earlier/means": earlier}, call.phase.task
        )

    earlier = call.message["earlier/means"]
    assert loss(False, earlier) == loss(False, -earlier)
    assert loss(True, earlier) != loss(True, -earlier)


def test_ablation_b_uploads_plain_means(lab):
    trace = lab.trace("uopp", rectify=False)
    call = trace.updates_of(1)[0]
    assert torch.equal(
        call.update.message["means"], trace.method.client_prototypes(call.update.message["prompt"], call.data)["means"]
    )
    assert not group_of(call.update.private, "gradnet")


def test_ablation_c_trains_alike_and_never_asks_the_linear_head(lab):
    whole, trace = lab.trace("uopp"), lab.trace("uopp", linear_head=False)
    state = trace.ended[-1]
    assert not toy.changed(whole.ended[-1], state)
    scores = [
        trace.method.predict(one, trace.test_images(), trace.tasks[-1])
        for one in (state, state | {"head.weight": -state["head.weight"]})
    ]
    assert torch.equal(*scores)


def test_ablation_d_keeps_the_base_task_and_then_uses_only_the_linear_head(lab):
    whole, trace = lab.trace("uopp"), lab.trace("uopp", prototype_head=False)
    assert not toy.changed(whole.ended[0], trace.ended[0])
    assert toy.changed(trace.started[2], trace.ended[2]) == {"prompts", "keys", "head.weight", "head.bias"}
    assert len(trace.ended[2]["head.weight"]) == 8


def test_the_released_copy_discards_each_rounds_prompt(lab):
    trace = lab.trace("uopp", copy_every_round=True)
    assert all(torch.equal(call.message["prompt"], trace.ended[0]["prompts"][0]) for call in trace.updates_of(1))


def test_eq_7_and_the_released_evaluation(lab):
    trace = lab.trace("uopp")
    method, state, images, (_, second, latest) = trace.method, trace.ended[-1], trace.test_images(), trace.tasks
    routes, answers = method.route(state, images, latest), method.predict(state, images, latest).argmax(1)
    assert len(routes.unique()) > 1
    assert (answers[routes == 0] < 4).all()
    assert (method.route(state, images, latest, len(images)) == routes.mode().values).all()
    batch = images[routes == latest.index]
    assert method.predict_released(state, batch, latest, 128, second)[:, second.stop :].isneginf().all()
    assert method.predict(state, batch, latest).isfinite().all()


def test_the_flow_is_eq_5_estimator_by_estimator():
    gradnet, prototypes, samples = GradNet(8, 3, 2, 8, gate=0.5), torch.randn(3, 8), torch.randn(45, 8)
    labels, sample_labels = torch.eye(3), torch.rand(45, 3)
    pairs = torch.cat(torch.broadcast_tensors(samples, prototypes[:, None]), 2)
    scales = 2 * gradnet.scale_output(functional.elu(gradnet.scale_hidden(pairs))).sigmoid()
    directions = scales * samples - prototypes[:, None]
    a, b = torch.cat([prototypes, labels], 1), torch.cat([samples, sample_labels], 1)
    weights = torch.stack([weights_of(estimator, a, b) for estimator in gradnet.estimators])
    means = (weights * directions).sum(2)
    expected = 0.5 * 0.01 * fuse(means, (weights * (directions - means[:, :, None]) ** 2).sum(2))
    torch.testing.assert_close(gradnet(torch.tensor(END_TIME), prototypes, labels, samples, sample_labels), expected)


def test_gradients_through_the_solver_are_the_adjoints():
    gradnet, (_, own, support, query), towards = GradNet(8, 3, 2, 8, gate=0.5), gaussian_episode(), torch.randn(3, 8)
    inputs = [own.requires_grad_(), support.requires_grad_(), *gradnet.parameters()]

    def gradient(adjoint):
        loss = (gradnet.rectify(own, torch.arange(3), support, query, 40, adjoint) * towards).sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, inputs)])

    direct, adjoint = gradient(False), gradient(True)
    assert (direct - adjoint).norm() < 1e-3 * adjoint.norm()


def test_the_solver_is_torchdiffeqs_odeint():
    start, flow = torch.randn(4), lambda time, value: torch.sin(time + value) / 10
    assert torch.equal(solve(flow, start, 5), odeint(flow, start, torch.linspace(0, END_TIME, 6), method="rk4")[-1])


@pytest.mark.parametrize(("kind", "millions"), [(Estimator, 40.7), (ReleaseEstimator, 58.4)])
def test_gradnets_size_at_width_768(kind, millions):
    with torch.device("meta"):
        gradnet = GradNet(768, 5, 4, 768, 0.01, kind)
    assert round(sum(parameter.numel() for parameter in gradnet.parameters()) / 1e6, 1) == millions


def test_with_every_switch_off_it_is_the_papers_method(lab):
    run = replace(lab.prepare("uopp"), method_class=PaperUOPP)
    paper, ours = toy.outcome(run.execute()), toy.outcome(lab.trace("uopp").directory)
    assert paper[1:] == ours[1:]  # the sessions differ only by the release's evaluation, which the paper's class lacks


def test_the_releases_loss_by_hand():
    # Class 0 is unknown and class 3 is after the largest label, so only 1 and 2 compete, at odds of 1 to 3.
    logits, known = torch.tensor([[9.0, 0, math.log(3), 9]]), torch.tensor([False, True, True, True])
    assert fixed_prototype_loss(logits, torch.tensor([2]), known) == pytest.approx(math.log(4 / 3))


def test_the_releases_draws_mirror_each_other_around_the_mean():
    mean, above, below = mirrored_draws(torch.ones(50, 4), torch.full((50, 4), 3.0)).unbind(1)
    torch.testing.assert_close((above + below) / 2, mean)
    assert (mean == 1).all() and above.min() >= 1 and 3.8 < above.max() <= 4  # a third of 3 squared


def test_as_released_heads_and_moments_stay_on_the_client_and_plain_means_go_up(lab):
    trace = lab.trace("uopp", follow="release")
    for call in trace.updates_of(0):
        assert ("head.weight" in call.update.message) == call.phase.is_last_round
    steps = [call.update.private["adam/prompt/step"] for call in trace.updates_of(0) if call.data.client == 1]
    assert len(steps) > 1 and steps == sorted(set(steps))
    assert not any(group_of(call.update.private, "gradnet") for call in trace.updates_of(1))


def test_the_releases_gradnet_trains_under_the_papers_loss(lab):
    trace = lab.trace("uopp", gradnet_attention="release")
    stored = group_of(trace.updates_of(1)[0].update.private, "gradnet")
    assert "estimators.0.value.0.weight" in stored and stored["gate"] != trace.method.settings.gradnet_gate


def test_only_ablation_d_centres_its_rows(lab):
    assert not lab.prepare("uopp").method_settings.centre_rows
    trace = lab.trace("uopp", prototype_head=False)
    for task in trace.tasks:
        assert trace.ended[-1]["head.weight"][task.classes].sum(0).abs().max() < 1e-5
    assert "centred" in trace.record.notes[0]
