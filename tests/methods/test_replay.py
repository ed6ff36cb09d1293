"""TARGET and LANDER."""

import math
from dataclasses import replace

import pytest
import torch

import toy
from ffscil.errors import UserError
from ffscil.methods import lander, target
from ffscil.methods.shared import synthesis
from ffscil.methods.shared.classifier import working_copy
from ffscil.methods.shared.prompts import head_logits
from ffscil.methods.shared.replay import POOL, distillation_loss
from ffscil.methods.shared.synthesis import Generator, Student, Teacher, adversarial_loss
from ffscil.tensors import digest, group_of


def teacher_of(trace):
    return Teacher(trace.method.backbone, group_of(trace.ended[0], "model"))


def test_the_generator_has_the_cards_size():
    assert round(sum(parameter.numel() for parameter in Generator(32, 128).parameters()) / 1e6, 2) == 2.33


@pytest.mark.parametrize("name", ["target", "lander"])
@pytest.mark.parametrize(("loss", "rows"), [("cross_entropy", [4, 5]), ("distillation", [0, 1, 2, 3])])
def test_no_loss_compares_new_logits_with_old(lab, name, loss, rows):
    trace = lab.trace(name)
    call = trace.updates_of(1)[0]
    model = working_copy(group_of(call.message, "model"))
    context = group_of(call.message, "teacher") if name == "target" else call.message
    trace.method.losses(model, call.data.images(), call.data.labels, call.message[POOL][:8], context, call.phase.task)[
        loss
    ].backward()
    assert toy.rows_with_gradient(model["head.weight"]) == rows
    assert model["bn1.weight"].grad.any()


def test_distillation_by_hand():
    teacher, logits = torch.tensor([[2 * math.log(3), 0]]), torch.tensor([[0, 2 * math.log(4), 99.0]])
    assert distillation_loss(logits, teacher).item() == pytest.approx(-0.75 * math.log(0.2) - 0.25 * math.log(0.8))


def test_the_adversarial_loss_counts_only_agreement():
    teacher = torch.tensor([[0.75, 0.25], [0.75, 0.25]]).log()
    student = torch.tensor([[0.6, 0.4], [0.1, 0.9]]).log()
    assert adversarial_loss(teacher, student).item() == pytest.approx(
        -(0.75 * math.log(1.25) + 0.25 * math.log(0.625)) / 2, rel=1e-4
    )
    assert adversarial_loss(teacher[1:], student[1:]) == 0
    assert adversarial_loss(torch.randn(99, 3), torch.randn(99, 3)) < 0


def test_the_batch_norm_loss_mixes_in_its_history(lab):
    teacher, (first, second) = teacher_of(lab.trace("target")), torch.rand(2, 4, 3, 32, 32)
    with teacher.cnn.batch_norm_inputs() as inputs:
        for images in (first, second / 2):
            teacher.cnn(teacher.weights, images)
    expected = 0
    for (layer, old), (_, new) in zip(inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :], strict=True):
        for name, then, now in zip(
            ("var", "mean"), *(torch.var_mean(x, (0, 2, 3), correction=0) for x in (old, new)), strict=True
        ):
            expected += (teacher.weights[f"{layer}.running_{name}"] - 0.9 * then - 0.1 * now).norm()
    teacher.features_and_mismatch(first)
    teacher.end_round()
    torch.testing.assert_close(teacher.features_and_mismatch(second / 2)[1], expected)


@pytest.mark.parametrize(("name", "module", "adversarial"), [("target", target, [2, 3, 4]), ("lander", lander, [4])])
def test_synthesis_in_the_small_profiles_keeps_every_part(lab, monkeypatch, name, module, adversarial):
    trace, rounds, lessons = lab.trace(name), [], []
    teacher, before, learn = teacher_of(trace), digest(trace.ended[0]), Student.learn

    def watched(optimiser, steps, attempt):
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        rounds.append((attempt()[1], [parameter.detach().clone() for parameter in parameters]))
        return synthesis.best_images(optimiser, steps, attempt)

    def watched_lesson(self, *arguments):
        start = digest(self.weights)
        learn(self, *arguments)
        lessons.append(digest(self.weights) != start)

    monkeypatch.setattr(module, "best_images", watched)
    monkeypatch.setattr(Student, "learn", watched_lesson)
    pool = trace.method.synthesise(teacher, trace.ended[0], trace.tasks[0])
    assert pool.dtype == torch.uint8 and pool.shape == (32, 3, 32, 32)
    assert digest(trace.ended[0]) == before
    assert [number for number, (losses, _) in enumerate(rounds, 1) if "adversarial" in losses] == adversarial
    assert lessons and all(lessons)
    # Between rounds, TARGET's meta-update moves the generator, and LANDER's normalisation and generator carry over.
    assert not any(
        torch.equal(first, second) for first, second in zip(rounds[0][1][-8:], rounds[1][1][-8:], strict=True)
    )


def test_target_synthesis_fits_the_teacher(lab, monkeypatch):
    trace, mismatches = lab.trace("target", start_from_means=False), []
    teacher, method = (
        teacher_of(trace),
        lab.untrained(
            "target", synthesis_steps=40, synthesis_batch_size=16, label_weight=20.0, generator_rate=0.02
        ).method,
    )
    measure, labels = teacher.features_and_mismatch, torch.arange(16) % 4
    monkeypatch.setattr(
        teacher, "features_and_mismatch", lambda images: mismatches.append(measure(images)) or mismatches[-1]
    )
    randint = torch.randint
    monkeypatch.setattr(
        torch, "randint", lambda high, size, **options: labels if size == (16,) else randint(high, size, **options)
    )
    images = method.synthesis_round(method.generator(), teacher, None, trace.tasks[0])
    assert mismatches[-1][1] < 0.7 * mismatches[0][1]
    assert (head_logits(teacher.weights, teacher.cnn(teacher.weights, images)).argmax(1) == labels).float().mean() > 0.5


def test_target_takes_the_plain_mean_and_changes_the_backbone(lab):
    call = lab.trace("target").aggregates[-1]
    for name in ("bn1.weight", "bn1.running_mean"):
        torch.testing.assert_close(call.after[f"model/{name}"], sum(message[name] for message in call.messages) / 2)
        assert not torch.equal(call.after[f"model/{name}"], call.before[f"model/{name}"])


def test_the_bounding_loss_by_hand():
    inside = torch.tensor([[0.0, 0.0], [0.2, 0.1]], requires_grad=True)  # the second is outside, but the mean is 0.0125
    loss = lander.bounding_loss(inside, torch.zeros(2, 2), 0.015)
    loss.backward()
    assert loss == 0 and not inside.grad.any()
    assert lander.bounding_loss(torch.full((2, 2), 0.2), torch.zeros(2, 2), 0.015).item() == pytest.approx(0.025)


def test_lander_loss_weights():
    assert lander.loss_weights(60, 65) == pytest.approx((0.2493, 1.947), abs=5e-4)
    assert lander.loss_weights(95, 100) == pytest.approx((0.2414, 2.212), abs=5e-4)


def test_other_encoders_are_rescaled_to_clips_spread_and_named(lab):
    anchors = lander.rescaled(torch.randn(10, 384) + 3)
    assert (torch.pdist(anchors) ** 2).mean().item() / 384 == pytest.approx(0.081, rel=1e-4)
    assert lander.bounding_loss(torch.zeros_like(anchors), anchors, 0.015) > 0
    assert "in place of CLIP" in lab.trace("lander").record.notes[0]


def test_an_encoder_that_cannot_be_had_stops_the_run_and_a_chosen_substitute_is_named(lab, tmp_path):
    method = lab.untrained("lander", text_encoder="random").method
    assert "from random" in method.notes(method.initial_state())[0]
    with pytest.raises(UserError, match=r"method\.text_encoder"):
        lab.untrained("lander", text_encoder=str(tmp_path)).method.initial_state()


def test_noisy_layers_are_the_generators_only_randomness():
    noisy, generator, anchors = lander.NoisyLayers(256, 12), Generator(8, 4), torch.randn(256, 12)
    assert len(noisy.layers) == 26
    images, body = generator(noisy(anchors)), digest(generator.state_dict())
    assert torch.equal(images, generator(noisy(anchors)))
    assert not torch.equal(images, generator(noisy(anchors.roll(1, 0))))
    noisy.redraw()
    assert not torch.equal(images, generator(noisy(anchors))) and digest(generator.state_dict()) == body


def test_lander_asks_for_every_seen_class(lab, monkeypatch):
    trace, asked, forward = lab.trace("lander"), [], lander.NoisyLayers.forward
    monkeypatch.setattr(
        lander.NoisyLayers, "forward", lambda self, anchors: asked.append(anchors) or forward(self, anchors)
    )
    lab.untrained("lander", synthesis_batch_size=2).method.synthesise(teacher_of(trace), trace.ended[0], trace.tasks[0])
    assert all(torch.equal(anchors, trace.ended[0]["text/anchors"][:4]) for anchors in asked) and asked


def test_projections_lie_nearest_their_own_anchor_and_play_no_part_in_answers(lab):
    trace = lab.trace("lander")
    state, data = trace.ended[0], trace.data([0, 1, 2, 3])
    model = group_of(state, "model")
    apart = torch.cdist(lander.projected(model, trace.method.backbone(model, data.images())), state["text/anchors"][:4])
    assert apart.gather(1, data.labels[:, None]).mean() < apart.mean()
    blind = state | {"model/projection.weight": 0 * model["projection.weight"]}
    assert torch.equal(*(trace.method.predict(one, data.images(), trace.tasks[0]) for one in (state, blind)))


def test_lander_restores_the_model_sent_in_the_round_of_lowest_loss(lab):
    trace = lab.trace("lander")
    rounds = [call for call in trace.aggregates if call.phase.task.is_base and call.phase.name == "train"]
    best = min(rounds, key=lambda call: sum(message["loss"] for message in call.messages))
    assert digest(group_of(trace.ended[0], "model")) == digest(group_of(best.before, "model"))


def test_synthesis_keeps_the_images_of_the_lowest_loss_and_refuses_one_that_is_not_finite():
    def chosen(totals):
        weight, attempts = torch.zeros((), requires_grad=True), enumerate(totals)

        def attempt():
            number, total = next(attempts)
            return torch.tensor([number / 255]), {"loss": 0 * weight + total}

        return synthesis.best_images(torch.optim.SGD([weight], 0.1), len(totals), attempt).item()

    assert chosen([3.0, 1.0, 1.0, 2.0]) == 1
    with pytest.raises(synthesis.RunFailed, match="NaN"):
        chosen([1.0, math.nan, 2.0])


def test_as_released_targets_student_takes_no_part_on_small_images(lab, monkeypatch):
    trace, method = lab.trace("target"), lab.untrained("target", follow="release").method
    monkeypatch.setattr(Student, "learn", None)
    monkeypatch.setattr(Student, "logits", None)
    assert len(method.synthesise(teacher_of(trace), trace.ended[0], trace.tasks[0])) == 8
    full = toy.paper_sized("target")
    full.settings = full.settings.model_copy(update={"stop_in_warm_up": True})
    assert full.synthesis_rounds() == 10
    full.shape = replace(full.shape, image_side=84)
    assert full.synthesis_rounds() == 40
