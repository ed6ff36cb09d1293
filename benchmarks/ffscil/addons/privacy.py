"""Differential privacy for each training image, against the server. docs/add-ons.md gives the argument.

No message of the method's leaves a site. This add-on builds another, whose names and sizes no image affects, and in
which every value is either noisy or a constant.
"""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ffscil.addons.hooks import DECLARING, AddOn, Merge, SiteStep, Turn, own_declaration, require_trained
from ffscil.addons.noise import (
    RandomBytes,
    clipped_statistics,
    deviations,
    noise_multiplier,
    noisy,
    noisy_report,
    pooled_report,
)
from ffscil.backbones.cnn import FunctionalCNN
from ffscil.errors import RunFailed, UserError
from ffscil.maths import mean_of
from ffscil.method import LocalData, Method, Phase, Task, Update, Upload
from ffscil.protocol.partition import Partition
from ffscil.protocol.returns import NotFinite
from ffscil.protocol.site_data import SitesScenario, image_cap
from ffscil.randomness import stream
from ffscil.settings import RunSettings
from ffscil.tensors import Tensors, group_of, grouped, value_count

# The two groups of a site's private state. The ledger notes what the site has released.
LEDGER, OF_METHOD = "ledger", "method"
LAST_ANSWERED = "last answered"  # the task's index, and the phase's position in it


@dataclass(frozen=True)
class Releases:
    """Who releases what in a task. It follows from the settings and the seed, and never from an image."""

    most: int  # the most noisy uploads, of all clients together, that one image can affect
    # Where clients share images: by phase and client, the classes whose statistics that client alone reports.
    reporters: dict[tuple[Phase, int], list[int]]


def planned_releases(method: Method, task: Task, partition: Partition | None) -> Releases:
    uploads = {phase: upload for phase in method.phases(task) if (upload := method.describe_upload(phase))}
    training = [phase for phase, upload in uploads.items() if upload.trained]
    reporting = [phase for phase, upload in uploads.items() if upload.features]
    reports = len({phase.name for phase in reporting})  # an image enters one report under each name
    if not task.shared_images:
        return Releases(len(training) + reports, {})  # its one holder may be drawn in every round
    if partition is None:
        raise ValueError("Only simulated clients can share images.")
    return Releases(_most_updates(training, partition) + reports, _reporters(reporting, partition))


def _most_updates(training: list[Phase], partition: Partition) -> int:
    """Count the most updates that a class enters. A client that has once held it may remember it from then on."""
    held: dict[int, set[int]] = defaultdict(set)
    updates: Counter[int] = Counter()
    for phase in training:
        for client, classes in partition.audience(phase.task, phase.round, phase.audience).items():
            held[client].update(classes)
            updates.update(held[client])
    return max(updates.values(), default=0)


def _reporters(reporting: list[Phase], partition: Partition) -> dict[tuple[Phase, int], list[int]]:
    """Give each class to the first client that holds it, as its one reporter."""
    reporters = {}
    reported: dict[str, set[int]] = defaultdict(set)
    for phase in reporting:
        for client, classes in partition.audience(phase.task, phase.round, phase.audience).items():
            reporters[phase, client] = [label for label in classes if label not in reported[phase.name]]
            reported[phase.name].update(classes)
    return reporters


def length(tensors: Tensors) -> float:
    """Return the Euclidean norm of all values as one vector."""
    return sum(float(tensor.cpu().double().square().sum()) for tensor in tensors.values()) ** 0.5


def clipped(changes: Tensors, clip: float) -> Tensors:
    factor = clip / max(length(changes), clip)
    return {name: factor * change for name, change in changes.items()}


class Privacy(AddOn):
    """Clips each upload, and adds the Gaussian noise that the budget needs."""

    setting = "privacy.epsilon"

    def __init__(self, method: Method, settings: RunSettings, partition: Partition | None) -> None:
        super().__init__(method)
        self.settings, self.partition = settings, partition
        self.clip = settings.privacy.clip
        self._releases: dict[Task, Releases] = {}

    def releases(self, task: Task) -> Releases:
        if task not in self._releases:
            self._releases[task] = planned_releases(self.method, task, self.partition)
        return self._releases[task]

    def multiplier(self, task: Task) -> float:
        """Return the task's noise multiplier.

        Each task has the whole budget, since an image belongs to one task and no private state outlives that.
        """
        budget = self.settings.privacy
        return noise_multiplier(budget.epsilon, budget.delta, max(1, self.releases(task).most))

    def _deviations(self, task: Task, upload: Upload) -> dict[str, float]:
        is_at_sites = self.partition is not None and isinstance(self.partition.scenario, SitesScenario)
        swaps = is_at_sites and image_cap(self.settings, task) > 0
        return deviations(self.multiplier(task), self.clip, upload.gram, swaps)

    def obstacle(self) -> str | None:
        if self.partition and self.partition.has_overlapping_shots:
            return (
                "a class has too few images for disjoint shots, so several clients would each spend the whole budget "
                "on one image (federation.few_shot_images=shared, or fewer shots or clients, avoids that)"
            )
        for phase in self.all_phases():
            if obstacle := self._obstacle_in(phase):
                return obstacle
        for task in self.method.shape.tasks:
            if len(set(phases := self.method.phases(task))) < len(phases):
                return f"two phases of task {task.index} have the same round and name, so a site cannot tell them apart"
            self.multiplier(task)  # it refuses a budget that cannot be met
        return None

    def _obstacle_in(self, phase: Phase) -> str | None:
        upload, where = self.method.describe_upload(phase), f"in the phase '{phase.name}'"
        if upload is None:
            return f"it does not say what its clients upload {where} ({DECLARING})"
        if upload.others:
            return (
                f"{where} its clients upload {', '.join(upload.others)}, and noise can cover only trained parameters "
                "and sums of single images' features"
            )
        if upload == Upload():  # the method's step would never run, so the run would lack a part of the method
            return f"{where} its clients upload nothing and only keep something, but no private state outlives a task"
        if upload.trained and upload.features:
            return f"{where} its clients upload both parameters and class statistics, which need a phase each"
        if upload.features and not own_declaration(self.method, phase):
            return f"it has its own client_update, so the features that it inherits may not be its own ({DECLARING})"
        is_cnn = isinstance(self.method.backbone, FunctionalCNN)
        if upload.trained and is_cnn and self.settings.backbone.cnn_statistics == "trained":
            return "noise would make BatchNorm's variances negative, so it needs backbone.cnn_statistics=frozen"
        return None

    # Sites

    def at_site(self, step: SiteStep, turn: Turn) -> Update:
        upload, phase = self.upload(turn.phase), turn.phase
        ledger, private = self._opened(turn)
        turn = replace(turn, private=private)
        message: Tensors = {}  # an offer is not sent, since the reporters are known without it
        if upload.trained:
            message, private = self._noisy_parameters(step, turn, upload)
        elif upload.features:
            message = self._noisy_statistics(turn, upload, has_reported=phase.name in ledger)
            ledger[phase.name] = torch.tensor(True)
        private = grouped(LEDGER, ledger) | grouped(OF_METHOD, private)
        return Update(message, private, trained_values=value_count(upload.parameters(turn.download)))

    def _opened(self, turn: Turn) -> tuple[Tensors, Tensors]:
        """Return the ledger with this phase noted, and the method's private state. Both start empty in each task.

        Phases must come in their order and only once, so that no server can draw more from a site than was planned.
        """
        task, ledger = turn.phase.task, group_of(turn.private, LEDGER)
        now = [task.index, self.method.phases(task).index(turn.phase)]
        last = ledger[LAST_ANSWERED].tolist() if ledger else [-1, -1]
        if now <= last:
            raise RunFailed(
                f"Client {turn.client} is asked for round {turn.phase.round + 1} of task {task.index}, which it has "
                "passed. Another answer would spend more than privacy.epsilon, so it gives none."
            )
        noted = {LAST_ANSWERED: torch.tensor(now)}
        if last[0] != task.index:
            return noted, {}
        return ledger | noted, group_of(turn.private, OF_METHOD)

    def _random_bytes(self, turn: Turn) -> RandomBytes:
        if turn.is_real:  # the server knows the run's seed, and could subtract any noise that came from it
            return os.urandom
        phase = turn.phase
        return stream(self.settings.seed, f"noise {phase.name}", phase.task.index, phase.round, turn.client).bytes

    def _noisy_parameters(self, step: SiteStep, turn: Turn, upload: Upload) -> tuple[Tensors, Tensors]:
        """Return the noisy message, and the method's private state."""
        update = self._trained(step, turn, upload)
        starts = {name: start.cpu().double() for name, start in upload.parameters(turn.download).items()}
        changes = {name: update.message.get(name, start).cpu().double() - start for name, start in starts.items()}
        # One image can turn the clipped change into its opposite, so the sensitivity is twice the bound.
        deviation, random = 2 * self.clip * self.multiplier(turn.phase.task), self._random_bytes(turn)
        message = upload.starts(turn.download)  # running statistics go back as they came
        for name, change in clipped(changes, self.clip).items():
            message[name] = noisy(starts[name] + change, deviation, random).to(message[name])
        if upload.weight:
            message[upload.weight] = torch.tensor(1.0)
        return message, turn.private if update.private is None else update.private

    def _trained(self, step: SiteStep, turn: Turn, upload: Upload) -> Update:
        """Run the method's step. A site that has no image, or that diverged, reports no change, which noise hides."""
        if not len(turn.data):
            return Update({})
        try:
            update = step(turn)
        except NotFinite:
            if not turn.is_real:
                raise
            return Update({})
        if update.message:
            require_trained(update.message, upload, turn.download)
        if undeclared := update.message.keys() - upload.starts(turn.download).keys() - {upload.weight}:
            raise UserError(
                f"{self.setting} cannot cover the uploaded tensor '{min(undeclared)}', which the method's "
                "describe_upload does not name. Leave out the setting, or the tensor."
            )
        return update

    def _noisy_statistics(self, turn: Turn, upload: Upload, has_reported: bool) -> Tensors:
        task, data = turn.phase.task, turn.data
        if task.shared_images:
            classes = self.releases(task).reporters[turn.phase, turn.client]
        else:  # also those that the site lacks, or the list would tell which it has
            classes = [] if has_reported else list(range(task.start, task.stop))
        if not classes:
            return {}
        data = data.subset(torch.isin(data.labels, torch.tensor(classes)))
        statistics = clipped_statistics(
            self._features(turn, upload, data), data.labels, classes, self.clip, upload.gram
        )
        return noisy_report(statistics, classes, self._deviations(task, upload), self._random_bytes(turn))

    def _features(self, turn: Turn, upload: Upload, data: LocalData) -> Tensor:
        assert upload.features is not None
        features = partial(upload.features, turn.download)
        if len(data):
            return data.map(features)
        side = self.method.shape.image_side
        with torch.no_grad():  # a blank image shows the features' shape
            return features(torch.zeros(1, 3, side, side, dtype=torch.uint8))[:0]

    # Server

    def at_server(self, messages: list[Tensors], merge: Merge) -> list[Tensors]:
        upload, filled = self.upload(merge.phase), [message for message in messages if message]
        if upload.trained and filled:
            return self._within_bound(filled, upload.parameters(merge.download))
        if upload.features and filled:
            return [pooled_report(filled, self._deviations(merge.phase.task, upload), self.clip)]
        return []

    def _within_bound(self, messages: list[Tensors], starts: Tensors) -> list[Tensors]:
        """Cut the noisy mean change to the length `clip`, which brings it nearer to the true one.

        Otherwise the noise would take a large model's outputs beyond the range of its numbers.
        """
        mean_change = {name: mean_of(messages, name) - start for name, start in starts.items()}
        factor = self.clip / max(length(mean_change), self.clip)
        return [
            message | {name: start + factor * (message[name] - start) for name, start in starts.items()}
            for message in messages
        ]

    def notes(self, is_real: bool) -> list[str]:
        budget, tasks = self.settings.privacy, self.method.shape.tasks
        unit = "privacy.epsilon protects each training image, with its label, against a server that sees every upload"
        if any(task.shared_images for task in tasks):
            unit += (
                ". Clients share images, so it covers all copies of an image together, and not which classes a client "
                "is dealt"
            )
        if is_real:
            unit += ". The counts of right answers on the sites' test images have no noise"
        else:
            unit += ". A simulation's noise follows from its seed, so it measures the cost and keeps no secret"
        stated = f"{self.setting}={budget.epsilon:g}, with delta {budget.delta:g} and clip {budget.clip:g},"
        multipliers = [self.multiplier(task) for task in tasks]
        low, high = f"{min(multipliers):.3g}", f"{max(multipliers):.3g}"
        noise = low if low == high else f"{low} to {high}, depending on the task"
        return [unit, f"{stated} takes a noise multiplier of {noise}"]
