"""Adapters from the first task, then ridge regression on random features. STSA and Fed-RanPAC build on it.

With f an image's feature and R a fixed random matrix,

    (1)  h = ReLU(R^T f)
    (2)  G = sum of h h^T over all images so far, and s_c = sum of h over class c
    (3)  W = (G + lambda I)^-1 [s_1 ... s_C]

The sums add up over clients and tasks alike, so W is what one machine would get from all the images.
"""

import math
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.variants import Variant, with_branches
from ffscil.backbones.vit import PromptedViT
from ffscil.method import TRAIN, LocalData, Phase, Section, Task, Tensors, Update, Upload
from ffscil.settings import Count, Decay, Positive, Rounds, Weight, Width
from ffscil.tensors import group_of, grouped

from .augment import vit_view
from .averaging import fed_avg
from .final_report import images_to_report, report_phases, reporters_of
from .growth import ClassStatistics, with_empty_rows, with_room
from .prototypes import class_means, cosines
from .reporters import NOBODY, OFFER, gram_triangle, mirrored, no_reporters, offer, pick_reporters, upper
from .training import Losses, cosine, descend, optimised_values, trainable

ADAPTER_SCALE = 0.1
MOMENTUM = 0.9
STATISTICS = "statistics"  # the name of the phase
GRAM, SUMS = "statistics/gram", "statistics/sums"  # G's upper triangle and the s_c, in fp64 on the CPU
ROWS = "ridge/directions"  # a row for each class, from its column of W


class RandomRidgeSettings(Section):
    """The settings of the adapters' training, and the number of random features."""

    adapt: bool
    """Whether the first task trains adapters. Otherwise the ViT stays frozen, and nothing is trained."""
    base_rate: Positive
    """The adapters' learning rate, which falls along a cosine over the first task's rounds."""
    base_epochs: Rounds
    """A client's passes over its images in each round of the first task."""
    batch_size: Count
    """The number of images in a training batch."""
    weight_decay: Weight
    """The weight decay of SGD."""
    adapter_width: Width
    """The width of each adapter's hidden layer."""
    adapter_dropout: Decay
    """The chance that dropout removes a value of that layer in training."""
    initial_scale: Positive
    """The first value of the learned scale of the cosine head that trains the adapters."""
    random_features: Width
    """The number of random features, which is M."""


def adapted(vit: PromptedViT, weights: Tensors, dropout: float = 0.0) -> Variant:
    """Add 0.1 Up(Dropout(ReLU(Down x))) beside each block's MLP."""
    adapter = group_of(weights, "adapter")

    def branch(block: int, x: Tensor) -> Tensor:
        own = {name: tensor[block].to(x.dtype) for name, tensor in adapter.items()}
        hidden = functional.linear(x, own["down.weight"], own["down.bias"]).relu()
        hidden = functional.dropout(hidden, dropout, training=dropout > 0)
        return ADAPTER_SCALE * functional.linear(hidden, own["up.weight"], own["up.bias"])

    return with_branches(vit, branch)


def class_sums(features: Tensor, labels: Tensor) -> Tensors:
    classes, means, counts = class_means(features, labels)
    return {"classes": classes.int(), "sums": means * counts[:, None], "counts": counts.int()}


def joined(reports: list[Tensors]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the classes, sums and counts of all reports, one after another and on the CPU."""
    classes, sums, counts = (
        torch.cat([report[name] for report in reports]).cpu() for name in ("classes", "sums", "counts")
    )
    return classes.long(), sums.double(), counts


def symmetric(triangle: Tensor) -> Tensor:
    """Build the symmetric matrix that has this upper triangle."""
    size = math.isqrt(2 * len(triangle))
    matrix = triangle.new_zeros(size, size).masked_scatter(upper(size), triangle)
    return mirrored(matrix)


def ridge_weights(gram: Tensor, sums: Tensor, ridge: float) -> Tensor:
    """Solve Eq. 3, with a row for each class."""
    return torch.linalg.solve(gram + ridge * torch.eye(len(gram), device=gram.device), sums.T).T


class RandomRidge(ClassStatistics):
    """All steps but `end_task`, in which a subclass solves Eq. 3 and stores the rows that score the classes."""

    settings: RandomRidgeSettings
    backbone: PromptedViT
    client_weight: ClassVar[str | None] = None
    """The name under which clients send their number of images, for FedAvg. With None they all weigh the same."""

    def initial_state(self) -> Tensors:
        seed = torch.randint(2**31, ())
        state = {"seed": seed, "projection/matrix": self.projection(seed), **self.no_sums()}
        state["reporter"] = no_reporters(self.shape.class_count)
        return state | self.untrained_network() if self.settings.adapt else state

    def no_sums(self) -> Tensors:
        """Make the sums of Eq. 2, and the counts, before any report."""
        classes, size = self.shape.class_count, self.settings.random_features
        return {
            GRAM: torch.zeros(size * (size + 1) // 2, dtype=torch.float64, device="cpu"),
            SUMS: torch.zeros(classes, size, dtype=torch.float64, device="cpu"),
            "counts": torch.zeros(classes, dtype=torch.int32),
        }

    def untrained_network(self) -> Tensors:
        depth, width, narrow = self.backbone.depth, self.backbone.width, self.settings.adapter_width
        bound = width**-0.5
        return {
            "adapter/down.weight": torch.empty(depth, narrow, width).uniform_(-bound, bound),
            "adapter/down.bias": torch.zeros(depth, narrow),
            "adapter/up.weight": torch.zeros(depth, width, narrow),
            "adapter/up.bias": torch.zeros(depth, width),
            "cosine/weight": torch.empty(self.shape.tasks[0].ways, width).uniform_(-bound, bound),
            "cosine/scale": torch.tensor([self.settings.initial_scale]),
        }

    def projection(self, seed: Tensor) -> Tensor:
        """Draw the random matrix R. Clients draw it from the server's seed, so it need not travel."""
        generator = torch.Generator("cpu").manual_seed(int(seed))
        size = (self.backbone.width, self.settings.random_features)
        return torch.randn(size, generator=generator, device="cpu").to(seed.device)

    def random_features(self, weights: Tensors, projection: Tensor, images: Tensor) -> Tensor:
        """Compute h of Eq. 1."""
        vit = adapted(self.backbone, weights) if self.settings.adapt else self.backbone
        return (vit.features(images) @ projection).relu()

    def reported_features(self, phase: Phase, message: Tensors, images: Tensor) -> Tensor:
        """Compute what each image adds to a client's report in this phase."""
        return self.random_features(message, self.projection(message["seed"]), images)

    def grow(self, state: Tensors, task: Task) -> Tensors:
        reporter = with_empty_rows(state["reporter"], task.ways, NOBODY)
        return with_room(state, task, SUMS, "counts") | {"reporter": reporter}

    def phases(self, task: Task) -> list[Phase]:
        rounds = task.rounds if task.is_base and self.settings.adapt else 0
        return [Phase(task, index) for index in range(rounds)] + report_phases(task, STATISTICS)

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        if phase.name == OFFER:
            return {}
        adapter = grouped("adapter", group_of(state, "adapter"))
        if phase.name == TRAIN:
            return adapter | grouped("cosine", group_of(state, "cosine"))
        return adapter | {"seed": state["seed"]} | reporters_of(state, phase.task)

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        if phase.name == TRAIN:
            return self.train_adapter(message, data.sample(), phase)
        if phase.name == OFFER:
            return Update(offer(data))
        data = images_to_report(data, message, phase.task)
        if not len(data):
            return Update({})
        return Update(self.report(data.map(partial(self.reported_features, phase, message)), data.labels))

    def report(self, features: Tensor, labels: Tensor) -> Tensors:
        """Make a client's share of the sums of Eq. 2."""
        return class_sums(features, labels) | {"gram": gram_triangle(features)}

    def train_adapter(self, message: Tensors, sample: LocalData, phase: Phase) -> Update:
        settings, learned = self.settings, trainable(message)
        rate = settings.base_rate * cosine(phase.round / phase.task.rounds)
        optimiser = torch.optim.SGD(learned.values(), rate, MOMENTUM, weight_decay=settings.weight_decay)
        vit = adapted(self.backbone, learned, settings.adapter_dropout)

        def losses(batch: tuple[Tensor, Tensor]) -> Losses:
            images, labels = batch
            features = vit(vit_view(images, self.shape, self.backbone.size))
            logits = learned["cosine/scale"] * cosines(features, learned["cosine/weight"])
            return {"cross_entropy": functional.cross_entropy(logits, labels)}

        batches = (batch for _ in range(settings.base_epochs) for batch in sample.batches(settings.batch_size))
        logged = descend(optimiser, batches, losses)
        weight = {self.client_weight: torch.tensor(float(len(sample)))} if self.client_weight else {}
        return Update(learned | weight, None, logged, optimised_values(optimiser))

    def describe_upload(self, phase: Phase) -> Upload:
        if phase.name == TRAIN:
            return Upload(trained=("adapter/*", "cosine/*"), weight=self.client_weight)
        if phase.name == OFFER:
            return Upload(offer=True)
        return Upload(features=partial(self.reported_features, phase), gram=True)

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return state | fed_avg(messages, weight=self.client_weight)
        if phase.name == OFFER:
            return state | {"reporter": pick_reporters(state["reporter"], messages)}
        return self.with_reports(state, list(filter(None, messages)))

    def with_reports(self, state: Tensors, reports: list[Tensors]) -> Tensors:
        """Add the reports to the sums of Eq. 2."""
        if not reports:
            return state
        classes, sums, counts = joined(reports)
        return state | {
            GRAM: sum(self.grams(reports), state[GRAM]),
            SUMS: state[SUMS].index_add(0, classes, sums),
            "counts": state["counts"].cpu().index_add(0, classes, counts).to(state["counts"].device),
        }

    def grams(self, reports: list[Tensors]) -> list[Tensor]:
        """List the upper triangles that the reports add to G."""
        return [report["gram"].cpu() for report in reports]

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        features = self.random_features(state, state["projection/matrix"], images)
        scores = functional.normalize(features) @ state[ROWS].T
        return scores.masked_fill(state["counts"][: latest.stop] == 0, -math.inf)
