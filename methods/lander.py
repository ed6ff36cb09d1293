"""LANDER (Tran et al., CVPR 2024), as its released code defines it: data-free replay anchored on label texts."""

import math
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn import functional

from ffscil.backbones.text import embed_texts
from ffscil.io.paths import is_local_path
from ffscil.method import LocalData, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Share, Weight
from ffscil.tensors import group_of, grouped

from .shared.augment import cnn_view
from .shared.classifier import BRIGHTNESS, MODEL, sgd, working_copy
from .shared.growth import without
from .shared.head_start import MEANS
from .shared.prompts import head_logits, task_cross_entropy
from .shared.replay import POOL, TEACHER, DataFreeReplay, ReplaySettings, distillation_loss
from .shared.synthesis import BETAS, CODE_SIZE, Student, Teacher, adversarial_loss, best_images, cycled
from .shared.training import Losses, cosine, descend, optimised_values

CLIP_SQUARED_DISTANCE = 0.081  # the mean, per dimension, between the rows of LANDER's CIFAR-100 table
POSITIONS_PER_NOISY_LAYER = 10
ADVERSARIAL_DELAY = 3
NORMALISATION_RATE = 0.01
FEATURE_WEIGHT = 5  # of the student's projection loss


class LanderSettings(ReplaySettings):
    text_encoder: str
    """The hub name or folder of the model that embeds the class names. With "random" the anchors are random."""
    radius: Weight
    """The mean squared distance from a class's anchor within which the bounding loss is zero."""
    bounding_weight: Weight
    """The weight of the bounding loss, for the clients and for the generator."""
    final_rate_ratio: Share
    """The share of the learning rate towards which it falls, along a cosine over a task's rounds."""
    keep_best_round: bool
    """Whether a task ends with the model that was sent out in its round of lowest loss, as released."""

    @model_validator(mode="after")
    def _pool_is_filled(self) -> Self:
        if self.warm_up > self.synthesis_rounds:
            raise ValueError("method.warm_up is more than method.synthesis_rounds, so no image would be kept. Lower it")
        return self


def rescaled(anchors: Tensor) -> Tensor:
    """Scale the anchors to the mean squared distance between CLIP's, which the radius is meant for."""
    squared_distance = 2 * anchors.var(0).mean()  # equals the mean over all pairs
    return anchors * (CLIP_SQUARED_DISTANCE / squared_distance).sqrt()


def bounding_loss(projected: Tensor, anchors: Tensor, radius: float) -> Tensor:
    """Compute the bounding loss B. Its hinge acts once, on the batch's mean."""
    return (functional.mse_loss(projected, anchors) - radius).relu()


def loss_weights(old_classes: int, seen_classes: int) -> tuple[float, float]:
    """Return the weights of the current and of the previous tasks' losses, w_cur and w_pre."""
    a, b = math.log2(seen_classes / 2 + 1), math.sqrt(old_classes / seen_classes)
    return 0.2 * (1 + 1 / a) / b, 0.4 * a * b


def projected(model: Tensors, features: Tensor) -> Tensor:
    return functional.linear(features, model["projection.weight"], model["projection.bias"])


class NoisyLayers(nn.Module):
    """The layers that turn anchors into the generator's codes. They are its only source of randomness."""

    def __init__(self, batch_size: int, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width, track_running_stats=False)
        count = math.ceil(batch_size / POSITIONS_PER_NOISY_LAYER)
        self.layers = nn.ModuleList(nn.Linear(width, CODE_SIZE) for _ in range(count))

    def redraw(self) -> None:
        for name, parameter in self.layers.named_parameters():
            (nn.init.normal_ if name.endswith("weight") else nn.init.zeros_)(parameter)

    def forward(self, anchors: Tensor) -> Tensor:
        runs = self.norm(anchors).split(POSITIONS_PER_NOISY_LAYER)
        return torch.cat([layer(run) for layer, run in zip(self.layers, runs, strict=True)])


class Lander(DataFreeReplay):
    Settings = LanderSettings
    settings: LanderSettings

    def _anchors(self, encoder: str) -> tuple[Tensor, bool]:
        if encoder == "random":
            return torch.randn(self.shape.class_count, 512), False
        texts = [f"A photo of a {name.replace('_', ' ').replace('-', ' ')}." for name in self.shape.class_names]
        return embed_texts(encoder, texts, "method.text_encoder")

    def initial_state(self) -> Tensors:
        anchors, is_clip = self._anchors(self.settings.text_encoder)
        projection = nn.Linear(self.backbone.width, anchors.shape[1])
        return (
            super().initial_state()
            | grouped(MODEL, {"projection.weight": projection.weight, "projection.bias": projection.bias})
            | grouped(
                "text",
                {"anchors": anchors if is_clip else rescaled(anchors), "origin": torch.tensor([is_clip])},
            )
        )

    def notes(self, state: Tensors) -> list[str]:
        is_clip, encoder = state["text/origin"][-1], self.settings.text_encoder
        shown = Path(encoder).name if is_local_path(encoder) else encoder
        substitute = f"its label anchors come from {shown}, rescaled, in place of CLIP's text encoder"
        return super().notes(state) if is_clip else [substitute, *super().notes(state)]

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        return super().start_task(state, task) | {"best_loss": torch.tensor(math.inf)}

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        if phase.name == MEANS:
            return self.ask_for_means(state)
        return super().broadcast(state, phase) | {"text/anchors": state["text/anchors"][phase.task.classes]}

    def losses(
        self, model: Tensors, images: Tensor, labels: Tensor, replay: Tensor | None, message: Tensors, task: Task
    ) -> Losses:
        settings = self.settings
        current, previous = (1.0, 0.0) if task.is_base else loss_weights(task.start, task.stop)
        features = self.backbone(model, cnn_view(images, self.shape, BRIGHTNESS), train=True)
        bound = bounding_loss(projected(model, features), message["text/anchors"][labels - task.start], settings.radius)
        losses = {
            "cross_entropy": current * task_cross_entropy(head_logits(model, features), labels, task),
            "bounding": current * settings.bounding_weight * bound,
        }
        if replay is not None:
            teacher, view = group_of(message, TEACHER), cnn_view(replay, self.shape)
            own, taught = self.backbone(model, view, train=True), self.backbone(teacher, view)
            losses["distillation"] = previous * distillation_loss(head_logits(model, own), head_logits(teacher, taught))
            losses["feature"] = previous * functional.mse_loss(projected(model, own), projected(teacher, taught))
        return losses

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == MEANS:
            return self.send_means(message, data)
        settings, task = self.settings, phase.task
        model = working_copy(group_of(message, MODEL))
        rate = settings.rate(phase) * (
            settings.final_rate_ratio + (1 - settings.final_rate_ratio) * cosine(phase.round / task.rounds)
        )
        optimiser = sgd(model, rate, settings.momentum, settings.weight_decay, self.backbone)
        replay = None if task.is_base else cycled(message[POOL], settings.replay_batch_size)
        totals = []

        def step(batch: tuple[Tensor, Tensor]) -> Losses:
            losses = self.losses(model, *batch, next(replay) if replay else None, message, task)
            totals.append(torch.stack(list(losses.values())).sum().detach())
            return losses

        logged = descend(optimiser, settings.batches(data, task), step)
        first_epoch = torch.stack(totals[: len(totals) // settings.epochs(task)]).sum()
        return Update(model | {"loss": first_epoch}, None, logged, optimised_values(optimiser))

    def describe_upload(self, phase: Phase) -> Upload:
        return self.describe_means() if phase.name == MEANS else self.describe_model("loss")

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == MEANS:
            return self.start_rows(state, messages, phase.task)
        loss = torch.stack([message["loss"] for message in messages]).sum()
        if loss < state["best_loss"]:  # the loss describes the model that was sent out
            state = state | grouped("best", group_of(state, MODEL)) | {"best_loss": loss}
        return super().aggregate(state, messages, phase)

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        best, state = group_of(state, "best"), without(state, "best")
        if self.settings.keep_best_round and task.rounds > 1:  # a single round would be undone
            state |= grouped(MODEL, best)
        return super().end_task(state, task)

    def for_release(self, state: Tensors) -> Tensors:
        """Also leave out the label embeddings and the lowest loss, which only training uses."""
        return without(super().for_release(state), "text", "best_loss")

    def synthesise(self, teacher: Teacher, state: Tensors, task: Task) -> Tensor:
        settings, anchors = self.settings, state["text/anchors"]
        size = max(settings.synthesis_batch_size, task.stop)  # so that every class appears
        noisy, generator, student = NoisyLayers(size, anchors.shape[1]), self.generator(), Student(teacher, self.shape)
        mean, std = (torch.full((3, 1, 1), start, requires_grad=True) for start in (0.5, 0.2))

        def attempt() -> tuple[Tensor, Losses]:
            images = generator(noisy(anchors[labels]))
            # The learned normalisation takes the place of the network's own, which is undone here.
            view = (cnn_view(images, self.shape) - mean) / std * self.backbone.std + self.backbone.mean
            features, mismatch = teacher.features_and_mismatch(view)
            logits = head_logits(teacher.weights, features)
            bound = bounding_loss(projected(teacher.weights, features), anchors[labels], settings.radius)
            losses = {
                "batch_norm": settings.batch_norm_weight * mismatch,
                "label": settings.label_weight * functional.cross_entropy(logits, labels),
                "bounding": settings.bounding_weight * bound,
            }
            if number >= settings.warm_up + ADVERSARIAL_DELAY:
                losses["adversarial"] = settings.adversarial_weight * adversarial_loss(logits, student.logits(view))
            return images, losses

        def projection_loss(own: Tensor, taught: Tensor) -> Losses:
            gap = functional.mse_loss(projected(student.weights, own), projected(teacher.weights, taught))
            return {"projection": FEATURE_WEIGHT * gap}

        pool = []
        for number in range(1, settings.synthesis_rounds + 1):
            noisy.redraw()
            labels = torch.cat(
                [torch.arange(task.stop).repeat(size // task.stop), torch.randint(task.stop, (size % task.stop,))]
            )
            groups: list[dict[str, Any]] = [
                {"params": [*noisy.parameters(), *generator.parameters()]},
                {"params": [mean, std], "lr": NORMALISATION_RATE},
            ]
            images = best_images(
                torch.optim.Adam(groups, settings.generator_rate, BETAS), settings.synthesis_steps, attempt
            )
            teacher.end_round()
            if number >= settings.warm_up:
                pool.append(images)
            if settings.warm_up <= number < settings.synthesis_rounds:  # after the last round nothing consults it
                student.learn(
                    sgd(student.weights, settings.student_rate, 0.9, 2e-4),
                    torch.cat(pool),
                    settings.student_steps,
                    settings.student_batch_size,
                    settings.student_temperature,
                    projection_loss,
                )
        return torch.cat(pool)
