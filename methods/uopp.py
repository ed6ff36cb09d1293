"""UOPP: Unified Optimized Prototype Prompt (Ma'sum et al., ICLR 2025). Equation numbers are the paper's."""

import math
from functools import partial
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import PromptedViT, Slots
from ffscil.io import limits
from ffscil.method import TRAIN, LocalData, Method, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Parts, Positive, Steps, Weight
from ffscil.tensors import group_of, grouped

from .fed_dualp import mixed_across_batch
from .gradnet import GradNet
from .shared.augment import vit_view
from .shared.averaging import fed_avg
from .shared.growth import with_empty_rows, with_room
from .shared.prompts import (
    KeyedPromptSettings,
    by_block,
    choose,
    head_logits,
    linear_head,
    refine_keys,
    task_cross_entropy,
    uniform,
)
from .shared.prototypes import class_means, cosines, with_rows
from .shared.rows import CENTRED_NOTE, with_centred_rows
from .shared.training import Losses, descend, moments_of, optimised_values, restore_moments, trainable
from .shared.views import PromptBatch, prompt_batches
from .uopp_release import fixed_prototype_loss, mirrored_draws

LOGIT_SCALE = 10
HEAD = ("head.weight", "head.bias")


class UOPPSettings(KeyedPromptSettings):
    prompt_blocks: Parts
    base_draws: Parts
    episode_draws: Parts
    gradnet_rate: Positive
    gradnet_gate: Weight
    gradnet_estimators: Parts
    gradnet_width: Annotated[int, Field(ge=0, le=limits.WIDTH)]
    ode_steps: Steps
    ode_adjoint: bool
    static_prototypes: bool
    rectify: bool
    linear_head: bool
    prototype_head: bool
    copy_every_round: bool
    few_shot_loss: Literal["episode", "release"] = "episode"
    gradnet_attention: Literal["plain", "release"] = "plain"
    mirrored_draws: bool = False
    augmented_prototypes: bool = False
    keep_base_optimiser: bool = False
    local_heads: bool = False
    untrained_keys_compete: bool = False
    mix_prefixes: bool = False
    centre_rows: bool = False

    @model_validator(mode="after")
    def _has_a_head(self) -> Self:
        if not (self.linear_head or self.prototype_head):
            raise ValueError("method.linear_head and method.prototype_head are both off. Keep one of them")
        return self


def static_prototypes(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Eq. 2 and 3: the classes present, their means and their variances."""
    classes, means, _ = class_means(features, labels)
    deviations = features - (labels[:, None] == classes).to(features.dtype) @ means
    return classes, means, class_means(deviations**2, labels)[1]


def draw(means: Tensor, variances: Tensor, count: int) -> Tensor:
    """(class, draw, feature)."""
    return means[:, None] + variances[:, None].sqrt() * torch.randn(len(means), count, means.shape[1])


def merge_prototypes(state: Tensors, messages: list[Tensors]) -> Tensors:
    """Eq. 8 on first and second moments, for each class over the clients that sent it."""
    total = torch.zeros(len(state["means"]), 1)
    means, spread = torch.zeros_like(state["means"]), torch.zeros_like(state["means"])
    for message in messages:
        total[message["classes"].long()] += message["weight"]
        means[message["classes"].long()] += message["weight"] * message["means"]
    sent = total > 0
    means = means / total.clamp(min=1)
    for message in messages:
        classes = message["classes"].long()
        spread[classes] += message["weight"] * (message["variances"] + (message["means"] - means[classes]) ** 2)
    return {
        "means": torch.where(sent, means, state["means"]),
        "variances": torch.where(sent, spread / total.clamp(min=1), state["variances"]),
        "known": state["known"] | sent[:, 0],
    }


class UOPP(Method):
    Settings = UOPPSettings
    settings: UOPPSettings
    backbone: PromptedViT

    def check(self) -> None:
        self.backbone.require_blocks(self.settings.prompt_blocks)

    def initial_state(self) -> Tensors:
        settings, width = self.settings, self.backbone.width
        tasks, classes = len(self.shape.tasks), self.shape.class_count
        return linear_head(self.shape.tasks[0].ways, width) | {
            "prompts": uniform(tasks, settings.prompt_blocks, 2, settings.prompt_length, width),
            "keys": uniform(tasks, width),
            "means": torch.zeros(classes, width),
            "variances": torch.zeros(classes, width),
            "known": torch.zeros(classes, dtype=torch.bool),
        }

    def grow(self, state: Tensors, task: Task) -> Tensors:
        return with_room(state, task, "means", "variances", "known") | {
            "prompts": with_empty_rows(state["prompts"], 1),  # `start_task` fills it
            "keys": torch.cat([state["keys"], uniform(1, self.backbone.width)]),
        }

    def without_images(self, state: Tensors, data: LocalData, counts: Tensor) -> Tensors:
        """The images leave their prototypes. Prompts, keys and the linear head stay as they were trained."""
        means = state["means"]
        for task in self.shape.tasks:
            own = data.subset((data.labels >= task.start) & (data.labels < task.stop))
            if len(own) and self._uses_prototypes(task):
                slots = self._slots(state["prompts"][task.index][None])
                classes, left_out, sizes = class_means(
                    own.map(partial(self.backbone.features, slots=slots)), own.labels
                )
                share = (sizes / (counts[classes] - sizes))[:, None]
                means = with_rows(means, classes, means[classes] + share * (means[classes] - left_out))
        return state | {"means": means}

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        if task.is_base:
            return state
        state = state | {"prompts": with_rows(state["prompts"], task.index, state["prompts"][task.index - 1])}
        if not self.settings.prototype_head:
            rows = linear_head(task.ways, self.backbone.width)
            state |= {name: torch.cat([state[name], rows[name]]) for name in HEAD}
        return state

    def _trains_linear_head(self, task: Task) -> bool:
        return task.is_base or not self.settings.prototype_head

    def _uses_prototypes(self, task: Task) -> bool:
        return task.is_base or self.settings.prototype_head

    def phases(self, task: Task) -> list[Phase]:
        first = [Phase(task, 0, "prototypes")] if self._uses_prototypes(task) else []
        return first + super().phases(task)

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        task = phase.task
        copied = self.settings.copy_every_round and not task.is_base
        message = {"prompt": state["prompts"][task.index - 1 if copied else task.index]}
        if phase.name != TRAIN:
            return message
        message["key"] = state["keys"][task.index]
        if self._trains_linear_head(task):
            message |= {name: state[name] for name in HEAD}
        if self._uses_prototypes(task):
            message |= {name: state[name][task.classes] for name in ("means", "variances", "known")}
        if not self._trains_linear_head(task):
            base = self.shape.tasks[0].classes
            # One shot has no variance, so draws never vary less than the base classes do on average.
            floor = state["variances"][base][state["known"][base]].mean(0)
            earlier = {"means": state["means"][: task.start], "known": state["known"][: task.start], "floor": floor}
            message |= grouped("earlier", earlier)
        return message

    # Clients

    def _slots(self, prompts: Tensor) -> Slots:
        return Slots(prefixes=by_block(prompts, range(self.settings.prompt_blocks)))

    def _batch_features(self, prompt: Tensor, images: Tensor) -> Tensor:
        """Of one training batch, and never remembered: no client's prompt comes again."""
        prompts = prompt[None]
        if self.settings.mix_prefixes:
            prompts = mixed_across_batch(prompts.expand(len(images), *prompt.shape))
        return self.backbone(images, self._slots(prompts))

    def _prototypes(self, prompt: Tensor, data: LocalData, is_global_prompt: bool = False) -> Tensors:
        def features_of(images: Tensor) -> Tensor:
            if self.settings.augmented_prototypes:
                return self._batch_features(prompt, vit_view(images, self.shape, self.backbone.size))
            if is_global_prompt and not self.settings.mix_prefixes:  # so other clients need the same features
                return self.backbone.features(images, self._slots(prompt[None]))
            return self._batch_features(prompt, images)

        if self.settings.mix_prefixes:  # an image's place in its batch matters, so it must not follow from its class
            data = data.subset(torch.randperm(len(data), device="cpu"))
        classes, means, variances = static_prototypes(data.map(features_of), data.labels)
        return {"classes": classes.int(), "means": means, "variances": variances}

    def _gradnet(self, private: Tensors) -> GradNet:
        settings, width = self.settings, self.backbone.width
        gradnet = GradNet(
            width,
            max(task.ways for task in self.shape.tasks[1:]),
            settings.gradnet_estimators,
            settings.gradnet_width or width,
            settings.gradnet_gate,
            as_released=settings.gradnet_attention == "release",
        )
        if stored := group_of(private, "gradnet"):
            gradnet.load_state_dict(stored)
        return gradnet

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        settings, task = self.settings, phase.task
        if phase.name != TRAIN:
            prototypes = self._prototypes(message["prompt"], data.sample(), is_global_prompt=True)
            return Update(prototypes | {"weight": torch.tensor(1.0)})

        received = {name: message[name] for name in ("prompt", "key", *HEAD) if name in message}
        learned = trainable(received | group_of(private, "local") if task.is_base else received)
        groups: list[dict[str, Any]] = [{"params": list(learned.values())}]
        gradnet = self._gradnet(private) if settings.rectify and not self._trains_linear_head(task) else None
        if gradnet is not None:
            groups.append({"params": list(gradnet.parameters()), "lr": settings.gradnet_rate})
        optimiser = torch.optim.Adam(groups, settings.rate(phase))
        if task.is_base:
            restore_moments(optimiser, learned, group_of(private, "adam"))
        queries = []

        def matching_loss(query: Tensor) -> Tensor:
            return settings.match_weight * (1 - cosines(query, learned["key"][None]).mean())

        def losses(batch: PromptBatch) -> Losses:
            queries.append(batch.query)
            features = self._batch_features(learned["prompt"], batch.view)
            if self._trains_linear_head(task):
                loss = self.linear_loss(learned, features, batch.labels, message, task, known)
            elif settings.few_shot_loss == "release":
                loss = self.release_loss(features, batch.labels, message, task)
            else:
                loss = self.prototype_loss(gradnet, features, batch.labels, message, task)
            return {"cross_entropy": loss, "match": matching_loss(batch.query)}

        known = message["known"].nonzero()[:, 0] if task.is_base else None  # once, since it waits for the device
        batches = prompt_batches(self.backbone, self.shape, settings, data, task)
        logged = descend(optimiser, batches, losses, settings.clip)
        refine_keys(learned["key"], lambda: matching_loss(torch.cat(queries)), settings)

        rounds = private.get("rounds", torch.zeros(len(self.shape.tasks)))
        private = private | {"rounds": with_rows(rounds, task.index, rounds[task.index] + 1)}
        upload = learned | {"weight": private["rounds"][task.index]}  # w_l of Eq. 8
        if task.is_base and settings.keep_base_optimiser:
            private |= grouped("adam", moments_of(optimiser, learned))
        if task.is_base and settings.local_heads and not phase.is_last_round:
            private |= grouped("local", {name: upload.pop(name) for name in HEAD})
        if self._uses_prototypes(task):
            # The prototypes that will be frozen come from all of the client's images, whatever the profile's cap.
            upload |= self._prototypes(learned["prompt"].detach(), data if phase.is_last_round else data.sample())
        if gradnet is not None:
            static = upload["means"]
            with torch.no_grad():
                upload["means"], _ = self._episode(
                    gradnet, upload["classes"].long(), static, upload["variances"], message, task
                )
            logged["rectification_shift"] = float(((upload["means"] - static).norm(dim=1) / static.norm(dim=1)).mean())
            private |= grouped("gradnet", gradnet.state_dict())
        return Update(upload, private, logged, optimised_values(optimiser))

    def describe_upload(self, phase: Phase) -> Upload:
        task = phase.task
        prototypes = ("classes", "means", "variances") if self._uses_prototypes(task) else ()
        if phase.name != TRAIN:
            return Upload(weight="weight", others=prototypes)
        if task.is_base and self.settings.local_heads:  # a client's head then goes on from its own, not the server's
            return Upload(trained=("prompt", "key"), weight="weight", others=(*prototypes, *HEAD))
        head = HEAD if self._trains_linear_head(task) else ()
        return Upload(trained=("prompt", "key", *head), weight="weight", others=prototypes)

    def linear_loss(
        self,
        learned: Tensors,
        features: Tensor,
        labels: Tensor,
        message: Tensors,
        task: Task,
        known: Tensor | None = None,
    ) -> Tensor:
        """Eq. 9: draws from the global prototypes, of the `known` classes, teach those that the client lacks."""
        settings = self.settings
        if task.is_base and settings.static_prototypes:
            known = message["known"].nonzero()[:, 0] if known is None else known
            moments = message["means"][known], message["variances"][known]
            drawn = mirrored_draws(*moments) if settings.mirrored_draws else draw(*moments, settings.base_draws)
            features = torch.cat([features, drawn.flatten(0, 1)])
            labels = torch.cat([labels, known.repeat_interleave(drawn.shape[1])])
        return task_cross_entropy(head_logits(learned, features), labels, task)

    def _episode(
        self, gradnet: GradNet | None, classes: Tensor, means: Tensor, variances: Tensor, message: Tensors, task: Task
    ) -> tuple[Tensor, Tensor]:
        """Eq. 6: the dynamic prototypes of these classes, and the support set."""
        settings, floor, own = self.settings, message["earlier/floor"], classes - task.start
        support = draw(means, variances.maximum(floor), settings.episode_draws)
        if gradnet is None:
            return means, support
        # A class that the server has not seen yet starts from the client's own mean.
        centres = torch.where(
            message["known"][:, None], message["means"], with_rows(message["means"], own, means.detach())
        )
        present = with_rows(message["known"], own, True)
        query = draw(centres[present], message["variances"][present].maximum(floor), settings.episode_draws)
        return gradnet.rectify(
            means, own, support, query.flatten(0, 1), settings.ode_steps, settings.ode_adjoint
        ), support

    def prototype_loss(
        self, gradnet: GradNet | None, features: Tensor, labels: Tensor, message: Tensors, task: Task
    ) -> Tensor:
        """Eq. 10, against the unified prototypes: earlier ones, dynamic ones, and global ones for the rest."""
        classes, means, variances = static_prototypes(features, labels)
        dynamic, support = self._episode(gradnet, classes, means, variances, message, task)
        unified = with_rows(torch.cat([message["earlier/means"], message["means"]]), classes, dynamic)
        earlier = message["earlier/known"] & self.settings.static_prototypes
        competing = with_rows(torch.cat([earlier, message["known"]]), classes, True)
        logits = LOGIT_SCALE * cosines(torch.cat([features, support.flatten(0, 1)]), unified)
        targets = torch.cat([labels, classes.repeat_interleave(support.shape[1])])
        return functional.cross_entropy(logits.masked_fill(~competing, -math.inf), targets)

    def release_loss(self, features: Tensor, labels: Tensor, message: Tensors, task: Task) -> Tensor:
        """The release's form of Eq. 10: real features alone, against prototypes that stay fixed for the round."""
        classes, own_means, _ = class_means(features.detach(), labels)
        prototypes = torch.cat([message["earlier/means"], message["means"]])
        known = torch.cat([message["earlier/known"] & self.settings.static_prototypes, message["known"]])
        prototypes = torch.where(known[:, None], prototypes, with_rows(prototypes, classes, own_means))
        return fixed_prototype_loss(
            LOGIT_SCALE * cosines(features, prototypes), labels, with_rows(known, classes, True)
        )

    # Server

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if "means" in messages[0]:
            state = state | merge_prototypes(state, messages)
        if phase.name != TRAIN:
            return state
        merged = fed_avg(
            messages, [name for name in ("prompt", "key", *HEAD) if name in messages[0]], "weight"
        )  # Eq. 8
        prompts = with_rows(state["prompts"], phase.task.index, merged.pop("prompt"))
        keys = with_rows(state["keys"], phase.task.index, merged.pop("key"))
        return state | merged | {"prompts": prompts, "keys": keys}

    def _centres_rows(self) -> bool:
        """Only in ablation D do rows of different tasks compete."""
        return self.settings.centre_rows and not self.settings.prototype_head

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        if not self._centres_rows() or task.is_base:
            return state
        if task.index == 1:  # not sooner, so that the base task is the same in every ablation
            state = with_centred_rows(state, self.shape.tasks[0])
        return with_centred_rows(state, task)

    def notes(self, state: Tensors) -> list[str]:
        return [f"without the prototype head, {CENTRED_NOTE}"] if self._centres_rows() else []

    def route(self, state: Tensors, images: Tensor, latest: Task, batch_size: int = 1) -> Tensor:
        keys = state["keys"] if self.settings.untrained_keys_compete else state["keys"][: latest.index + 1]
        return choose(cosines(self.backbone.features(images), keys), 1, batch_size)[:, 0]

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        return self._scores(state, images, self.route(state, images, latest), latest, latest)

    def predict_released(
        self, state: Tensors, images: Tensor, latest: Task, batch_size: int, true_task: Task
    ) -> Tensor:
        return self._scores(state, images, self.route(state, images, latest, batch_size), latest, true_task, batch_size)

    def _scores(
        self, state: Tensors, images: Tensor, routes: Tensor, latest: Task, last_candidate: Task, batch_size: int = 1
    ) -> Tensor:
        """Eq. 7."""
        prompts = state["prompts"][routes]
        if self.settings.mix_prefixes:
            prompts = torch.cat([mixed_across_batch(batch) for batch in prompts.split(batch_size)])
        features = self.backbone.features(images, self._slots(prompts))
        if not self.settings.prototype_head:
            return head_logits(state, features)
        by_prototype = LOGIT_SCALE * cosines(features, state["means"][: latest.stop])
        by_prototype[:, last_candidate.stop :] = -math.inf
        if not self.settings.linear_head:
            return by_prototype
        linear = head_logits(state, features)
        # The linear head knows no novel class. They rank below all of its classes, so only `task-given` can pick one.
        novel = by_prototype[:, linear.shape[1] :] - LOGIT_SCALE - 1 + linear.amin(1, keepdim=True)
        return torch.where(routes[:, None] == 0, torch.cat([linear, novel], 1), by_prototype)
