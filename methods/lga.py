"""LGA (Dong et al., TPAMI 2023), as its released code defines it: exemplars, weighted losses and a proxy server."""

import math
from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.pixels import unit_range
from ffscil.io import limits
from ffscil.method import TRAIN, LocalData, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Count, Natural, Steps, StepsOrNone, Weight
from ffscil.tensors import group_of, grouped

from .lga_proxy import GradientEncoder, augmented
from .shared.augment import cnn_view
from .shared.averaging import fed_avg
from .shared.classifier import BRIGHTNESS, MODEL, GrowingClassifier, sgd, working_copy
from .shared.growth import without
from .shared.head_start import MARGIN, MEANS, HeadStartSettings, with_means_phases
from .shared.prompts import head_logits
from .shared.training import Losses, descend, optimised_values, set_rate

WEIGHT_RANGE = (0.5, 5.0)
RATE_CUTS = (0.5, 0.75, 0.9)  # of a task's epochs; each divides the learning rate by 5
FIRST_RHO = 0.15
INVERSION = "inversion"  # the proxy's own phases are "inversion 1", "inversion 2", ...
WAITING = "waiting/gradients"  # those that the proxy has yet to invert
PROXY_STATE = ("monitor", "waiting", "encoder", "best_old", "best_now", "record", "rho")
MOST_INVERSIONS = 256  # in one batch; at 84 px their L-BFGS histories take 4.3 GB


class LGASettings(HeadStartSettings):
    start_from_means: bool = False
    """Whether base rows start from federated class means, and later rows around the mean of the earlier rows."""
    rate_classes: Natural
    """The number of classes that the learning rates are meant for. They scale with those seen, or with 0 stay fixed."""
    weight_decay: Weight
    """The weight decay of the clients' SGD."""
    memory_size: Count
    """The most exemplars that a client keeps, over all of its classes."""
    replay_images: Natural
    """The most exemplars that join an epoch. With 0 all do."""
    entropy_rise: Weight
    """The rise in its images' mean entropy from which a client concludes that a new task has begun."""
    entropy_images: Natural
    """The most images on which a client measures that entropy. With 0 it uses all."""
    known_boundary: bool
    """Whether clients also signal a new task in its first round, whatever their entropy."""
    perturbation_steps: StepsOrNone
    """The steps that perturb a class's most typical image before its gradient goes to the proxy."""
    perturbation_rate: Weight
    """The learning rate of that perturbation."""
    inversion_steps: Steps
    """The L-BFGS steps in which the proxy rebuilds an image from a gradient."""
    kept_iterates: Steps
    """The number of each inversion's last images that join the proxy's monitor set."""
    inversions_per_class: Annotated[int, Field(ge=0, le=limits.PARTS)]
    """The most gradients of a class that the proxy inverts in a round. With 0 it inverts all."""
    unscored_share: Annotated[float, Field(ge=0, le=1)]
    """The share of a task's rounds that pass before the proxy begins to score the global model."""
    disjoint_groups: bool
    """Whether each earlier task's exemplars are weighted as a group of their own. As released, groups are nested."""
    rate_cuts_persist: bool
    """Whether a cut of the learning rate lasts into later rounds. As released, each round undoes it."""
    reset_record_once: bool
    """Whether the proxy's best score is reset only in task 1, as released, and not with each new monitor set."""
    inversion_phases: Annotated[int, Field(ge=0, le=limits.ROUNDS)] = 0
    """The checkpointed phases that share a round's inversions. With 0 these are part of the round's aggregation."""


def sample_weights(logits: Tensor, labels: Tensor, origins: Tensor, task: Task, disjoint: bool = False) -> Tensor:
    """Compute each sample's weight w_i, before clipping. `origins` gives each sample's task."""
    difficulty = (1 - logits.detach().gather(1, labels[:, None])[:, 0].sigmoid()) ** (task.index / (task.index + 1))
    groups = [origins == task.index] + [origins == k if disjoint else origins <= k for k in range(task.index)]
    weights = torch.zeros_like(difficulty)
    for group in groups:
        within = torch.where(group, difficulty, 0)
        weights += within / (within.sum() / group.sum().clamp(min=1)).clamp(min=1e-12)
    return weights


def weighted_bce(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets, weights[:, None].expand_as(logits))


def herding(features: Tensor, count: int) -> Tensor:
    """Pick the positions that keep the picks' mean nearest to the class mean, on unit features. Picks may repeat."""
    features = functional.normalize(features)
    picks, total = [], torch.zeros_like(features[0])
    for number in range(1, count + 1):
        picks.append(((total + features) / number - features.mean(0)).norm(dim=1).argmin())
        total = total + features[picks[-1]]
    return torch.stack(picks)


def joined_memory(memory: Tensors, added: Tensors, budget: int) -> Tensors:
    """Add exemplars to the memory, and cut each class's list to its first floor(budget / classes)."""
    joined = {name: torch.cat([memory[name], added[name]]) if memory else added[name] for name in added}
    same_class = joined["labels"][:, None] == joined["labels"].unique()
    rank = torch.where(same_class, same_class.cumsum(0), 0).sum(1)
    kept = (rank <= max(1, budget // same_class.shape[1])).nonzero()[-budget:, 0]
    return {name: tensor[kept] for name, tensor in joined.items()}


class LGA(GrowingClassifier):
    Settings = LGASettings
    settings: LGASettings
    start_bias = -MARGIN  # each sigmoid stands alone, so a class's own mean starts at even odds, and others far below

    def initial_state(self) -> Tensors:
        encoder = grouped("encoder", GradientEncoder.draw_weights(self.shape.class_count))
        return super().initial_state() | encoder | {"record": torch.tensor(0.0), "rho": torch.tensor(FIRST_RHO)}

    def new_rows(self, count: int) -> Tensors:
        layer = torch.nn.Linear(self.backbone.width, count)
        return {"head.weight": layer.weight, "head.bias": layer.bias}

    def start_task(self, state: Tensors, task: Task) -> Tensors:
        state = super().start_task(state, task)
        if self.settings.start_from_means and not task.is_base:
            # Around zero, an untrained row would beat the trained ones, whose logits are mostly far below zero.
            for name in (f"{MODEL}/head.weight", f"{MODEL}/head.bias"):
                earlier, drawn = state[name].split([task.start, task.ways])
                state[name] = torch.cat([earlier, earlier.mean(0) + drawn])
        return state | {"record": torch.tensor(0.0)} if task.index == 1 else state

    def notes(self, state: Tensors) -> list[str]:
        notes = (
            ["its clients are told when a task begins, besides watching entropy"]
            if self.settings.known_boundary
            else []
        )
        return notes + super().notes(state)

    def phases(self, task: Task) -> list[Phase]:
        phases = []
        for index in range(task.rounds):
            phases += [Phase(task, index, "entropy", "all"), Phase(task, index)]
            phases += [Phase(task, index, f"{INVERSION} {n + 1}") for n in range(self.settings.inversion_phases)]
        if task != self.shape.tasks[-1]:
            phases.append(Phase(task, task.rounds - 1, "exemplars", "participants"))
        return with_means_phases(phases, self.settings)

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        if phase.name == MEANS:
            return self.ask_for_means(state)
        if phase.name.startswith(INVERSION):
            return {}
        groups = (MODEL, "best_old", "best_now", "encoder") if phase.name == TRAIN else (MODEL,)
        return {name: tensor for name, tensor in state.items() if name.partition("/")[0] in groups}

    # Clients

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == MEANS:
            return self.send_means(message, data)
        if phase.name.startswith(INVERSION):
            return Update({})
        step = {"entropy": self._watch_entropy, TRAIN: self._train, "exemplars": self._pick_exemplars}[phase.name]
        return step(message, private, data, phase)

    def describe_upload(self, phase: Phase) -> Upload:
        if phase.name == MEANS:
            return self.describe_means()
        if phase.name == TRAIN:
            return self.describe_model("gradients")
        return Upload(others=["traces"]) if phase.name == "exemplars" else Upload()

    def _watch_entropy(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        settings, model = self.settings, group_of(message, MODEL)
        watched = data.subset(torch.randperm(len(data))[: settings.entropy_images or None])
        logits = head_logits(model, watched.map(lambda images: self.backbone.features(model, images)))
        entropy = torch.special.entr(logits.softmax(1)).sum(1).mean()
        rose = bool(entropy - private.get("entropy", 0) > settings.entropy_rise)
        signal = rose or (settings.known_boundary and phase.round == 0)
        memory, pending = group_of(private, "memory"), group_of(private, "pending")
        if signal and pending:
            memory, pending = joined_memory(memory, pending, settings.memory_size), {}
        private = (
            grouped("memory", memory)
            | grouped("pending", pending)
            | {"entropy": entropy, "signal": torch.tensor(signal)}
        )
        return Update({}, private, {"entropy": float(entropy), "entropy_signal": float(rose)})

    def _pick_exemplars(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        """Pick exemplars while the task's images are still there. They join the memory when the client next signals."""
        model = group_of(message, MODEL)
        features, classes = data.map(lambda images: self.backbone.features(model, images)), data.labels.unique()
        stored = len(private["memory/labels"].unique()) if "memory/labels" in private else 0
        count = max(1, self.settings.memory_size // (stored + len(classes)))
        members = [(data.labels == label).nonzero()[:, 0] for label in classes]
        picked = data.subset(torch.cat([rows[herding(features[rows], count)] for rows in members]))
        private = private | grouped("pending", {"images": picked.images(), "labels": picked.labels})
        if not phase.task.is_base:
            return Update({}, private)
        return Update({"traces": torch.stack([features[rows].var(0, correction=0).sum() for rows in members])}, private)

    def _rate(self, phase: Phase, epoch: int) -> float:
        settings, task = self.settings, phase.task
        epochs = settings.epochs(task)
        now = phase.round * epochs + epoch
        passed = [cut for cut in (share * task.rounds * epochs for share in RATE_CUTS) if cut <= now]
        if not settings.rate_cuts_persist and passed and passed[-1] < phase.round * epochs:
            passed = []
        # The loss is a mean over classes, so a learning rate suits only the number of classes that it was chosen for.
        return settings.rate(phase) * task.stop / (settings.rate_classes or task.stop) / 5 ** len(passed)

    def _batches(self, data: LocalData, memory: Tensors) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one pass over the round's images, shuffled together with exemplars."""
        if not memory:
            yield from data.batches(self.settings.batch_size)
            return
        replayed = torch.randperm(len(memory["labels"]))[: self.settings.replay_images or None]
        images, labels = (
            torch.cat([data.images(), memory["images"][replayed]]),
            torch.cat([data.labels, memory["labels"][replayed]]),
        )
        for positions in torch.randperm(len(labels)).split(self.settings.batch_size):
            yield images[positions], labels[positions]

    def losses(self, logits: Tensor, labels: Tensor, taught: Tensor | None, has_memory: bool, task: Task) -> Losses:
        """Compute the compensation loss L_CB, and the distillation loss L_SD if there is a teacher."""
        weights = torch.ones(len(labels))
        if has_memory:
            origins = torch.stack([labels >= one.stop for one in self.shape.tasks]).sum(0)
            weights = sample_weights(logits, labels, origins, task, self.settings.disjoint_groups).clamp(*WEIGHT_RANGE)
        targets = functional.one_hot(labels, task.stop).float()
        losses = {"compensation": weighted_bce(logits, targets, weights)}
        if taught is not None:
            losses["distillation"] = weighted_bce(
                logits, torch.cat([taught.sigmoid(), targets[:, taught.shape[1] :]], 1), weights
            )
        return losses

    def _train(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        settings, task, signalled = self.settings, phase.task, bool(private["signal"])
        model = working_copy(group_of(message, MODEL))
        optimiser = sgd(model, settings.rate(phase), 0, settings.weight_decay, self.backbone)
        teacher, memory = group_of(message, "best_now" if signalled else "best_old"), group_of(private, "memory")

        def batches() -> Iterator[tuple[Tensor, Tensor]]:
            for epoch in range(settings.epochs(task)):
                set_rate(optimiser, self._rate(phase, epoch))
                yield from self._batches(data.sample(), memory)

        def step(batch: tuple[Tensor, Tensor]) -> Losses:
            view = cnn_view(batch[0], self.shape, BRIGHTNESS)
            taught = head_logits(teacher, self.backbone(teacher, view)) if teacher else None
            return self.losses(
                head_logits(model, self.backbone(model, view, train=True)), batch[1], taught, bool(memory), task
            )

        logged = descend(optimiser, batches(), step)
        upload = {name: tensor.detach() for name, tensor in model.items()}
        if signalled:
            encoder = GradientEncoder(group_of(message, "encoder"), self.shape.image_side)
            upload = upload | {"gradients": self._prototype_gradients(upload, encoder, data.sample())}
        return Update(upload, None, logged, optimised_values(optimiser))

    def _prototype_gradients(self, model: Tensors, encoder: GradientEncoder, data: LocalData) -> Tensor:
        """Compute the gradient of each class's most typical image, after a perturbation. No label goes with it."""
        features = data.map(lambda images: self.backbone(model, images))
        members = [(data.labels == label).nonzero()[:, 0] for label in data.labels.unique()]
        typical = data.subset(torch.cat([rows[herding(features[rows], 1)] for rows in members]))
        images = unit_range(typical.images()).requires_grad_()
        targets = functional.one_hot(typical.labels, len(model["head.bias"])).float()

        def misfit(_: int) -> Losses:
            logits = head_logits(model, self.backbone(model, images))
            return {
                "bce": len(images) * functional.binary_cross_entropy_with_logits(logits, targets)
            }  # each image's own mean

        optimiser = torch.optim.SGD([images], self.settings.perturbation_rate, weight_decay=1e-5)
        descend(optimiser, range(self.settings.perturbation_steps), misfit)
        return encoder.gradients(images.detach(), typical.labels)

    # Server and proxy

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == MEANS:
            return self.start_rows(state, messages, phase.task)
        if phase.name.startswith(INVERSION):
            phases_left = self.settings.inversion_phases - int(phase.name.removeprefix(INVERSION)) + 1
            return self._proxy_step(state, phase, phases_left)
        if "traces" in messages[0]:
            traces = torch.cat([message["traces"] for message in messages])
            return state | {"rho": (traces.mean() / self.backbone.width).sqrt()}
        if phase.name != TRAIN:
            return state
        state = state | grouped(MODEL, fed_avg(messages, group_of(state, MODEL)))
        if gradients := [gradient for message in messages for gradient in message.get("gradients", ())]:
            state = without(state, "monitor")
            state |= {WAITING: self._to_invert(state, gradients)} | grouped("best_old", group_of(state, "best_now"))
            if not self.settings.reset_record_once:
                state["record"] = torch.tensor(0.0)
        return state if self.settings.inversion_phases else self._proxy_step(state, phase, phases_left=1)

    def _proxy_step(self, state: Tensors, phase: Phase, phases_left: int) -> Tensors:
        """Invert this phase's share of the waiting gradients. After the round's last share, score the model."""
        state = dict(state)
        if WAITING in state:
            waiting = state.pop(WAITING)
            share = math.ceil(len(waiting) / phases_left)
            for name, added in self._inverted(state, waiting[:share]).items():
                state[name] = torch.cat([state[name], added]) if name in state else added
            if share < len(waiting):
                state[WAITING] = waiting[share:]
        if phases_left > 1:
            return state
        model = group_of(state, MODEL)
        scored = phase.round >= self.settings.unscored_share * phase.task.rounds and "monitor/images" in state
        score = self.score(model, state) if scored else torch.tensor(0.0)
        if score >= state["record"]:
            state |= grouped("best_now", model) | {"record": score}
        return state

    def _to_invert(self, state: Tensors, gradients: list[Tensor]) -> Tensor:
        encoder = GradientEncoder(group_of(state, "encoder"), self.shape.image_side)
        by_label: dict[int, list[Tensor]] = {}
        for gradient, label in zip(gradients, encoder.label_of(torch.stack(gradients)).tolist(), strict=True):
            by_label.setdefault(label, []).append(gradient)
        most = self.settings.inversions_per_class or None
        return torch.stack([gradient for label in sorted(by_label) for gradient in by_label[label][:most]])

    def _inverted(self, state: Tensors, gradients: Tensor) -> Tensors:
        settings, encoder = self.settings, GradientEncoder(group_of(state, "encoder"), self.shape.image_side)
        batches = [
            encoder.reconstruct_all(batch, settings.inversion_steps, settings.kept_iterates)
            for batch in gradients.split(MOST_INVERSIONS)
        ]
        images, labels = zip(*batches, strict=True)
        return grouped("monitor", {"images": torch.cat(images), "labels": torch.cat(labels)})

    def score(self, model: Tensors, state: Tensors) -> Tensor:
        """Measure the head's accuracy on noisy copies of the monitor images' features."""
        views = (
            cnn_view(images, self.shape, BRIGHTNESS)
            for images in state["monitor/images"].split(self.settings.batch_size)
        )
        features, labels = torch.cat([self.backbone(model, view) for view in views]), state["monitor/labels"]
        return (head_logits(model, augmented(features, labels, state["rho"])).argmax(-1) == labels).float().mean()

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out all that the proxy holds. Its monitor images are the clients' own, rebuilt from gradients."""
        return without(super().for_release(state), *PROXY_STATE)
