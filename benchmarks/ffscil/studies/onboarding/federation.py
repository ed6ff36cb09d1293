"""The base federation: its classifier and experts, and all that it trains and sums up before it goes offline."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.maths import mean_of, total_of
from ffscil.method import Phase, Update
from ffscil.studies.run import rounds
from ffscil.tensors import Tensors, group_of, grouped

from .settings import OnboardingSettings

TINY = 1e-12
LAYERS = ("first", "second", "old")
BINS, LEAST_LOG, MOST_LOG = 2000, -5.0, 15.0  # the histogram of log scores, from which the threshold is read
CALIBRATION_SHARE = 0.25


def layer(name: str, inputs: int, outputs: int, *copies: int) -> Tensors:
    bound = inputs**-0.5
    return {
        f"{name}.weight": torch.empty(*copies, outputs, inputs).uniform_(-bound, bound),
        f"{name}.bias": torch.zeros(*copies, outputs),
    }


def linear(weights: Tensors, name: str, x: Tensor) -> Tensor:
    return x @ weights[f"{name}.weight"].mT + weights[f"{name}.bias"].unsqueeze(-2)


def represent(model: Tensors, records: Tensor) -> Tensor:
    """Compute the first hidden layer, which screening, grouping and prototypes share."""
    return linear(model, "first", (records - model["mean"]) / model["deviation"]).relu()


def logits_of(model: Tensors, representations: Tensor) -> Tensor:
    hidden = linear(model, "second", representations).relu()
    return torch.cat([linear(model, name, hidden) for name in ("old", "new") if f"{name}.bias" in model], 1)


def logits(model: Tensors, records: Tensor) -> Tensor:
    return logits_of(model, represent(model, records))


def reconstruction_errors(experts: Tensors, representations: Tensor, noise: float = 0.0) -> Tensor:
    """Give the errors, shaped (record, expert). `noise` is relative to the representations' size."""
    inputs = representations
    if noise:
        inputs = inputs + noise * inputs.square().mean().sqrt() * torch.randn_like(inputs)
    rebuilt = linear(experts, "decoder", functional.gelu(linear(experts, "encoder", inputs)))
    return (rebuilt - representations).square().mean(2).T


def novelty(errors: Tensor, typical: Tensor) -> Tensor:
    """Give the best expert's error, in units of its typical error on its own class."""
    return (errors / typical.clamp(min=TINY)).amin(1)


def descent(
    weights: Tensors,
    layers: Iterable[str],
    loss: Callable[[Tensors], Tensor],
    steps: int,
    rate: float,
    adam: bool = True,
) -> Iterator[Tensors]:
    """Yield the tensors of these layers after each round of full-batch steps, without end."""
    learned = {name: t.clone().requires_grad_() for name, t in weights.items() if name.partition(".")[0] in layers}
    parameters = list(learned.values())
    optimiser = torch.optim.Adam(parameters, rate, fused=True) if adam else torch.optim.SGD(parameters, rate, 0.9)
    while True:
        for _ in range(steps):
            optimiser.zero_grad()
            loss(weights | learned).backward()
            optimiser.step()
        yield {name: tensor.detach().clone() for name, tensor in learned.items()}


@dataclass(frozen=True)
class Records:
    values: Tensor
    labels: Tensor

    def __getitem__(self, chosen: Tensor | slice) -> "Records":
        return Records(self.values[chosen], self.labels[chosen])

    def __len__(self) -> int:
        return len(self.labels)

    @staticmethod
    def joined(parts: "list[Records]") -> "Records":
        return Records(torch.cat([part.values for part in parts]), torch.cat([part.labels for part in parts]))

    def places(self) -> Tensor:
        """Give each record's place within its class."""
        members = functional.one_hot(self.labels)
        return (members.cumsum(0) * members).sum(1) - 1

    def calibration(self) -> Tensor:
        """Mark the last records of each class. Experts never train on them, or the threshold would be too tight."""
        counts = self.labels.bincount()[self.labels]
        return self.places() >= counts - (CALIBRATION_SHARE * counts).ceil()


def score_histogram(scores: Tensor) -> Tensor:
    places = (scores.log().clamp(LEAST_LOG, MOST_LOG) - LEAST_LOG) / (MOST_LOG - LEAST_LOG) * BINS
    return places.long().clamp(max=BINS - 1).bincount(minlength=BINS).int()


def histogram_quantile(counts: Tensor, quantile: float) -> Tensor:
    """Give the upper edge of the bin that holds the quantile."""
    below = (counts.cumsum(0) < quantile * counts.sum()).sum()
    return (LEAST_LOG + (below + 1) / BINS * (MOST_LOG - LEAST_LOG)).exp()


def fisher_sums(model: Tensors, records: Records) -> Tensors:
    """Sum the records' squared gradients, for EWC."""
    weights = {name: tensor for name, tensor in model.items() if "." in name}

    def loss(weights: Tensors, values: Tensor, label: Tensor) -> Tensor:
        return functional.cross_entropy(logits(model | weights, values[None]), label[None])

    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    sums = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    for start in range(0, len(records), 64):
        batch = records[start : start + 64]
        for name, gradients in each(weights, batch.values, batch.labels).items():
            sums[name] += gradients.square().sum(0)
    return sums


@dataclass(frozen=True)
class BaseFederation:
    settings: OnboardingSettings
    features: int
    classes: int

    def initial_state(self) -> Tensors:
        width, hidden, narrow = self.settings.width, self.settings.hidden, self.settings.bottleneck
        model = (
            layer("first", self.features, width) | layer("second", width, hidden) | layer("old", hidden, self.classes)
        )
        experts = layer("encoder", width, narrow, self.classes) | layer("decoder", narrow, width, self.classes)
        return grouped("model", model) | grouped("experts", experts)

    def phases(self) -> list[Phase]:
        count = self.settings.rounds
        names = {"scale": 1, "classifier": count, "experts": count, "summaries": 1, "threshold": 1}
        return [phase for name, times in names.items() for phase in rounds(times, name)]

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        needed = {"scale": (), "classifier": ("model/",)}.get(phase.name, ("model/", "experts/", "screen/"))
        return {name: tensor for name, tensor in state.items() if name.startswith(needed)}

    def client_update(self, message: Tensors, private: Tensors, data: Records, phase: Phase) -> Update:
        settings, model, experts = self.settings, group_of(message, "model"), group_of(message, "experts")
        count = {"count": torch.tensor(float(len(data)))}
        if phase.name == "scale":
            return Update(count | {"mean": data.values.mean(0), "variance": data.values.var(0, correction=0)})
        if phase.name == "classifier":

            def error(weights: Tensors) -> Tensor:
                return functional.cross_entropy(logits(weights, data.values), data.labels)

            # Adam, restarted in each round, would drive the loss and with it the Fisher information to nothing.
            learned = next(descent(model, LAYERS, error, settings.steps, settings.rate, adam=False))
            return Update(count | grouped("model", learned), losses={"cross_entropy": float(error(model))})

        representations, held_out = represent(model, data.values), data.calibration()
        members = functional.one_hot(data.labels, self.classes).float()
        if phase.name == "experts":

            def own_error(weights: Tensors) -> Tensor:
                errors = reconstruction_errors(weights, representations[~held_out], settings.noise)
                return (errors * members[~held_out]).sum(1).mean()

            learned = next(descent(experts, ("encoder", "decoder"), own_error, settings.steps, settings.expert_rate))
            return Update(count | grouped("experts", learned), losses={"reconstruction": float(own_error(experts))})
        errors = reconstruction_errors(experts, representations[held_out])
        if phase.name == "threshold":
            return Update({"histogram": score_histogram(novelty(errors, message["screen/typical"]))})
        summaries = {
            "prototypes": members.T @ representations / members.sum(0)[:, None],
            "error_sums": (errors * members[held_out]).sum(0),
            "error_counts": members[held_out].sum(0),
        }
        return Update(count | summaries | grouped("fisher", fisher_sums(model, data)))

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        total, mean = partial(total_of, messages), partial(mean_of, messages, weight="count")
        if phase.name == "scale":
            centre = mean("mean")
            spreads = [one | {"spread": one["variance"] + (one["mean"] - centre) ** 2} for one in messages]
            deviation = mean_of(spreads, "spread", "count").sqrt()
            varies = deviation > 1e-6 * centre.abs()
            return state | {"model/mean": centre, "model/deviation": torch.where(varies, deviation, 1.0)}
        if phase.name == "threshold":
            return state | {"screen/threshold": histogram_quantile(total("histogram"), self.settings.quantile)}
        if phase.name == "summaries":
            merged = {name: total(name) / total("count") for name in messages[0] if name.startswith("fisher/")}
            merged["prototypes"] = torch.stack([message["prototypes"] for message in messages])
            merged["screen/typical"] = total("error_sums") / total("error_counts")
            return state | merged
        return state | {name: mean(name) for name in messages[0] if name != "count"}
