"""PILoRA (Guo et al., ECCV 2024): one LoRA per task, summed, and learned prototypes that the server re-weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import PromptedViT, Slots
from ffscil.method import LocalData, Method, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Parts, Positive, Weight
from ffscil.tensors import grouped

from .shared.augment import brightened, flipped
from .shared.averaging import fed_avg
from .shared.prototypes import class_means, with_rows
from .shared.rows import seen_scores
from .shared.training import Losses, TrainingSettings, cosine, descend, optimised_values, trainable

BLOCK = 0
BRIGHTNESS = 0.247
REWEIGHTING_TEMPERATURE = 0.2


class PILoRASettings(TrainingSettings):
    lora_rate_ratio: Positive
    """The LoRA's learning rate, as a multiple of the prototypes', which base_rate and few_shot_rate give."""
    rank: Parts
    """The rank of each task's LoRA, on the first block's query and value."""
    weight_decay: Weight
    """The weight decay of Adam."""
    compactness_weight: Weight
    """The weight of the loss on a feature's distance to its class's prototype."""
    orthogonality_weight: Weight
    """The weight of the loss that keeps a task's LoRA orthogonal to the earlier tasks'."""
    sparsity_weight: Weight
    """The weight of the L1 penalty on the LoRA's factor A."""
    sum_loras: bool
    """Whether the tasks' LoRAs are summed. As released, a task trains under its own and tests use the base task's."""
    untrained_rows_compete: bool = False
    """Whether classes that have not arrived can win a test image, as released."""


def distances(features: Tensor, prototypes: Tensor) -> Tensor:
    return ((features[:, None] - prototypes) ** 2).mean(2).clamp(min=1e-12).sqrt()


def orthogonality_loss(earlier: Tensor, current: Tensor) -> Tensor:
    """Compute L_ort, for A of shape (task, query/value, rank, width) and (query/value, rank, width)."""
    return (earlier @ current.mT).abs().sum()


def client_weights(prototypes: Tensor, means: Tensor) -> Tensor:
    """Weight each client's prototype of one class by its nearness to the holders' mean features."""
    closeness = 1 / (prototypes[:, None] - means).norm(dim=2).sum(1).clamp(min=1e-12)
    extent = (closeness.max() - closeness.min()).clamp(min=1e-30)  # equal distances give equal weights
    return ((closeness - closeness.min()) / extent / REWEIGHTING_TEMPERATURE).softmax(0)


class PILoRA(Method):
    Settings = PILoRASettings
    settings: PILoRASettings
    backbone: PromptedViT

    def initial_state(self) -> Tensors:
        tasks, rank, width = len(self.shape.tasks), self.settings.rank, self.backbone.width
        return {
            "down": torch.empty(tasks, 2, rank, width).uniform_(-(width**-0.5), width**-0.5),  # A
            "up": torch.zeros(tasks, 2, width, rank),  # B
            "prototypes": 0.1 * torch.randn(self.shape.class_count, width),
        }

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        task = phase.task
        own = {
            "down": state["down"][task.index],
            "up": state["up"][task.index],
            "prototypes": state["prototypes"][task.classes],
        }
        frozen = {
            "down": state["down"][: task.index],
            "up": state["up"][: task.index],
            "earlier": state["prototypes"][: task.start],
            "later": state["prototypes"][task.stop :],
        }
        return own | grouped("frozen", frozen)

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        settings, task = self.settings, phase.task
        learned = trainable({name: message[name] for name in ("down", "up", "prototypes")})
        rate = settings.rate(phase) * cosine(max(phase.round - 1, 0) / task.rounds)
        lora: dict[str, Any] = {"params": [learned["down"], learned["up"]], "lr": rate * settings.lora_rate_ratio}
        optimiser = torch.optim.Adam(
            [{"params": [learned["prototypes"]]}, lora], rate, weight_decay=settings.weight_decay
        )
        passes: list[tuple[Tensor, Tensor]] = []

        def losses(batch: tuple[Tensor, Tensor]) -> Losses:
            images, labels = batch
            down, up = learned["down"], learned["up"]
            if settings.sum_loras:
                down, up = down + message["frozen/down"].sum(0), up + message["frozen/up"].sum(0)
            view = images if self.shape.augment == "none" else brightened(flipped(images, self.shape), BRIGHTNESS)
            features = self.backbone(view, Slots(lora={BLOCK: (down, up)}))
            passes.append((features.detach(), labels))
            to_prototypes = distances(
                features, torch.cat([message["frozen/earlier"], learned["prototypes"], message["frozen/later"]])
            )
            return {
                "cross_entropy": functional.cross_entropy(-to_prototypes, labels),
                "compactness": settings.compactness_weight * to_prototypes.gather(1, labels[:, None]).mean(),
                "orthogonality": settings.orthogonality_weight
                * orthogonality_loss(message["frozen/down"], learned["down"]),
                "sparsity": settings.sparsity_weight * learned["down"].abs().sum(),
            }

        logged = descend(optimiser, settings.batches(data, task), losses)
        classes, means, _ = class_means(*map(torch.cat, zip(*passes, strict=True)))
        upload = learned | {
            "classes": classes.int(),
            "means": means,
            "samples": torch.tensor(float(len(data.sample()))),
        }
        return Update(upload, None, logged, optimised_values(optimiser))

    def describe_upload(self, phase: Phase) -> Upload:
        return Upload(trained=("down", "up", "prototypes"), weight="samples", others=("classes", "means"))

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        task = phase.task
        factors = fed_avg(messages, ("down", "up"), "samples")
        merged = []
        for offset, proposed in enumerate(torch.stack([message["prototypes"] for message in messages], 1)):
            means = torch.cat([message["means"][message["classes"] == task.start + offset] for message in messages])
            merged.append(client_weights(proposed, means) @ proposed)
        prototypes = with_rows(state["prototypes"], task.classes, torch.stack(merged))
        return {name: with_rows(state[name], task.index, factors[name]) for name in factors} | {
            "prototypes": prototypes
        }

    def _test_features(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        tasks = latest.index + 1 if self.settings.sum_loras else 1
        slots = Slots(lora={BLOCK: (state["down"][:tasks].sum(0), state["up"][:tasks].sum(0))})
        return self.backbone.features(images, slots)

    def embed(self, state: Tensors, images: Tensor) -> Tensor:
        """Compute the features that the finished model classifies."""
        return self._test_features(state, images, self.shape.tasks[-1])

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        scores = -distances(self._test_features(state, images, latest), state["prototypes"])
        return seen_scores(scores, latest, self.settings.untrained_rows_compete)
