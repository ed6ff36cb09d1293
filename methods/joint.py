"""Joint: the upper bound. Clients send their images, and after each task the server trains on all of them so far.

So it is neither federated nor incremental. With f an image's feature, m_c class c's mean, m the mean of those, and S
the covariance within classes, whose mean variance is v, it trains a LoRA by Eq. 7 and scores a class by Eq. 8:

    (7)  L = -log softmax(s cos(f, m_c) for all classes so far)[y]
    (8)  cos(W (f - m), W (m_c - m)),  where W = (S + shrinkage v I)^(-1/2)
"""

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import PromptedViT
from ffscil.method import CHUNK, LocalData, Method, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Positive, Rounds
from ffscil.tensors import group_of, grouped

from .fed_avg import new_lora
from .shared.adaptation import Adaptation, AdaptationSettings, anchor_loss, lora_slots
from .shared.augment import vit_view
from .shared.growth import without
from .shared.prototypes import LOGIT_SCALE, class_means, cosines, with_rows
from .shared.reporters import OFFER, assigned, no_reporters, offer, pick_reporters
from .shared.training import Losses, cosine, descend, set_rate, trainable

POOL = "pool"  # each task's images are a group of their own, such as "pool3", so that a checkpoint writes them once
PARTS = ("images", "labels")
LEAST_VARIANCE = 1e-8  # for images that do not vary within their classes, such as single ones


class JointSettings(AdaptationSettings):
    base_epochs: Rounds
    """The server's passes over the base task's images."""
    few_shot_rate: Positive
    """The LoRA's learning rate in each later task."""
    few_shot_epochs: Rounds
    """The server's passes over all images so far, in each later task."""
    shrinkage: Positive
    """The variance that is added in every direction before whitening, as a multiple of the mean variance."""


def whitening(residuals: Tensor, shrinkage: float) -> Tensor:
    """Compute W of Eq. 8, from each feature less its class's mean."""
    exact = residuals.cpu().double()
    variances, axes = torch.linalg.eigh(exact.T @ exact / len(exact))
    added = (shrinkage * variances.mean()).clamp(min=LEAST_VARIANCE)
    return (axes * (variances.clamp(min=0) + added).rsqrt()).float().to(residuals.device)


class Joint(Method):
    Settings = JointSettings
    settings: JointSettings
    backbone: PromptedViT

    def initial_state(self) -> Tensors:
        classes = self.shape.class_count
        return grouped("lora", new_lora(self.backbone, self.settings.rank)) | {
            "means": torch.zeros(classes, self.backbone.width),
            "counts": torch.zeros(classes, dtype=torch.int32),
            "reporter": no_reporters(classes),
        }

    def embed(self, state: Tensors, images: Tensor) -> Tensor:
        adaptation = Adaptation(self.settings, self.shape, self.backbone)
        return adaptation.embed(state, lambda slots: functional.normalize(self.backbone.features(images, slots)))

    # The clients' part: each image travels once.

    def phases(self, task: Task) -> list[Phase]:
        names = [OFFER, "images"] if task.shared_images else ["images"]
        return [Phase(task, task.rounds - 1, name, "participants") for name in names]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        return {"reporter": state["reporter"]} if phase.task.shared_images and phase.name != OFFER else {}

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == OFFER:
            return Update(offer(data))
        data = assigned(data, message["reporter"]) if phase.task.shared_images else data.distinct()
        if not len(data):
            return Update({})
        return Update({"images": data.images(), "labels": data.labels.int()})

    def describe_upload(self, phase: Phase) -> Upload:
        return Upload(offer=True) if phase.name == OFFER else Upload(others=PARTS)

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == OFFER:
            return state | {"reporter": pick_reporters(state["reporter"], messages)}
        if not any(messages):
            return state
        pool = {part: torch.cat([message[part] for message in messages if message]) for part in PARTS}
        return state | grouped(f"{POOL}{phase.task.index}", pool)

    # The server's part.

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        pools = [group_of(state, f"{POOL}{index}") for index in range(task.index + 1)]
        if newest := pools[-1]:  # a task whose classes nobody held brings nothing to learn
            images, labels = (torch.cat([pool[part] for pool in pools if pool]) for part in PARTS)
            state = self.with_means(state, self.features(state, newest["images"]), newest["labels"].long())
            state = self.with_trained_lora(state, images, labels.long(), task)
            state = self.with_classifier(state, self.features(state, images), labels.long())
        if task == self.shape.tasks[-1]:  # so that a finished model, which may be handed on, holds no image
            return self.without_pools(state)
        return state

    def without_pools(self, state: Tensors) -> Tensors:
        return without(state, *(f"{POOL}{task.index}" for task in self.shape.tasks))

    def features(self, state: Tensors, images: Tensor) -> Tensor:
        return torch.cat([self.embed(state, chunk) for chunk in images.split(CHUNK)])

    def with_means(self, state: Tensors, features: Tensor, labels: Tensor) -> Tensors:
        classes, means, counts = class_means(features, labels)
        return state | {
            "means": with_rows(state["means"], classes, means),
            "counts": with_rows(state["counts"], classes, counts.int()),
        }

    def with_trained_lora(self, state: Tensors, images: Tensor, labels: Tensor, task: Task) -> Tensors:
        """Train the LoRA by one softmax over all classes so far (Eq. 7)."""
        settings, lora = self.settings, trainable(group_of(state, "lora"))
        rate = settings.base_rate if task.is_base else settings.few_shot_rate
        epochs = settings.base_epochs if task.is_base else settings.few_shot_epochs
        batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images)).split(settings.batch_size)]
        optimiser = torch.optim.Adam(lora.values(), rate)

        def losses(step: int) -> Losses:
            set_rate(optimiser, rate * cosine(step / len(batches)))
            chosen = batches[step]
            features = self.backbone(vit_view(images[chosen], self.shape, self.backbone.size), lora_slots(lora))
            loss = anchor_loss(features, labels[chosen], state["means"], state["counts"], settings.anchor_scale)
            return {"cross_entropy": loss}

        descend(optimiser, range(len(batches)), losses)
        return state | grouped("lora", {name: factor.detach() for name, factor in lora.items()})

    def with_classifier(self, state: Tensors, features: Tensor, labels: Tensor) -> Tensors:
        """Fit Eq. 8 to the features that the trained network gives all images so far."""
        state = self.with_means(state, features, labels)
        known = state["means"][state["counts"] > 0]
        return state | {
            "centre": known.mean(0) if len(known) > 1 else torch.zeros_like(known[0]),
            "whitening": whitening(features - state["means"][labels], self.settings.shrinkage),
        }

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        features, means = (
            (values - state["centre"]) @ state["whitening"]
            for values in (self.embed(state, images), state["means"][: latest.stop])
        )
        return LOGIT_SCALE * cosines(features, means)

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the images, their counts, and which client sent each class."""
        return without(self.without_pools(state), "counts", "reporter")
