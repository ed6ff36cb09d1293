"""S3C (Kalla and Biswas, ECCV 2022) under FedAvg: a stochastic cosine head over classes and rotations."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from ffscil.backbones.cnn import FunctionalCNN
from ffscil.devices import to_device
from ffscil.method import TRAIN, LocalData, Method, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Weight
from ffscil.tensors import group_of, grouped

from .shared.augment import cnn_view
from .shared.averaging import fed_avg
from .shared.classifier import sgd, working_copy
from .shared.growth import without
from .shared.head_start import (
    MEANS,
    MEANS_NOTE,
    START_COUNTS,
    START_MEANS,
    START_TABLES,
    HeadStartSettings,
    no_means,
    report_means,
    with_means_phases,
    with_reported_means,
)
from .shared.prototypes import cosines, means_message, pooled_means, unreported, with_rows
from .shared.training import Losses, descend, optimised_values, trainable

ROTATIONS = 4
LOGIT_SCALE = 16
BODY = "body"  # the CNN and its attention block
HEAD = ("mu", "s")  # each (class, rotation, feature)
DECAY_AT = (0.6, 0.8)  # of the base task's rounds


class S3CSettings(HeadStartSettings):
    prototype_weight: Weight
    """The weight of the loss on the old classes' prototypes, in later tasks."""
    weight_decay: Weight
    """The weight decay of SGD in the base task."""
    attention_from_zero: bool = False
    """Whether the attention block's output map starts at zero, so that it first adds nothing to a feature."""


def rotated(images: Tensor) -> Tensor:
    """Turn each image four ways. Image i's r-th quarter turn is at 4 i + r."""
    return torch.stack([images.rot90(turns, (2, 3)) for turns in range(ROTATIONS)], 1).flatten(0, 1)


def rotation_labels(labels: Tensor) -> Tensor:
    return (ROTATIONS * labels[:, None] + torch.arange(ROTATIONS)).flatten()


def attend(body: Tensors, pooled: Tensor, train: bool) -> Tensor:
    """Apply attention over a single token, which leaves only the value and output maps."""
    values = pooled @ body["attention.value"].T * functional.dropout(torch.ones(len(pooled), 1), 0.1, train)
    output = functional.dropout(functional.linear(values, body["attention.output"], body["attention.bias"]), 0.5, train)
    return functional.layer_norm(pooled + output, pooled.shape[1:], body["attention.scale"], body["attention.shift"])


def sampled_rows(head: Tensors) -> Tensor:
    """Draw the head's rows, w = mu + softplus(s - 4) eps. Class c's rotation r has row 4 c + r."""
    return (head["mu"] + functional.softplus(head["s"] - 4) * torch.randn_like(head["mu"])).flatten(0, 1)


class FedS3C(Method):
    Settings = S3CSettings
    settings: S3CSettings
    backbone: FunctionalCNN

    def initial_state(self) -> Tensors:
        classes, width = self.shape.class_count, self.backbone.width
        attention = {
            "attention.value": torch.randn(width, width) / width**0.5,
            "attention.output": nn.init.xavier_normal_(torch.empty(width, width)),
            "attention.bias": torch.zeros(width),
            "attention.scale": torch.ones(width),
            "attention.shift": torch.zeros(width),
        }
        if self.settings.attention_from_zero:  # a random output map adds noise as long as the feature itself
            attention["attention.output"] = torch.zeros(width, width)
        state = grouped(BODY, self.backbone.initial_weights() | attention) | {
            "mu": 0.01 * torch.randn(classes, ROTATIONS, width),
            "s": torch.zeros(classes, ROTATIONS, width),
            "prototypes": torch.zeros(classes, width),
            "counts": torch.zeros(classes, dtype=torch.int32),
        }
        if self.settings.start_from_means:
            state |= no_means(self.shape.tasks[0].ways, ROTATIONS, width)
        return state

    def notes(self, state: Tensors) -> list[str]:
        notes = [MEANS_NOTE] if self.settings.start_from_means else []
        if self.settings.attention_from_zero:
            notes.append("the output map of its attention block starts at zero (method.attention_from_zero)")
        return notes

    def phases(self, task: Task) -> list[Phase]:
        if task.is_base:
            rounds = with_means_phases(super().phases(task), self.settings)
            return [*rounds, Phase(task, task.rounds - 1, "centroids", "participants")]
        return [Phase(task, index, name) for index in range(task.rounds) for name in ("centroids", TRAIN)]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        task, message = phase.task, grouped(BODY, group_of(state, BODY))
        if phase.name == MEANS:
            return message | {START_COUNTS: state[START_COUNTS]}
        if phase.name != TRAIN:
            return message | {"counts": state["counts"][: task.stop]}
        known = state["counts"][: task.start] > 0
        earlier = {"prototypes": state["prototypes"][: task.start][known], "classes": known.nonzero()[:, 0]}
        return message | {name: state[name][: task.stop] for name in HEAD} | grouped("earlier", earlier)

    def frozen_features(self, body: Tensors, images: Tensor, train: bool = False) -> Tensor:
        """Compute the features of every rotation under the frozen CNN, as (image, rotation, feature)."""
        return attend(body, self.backbone.features(body, rotated(images)), train).unflatten(0, (-1, ROTATIONS))

    def upright_features(self, body: Tensors, images: Tensor) -> Tensor:
        """Compute the features of the unrotated images, as (image, 1, feature)."""
        return attend(body, self.backbone.features(body, images), False)[:, None]

    def losses(self, head: Tensors, features: Tensor, labels: Tensor, message: Tensors) -> Losses:
        rows = sampled_rows(head)
        losses = {"s3c": functional.cross_entropy(LOGIT_SCALE * cosines(features, rows), rotation_labels(labels))}
        if len(old := message["earlier/classes"]):
            on_prototypes = functional.cross_entropy(
                LOGIT_SCALE * cosines(message["earlier/prototypes"], rows), ROTATIONS * old
            )
            losses["prototype"] = self.settings.prototype_weight * on_prototypes
        return losses

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        settings, task, body = self.settings, phase.task, group_of(message, BODY)
        if phase.name == MEANS:
            return report_means(message, data, lambda images: self.frozen_features(body, images))
        if phase.name != TRAIN:
            return self._centroids(body, private, data, message["counts"], task)

        head = trainable({name: message[name] for name in HEAD})
        if task.is_base:
            body = working_copy(body)
            rate = settings.base_rate * 0.1 ** sum(phase.round >= share * task.rounds for share in DECAY_AT)
            optimiser = sgd(body | head, rate, 0.9, settings.weight_decay, self.backbone, nesterov=True)
        else:
            optimiser = torch.optim.SGD(head.values(), settings.few_shot_rate, momentum=0.9, dampening=0.9)

        def step(batch: tuple[Tensor, Tensor]) -> Losses:
            pooled, labels = batch
            return self.losses(head, attend(body, pooled, train=True), labels, message)

        batches = self._trained_batches if task.is_base else self._frozen_batches
        logged = descend(optimiser, batches(body, data, task), step)
        upload = (
            head | (grouped(BODY, body) if task.is_base else {}) | {"samples": torch.tensor(float(len(data.sample())))}
        )
        return Update(upload, None, logged, optimised_values(optimiser))

    def describe_upload(self, phase: Phase) -> Upload:
        if phase.name == TRAIN:
            return Upload(trained=(*HEAD, f"{BODY}/*") if phase.task.is_base else HEAD, weight="samples")
        features = self.upright_features if phase.name != MEANS and phase.task.is_base else self.frozen_features
        return Upload(features=lambda message, images: features(group_of(message, BODY), images))

    def _trained_batches(self, body: Tensors, data: LocalData, task: Task) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the CNN's output for each rotation of each image, and the images' labels."""
        for images, labels in self.settings.batches(data, task):
            yield self.backbone(body, rotated(cnn_view(images, self.shape)), train=True), labels

    def _frozen_batches(self, body: Tensors, data: LocalData, task: Task) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the frozen CNN's outputs and the labels. With no augmentation, one look-up serves the whole round."""
        sample = data.sample()
        pooled = sample.map(lambda images: self.backbone.features(body, rotated(images)).unflatten(0, (-1, ROTATIONS)))
        for _ in range(self.settings.epochs(task)):
            for positions in self.settings.batch_positions(sample, task):
                chosen = to_device(positions, pooled.device)
                yield pooled[chosen].flatten(0, 1), sample.labels[chosen]

    def _start_rows(self, state: Tensors, messages: list[Tensors], task: Task) -> Tensors:
        """Start a base class's rows at its centroids when it is first reported, as later rows start."""
        after = with_reported_means(state, messages, task)
        first = ((state[START_COUNTS] == 0) & (after[START_COUNTS] > 0)).nonzero()[:, 0]
        return after | {"mu": with_rows(state["mu"], first, after[START_MEANS][first])}

    def _centroids(self, body: Tensors, private: Tensors, data: LocalData, counts: Tensor, task: Task) -> Update:
        fresh, private = unreported(data, private, counts, task)
        if not len(fresh):
            return Update({})
        if task.is_base:  # base rows are learned, so only the unrotated prototype is needed
            features = fresh.map(lambda images: self.upright_features(body, images))
        else:
            features = fresh.map(lambda images: self.frozen_features(body, images))
        return Update(means_message(features, fresh.labels), private)

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        task = phase.task
        if phase.name == MEANS:
            return self._start_rows(state, messages, task)
        if phase.name == TRAIN:
            merged = fed_avg(messages, weight="samples")
            return state | merged | {name: with_rows(state[name], slice(task.stop), merged[name]) for name in HEAD}
        upright = [message | {"means": message["means"][:, 0]} for message in messages if message]
        prototypes, counts = pooled_means(state["prototypes"], state["counts"], upright, task)
        mu = state["mu"]
        if not task.is_base:  # only on a class's first report, since a later one would erase the fine-tuning
            centroids, _ = pooled_means(torch.zeros_like(mu), torch.zeros_like(counts), messages, task)
            mu = torch.where(((state["counts"] == 0) & (counts > 0))[:, None, None], centroids, mu)
        return state | {"prototypes": prototypes, "counts": counts, "mu": mu}

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        features = self.frozen_features(group_of(state, BODY), images)
        return LOGIT_SCALE * cosines(features.transpose(0, 1), state["mu"][: latest.stop].transpose(0, 1)).mean(0)

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the class means and the head's variances, which only training uses."""
        return without(state, "prototypes", "counts", "s", *START_TABLES)
