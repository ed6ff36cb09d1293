"""FedAvg of a network and a linear head, after which the server retrains the head on the clients' Gaussians."""

import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.backbones.vit import PromptedViT
from ffscil.method import LocalData, Method, Phase, Task, Tensors, Update, Upload
from ffscil.settings import Positive, Rounds, StepsOrNone, Weight, Width
from ffscil.tensors import group_of, grouped

from .augment import vit_view
from .averaging import fed_avg
from .gaussians import (
    STATISTICS,
    class_statistics,
    drawn_batches,
    gaussians_of,
    joined,
    normalised_cross_entropy,
    rows_where,
    within_class_spread,
)
from .growth import without
from .prompts import HEAD, head_logits, linear_head
from .prototypes import with_rows
from .training import Losses, TrainingSettings, descend, optimised_values, set_rate, trainable

NETWORK = "network"  # the group of all that is trained beside the head
GAUSSIAN = ("classes", "counts", "means", "roots")
MOMENTUM = 0.9
DRAWS_PER_BATCH = 256


class RebalancingSettings(TrainingSettings):
    """The settings of the clients' training, and of the server's training of the head on their Gaussians."""

    network_rate_ratio: Positive
    """The learning rate of the network or prompt, as a multiple of the head's."""
    clip: Weight
    """The largest norm that a step's gradient may have. With 0 it is not clipped."""
    warm_up_epochs: StepsOrNone
    """The epochs in which a client trains the head alone, at the start of a task's first round."""
    full_covariance: bool
    """Whether the Gaussians that clients send in each round have full covariances, and not only variances."""
    keep_single_images: bool
    """Whether a client's only image of a class borrows the base classes' variance. The release drops that image."""
    variance_factor: Positive
    """The factor by which the server widens each Gaussian's variances. It leaves full covariances as they are."""
    draws_per_class: Width
    """The features that the server draws for each class, in each epoch of its training of the head."""
    rebalance_epochs: Rounds
    """The epochs of the server's training of the head."""
    rebalance_rate: Positive
    """The learning rate of the server's training of the head."""


class Rebalancing(Method):
    """A base class whose server keeps each task's Gaussians in a group, with a row for each client and class."""

    settings: RebalancingSettings
    backbone: PromptedViT

    @abstractmethod
    def initial_network(self) -> Tensors:
        """Return the tensors that clients train beside the head."""

    @abstractmethod
    def training_features(self, network: Tensors, images: Tensor) -> Tensor:
        """Compute the images' features under `network`, with gradients to it."""

    @abstractmethod
    def features(self, network: Tensors, images: Tensor) -> Tensor:
        """Compute the images' features under `network`, without gradients."""

    def rebalanced_tasks(self, task: Task) -> range:
        return range(task.index + 1)

    def rebalance_rate(self, epoch: int) -> float:
        return self.settings.rebalance_rate

    def initial_state(self) -> Tensors:
        classes = self.shape.class_count
        head = linear_head(classes, self.backbone.width)
        return grouped(NETWORK, self.initial_network()) | head | {"known": torch.zeros(classes, dtype=torch.bool)}

    # Clients

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        """Send the network and the task's rows of the head. Clients train no other rows."""
        return grouped(NETWORK, group_of(state, NETWORK)) | {name: state[name][phase.task.classes] for name in HEAD}

    def client_update(self, message: Tensors, private: Tensors, data: LocalData, phase: Phase) -> Update:
        update = self.trained(message, data, phase)
        network = {name: tensor.detach() for name, tensor in group_of(update.message, NETWORK).items()}
        # The last round's Gaussians are kept for good, so no cap on a round's images applies to them.
        described = data if phase.is_last_round else data.sample()
        features = described.map(lambda images: self.training_features(network, images))
        statistics = class_statistics(features, described.labels, self.settings.full_covariance)
        return Update(update.message | statistics, None, update.losses, update.trained_values)

    def trained(self, message: Tensors, data: LocalData, phase: Phase) -> Update:
        settings, task, learned = self.settings, phase.task, trainable(message)
        rate, head, network = settings.rate(phase), [learned[name] for name in HEAD], group_of(learned, NETWORK)

        def losses_under(weights: Tensors) -> Callable[[tuple[Tensor, Tensor]], Losses]:
            def losses(batch: tuple[Tensor, Tensor]) -> Losses:
                images, labels = batch
                features = self.training_features(weights, vit_view(images, self.shape, self.backbone.size))
                return {"cross_entropy": functional.cross_entropy(head_logits(learned, features), labels - task.start)}

            return losses

        if phase.round == 0 and settings.warm_up_epochs:  # the head alone, under the downloaded network
            batches = (
                one for _ in range(settings.warm_up_epochs) for one in data.sample().batches(settings.batch_size)
            )
            descend(torch.optim.Adam(head, rate), batches, losses_under(group_of(message, NETWORK)))
        optimiser = torch.optim.Adam(head, rate)  # AdamW with no weight decay is Adam
        optimiser.add_param_group({"params": list(network.values()), "lr": rate * settings.network_rate_ratio})
        logged = descend(optimiser, settings.batches(data, task), losses_under(network), settings.clip)
        upload = learned | {"samples": torch.tensor(float(len(data.sample())))}
        return Update(upload, None, logged, optimised_values(optimiser))

    def describe_upload(self, phase: Phase) -> Upload:
        grams = ("spreads",) if self.settings.full_covariance else ()
        return Upload(trained=(f"{NETWORK}/*", *HEAD), weight="samples", others=STATISTICS, grams=grams)

    # Server

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        task = phase.task
        state = self.averaged(state, messages, task)
        state = self.with_statistics(state, joined(messages, STATISTICS), task)
        return state | self.rebalanced_head(state, task)

    def averaged(self, state: Tensors, messages: list[Tensors], task: Task) -> Tensors:
        network = fed_avg(messages, grouped(NETWORK, group_of(state, NETWORK)), "samples")
        rows = fed_avg(messages, HEAD, "samples")
        return state | network | {name: with_rows(state[name], task.classes, rows[name]) for name in HEAD}

    def with_statistics(self, state: Tensors, statistics: Tensors, task: Task) -> Tensors:
        settings, is_single = self.settings, statistics["counts"] == 1
        if not settings.keep_single_images:
            statistics = rows_where(statistics, ~is_single)
        else:  # one image shows no variance, so it borrows the one within the base task's classes
            if "borrowed/spread" not in state or (task.is_base and not is_single.all()):
                state = state | {"borrowed/spread": within_class_spread(statistics)}
            spreads = torch.where(is_single[:, None], state["borrowed/spread"], statistics["spreads"])
            statistics = statistics | {"spreads": spreads}
        new = gaussians_of(statistics, settings.full_covariance, settings.variance_factor)
        return self.with_gaussians(state, new, task)

    def with_gaussians(self, state: Tensors, new: Tensors, task: Task) -> Tensors:
        """Replace the Gaussians of these classes. A class that no client of this round has keeps its own."""
        if not len(new["classes"]):
            return state
        known = with_rows(state["known"], new["classes"].long(), True)
        if earlier := group_of(state, f"gaussians{task.index}"):
            new = joined([rows_where(earlier, ~torch.isin(earlier["classes"], new["classes"])), new], GAUSSIAN)
        return state | grouped(f"gaussians{task.index}", new) | {"known": known}

    def gaussians_to_draw(self, state: Tensors, task: Task) -> Tensors:
        tables = [table for index in self.rebalanced_tasks(task) if (table := group_of(state, f"gaussians{index}"))]
        return joined(tables, GAUSSIAN) if tables else {}

    def rebalanced_head(self, state: Tensors, task: Task) -> Tensors:
        """Train the rows of the classes that have Gaussians, on equally many draws of each."""
        settings, gaussians = self.settings, self.gaussians_to_draw(state, task)
        if not gaussians:
            return {}
        classes = gaussians["classes"].long().unique()
        head = trainable({name: state[name][classes] for name in HEAD})
        optimiser = torch.optim.SGD(head.values(), settings.rebalance_rate, MOMENTUM)

        def losses(batch: tuple[Tensor, Tensor]) -> Losses:
            features, labels = batch
            return {"cross_entropy": normalised_cross_entropy(head_logits(head, features), labels)}

        for epoch in range(settings.rebalance_epochs):
            set_rate(optimiser, self.rebalance_rate(epoch))
            descend(optimiser, drawn_batches(gaussians, classes, settings.draws_per_class, DRAWS_PER_BATCH), losses)
        return {name: with_rows(state[name], classes, head[name].detach()) for name in HEAD}

    def embed(self, state: Tensors, images: Tensor) -> Tensor:
        """Compute the features that the head classifies."""
        return self.features(group_of(state, NETWORK), images)

    def predict(self, state: Tensors, images: Tensor, latest: Task) -> Tensor:
        logits = head_logits(state, self.embed(state, images))
        return logits.masked_fill(~state["known"], -math.inf)[:, : latest.stop]

    def for_release(self, state: Tensors) -> Tensors:
        """Leave out the clients' Gaussians. The mean of a single image is that image's feature."""
        return without(state, "borrowed", *(f"gaussians{task.index}" for task in self.shape.tasks))
