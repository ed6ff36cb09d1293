"""UOPP: Unified Optimized Prototype Prompt (Ma'sum et al., ICLR 2025).

Each task has a prefix prompt and a key. The base task trains a linear head, on a client's features and on draws from
the prototypes that all clients share. A few-shot task classifies by prototypes, which each client's private GradNet
rectifies. An image takes the prompt whose key best matches it, and that choice also selects the head.

Equation numbers are those of the paper's Section 4, and the ablations A to D those of its Table 4. gradnet.py holds
Eq. 5 and 6. The paper's released code differs from it in nine ways, whose switches are in uopp_release.py.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional
from torch.optim import Adam

from ffscil.backbones.vit import PromptedViT, Slots
from ffscil.io import limits
from ffscil.method import TRAIN, LocalData, Method, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Parts, Positive, Steps, Weight
from ffscil.tensors import group_of, grouped

from .gradnet import Estimator, GradNet
from .shared.averaging import fed_avg
from .shared.growth import with_empty_rows, with_room
from .shared.prompts import (
    HEAD,
    KeyedPromptSettings,
    by_block,
    choose,
    head_logits,
    linear_head,
    refine_keys,
    task_cross_entropy,
    uniform,
)
from .shared.prototypes import LOGIT_SCALE, class_means, cosines, with_rows
from .shared.rows import CENTRED_NOTE, with_centred_rows
from .shared.training import Losses, descend, optimised_values, trainable
from .shared.views import PromptBatch, prompt_batches
from .uopp_release import ReleaseSettings, ReleaseSwitches

TRAINED = ("prompt", "key", *HEAD)  # the head travels only in the tasks that train it


class PaperSettings(KeyedPromptSettings):
    prompt_blocks: Parts
    """The number of the ViT's first blocks that get a prefix."""
    base_draws: Parts
    """The vectors that each step of the base task draws from each class's global prototype."""
    episode_draws: Parts
    """The vectors of each class in GradNet's support set, and in its query set."""
    gradnet_rate: Positive
    """GradNet's learning rate."""
    gradnet_gate: Weight
    """The first value of the learned factor that scales GradNet's flow. Near 0, it starts by changing little."""
    gradnet_estimators: Parts
    """The number of GradNet's estimators of the flow."""
    gradnet_width: Annotated[int, Field(ge=0, le=limits.WIDTH)]
    """The width of GradNet's first estimator, and the step to each further one's. With 0 it is the ViT's width."""
    ode_steps: Steps
    """The number of Runge-Kutta steps that rectify a prototype, which is the paper's M."""
    ode_adjoint: bool
    """Whether GradNet's gradients come from the adjoint ODE, which saves memory and takes more operations."""
    static_prototypes: bool
    """Whether the losses use the server's prototypes of base and earlier classes. Off, this is ablation A."""
    rectify: bool
    """Whether GradNet rectifies the prototypes of few-shot classes. Off, this is ablation B."""
    linear_head: bool
    """Whether the linear head answers for the images that match the base task's key. Off, this is ablation C."""
    prototype_head: bool
    """Whether few-shot tasks classify by prototypes. Off, they extend the linear head, which is ablation D."""
    centre_rows: bool = False
    """Whether ablation D shifts each task's rows of the linear head so that their logits sum to zero."""

    @model_validator(mode="after")
    def _has_a_head(self) -> Self:
        if not (self.linear_head or self.prototype_head):
            raise ValueError("method.linear_head and method.prototype_head are both off. Keep one of them")
        return self


def static_prototypes(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the classes that are present, their means (Eq. 2) and their variances (Eq. 3)."""
    classes, means, _ = class_means(features, labels)
    deviations = features - (labels[:, None] == classes).to(features.dtype) @ means
    return classes, means, class_means(deviations**2, labels)[1]


def draw(means: Tensor, variances: Tensor, count: int) -> Tensor:
    """Draw `count` vectors from each class's Gaussian, as (class, draw, feature)."""
    return means[:, None] + variances[:, None].sqrt() * torch.randn(len(means), count, means.shape[1])


def merge_prototypes(state: Tensors, messages: list[Tensors]) -> Tensors:
    """Apply Eq. 8 to each class's first and second moments, over the clients that sent the class."""
    total = torch.zeros(len(state["means"]), 1)
    means, scatter = torch.zeros_like(state["means"]), torch.zeros_like(state["means"])
    for message in messages:
        total[message["classes"].long()] += message["weight"]
        means[message["classes"].long()] += message["weight"] * message["means"]
    sent = total > 0
    means = means / total.clamp(min=1)
    for message in messages:
        classes = message["classes"].long()
        scatter[classes] += message["weight"] * (message["variances"] + (message["means"] - means[classes]) ** 2)
    return {
        "means": torch.where(sent, means, state["means"]),
        "variances": torch.where(sent, scatter / total.clamp(min=1), state["variances"]),
        "known": state["known"] | sent[:, 0],
    }


class PaperUOPP(Method):
    """The paper's Algorithm 1, with its ablations."""

    settings: PaperSettings
    backbone: PromptedViT

    def check(self) -> None:
        self.backbone.require_blocks(self.settings.prompt_blocks)

    def trains_linear_head(self, task: Task) -> bool:
        return task.is_base or not self.settings.prototype_head

    def uses_prototypes(self, task: Task) -> bool:
        return task.is_base or self.settings.prototype_head

    # Prompts (Section 4.1) and static prototypes (Section 4.2)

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

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        """Start a few-shot task's prompt as a copy of the last task's."""
        if task.is_base:
            return state
        state = state | {"prompts": with_rows(state["prompts"], task.index, state["prompts"][task.index - 1])}
        if self.trains_linear_head(task):
            rows = linear_head(task.ways, self.backbone.width)
            state |= {name: torch.cat([state[name], rows[name]]) for name in HEAD}
        return state

    def slots(self, prompts: Tensor) -> Slots:
        """Join the prompts to the blocks' attention keys and values (Eq. 1). One prompt serves a whole batch."""
        return Slots(prefixes=by_block(prompts, range(self.settings.prompt_blocks)))

    def training_features(self, prompt: Tensor, images: Tensor) -> Tensor:
        """Compute a batch's features under a client's own prompt. That prompt never recurs, so nothing is cached."""
        return self.backbone(images, self.slots(prompt[None]))

    def client_prototypes(self, prompt: Tensor, data: LocalData, is_global_prompt: bool = False) -> Tensors:
        """Compute a client's static prototypes. Other clients need the same features of a global prompt."""
        if is_global_prompt:
            return self.prototypes_of(data, partial(self.backbone.features, slots=self.slots(prompt[None])))
        return self.prototypes_of(data, partial(self.training_features, prompt))

    def prototypes_of(self, data: LocalData, features: Callable[[Tensor], Tensor]) -> Tensors:
        classes, means, variances = static_prototypes(data.map(features), data.labels)
        return {"classes": classes.int(), "means": means, "variances": variances}

    # Dynamic prototypes (Section 4.3)

    def gradnet(self, private: Tensors, estimator: type[Estimator] = Estimator) -> GradNet:
        """Return the client's own GradNet, which is new in its first few-shot round and is never sent."""
        settings, width = self.settings, self.backbone.width
        ways = max(task.ways for task in self.shape.tasks[1:])
        gradnet = GradNet(
            width, ways, settings.gradnet_estimators, settings.gradnet_width or width, settings.gradnet_gate, estimator
        )
        if stored := group_of(private, "gradnet"):
            gradnet.load_state_dict(stored)
        return gradnet

    def episode(
        self, gradnet: GradNet | None, classes: Tensor, means: Tensor, variances: Tensor, message: Tensors, task: Task
    ) -> tuple[Tensor, Tensor]:
        """Return these classes' dynamic prototypes (Eq. 6), and the support set S.

        S is drawn from the client's static prototypes, and the query set Q from the server's.
        """
        settings, least_variance, own = self.settings, message["earlier/floor"], classes - task.start
        support = draw(means, variances.maximum(least_variance), settings.episode_draws)
        if gradnet is None:
            return means, support
        # A class that the server has not seen yet starts from the client's own mean.
        centres = torch.where(
            message["known"][:, None], message["means"], with_rows(message["means"], own, means.detach())
        )
        present = with_rows(message["known"], own, True)
        query = draw(centres[present], message["variances"][present].maximum(least_variance), settings.episode_draws)
        dynamic = gradnet.rectify(means, own, support, query.flatten(0, 1), settings.ode_steps, settings.ode_adjoint)
        return dynamic, support

    # The objectives (Section 4.6)

    def base_draws(self, means: Tensor, variances: Tensor) -> Tensor:
        return draw(means, variances, self.settings.base_draws)

    def linear_loss(
        self, learned: Tensors, features: Tensor, labels: Tensor, message: Tensors, task: Task, shared: Tensor | None
    ) -> Tensor:
        """Compute L_ce of Eq. 9. Draws from the prototypes of the `shared` classes teach those that a client lacks."""
        if shared is not None:
            drawn = self.base_draws(message["means"][shared], message["variances"][shared])
            features = torch.cat([features, drawn.flatten(0, 1)])
            labels = torch.cat([labels, shared.repeat_interleave(drawn.shape[1])])
        return task_cross_entropy(head_logits(learned, features), labels, task)

    def prototype_loss(
        self, gradnet: GradNet | None, features: Tensor, labels: Tensor, message: Tensors, task: Task
    ) -> Tensor:
        """Compute L_pce of Eq. 10, on the features and the support set.

        The unified prototypes are the dynamic ones of the batch's classes, and the server's of all others.
        """
        classes, means, variances = static_prototypes(features, labels)
        dynamic, support = self.episode(gradnet, classes, means, variances, message, task)
        unified = with_rows(torch.cat([message["earlier/means"], message["means"]]), classes, dynamic)
        earlier = message["earlier/known"] & self.settings.static_prototypes
        competing = with_rows(torch.cat([earlier, message["known"]]), classes, True)
        logits = LOGIT_SCALE * cosines(torch.cat([features, support.flatten(0, 1)]), unified)
        targets = torch.cat([labels, classes.repeat_interleave(support.shape[1])])
        return functional.cross_entropy(logits.masked_fill(~competing, -math.inf), targets)

    def matching_loss(self, key: Tensor, query: Tensor) -> Tensor:
        """Compute lambda L_m of Eq. 9 and 10, which pulls the task's key towards its images' queries."""
        return self.settings.match_weight * (1 - cosines(query, key[None]).mean())

    # A client's round

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name != TRAIN:
            prototypes = self.client_prototypes(message["prompt"], data.sample(), is_global_prompt=True)
            return Update(prototypes | {"weight": torch.tensor(1.0)})

        task = phase.task
        rounds = private.get("rounds", torch.zeros(len(self.shape.tasks)))
        rounds = with_rows(rounds, task.index, rounds[task.index] + 1)
        learned = trainable({name: message[name] for name in TRAINED if name in message})
        optimiser = Adam(learned.values(), self.settings.rate(phase))
        train = self.base_round if self.trains_linear_head(task) else self.few_shot_round
        update = train(learned, optimiser, message, private | {"rounds": rounds}, data, phase)
        # w_l of Eq. 8 is the number of this task's rounds in which the client has taken part.
        return replace(update, message=update.message | {"weight": rounds[task.index]})

    def base_round(
        self, learned: Tensors, optimiser: Adam, message: Tensors, private: Tensors, data: LocalData, phase: Phase
    ) -> Update:
        """Train the prompt, the key and the linear head by Eq. 9. In ablation D every task is trained so."""
        task = phase.task
        # The classes are looked up once, since that waits for the device.
        shared = message["known"].nonzero()[:, 0] if task.is_base and self.settings.static_prototypes else None
        loss = partial(self.linear_loss, learned, message=message, task=task, shared=shared)
        logged = self.train(learned, optimiser, loss, data, task)
        prototypes = self.trained_prototypes(learned, data, phase) if task.is_base else {}
        return Update(learned | prototypes, private, logged, optimised_values(optimiser))

    def few_shot_round(
        self, learned: Tensors, optimiser: Adam, message: Tensors, private: Tensors, data: LocalData, phase: Phase
    ) -> Update:
        """Train the prompt, the key and GradNet by Eq. 10, and send the rectified prototypes."""
        task, gradnet = phase.task, self.gradnet(private) if self.settings.rectify else None
        if gradnet is not None:
            optimiser.add_param_group({"params": list(gradnet.parameters()), "lr": self.settings.gradnet_rate})
        loss = partial(self.prototype_loss, gradnet, message=message, task=task)
        logged = self.train(learned, optimiser, loss, data, task)
        prototypes = self.trained_prototypes(learned, data, phase)
        if gradnet is not None:
            classes, static, variances = prototypes["classes"].long(), prototypes["means"], prototypes["variances"]
            with torch.no_grad():
                dynamic, _ = self.episode(gradnet, classes, static, variances, message, task)
            prototypes["means"] = dynamic
            logged["rectification_shift"] = float(((dynamic - static).norm(dim=1) / static.norm(dim=1)).mean())
            private = private | grouped("gradnet", gradnet.state_dict())
        return Update(learned | prototypes, private, logged, optimised_values(optimiser))

    def train(
        self, learned: Tensors, optimiser: Adam, loss: Callable[[Tensor, Tensor], Tensor], data: LocalData, task: Task
    ) -> dict[str, float]:
        """Descend on the matching loss plus `loss`, which takes a batch's features and labels."""
        settings, queries = self.settings, []

        def losses(batch: PromptBatch) -> Losses:
            queries.append(batch.query)
            cross_entropy = loss(self.training_features(learned["prompt"], batch.view), batch.labels)
            return {"cross_entropy": cross_entropy, "match": self.matching_loss(learned["key"], batch.query)}

        batches = prompt_batches(self.backbone, self.shape, settings, data, task)
        logged = descend(optimiser, batches, losses, settings.clip)
        refine_keys(learned["key"], lambda: self.matching_loss(learned["key"], torch.cat(queries)), settings)
        return logged

    def trained_prototypes(self, learned: Tensors, data: LocalData, phase: Phase) -> Tensors:
        # The prototypes that will be frozen come from all of the client's images, whatever the profile's cap.
        return self.client_prototypes(learned["prompt"].detach(), data if phase.is_last_round else data.sample())

    # The federation (Section 4.5)

    def phases(self, task: Task) -> list[Phase]:
        """Begin a task with an exchange of static prototypes, so that its first round has global ones."""
        first = [Phase(task, 0, "prototypes")] if self.uses_prototypes(task) else []
        return first + super().phases(task)

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        task = phase.task
        message = {"prompt": state["prompts"][task.index]}
        if phase.name != TRAIN:
            return message
        message["key"] = state["keys"][task.index]
        if self.trains_linear_head(task):
            message |= {name: state[name] for name in HEAD}
        if self.uses_prototypes(task):
            message |= {name: state[name][task.classes] for name in ("means", "variances", "known")}
        if not self.trains_linear_head(task):
            base = self.shape.tasks[0].classes
            # One shot has no variance, so draws never vary less than the base classes do on average.
            floor = state["variances"][base][state["known"][base]].mean(0)
            earlier = {"means": state["means"][: task.start], "known": state["known"][: task.start], "floor": floor}
            message |= grouped("earlier", earlier)
        return message

    def describe_upload(self, phase: Phase) -> Upload:
        prototypes = ("classes", "means", "variances") if self.uses_prototypes(phase.task) else ()
        if phase.name != TRAIN:
            return Upload(weight="weight", others=prototypes)
        head = HEAD if self.trains_linear_head(phase.task) else ()
        return Upload(trained=("prompt", "key", *head), weight="weight", others=prototypes)

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        """Take the weighted mean of the prototypes, the prompt, the key and the head (Eq. 8)."""
        if "means" in messages[0]:
            state = state | merge_prototypes(state, messages)
        if phase.name != TRAIN:
            return state
        merged = fed_avg(messages, [name for name in TRAINED if name in messages[0]], "weight")
        prompts = with_rows(state["prompts"], phase.task.index, merged.pop("prompt"))
        keys = with_rows(state["keys"], phase.task.index, merged.pop("key"))
        return state | merged | {"prompts": prompts, "keys": keys}

    def centres_rows(self) -> bool:
        """Say whether the linear head's rows are centred. Only in ablation D do rows of different tasks compete."""
        return self.settings.centre_rows and not self.settings.prototype_head

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        if not self.centres_rows() or task.is_base:
            return state
        if task.index == 1:  # not sooner, so that the base task is the same in every ablation
            state = with_centred_rows(state, self.shape.tasks[0])
        return with_centred_rows(state, task)

    def notes(self, state: Tensors) -> list[str]:
        return [f"without the prototype head, {CENTRED_NOTE}"] if self.centres_rows() else []

    # The dual-head classifier (Section 4.4)

    def route(self, state: Tensors, images: Tensor, latest: Task, batch_size: int = 1) -> Tensor:
        """Choose the task whose key best matches each image's query, which is t-hat of Eq. 7."""
        return choose(cosines(self.backbone.features(images), state["keys"][: latest.index + 1]), 1, batch_size)[:, 0]

    def embed(self, state: Tensors, images: Tensor) -> Tensor:
        """Compute the features that the finished model classifies, each under the prompt that its image is sent to."""
        routes = self.route(state, images, self.shape.tasks[-1])
        return self.backbone.features(images, self.slots(state["prompts"][routes]))

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        routes = self.route(state, images, latest)
        features = self.backbone.features(images, self.slots(state["prompts"][routes]))
        return self.dual_head(state, features, self.prototype_logits(state, features, latest), routes)

    def prototype_logits(self, state: Tensors, features: Tensor, latest: Task) -> Tensor:
        return LOGIT_SCALE * cosines(features, state["means"][: latest.stop])

    def dual_head(self, state: Tensors, features: Tensor, by_prototype: Tensor, routes: Tensor) -> Tensor:
        """Let the linear head answer for the images of the base task, and the prototypes for all others (Eq. 7)."""
        if not self.settings.linear_head:
            return by_prototype
        linear = head_logits(state, features)
        if not self.settings.prototype_head:
            return linear
        # The linear head knows no novel class. They rank below all of its classes, so only `task-given` can pick one.
        novel = by_prototype[:, linear.shape[1] :] - LOGIT_SCALE - 1 + linear.amin(1, keepdim=True)
        return torch.where(routes[:, None] == 0, torch.cat([linear, novel], 1), by_prototype)

    # Changes to a finished model, which are no part of the paper

    def grow(self, state: Tensors, task: Task) -> Tensors:
        return with_room(state, task, "means", "variances", "known") | {
            "prompts": with_empty_rows(state["prompts"], 1),  # `start_task` fills it
            "keys": torch.cat([state["keys"], uniform(1, self.backbone.width)]),
        }

    def without_images(self, state: Tensors, data: LocalData, counts: Tensor) -> Tensors:
        """Take the images out of their prototypes. Prompts, keys and the linear head stay as they were trained."""
        means = state["means"]
        for task in self.shape.tasks:
            own = data.subset((data.labels >= task.start) & (data.labels < task.stop))
            if len(own) and self.uses_prototypes(task):
                features = partial(self.backbone.features, slots=self.slots(state["prompts"][task.index][None]))
                classes, left_out, sizes = class_means(own.map(features), own.labels)
                share = (sizes / (counts[classes] - sizes))[:, None]
                means = with_rows(means, classes, means[classes] + share * (means[classes] - left_out))
        return state | {"means": means}


class UOPPSettings(ReleaseSettings, PaperSettings):
    """The paper's settings, and then the release's switches."""


class UOPP(ReleaseSwitches, PaperUOPP):
    """The method that runs. While every switch is off, as by default, it trains exactly as `PaperUOPP` does."""

    Settings = UOPPSettings
