"""CCVR (Luo et al., NeurIPS 2021): FedAvg, and a head that the server calibrates on virtual features.

The paper has no tasks, so `form` chooses how it meets them:

- "incremental", as in Fed-Mammoth: clients fine-tune the whole ViT, and after every round the head is retrained on
  their own Gaussians. These are HGP's steps, in shared/rebalancing.py.
- "pooled", as in the paper: after a task's rounds, each class gets one Gaussian under the global model,

      (1)  mu_c = sum_k n_kc mu_kc / N_c
      (2)  S_c = sum_k [(n_kc - 1) S_kc + n_kc (mu_kc - mu_c) (mu_kc - mu_c)^T] / (N_c - 1)

  and a copy of the head is calibrated, for testing only.
- "frozen", our own variant: the same with no training, and with S_c shrunk towards the base classes' covariance.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.variants import weights_of, with_weights
from ffscil.method import TRAIN, LocalData, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Positive
from ffscil.tensors import group_of, grouped

from .shared.final_report import images_to_report, report_phases, reporters_of
from .shared.gaussians import (
    STATISTICS,
    class_statistics,
    drawn_batches,
    gaussians_of,
    joined,
    rows_where,
    within_class_spread,
)
from .shared.growth import without
from .shared.prompts import HEAD, head_logits
from .shared.prototypes import with_rows
from .shared.rebalancing import NETWORK, Rebalancing, RebalancingSettings
from .shared.reporters import OFFER, no_reporters, offer, pick_reporters
from .shared.training import Losses, cosine, descend, trainable

MOMENTS = "moments"  # the name of the phase
CALIBRATED = "calibrated"  # the group of the head that the pooled and frozen forms are tested with
FORM_NOTES = {
    "pooled": "it pools each class's moments once in a task, and calibrates a head for testing (method.form)",
    "frozen": "it is an unpublished variant on the frozen ViT, with shrunken covariances (method.form)",
}


class CCVRSettings(RebalancingSettings):
    form: Literal["incremental", "pooled", "frozen"]
    """How CCVR meets tasks: "incremental" as in Fed-Mammoth, "pooled" as in its paper, or "frozen" with no training."""
    old_classes: bool
    """Whether the server calibrates the rows of all classes seen, and not only those of the current task."""
    prior_images: Positive
    """In the frozen form, the number of images that the base classes' covariance counts for in each class's own."""


def pooled(statistics: Tensors) -> Tensors:
    """Pool the clients' rows, which have full covariances, into one row for each class (Eq. 1 and 2)."""
    width = statistics["means"].shape[1]
    rows, columns = torch.triu_indices(width, width)
    tables = []
    for label in statistics["classes"].unique():
        own = rows_where(statistics, statistics["classes"] == label)
        counts = own["counts"].float()
        mean = counts @ own["means"] / counts.sum()
        offsets = own["means"] - mean
        scatter = (counts - 1) @ own["spreads"] + ((offsets.T * counts) @ offsets)[rows, columns]
        covariance = scatter / (counts.sum() - 1).clamp(min=1)
        row = {"classes": label, "counts": counts.sum().int(), "means": mean, "spreads": covariance}
        tables.append({name: value[None] for name, value in row.items()})
    return joined(tables, STATISTICS)


def shrunken(statistics: Tensors, prior: Tensor, prior_images: float) -> Tensors:
    """Change each covariance as if `prior_images` further images had shown the covariance `prior`."""
    own = (statistics["counts"] - 1)[:, None]
    return statistics | {"spreads": (own * statistics["spreads"] + prior_images * prior) / (own + prior_images)}


class CCVR(Rebalancing):
    Settings = CCVRSettings
    settings: CCVRSettings

    def initial_network(self) -> Tensors:
        return {} if self.settings.form == "frozen" else weights_of(self.backbone)

    def initial_state(self) -> Tensors:
        return super().initial_state() | {"reporter": no_reporters(self.shape.class_count)}

    def training_features(self, network: Tensors, images: Tensor) -> Tensor:
        return with_weights(self.backbone, network)(images)

    def features(self, network: Tensors, images: Tensor) -> Tensor:
        vit = with_weights(self.backbone, network) if network else self.backbone
        return vit.features(images)

    def rebalanced_tasks(self, task: Task) -> range:
        return range(0 if self.settings.old_classes else task.index, task.index + 1)

    def rebalance_rate(self, epoch: int) -> float:
        return self.settings.rebalance_rate * cosine(epoch / self.settings.rebalance_epochs)

    def phases(self, task: Task) -> list[Phase]:
        if self.settings.form == "incremental":
            return super().phases(task)
        if self.settings.form == "pooled":
            return super().phases(task) + report_phases(task, MOMENTS)
        return report_phases(task, MOMENTS)

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return super().broadcast(state, phase)
        if phase.name == OFFER:
            return {}
        return grouped(NETWORK, group_of(state, NETWORK)) | reporters_of(state, phase.task)

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if self.settings.form == "incremental":
            return super().client_update(message, private, data, phase)
        if phase.name == TRAIN:
            return self.trained(message, data, phase)
        if phase.name == OFFER:
            return Update(offer(data))
        data = images_to_report(data, message, phase.task)
        if not len(data):
            return Update({})
        features = data.map(lambda images: self.features(group_of(message, NETWORK), images))
        return Update(class_statistics(features, data.labels, full=True))

    def describe_upload(self, phase: Phase) -> Upload:
        if self.settings.form == "incremental":
            return super().describe_upload(phase)
        if phase.name == TRAIN:
            return Upload(trained=(f"{NETWORK}/*", *HEAD), weight="samples")
        return Upload(offer=True) if phase.name == OFFER else Upload(others=STATISTICS, grams=("spreads",))

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if self.settings.form == "incremental":
            return super().aggregate(state, messages, phase)
        if phase.name == TRAIN:
            return self.averaged(state, messages, phase.task)
        if phase.name == OFFER:
            return state | {"reporter": pick_reporters(state["reporter"], messages)}
        reports = list(filter(None, messages))
        return self.with_moments(state, pooled(joined(reports, STATISTICS)), phase.task) if reports else state

    def with_moments(self, state: Tensors, moments: Tensors, task: Task) -> Tensors:
        if self.settings.form == "frozen":
            if "borrowed/spread" not in state:
                state = state | {"borrowed/spread": within_class_spread(moments)}
            moments = shrunken(moments, state["borrowed/spread"], self.settings.prior_images)
        return self.with_gaussians(state, gaussians_of(moments, full=True), task)

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        if self.settings.form == "incremental":
            return state
        return state | grouped(CALIBRATED, self.calibrated_head(state, task))

    def calibrated_head(self, state: Tensors, task: Task) -> Tensors:
        """Train a copy of the head by plain cross-entropy and plain SGD, on equally many draws of each class."""
        settings, gaussians = self.settings, self.gaussians_to_draw(state, task)
        if not gaussians:
            return {name: state[name] for name in HEAD}
        classes = gaussians["classes"].long().unique()
        head = trainable({name: state[name][classes] for name in HEAD})
        optimiser = torch.optim.SGD(head.values(), settings.rebalance_rate)

        def losses(batch: tuple[Tensor, Tensor]) -> Losses:
            features, labels = batch
            return {"cross_entropy": functional.cross_entropy(head_logits(head, features), labels)}

        for _ in range(settings.rebalance_epochs):
            descend(optimiser, drawn_batches(gaussians, classes, settings.draws_per_class, settings.batch_size), losses)
        return {name: with_rows(state[name], classes, head[name].detach()) for name in HEAD}

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        return super().predict(state | group_of(state, CALIBRATED), images, latest)

    def notes(self, state: Tensors) -> list[str]:
        return [] if self.settings.form == "incremental" else [FORM_NOTES[self.settings.form]]

    def for_release(self, state: Tensors) -> Tensors:
        """Also leave out which client reported each class."""
        return without(super().for_release(state), "reporter")
