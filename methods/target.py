"""TARGET (Zhang et al., ICCV 2023), as its released code defines it: replay of images made from the last model."""

from copy import deepcopy
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ffscil.method import LocalData, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Natural, Positive, Weight
from ffscil.tensors import group_of

from .shared.augment import cnn_view
from .shared.classifier import BRIGHTNESS, MODEL, sgd, working_copy
from .shared.head_start import MEANS
from .shared.prompts import head_logits, task_cross_entropy
from .shared.replay import POOL, TEACHER, DataFreeReplay, ReplaySettings, distillation_loss
from .shared.synthesis import BETAS, CODE_SIZE, Generator, Student, Teacher, adversarial_loss, best_images, cycled
from .shared.training import Losses, cosine, descend, optimised_values, set_rate

CODE_RATE = 0.01
REPTILE_FACTOR = 67
STUDENT_HORIZON, STUDENT_FINAL_RATE = 200, 2e-4
CIFAR_SIDE = 32


class TargetSettings(ReplaySettings):
    distillation_weight: Weight
    """The weight of the clients' distillation loss on the synthetic images."""
    meta_gradient: Literal["summed", "reptile"]
    """What moves the generator between rounds: its copy's "summed" gradients, or by "reptile" the copy's whole move."""
    meta_rate: Positive
    """The learning rate of the generator's step between rounds of synthesis."""
    redraw_round: Natural
    """The round of synthesis in which the generator's first layers are drawn anew. With 0 they never are."""
    stop_in_warm_up: bool = False
    """Whether synthesis ends halfway through the warm-up on images of at most 32 pixels, as released."""


class Target(DataFreeReplay):
    Settings = TargetSettings
    settings: TargetSettings

    def losses(
        self, model: Tensors, images: Tensor, labels: Tensor, replay: Tensor | None, teacher: Tensors, task: Task
    ) -> Losses:
        features = self.backbone(model, cnn_view(images, self.shape, BRIGHTNESS), train=True)
        losses = {"cross_entropy": task_cross_entropy(head_logits(model, features), labels, task)}
        if replay is not None:
            view = cnn_view(replay, self.shape)
            logits, taught = (
                head_logits(model, self.backbone(model, view, train=True)),
                head_logits(teacher, self.backbone(teacher, view)),
            )
            losses["distillation"] = self.settings.distillation_weight * distillation_loss(logits, taught)
        return losses

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == MEANS:
            return self.send_means(message, data)
        settings, task = self.settings, phase.task
        model = working_copy(group_of(message, MODEL))
        optimiser = sgd(model, settings.rate(phase), settings.momentum, settings.weight_decay, self.backbone)
        teacher = group_of(message, TEACHER)
        replay = None if task.is_base else cycled(message[POOL], settings.replay_batch_size)
        logged = descend(
            optimiser,
            settings.batches(data, task),
            lambda batch: self.losses(model, *batch, next(replay) if replay else None, teacher, task),
        )
        return Update(model, None, logged, optimised_values(optimiser))

    def describe_upload(self, phase: Phase) -> Upload:
        return self.describe_means() if phase.name == MEANS else self.describe_model()

    def synthesis_rounds(self) -> int:
        settings = self.settings
        # The release runs 10 rounds with a warm-up of 20 on CIFAR, and passes the warm-up on larger images.
        if settings.stop_in_warm_up and self.shape.image_side <= CIFAR_SIDE:
            return min(settings.synthesis_rounds, max(1, settings.warm_up // 2))
        return settings.synthesis_rounds

    def synthesise(self, teacher: Teacher, state: Tensors, task: Task) -> Tensor:
        settings, rounds = self.settings, self.synthesis_rounds()
        generator, student = self.generator(), Student(teacher, self.shape)
        meta_optimiser = torch.optim.Adam(generator.parameters(), settings.meta_rate, BETAS)
        student_optimiser = sgd(student.weights, settings.student_rate, 0.9, 1e-4)
        pool = []
        for number in range(1, rounds + 1):
            if number == settings.redraw_round:
                for layer in (generator.project, generator.first_norm):
                    nn.init.normal_(layer.weight, 0, 0.02)
                    nn.init.zeros_(layer.bias)
            meta_optimiser.zero_grad()
            pool.append(self.synthesis_round(generator, teacher, student if number >= settings.warm_up else None, task))
            meta_optimiser.step()
            teacher.end_round()
            if settings.warm_up < number < rounds:  # after the last round nothing consults it
                decay = cosine((number - settings.warm_up - 1) / STUDENT_HORIZON)
                set_rate(student_optimiser, STUDENT_FINAL_RATE + (settings.student_rate - STUDENT_FINAL_RATE) * decay)
                student.learn(
                    student_optimiser,
                    torch.cat(pool),
                    settings.student_steps,
                    settings.student_batch_size,
                    settings.student_temperature,
                )
        return torch.cat(pool)

    def synthesis_round(self, generator: Generator, teacher: Teacher, student: Student | None, task: Task) -> Tensor:
        """Fit a copy of the generator to one batch. The meta-gradient is left in the generator's own gradients."""
        settings, copy = self.settings, deepcopy(generator)
        codes = torch.randn(settings.synthesis_batch_size, CODE_SIZE, requires_grad=True)
        labels = torch.randint(task.stop, (len(codes),))
        groups: list[dict[str, Any]] = [{"params": list(copy.parameters())}, {"params": [codes], "lr": CODE_RATE}]
        optimiser = torch.optim.Adam(groups, settings.generator_rate, BETAS)
        summed = [torch.zeros_like(parameter) for parameter in copy.parameters()]

        def add_gradients(*_: object) -> None:
            for total, parameter in zip(summed, copy.parameters(), strict=True):
                total += 0 if parameter.grad is None else parameter.grad

        def attempt() -> tuple[Tensor, Losses]:
            images = copy(codes)
            view = cnn_view(images, self.shape)
            features, mismatch = teacher.features_and_mismatch(view)
            logits = head_logits(teacher.weights, features)
            losses = {
                "batch_norm": settings.batch_norm_weight * mismatch,
                "label": settings.label_weight * functional.cross_entropy(logits, labels),
            }
            if student is not None:
                losses["adversarial"] = settings.adversarial_weight * adversarial_loss(logits, student.logits(view))
            return images, losses

        optimiser.register_step_pre_hook(add_gradients)
        images = best_images(optimiser, settings.synthesis_steps, attempt)
        for own, fitted, total in zip(generator.parameters(), copy.parameters(), summed, strict=True):
            own.grad = total if settings.meta_gradient == "summed" else REPTILE_FACTOR * (own - fitted).detach()
        return images
