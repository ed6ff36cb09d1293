"""Fed-Calib: class means in a whitened frozen feature space, calibrated by a prior that the base classes give.

The model is that of probabilistic LDA: x = mu_c + noise, where mu_c is itself drawn around the base classes' centre.
docs/fed-calib.md has the equations, numbered as here, and the credits.
"""

from dataclasses import replace
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import EMPTY, PromptedViT, Slots
from ffscil.method import LocalData, Phase, Section, Task, Tensors, Update, Upload
from ffscil.settings import Positive, Weight
from ffscil.tensors import group_of, grouped

from .shared.growth import ClassStatistics, reported, revisit
from .shared.prototypes import LOGIT_SCALE, means_message, pooled_means
from .shared.reporters import OFFER, assigned, gram_triangle, mirrored, no_reporters, offer, pick_reporters, upper

ZOOM_MARGIN = 16  # the second view loses a sixteenth on each side
TINY = 1e-12


class CalibSettings(Section):
    second_view: bool
    """Whether each feature is joined with that of a zoomed and mirrored view, at twice the passes."""
    whiten: bool
    """Whether features are whitened by the covariance within the base classes."""
    shrinkage: Positive
    """How far that covariance is shrunk towards the identity, in units of its expected error."""
    base_share: Annotated[float, Field(ge=0, lt=1)]
    """The share of the prior over class means that follows the base classes' means. With 0 it favours no direction."""
    shot_correction: Weight
    """How strongly the scores of a class with few images are raised. With 0 they are not."""


def pooled_covariance(gram: Tensor, means: Tensor, counts: Tensor) -> tuple[Tensor, int]:
    """Return the within-class covariance (Eq. 1), and its degrees of freedom."""
    freedom = int(counts.sum()) - len(counts)
    scatter = gram - (means * counts[:, None]).T @ means
    return scatter / freedom if freedom else torch.zeros_like(gram), freedom


def feature_space(gram: Tensor, means: Tensor, counts: Tensor, settings: CalibSettings) -> Tensors:
    """Fit the whitening (Eq. 2) and the prior (Eq. 3) to the base classes that some client held."""
    covariance, freedom = pooled_covariance(gram, means, counts)
    variances, axes = torch.linalg.eigh(covariance)
    variances = variances.clamp(min=0)
    # A sample covariance's relative error grows as sqrt(width / freedom).
    added = settings.shrinkage * (len(gram) / max(freedom, 1)) ** 0.5 * variances.mean()
    scales = (variances + added).rsqrt() if settings.whiten and added > TINY else torch.ones_like(variances)
    centre = means.mean(0) if len(means) > 1 else torch.zeros_like(means[0])
    _, singular, directions = torch.linalg.svd((means - centre) @ (axes * scales), full_matrices=False)
    return {
        "centre": centre,
        "whitening": axes * scales,
        "noise": (variances * scales**2).mean(),
        "directions": directions,
        "spread": singular**2 / len(means),
    }


def posterior(means: Tensor, counts: Tensor, space: Tensors, base_share: float) -> tuple[Tensor, Tensor]:
    """Return each whitened class mean's posterior mean, and the trace of its posterior covariance (Eq. 4)."""
    directions, width = space["directions"], means.shape[1]
    elsewhere = ((1 - base_share) * space["spread"].sum() / width).clamp(min=TINY)
    along = base_share * space["spread"] + elsewhere
    noise = (space["noise"] / counts.clamp(min=1))[:, None]
    gain_along, gain_elsewhere = along / (along + noise), elsewhere / (elsewhere + noise)
    calibrated = gain_elsewhere * means + ((gain_along - gain_elsewhere) * (means @ directions.T)) @ directions
    gains = gain_along.sum(1) + (width - len(directions)) * gain_elsewhere[:, 0]
    return calibrated, gains * noise[:, 0]


def corrected(calibrated: Tensor, uncertainty: Tensor, strength: float) -> Tensor:
    """Apply Eq. 5. An estimate has a lower cosine to its class's images than the true mean has, by about this ratio."""
    ratio = (1 + uncertainty / calibrated.square().sum(1).clamp(min=TINY)).sqrt()
    return functional.normalize(calibrated) * ratio[:, None] ** strength


class FedCalib(ClassStatistics):
    Settings: ClassVar[type[Section]] = CalibSettings
    settings: CalibSettings
    backbone: PromptedViT

    def initial_state(self) -> Tensors:
        classes, width = self.shape.class_count, self.backbone.width
        return {
            "moments/gram": torch.zeros(width, width, dtype=torch.float64, device="cpu"),  # upper triangle
            "means": torch.zeros(classes, width),
            "counts": torch.zeros(classes, dtype=torch.int32),
            "reporter": no_reporters(self.shape.tasks[0].ways),
        }

    def features(self, images: Tensor, slots: Slots = EMPTY) -> Tensor:
        features = functional.normalize(self.backbone.features(images, slots))
        if not self.settings.second_view:
            return features
        margin, side = images.shape[-1] // ZOOM_MARGIN, images.shape[-1]
        zoomed = images[..., margin : side - margin, margin : side - margin]
        second = self.backbone.features(zoomed.flip(-1) if self.shape.mirror else zoomed, slots)
        return functional.normalize(features + functional.normalize(second))

    def embed(self, known: Tensors, images: Tensor) -> Tensor:
        """Compute the features that statistics and scores use. `known` is the state, or a client's download."""
        return self.features(images)

    def reported_features(self, message: Tensors, images: Tensor) -> Tensor:
        """Compute the features whose statistics a client sends."""
        return self.embed(message, images)

    def fits_space(self, task: Task) -> bool:
        """Tell whether the task's images enter the whitening and the prior."""
        return task.is_base

    def phases(self, task: Task) -> list[Phase]:
        names = ["statistics"]
        if self.fits_space(task) and task.shared_images:
            names.insert(0, OFFER)
        return [Phase(task, task.rounds - 1, name, "participants") for name in names]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        assigns = self.fits_space(phase.task) and phase.task.shared_images and phase.name != OFFER
        return {"reporter": state["reporter"]} if assigns else {}

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == OFFER:
            return Update(offer(data))
        data = assigned(data, message["reporter"]) if "reporter" in message else data.distinct()
        if not len(data):
            return Update({})
        features = data.map(lambda images: self.reported_features(message, images))
        gram = {"gram": gram_triangle(features)} if self.fits_space(phase.task) else {}
        return Update(means_message(features, data.labels) | gram)

    def describe_upload(self, phase: Phase) -> Upload:
        if phase.name == OFFER:
            return Upload(offer=True)
        return Upload(features=self.reported_features, gram=self.fits_space(phase.task))

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == OFFER:
            return state | {"reporter": pick_reporters(state["reporter"], messages)}
        means, counts = pooled_means(state["means"], state["counts"], messages, phase.task)
        gram = state["moments/gram"].clone()
        for message in messages:
            if "gram" in message:
                gram[upper(len(gram))] += message["gram"].cpu()
        return state | {"means": means, "counts": counts, "moments/gram": gram}

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        means, counts = (state[name][: task.stop].cpu().double() for name in ("means", "counts"))
        if self.fits_space(task):
            gram, held = state["moments/gram"], counts > 0
            state = state | grouped("space", feature_space(mirrored(gram), means[held], counts[held], self.settings))
        space = group_of(state, "space")
        whitened = (means - space["centre"]) @ space["whitening"]
        head = corrected(*posterior(whitened, counts, space, self.settings.base_share), self.settings.shot_correction)
        # In fp32, so that they go to the device.
        return (
            state
            | grouped("test", {name: space[name].float() for name in ("centre", "whitening")})
            | {"head": head.float()}
        )

    def without_images(self, state: Tensors, data: LocalData, counts: Tensor) -> Tensors:
        """Take images out of the whitening too, which fits its own better than it fits new ones."""
        fitted = max(task.stop for task in self.shape.tasks if self.fits_space(task))
        base = replace(self.shape.tasks[0], stop=fitted, shared_images=False)
        of_base = data.labels < base.stop
        if of_base.any():
            state = reported(self, state, data.subset(of_base), base, withdrawn=True)
        if of_base.all():
            return self.end_task(state, revisit(self.shape))
        return super().without_images(state, data.subset(~of_base), counts)

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        whitened = (self.embed(state, images) - state["test/centre"]) @ state["test/whitening"]
        return LOGIT_SCALE * functional.normalize(whitened) @ state["head"].T
