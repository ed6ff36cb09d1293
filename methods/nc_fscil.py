"""NC-FSCIL (Yang et al., ICLR 2023) under FedAvg: a projector pulls features to a classifier that never trains."""

import math
from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.cnn import FunctionalCNN
from ffscil.backbones.pixels import unit_range
from ffscil.devices import to_device
from ffscil.io import limits
from ffscil.method import TRAIN, LocalData, Method, Phase, Section, Task, Tensors, Update, Upload
from ffscil.settings import Count, Positive, Rounds, Steps, Weight, Width
from ffscil.tensors import group_of, grouped

from .shared.augment import flipped
from .shared.averaging import fed_avg
from .shared.classifier import sgd, working_copy
from .shared.colour_views import colour_view
from .shared.growth import without
from .shared.head_start import (
    MEANS,
    START_COUNTS,
    START_MEANS,
    START_TABLES,
    no_means,
    report_means,
    with_reported_means,
)
from .shared.projectors import START_NOTE, linear_layer, some_of_each_class, steering, through
from .shared.prototypes import LOGIT_SCALE, cosines, means_message, pooled_means, unreported
from .shared.step_rates import cosine_rates, paced, part_of_round
from .shared.training import Losses, descend, optimised_values, trainable

BODY, PROJECTOR = "body", "projector"
FRAME = "frame/vectors"
MEMORY = "memory"  # the phase in which clients report the class means that later tasks replay
LOSS_WEIGHT = 10
MOMENTUM = 0.9
BASE_WARM_UP, FEW_SHOT_WARM_UP = 100, 5  # steps
LAST_RATE_SHARE = 0.01
MIXUP_ALPHA = 0.8
LEAST_CROP_AREA = 0.6


class NCFSCILSettings(Section):
    base_rate: Positive
    """The peak learning rate in the base task."""
    few_shot_rate: Positive
    """The projector's peak learning rate in each later task."""
    base_epochs: Rounds
    """A client's passes over its images in each round of the base task."""
    few_shot_steps: Annotated[list[Steps], Field(min_length=1, max_length=limits.PARTS)]
    """The steps of each later task in turn, which its rounds share. The last value holds for all further tasks."""
    batch_size: Count
    """The number of images in a batch of the base task."""
    few_shot_batch_size: Count
    """The number of features and class means in a batch of a later task."""
    weight_decay: Weight
    """The weight decay of SGD."""
    projector_width: Width
    """The width of the projector's output. It is never less than the number of classes."""
    image_mix_chance: Annotated[float, Field(ge=0, le=1)]
    """The chance that a batch of the base task is mixed, by mixup or CutMix, which are equally likely."""
    feature_mix_chance: Annotated[float, Field(ge=0, le=1)]
    """The chance that a later task's batch has its outputs mixed with a shuffled copy."""
    balance_classes: bool
    """Whether all classes in a later task's batch weigh the same."""
    repeat_novel_means: bool
    """Whether task t replays each novel class's mean t times, and not once."""
    shots_per_pass: Count
    """The most images of each new class that join the class means in the pool from which a batch is drawn."""
    start_from_means: bool
    """Whether the projector starts the base task from a fit to federated class means."""


def equiangular_frame(classes: int, width: int) -> Tensor:
    """Draw the simplex ETF, E = sqrt(K / (K - 1)) U (I - 1 1^T / K), with class c's vector in row c."""
    orthonormal = torch.linalg.qr(torch.rand(width, classes, device="cpu")).Q.T
    return math.sqrt(classes / max(classes - 1, 1)) * (orthonormal - orthonormal.mean(0))


def new_projector(width: int, output_width: int) -> Tensors:
    projector = linear_layer("first", width, 2 * width) | linear_layer("second", 2 * width, 2 * width)
    for layer in ("first", "second"):
        projector |= {f"{layer}.scale": torch.ones(2 * width), f"{layer}.shift": torch.zeros(2 * width)}
    projector |= linear_layer("last", 2 * width, output_width, bias=False)
    return projector | linear_layer("shortcut", width, output_width, bias=False)


def projected(projector: Tensors, features: Tensor) -> Tensor:
    """Compute g(f) = W3 h2 + Ws f, where each h = LReLU(LN(Linear)) of the layer before."""
    hidden = features
    for layer in ("first", "second"):
        scale, shift = projector[f"{layer}.scale"], projector[f"{layer}.shift"]
        normed = functional.layer_norm(through(projector, layer, hidden), scale.shape, scale, shift)
        hidden = functional.leaky_relu(normed, 0.1)
    return through(projector, "last", hidden) + through(projector, "shortcut", features)


def balancing_weights(labels: Tensor) -> Tensor:
    """Compute B / (V n_y), for a batch of B samples and V classes, in which n_y samples have the class y."""
    shares = 1 / (labels[:, None] == labels).sum(1)
    return shares / shares.mean()


def dot_regression(outputs: Tensor, labels: Tensor, frame: Tensor, balanced: bool = False) -> Tensor:
    """Compute the dot-regression loss, 10 mean((z . e_y - 1)^2 / 2), where z is the output at unit length."""
    errors = ((functional.normalize(outputs) * frame[labels]).sum(1) - 1).square() / 2
    if balanced:
        errors = errors * balancing_weights(labels)
    return LOSS_WEIGHT * errors.mean()


def happens(chance: float) -> bool:
    return float(torch.rand((), device="cpu")) < chance


def mixup(images: Tensor, others: Tensor) -> tuple[Tensor, float]:
    """Blend the images with the others, and also return their share in the blends."""
    alpha = torch.tensor(MIXUP_ALPHA, device="cpu")
    share = float(torch.distributions.Beta(alpha, alpha).sample())
    return share * images + (1 - share) * others, share


def cutmix(images: Tensor, others: Tensor) -> tuple[Tensor, float]:
    """Replace one square of the images by the others', and also return the share that is left of them."""
    side = images.shape[-1]
    area, row, column = torch.rand(3, device="cpu").tolist()  # Beta(1, 1) is uniform
    reach = int(side * math.sqrt(area)) // 2
    rows, columns = (slice(max(0, int(at * side) - reach), int(at * side) + reach) for at in (row, column))
    mixed, patch = images.clone(), others[..., rows, columns]
    mixed[..., rows, columns] = patch
    return mixed, 1 - patch.shape[-2] * patch.shape[-1] / side**2


class NCFSCIL(Method):
    Settings = NCFSCILSettings
    settings: NCFSCILSettings
    backbone: FunctionalCNN

    def initial_state(self) -> Tensors:
        classes, width = self.shape.class_count, self.backbone.width
        output_width = max(self.settings.projector_width, classes)  # U needs a dimension for each class
        projector = new_projector(width, output_width)
        state = {"means": torch.zeros(classes, width), "counts": torch.zeros(classes, dtype=torch.int32)}
        state[FRAME] = equiangular_frame(classes, output_width).to(state["means"].device)
        if self.settings.start_from_means:  # random output maps would add noise as long as the fitted outputs
            projector |= {name: torch.zeros_like(projector[name]) for name in ("last.weight", "shortcut.weight")}
            state |= no_means(self.shape.tasks[0].ways, width)
        return state | grouped(BODY, self.backbone.initial_weights()) | grouped(PROJECTOR, projector)

    def notes(self, state: Tensors) -> list[str]:
        return [START_NOTE] if self.settings.start_from_means else []

    def phases(self, task: Task) -> list[Phase]:
        if not task.is_base:
            return [Phase(task, index, name) for index in range(task.rounds) for name in (MEMORY, TRAIN)]
        names = (MEANS, TRAIN) if self.settings.start_from_means else (TRAIN,)
        rounds = [Phase(task, index, name) for index in range(task.rounds) for name in names]
        return [*rounds, Phase(task, task.rounds - 1, MEMORY, "participants")]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        message, seen = grouped(BODY, group_of(state, BODY)), slice(phase.task.stop)
        if phase.name == MEANS:
            return message | {START_COUNTS: state[START_COUNTS]}
        if phase.name == MEMORY:
            return message | {"counts": state["counts"][seen]}
        message |= grouped(PROJECTOR, group_of(state, PROJECTOR)) | {FRAME: state[FRAME]}
        if phase.task.is_base:
            return message
        return message | grouped(MEMORY, {"means": state["means"][seen], "counts": state["counts"][seen]})

    def frozen_features(self, known: Tensors, images: Tensor) -> Tensor:
        return self.backbone.features(group_of(known, BODY), images)

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == MEANS:
            return report_means(message, data, lambda images: self.frozen_features(message, images))
        if phase.name == MEMORY:
            fresh, private = unreported(data, private, message["counts"], phase.task)
            if not len(fresh):
                return Update({})
            features = fresh.map(lambda images: self.frozen_features(message, images))
            return Update(means_message(features, fresh.labels), private)
        train = self._train_network if phase.task.is_base else self._train_projector
        return train(message, data.sample(), phase)

    def describe_upload(self, phase: Phase) -> Upload:
        if phase.name != TRAIN:
            return Upload(features=self.frozen_features)
        groups = (BODY, PROJECTOR) if phase.task.is_base else (PROJECTOR,)
        return Upload(trained=[f"{group}/*" for group in groups], weight="samples")

    def _train_network(self, message: Tensors, sample: LocalData, phase: Phase) -> Update:
        settings, rounds = self.settings, phase.task.rounds
        body, projector = working_copy(group_of(message, BODY)), trainable(group_of(message, PROJECTOR))
        optimiser = sgd(body | projector, settings.base_rate, MOMENTUM, settings.weight_decay, self.backbone)

        def losses(batch: tuple[Tensor, Tensor]) -> Losses:
            images, labels = batch
            view, partners, share = self._view(images), torch.randperm(len(labels)), 1.0
            if happens(settings.image_mix_chance):
                view, share = (mixup if happens(0.5) else cutmix)(view, view[partners])
            outputs = projected(projector, self.backbone(body, view, train=True))
            own, other = (dot_regression(outputs, wanted, message[FRAME]) for wanted in (labels, labels[partners]))
            return {"dot_regression": share * own + (1 - share) * other}

        steps = rounds * settings.base_epochs * math.ceil(len(sample) / settings.batch_size)
        rates = cosine_rates(settings.base_rate, steps, BASE_WARM_UP, LAST_RATE_SHARE)
        batches = (batch for _ in range(settings.base_epochs) for batch in sample.batches(settings.batch_size))
        logged = descend(optimiser, paced(optimiser, part_of_round(rates, phase.round, rounds), batches), losses)
        upload = grouped(BODY, body) | grouped(PROJECTOR, projector) | {"samples": torch.tensor(float(len(sample)))}
        return Update(upload, None, logged, optimised_values(optimiser))

    def _view(self, images: Tensor) -> Tensor:
        if self.shape.augment == "crop":
            return colour_view(images, self.shape, LEAST_CROP_AREA)
        return unit_range(flipped(images, self.shape) if self.shape.augment == "flip" else images)

    def _train_projector(self, message: Tensors, sample: LocalData, phase: Phase) -> Update:
        settings, task = self.settings, phase.task
        projector = trainable(group_of(message, PROJECTOR))
        optimiser = sgd(projector, settings.few_shot_rate, MOMENTUM, settings.weight_decay)

        def losses(batch: tuple[Tensor, Tensor]) -> Losses:
            features, labels = batch
            outputs, wanted = projected(projector, features), [labels]
            if happens(settings.feature_mix_chance):
                partners = torch.randperm(len(labels))
                outputs, wanted = (outputs + outputs[partners]) / 2, [labels, labels[partners]]
            terms = [dot_regression(outputs, one, message[FRAME], settings.balance_classes) for one in wanted]
            return {"dot_regression": torch.stack(terms).mean()}

        steps = settings.few_shot_steps[min(task.index, len(settings.few_shot_steps)) - 1]
        rates = cosine_rates(settings.few_shot_rate, max(steps, task.rounds), FEW_SHOT_WARM_UP, LAST_RATE_SHARE)
        batches = self._feature_batches(message, sample, task)
        logged = descend(optimiser, paced(optimiser, part_of_round(rates, phase.round, task.rounds), batches), losses)
        upload = grouped(PROJECTOR, projector) | {"samples": torch.tensor(float(len(sample)))}
        return Update(upload, None, logged, optimised_values(optimiser))

    def replayed_classes(self, counts: Tensor, held: Tensor, task: Task) -> Tensor:
        """List the class of each mean that a pass replays, among them the task's classes that the client lacks."""
        known = counts.nonzero()[:, 0]
        replayed = known[~torch.isin(known, held)]
        if not self.settings.repeat_novel_means:
            return replayed
        return replayed.repeat_interleave(torch.where(replayed < self.shape.tasks[0].stop, 1, task.index))

    def _feature_batches(self, message: Tensors, sample: LocalData, task: Task) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches without end. Each is a random part of the shots and the replayed means."""
        settings, own_labels = self.settings, sample.labels.cpu()
        replayed = self.replayed_classes(message[f"{MEMORY}/counts"].cpu(), own_labels, task)
        replayed = to_device(replayed, sample.labels.device)
        shots = sample.map(lambda images: self.frozen_features(message, images))
        features, labels = (
            torch.cat([shots, message[f"{MEMORY}/means"][replayed]]),
            torch.cat([sample.labels, replayed]),
        )
        means = torch.arange(len(shots), len(features), device="cpu")
        while True:
            pool = torch.cat([some_of_each_class(own_labels, settings.shots_per_pass), means])
            chosen = pool[torch.randperm(len(pool), device="cpu")[: settings.few_shot_batch_size]]
            chosen = to_device(chosen, features.device)
            yield features[chosen], labels[chosen]

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return state | fed_avg(messages, weight="samples")
        if phase.name == MEANS:
            return self._fitted_start(state, messages, phase.task)
        means, counts = pooled_means(state["means"], state["counts"], messages, phase.task)
        return state | {"means": means, "counts": counts}

    def _fitted_start(self, state: Tensors, messages: list[Tensors], task: Task) -> Tensors:
        """Fit the shortcut so that it takes a class's mean to its vector, when the class is first reported."""
        if not any(messages):
            return state
        after, shortcut = with_reported_means(state, messages, task), f"{PROJECTOR}/shortcut.weight"
        known = (after[START_COUNTS] > 0).nonzero()[:, 0]
        means = after[START_MEANS][known]
        outputs = projected(group_of(state, PROJECTOR), means)
        change = steering(means, outputs, state[FRAME][known], state[START_COUNTS][known] == 0)
        return after | {shortcut: state[shortcut] + change}

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        outputs = projected(group_of(state, PROJECTOR), self.frozen_features(state, images))
        return LOGIT_SCALE * cosines(outputs, state[FRAME][: latest.stop])

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the class means, which only training uses."""
        return without(state, "means", "counts", *START_TABLES)
