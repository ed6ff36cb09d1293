"""STSA (Guan et al., WWW 2026): adapters from the first task, then ridge regression on random features.

With f an image's feature and R a fixed random matrix,

    (1)  h = ReLU(R^T f)
    (2)  G = sum of h h^T over all images so far, and s_c = sum of h over class c
    (3)  W = (G + lambda I)^-1 [s_1 ... s_C]

and the answer is the class whose column of W has the largest cosine to h. STSA-E estimates G from sums alone.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.variants import Variant, with_branches
from ffscil.backbones.vit import PromptedViT
from ffscil.method import TRAIN, LocalData, Phase, Section, Task, Tensors, Update, Upload
from ffscil.settings import Count, Decay, Parts, Positive, Rounds, Weight, Width
from ffscil.tensors import group_of, grouped

from .shared.augment import vit_view
from .shared.averaging import fed_avg
from .shared.final_report import images_to_report, report_phases, reporters_of
from .shared.growth import ClassStatistics, with_empty_rows, with_room, without
from .shared.prototypes import class_means, cosines
from .shared.reporters import NOBODY, OFFER, gram_triangle, no_reporters, offer, pick_reporters, upper
from .shared.training import Losses, cosine, descend, optimised_values, trainable

ADAPTER_SCALE = 0.1
MOMENTUM = 0.9
GRAM, SUMS = "statistics/gram", "statistics/sums"  # G's upper triangle and the s_c, in fp64 on the CPU


class STSASettings(Section):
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
    ridge: Positive
    """The ridge penalty, lambda. It depends on the backbone's feature scale and on the number of images."""
    estimate_gram: bool
    """Whether this is STSA-E, whose server estimates the Gram matrix from class sums, so that clients send none."""
    groups: Parts
    """The number of random groups into which a client of STSA-E splits its images."""
    count_empty_groups: bool
    """Whether STSA-E's estimate also counts the groups that lack a class, as released."""


def adapted(vit: PromptedViT, weights: Tensors, dropout: float = 0.0) -> Variant:
    """Add 0.1 Up(Dropout(ReLU(Down x))) beside each block's MLP."""
    adapter = group_of(weights, "adapter")

    def branch(block: int, x: Tensor) -> Tensor:
        own = {name: tensor[block].to(x.dtype) for name, tensor in adapter.items()}
        hidden = functional.linear(x, own["down.weight"], own["down.bias"]).relu()
        hidden = functional.dropout(hidden, dropout, training=dropout > 0)
        return ADAPTER_SCALE * functional.linear(hidden, own["up.weight"], own["up.bias"])

    return with_branches(vit, branch, grouped("adapter", adapter))


def class_sums(features: Tensor, labels: Tensor) -> Tensors:
    classes, means, counts = class_means(features, labels)
    return {"classes": classes.int(), "sums": means * counts[:, None], "counts": counts.int()}


def group_sums(features: Tensor, labels: Tensor, groups: int) -> Tensors:
    """Make STSA-E's upload. The images are split at random, and each group has a row for each of its classes."""
    members = torch.randperm(len(labels)).tensor_split(groups)
    parts = [class_sums(features[chosen], labels[chosen]) for chosen in members if len(chosen)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def estimated_gram(sums: Tensor, counts: Tensor, groups: int) -> Tensor:
    """Estimate one class's share of G from its sums s_j and counts n_j in J groups. With N images, STSA-E takes

    (4)  a sum_j s_j s_j^T / n_j - b s s^T,  where a = (N - 1) / (J - 1) and b = (N - J) / ((J - 1) N)
    """
    images, total = int(counts.sum()), sums.sum(0)
    if groups == 1:  # one sum shows no variance
        return total.outer(total) / images
    a = (images - 1) / (groups - 1)
    b = max(0, images - groups) / ((groups - 1) * images)
    return a * (sums.T / counts) @ sums - b * total.outer(total)


def ridge_weights(gram: Tensor, sums: Tensor, ridge: float) -> Tensor:
    """Solve Eq. 3, with a row for each class."""
    return torch.linalg.solve(gram + ridge * torch.eye(len(gram), device=gram.device), sums.T).T


class STSA(ClassStatistics):
    Settings = STSASettings
    settings: STSASettings
    backbone: PromptedViT

    def initial_state(self) -> Tensors:
        classes, size = self.shape.class_count, self.settings.random_features
        seed = torch.randint(2**31, ())
        state = {
            "seed": seed,
            "projection/matrix": self.projection(seed),
            GRAM: torch.zeros(size * (size + 1) // 2, dtype=torch.float64, device="cpu"),
            SUMS: torch.zeros(classes, size, dtype=torch.float64, device="cpu"),
            "counts": torch.zeros(classes, dtype=torch.int32),
            "reporter": no_reporters(classes),
        }
        return state | self.untrained_network() if self.settings.adapt else state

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

    def grow(self, state: Tensors, task: Task) -> Tensors:
        reporter = with_empty_rows(state["reporter"], task.ways, NOBODY)
        return with_room(state, task, SUMS, "counts") | {"reporter": reporter}

    def phases(self, task: Task) -> list[Phase]:
        rounds = task.rounds if task.is_base and self.settings.adapt else 0
        return [Phase(task, index) for index in range(rounds)] + report_phases(task, "statistics")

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
        projection = self.projection(message["seed"])
        features = data.map(lambda images: self.random_features(message, projection, images))
        if self.settings.estimate_gram:
            return Update(group_sums(features, data.labels, self.settings.groups))
        return Update(class_sums(features, data.labels) | {"gram": gram_triangle(features)})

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
        return Update(learned, None, logged, optimised_values(optimiser))

    def describe_upload(self, phase: Phase) -> Upload:
        if phase.name == TRAIN:
            return Upload(trained=("adapter/*", "cosine/*"))
        if phase.name == OFFER:
            return Upload(offer=True)
        if self.settings.estimate_gram:
            return Upload(others=("classes", "sums", "counts"))
        return Upload(
            features=lambda message, images: self.random_features(message, self.projection(message["seed"]), images),
            gram=True,
        )

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        if phase.name == TRAIN:
            return state | fed_avg(messages)  # unweighted, as released
        if phase.name == OFFER:
            return state | {"reporter": pick_reporters(state["reporter"], messages)}
        reports = list(filter(None, messages))
        return self.with_reports(state, reports) if reports else state

    def with_reports(self, state: Tensors, reports: list[Tensors]) -> Tensors:
        """Add the reports to the sums of Eq. 2, which add up over clients and tasks alike."""
        classes, sums, counts = (
            torch.cat([report[name] for report in reports]).cpu() for name in ("classes", "sums", "counts")
        )
        classes, sums = classes.long(), sums.double()
        gram = state[GRAM].clone()
        if self.settings.estimate_gram:
            gram += self.estimate(classes, sums, counts, len(reports))
        else:
            for report in reports:
                gram += report["gram"].cpu()
        return state | {
            GRAM: gram,
            SUMS: state[SUMS].index_add(0, classes, sums),
            "counts": state["counts"].cpu().index_add(0, classes, counts).to(state["counts"].device),
        }

    def estimate(self, classes: Tensor, sums: Tensor, counts: Tensor, clients: int) -> Tensor:
        """Compute the upper triangle of Eq. 4, summed over the classes."""
        size = self.settings.random_features
        gram = sums.new_zeros(size, size)
        for label in classes[counts > 0].unique():  # images that are withdrawn have negative counts, and stay in G
            rows = classes == label
            groups = clients * self.settings.groups if self.settings.count_empty_groups else int(rows.sum())
            gram += estimated_gram(sums[rows], counts[rows], groups)
        return gram[upper(size)]

    def end_task(self, state: Tensors, task: Task) -> Tensors:
        size = self.settings.random_features
        gram = state[GRAM].new_zeros(size, size).masked_scatter(upper(size), state[GRAM])
        weights = ridge_weights(gram + gram.triu(1).T, state[SUMS][: task.stop], self.settings.ridge)
        return without(state, "cosine") | {"ridge/directions": functional.normalize(weights, eps=1e-100).float()}

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        features = self.random_features(state, state["projection/matrix"], images)
        scores = functional.normalize(features) @ state["ridge/directions"].T
        return scores.masked_fill(state["counts"][: latest.stop] == 0, -math.inf)
