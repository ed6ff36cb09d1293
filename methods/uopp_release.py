"""The nine ways in which UOPP's released code trains otherwise than its paper says, and that code's evaluation.

The release is anwarmaxsum/FFSCIL at commit 413285d. Each difference has a switch, and `follow=release` sets them all.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Adam

from ffscil.method import TRAIN, LocalData, Phase, Section, Task, Tensors, Update, Upload
from ffscil.tensors import group_of, grouped

from .fed_dualp import mixed_across_batch
from .gradnet import HEAD_WIDTH, HEADS, Estimator, GradNet
from .shared.augment import vit_view
from .shared.prompts import HEAD
from .shared.prototypes import LOGIT_SCALE, class_means, cosines, with_rows
from .shared.training import moments_of, restore_moments

if TYPE_CHECKING:  # uopp.py imports this module, and puts the switches in front of the paper's class
    from .uopp import PaperUOPP, UOPPSettings
else:
    PaperUOPP = object


class ReleaseSettings(Section):
    copy_every_round: bool
    """Whether every round overwrites a task's prompt with the last task's, as released. Otherwise it is copied once."""
    few_shot_loss: Literal["episode", "release"] = "episode"
    """With "episode" the loss uses a batch's rectified prototypes, and with "release" the server's fixed ones."""
    gradnet_attention: Literal["plain", "release"] = "plain"
    """With "release", GradNet's attention has ELUs, a small network for its values, dropout and no biases."""
    mirrored_draws: bool = False
    """Whether a base class gives its mean and two vectors mirrored around it, as released, and no Gaussian draw."""
    augmented_prototypes: bool = False
    """Whether prototypes come from augmented images, as released."""
    keep_base_optimiser: bool = False
    """Whether a client keeps Adam's moments between the base task's rounds, as released."""
    local_heads: bool = False
    """Whether each client keeps its own linear head until the last base round averages them, as released."""
    untrained_keys_compete: bool = False
    """Whether the keys of tasks that have not begun can be chosen in testing, as released."""
    mix_prefixes: bool = False
    """Whether key and value prefixes are mixed across a batch, as the release's missing transpose mixes them."""


def mirrored_draws(means: Tensor, variances: Tensor) -> Tensor:
    """Return each mean, and the mean plus and minus up to a third of the squared variance, as (class, 3, feature)."""
    offsets = torch.rand_like(means) / 3 * variances**2
    return torch.stack([means, means + offsets, means - offsets], 1)


def fixed_prototype_loss(logits: Tensor, labels: Tensor, known: Tensor) -> Tensor:
    """Compute the cross-entropy over the `known` classes, up to the batch's largest label."""
    competing = known & (torch.arange(len(known)) <= labels.max())
    return functional.cross_entropy(logits.masked_fill(~competing, -math.inf), labels)


class ReleaseEstimator(Estimator):
    """This estimator has the release's attention: ELUs, a small network for the values, dropout, and no biases."""

    dropout = 0.1

    def add_attention(self, width: int) -> None:
        inner = HEADS * HEAD_WIDTH
        self.query_and_key = nn.Linear(width, 2 * inner, bias=False)
        self.value = nn.Sequential(
            nn.Linear(width, width, bias=False),
            nn.ELU(),
            nn.BatchNorm1d(width, track_running_stats=False),
            nn.Linear(width, inner, bias=False),
            nn.ELU(),
        )
        self.mix = nn.Linear(inner, width, bias=False)

    def project(self, pairs: Tensor) -> Tensor:
        return torch.cat([functional.elu(self.query_and_key(pairs)), self.value(pairs)], 1)


class ReleaseSwitches(PaperUOPP):
    """This mixin replaces a step of the paper's method while its switch is on, and otherwise passes the call on."""

    settings: "UOPPSettings"

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        message = super().broadcast(state, phase)
        if self.settings.copy_every_round and not phase.task.is_base:
            message["prompt"] = state["prompts"][phase.task.index - 1]
        return message

    def training_features(self, prompt: Tensor, images: Tensor) -> Tensor:
        if not self.settings.mix_prefixes:
            return super().training_features(prompt, images)
        return self.backbone(images, self.slots(mixed_across_batch(prompt[None].expand(len(images), *prompt.shape))))

    def client_prototypes(self, prompt: Tensor, data: LocalData, is_global_prompt: bool = False) -> Tensors:
        settings = self.settings
        if not (settings.augmented_prototypes or settings.mix_prefixes):
            return super().client_prototypes(prompt, data, is_global_prompt)
        if settings.mix_prefixes:  # an image's place in its batch matters, so it must not follow from its class
            data = data.subset(torch.randperm(len(data), device="cpu"))

        def features(images: Tensor) -> Tensor:
            view = vit_view(images, self.shape, self.backbone.size) if settings.augmented_prototypes else images
            return self.training_features(prompt, view)

        return self.prototypes_of(data, features)

    def gradnet(self, private: Tensors, estimator: type[Estimator] = Estimator) -> GradNet:
        return super().gradnet(private, ReleaseEstimator if self.settings.gradnet_attention == "release" else estimator)

    def base_draws(self, means: Tensor, variances: Tensor) -> Tensor:
        if self.settings.mirrored_draws:
            return mirrored_draws(means, variances)
        return super().base_draws(means, variances)

    def prototype_loss(
        self, gradnet: GradNet | None, features: Tensor, labels: Tensor, message: Tensors, task: Task
    ) -> Tensor:
        """Under the release's loss, hold the real features alone against prototypes that stay fixed for the round."""
        if self.settings.few_shot_loss != "release":
            return super().prototype_loss(gradnet, features, labels, message, task)
        classes, own_means, _ = class_means(features.detach(), labels)
        prototypes = torch.cat([message["earlier/means"], message["means"]])
        known = torch.cat([message["earlier/known"] & self.settings.static_prototypes, message["known"]])
        prototypes = torch.where(known[:, None], prototypes, with_rows(prototypes, classes, own_means))
        logits = LOGIT_SCALE * cosines(features, prototypes)
        return fixed_prototype_loss(logits, labels, with_rows(known, classes, True))

    def base_round(
        self, learned: Tensors, optimiser: Adam, message: Tensors, private: Tensors, data: LocalData, phase: Phase
    ) -> Update:
        if not (self.settings.keep_base_optimiser and phase.task.is_base):
            return super().base_round(learned, optimiser, message, private, data, phase)
        restore_moments(optimiser, learned, group_of(private, "adam"))
        update = super().base_round(learned, optimiser, message, private, data, phase)
        return replace(update, private=private | grouped("adam", moments_of(optimiser, learned)))

    def has_local_heads(self, phase: Phase) -> bool:
        return self.settings.local_heads and phase.task.is_base and phase.name == TRAIN

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        """With local heads, go on from the client's own head, and send it only in the last round."""
        if not self.has_local_heads(phase):
            return super().client_update(message, private, data, phase)
        update = super().client_update(message | group_of(private, "local"), private, data, phase)
        if phase.is_last_round:
            return update
        upload = dict(update.message)
        head = {name: upload.pop(name) for name in HEAD}
        return replace(update, message=upload, private=(update.private or {}) | grouped("local", head))

    def describe_upload(self, phase: Phase) -> Upload:
        upload = super().describe_upload(phase)
        if self.has_local_heads(phase):  # the head then does not start from its value in the download
            return replace(upload, trained=("prompt", "key"), others=(*upload.others, *HEAD))
        return upload

    def route(self, state: Tensors, images: Tensor, latest: Task, batch_size: int = 1) -> Tensor:
        last_competing = self.shape.tasks[-1] if self.settings.untrained_keys_compete else latest
        return super().route(state, images, last_competing, batch_size)

    def predict_released(
        self, state: Tensors, images: Tensor, latest: Task, batch_size: int, true_task: Task
    ) -> Tensor:
        """Evaluate as the release does: a batch votes for one prompt, and no prototype after its true task competes."""
        routes = self.route(state, images, latest, batch_size)
        prompts = state["prompts"][routes]
        if self.settings.mix_prefixes:  # a single image keeps its own prefixes, so `predict` needs no such step
            prompts = torch.cat([mixed_across_batch(batch) for batch in prompts.split(batch_size)])
        features = self.backbone.features(images, self.slots(prompts))
        by_prototype = self.prototype_logits(state, features, latest)
        by_prototype[:, true_task.stop :] = -math.inf
        return self.dual_head(state, features, by_prototype, routes)
