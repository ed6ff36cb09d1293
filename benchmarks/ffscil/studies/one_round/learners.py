"""The one-round method and its baselines, as steps of the round loop, with the algebra and the channel they share.

With C outputs, w_g is (d, C) and a is (r, C), as in the paper's multi-class head. Regression has C = 1.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.adam import adam

from ffscil.maths import cosine, mean_of_vectors
from ffscil.method import Phase, Update
from ffscil.studies.run import rounds
from ffscil.tensors import Tensors

from .data import Episode, Population
from .settings import OneRoundSettings

TINY = 1e-12
SHARED = ("head", "basis", "prompt")


def prompted(state: Tensors, features: Tensor) -> Tensor:
    """Shift the features by the shared prompt: psi = phi + U p."""
    return features + state["fixed/lift"] @ state["prompt"]


def ridge_fit(design: Tensor, residuals: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Return a = (Z'Z + lambda I)^-1 Z'r, and that inverse."""
    inverse = torch.linalg.inv(design.T @ design + ridge * torch.eye(design.shape[1]))
    return inverse @ (design.T @ residuals), inverse


def adapt(state: Tensors, episode: Episode, ridge: float) -> tuple[Tensor, Tensor]:
    """Fit the coefficients and their posterior covariance, whose noise level comes from the support's residuals."""
    features = prompted(state, episode.support)
    design, residuals = features @ state["basis"], episode.support_targets - features @ state["head"]
    coefficients, inverse = ridge_fit(design, residuals, ridge)
    with torch.no_grad():
        freedom = len(design) - (len(inverse) - ridge * inverse.trace())
        # The prior's term keeps the level from zero where a few shots can be fitted exactly.
        unexplained = (residuals - design @ coefficients).square().sum() + ridge * coefficients.square().sum()
        covariance = (unexplained / freedom.clamp(min=1)).clamp(min=TINY) * inverse
    return coefficients, covariance


def predict(state: Tensors, coefficients: Tensor, features: Tensor) -> Tensor:
    """Compute the predictions (w_g + B a)' psi."""
    features = prompted(state, features)
    return features @ state["head"] + (features @ state["basis"]) @ coefficients


def square_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    return (predictions - targets).square().sum(1).mean() / 2


def certainty(covariance: Tensor, weighting: str) -> Tensor:
    """Give a client's weight omega: 1, 1 / tr(Sigma), or det(Sigma)^(-1/r)."""
    if weighting == "uniform" or not len(covariance):
        return torch.ones(())
    if weighting == "trace":
        return 1 / covariance.trace()
    return (-torch.linalg.slogdet(covariance).logabsdet / len(covariance)).exp()


def shift_discount(distance: Tensor, strength: float) -> Tensor:
    """Give the factor 1 / (1 + gamma D) for a client at the distance D."""
    return 1 / (1 + strength * distance)


def orthonormal(basis: Tensor) -> Tensor:
    """Orthonormalise a basis. Signs are kept, or the optimiser's moments would point the wrong way."""
    q, r = torch.linalg.qr(basis)
    return q * torch.where(r.diagonal() < 0, -1, 1)


def clipped_and_noised(vector: Tensor, clip: float, noise: float) -> Tensor:
    """Return clip(m; S) + N(0, tau^2 I), where tau makes the noise's expected norm `noise` times S."""
    if not clip:
        return vector
    clipped = vector * (clip / vector.norm().clamp(min=clip))
    return clipped + noise * clip / math.sqrt(len(vector)) * torch.randn_like(vector) if noise else clipped


def _shifts(bits: int) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8)


def quantised(vector: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Quantise to packed bytes and their scale. Rounding is random, so that it has no bias."""
    scale, top = vector.abs().max().clamp(min=1e-30), 2**bits - 1
    levels = ((vector / scale + 1) / 2 * top + torch.rand_like(vector)).floor().clamp(0, top).to(torch.uint8)
    padded = torch.nn.functional.pad(levels, (0, -len(levels) % (8 // bits))).view(-1, 8 // bits)
    return (padded << _shifts(bits)).sum(1).to(torch.uint8), scale


def dequantised(packed: Tensor, scale: Tensor, bits: int, length: int) -> Tensor:
    top = 2**bits - 1
    levels = ((packed[:, None] >> _shifts(bits)) & top).flatten()[:length]
    return (levels / top * 2 - 1) * scale


@dataclass(frozen=True)
class Learner:
    """The full meta-gradient of the query loss, through the ridge solution. The server takes an Adam step."""

    settings: OneRoundSettings
    population: Population
    learned: ClassVar[tuple[str, ...]] = SHARED

    def initial_basis(self) -> Tensor:
        return orthonormal(torch.randn(self.population.width, self.settings.rank))

    def initial_state(self) -> Tensors:
        width = self.population.width
        state = {
            "fixed/lift": orthonormal(torch.randn(width, min(width, self.settings.prompt_width))),
            "head": torch.zeros(width, self.population.outputs),
            "basis": self.initial_basis(),
        }
        state |= {
            "prompt": torch.zeros(state["fixed/lift"].shape[1]),
            "fixed/reference": self.population.public.mean(0),
        }
        size = sum(state[name].numel() for name in self.learned)
        return state | {"adam/first": torch.zeros(size), "adam/second": torch.zeros(size)}

    def phases(self) -> list[Phase]:
        return rounds(self.settings.rounds)

    def broadcast(self, state: Tensors, phase: Phase) -> Tensors:
        # What never changes goes in a group, which each client downloads once.
        message = {name if name in self.learned else f"fixed/{name}": state[name] for name in SHARED}
        if self.settings.shift_weight:
            message["fixed/reference"] = state["fixed/reference"]
        return message | {"fixed/lift": state["fixed/lift"]}

    def client_update(self, message: Tensors, private: Tensors, data: list[Episode], phase: Phase) -> Update:
        settings = self.settings
        state = message | {name: message[f"fixed/{name}"] for name in SHARED if name not in self.learned}
        vectors, weights, losses = zip(*(self._weighted(state, episode, phase) for episode in data), strict=True)
        weight = torch.stack(weights)
        vector = clipped_and_noised(mean_of_vectors(vectors, weight), settings.clip, settings.noise)
        upload = {"weight": weight.sum()}
        if settings.bits == 32:
            upload["vector"] = vector
        else:
            upload["vector"], upload["scale"] = quantised(vector, settings.bits)
        return Update(upload, losses={"loss": float(torch.stack(losses).mean())})

    def _weighted(self, state: Tensors, episode: Episode, phase: Phase) -> tuple[Tensor, Tensor, Tensor]:
        vector, covariance, loss = self.summary(state, episode, phase)
        weight = certainty(covariance, self.settings.weighting)
        if self.settings.shift_weight:
            distance = (episode.support.mean(0) - state["fixed/reference"]).norm()
            weight = weight * shift_discount(distance, self.settings.shift_weight)
        return vector, weight, loss.detach()

    def _query_loss(self, state: Tensors, episode: Episode) -> tuple[Tensor, Tensor]:
        coefficients, covariance = adapt(state, episode, self.settings.ridge)
        return square_loss(predict(state, coefficients, episode.query), episode.query_targets), covariance

    def summary(self, state: Tensors, episode: Episode, phase: Phase) -> tuple[Tensor, Tensor, Tensor]:
        """Return the vector to upload, the coefficients' covariance, and a loss to log."""
        learned = {name: state[name].detach().requires_grad_() for name in self.learned}
        loss, covariance = self._query_loss(state | learned, episode)
        return torch.cat([one.flatten() for one in torch.autograd.grad(loss, [*learned.values()])]), covariance, loss

    def upload_length(self, state: Tensors) -> int:
        return len(state["adam/first"])

    def aggregate(self, state: Tensors, messages: list[Tensors], phase: Phase) -> Tensors:
        vectors = [
            dequantised(m["vector"], m["scale"], self.settings.bits, self.upload_length(state))
            if "scale" in m
            else m["vector"]
            for m in messages
        ]
        weights = torch.stack([message["weight"] for message in messages])
        return self.stepped(state, mean_of_vectors(vectors, weights), phase)

    def decay(self, phase: Phase) -> float:
        return cosine(phase.round, phase.task.rounds)

    def stepped(self, state: Tensors, mean: Tensor, phase: Phase) -> Tensors:
        change, first, second = torch.zeros_like(mean), state["adam/first"].clone(), state["adam/second"].clone()
        adam(
            [change], [mean], [first], [second], [], [torch.tensor(float(phase.round), device="cpu")],
            amsgrad=False, beta1=0.9, beta2=0.999, lr=self.settings.rate * self.decay(phase), weight_decay=0.0,
            eps=1e-8, maximize=False,
        )  # fmt: skip
        return self.moved(state, change) | {"adam/first": first, "adam/second": second}

    def moved(self, state: Tensors, change: Tensor) -> Tensors:
        parts = change.split([state[name].numel() for name in self.learned])
        state = state | {
            name: state[name] + part.view_as(state[name]) for name, part in zip(self.learned, parts, strict=True)
        }
        return state | {"basis": orthonormal(state["basis"])} if "basis" in self.learned else state

    def personalised(self, state: Tensors, episode: Episode) -> Tensor:
        """Predict the queries, from the support alone."""
        return predict(state, adapt(state, episode, self.settings.ridge)[0], episode.query)


class Coefficients(Learner):
    """The paper's upload of (a, omega). It names a point of w_g + span(B), so only w_g can move, and only along B."""

    learned = ("head",)

    def summary(self, state: Tensors, episode: Episode, phase: Phase) -> tuple[Tensor, Tensor, Tensor]:
        coefficients, covariance = adapt(state, episode, self.settings.ridge)
        loss = square_loss(predict(state, coefficients, episode.query), episode.query_targets)
        return coefficients.flatten(), covariance, loss

    def upload_length(self, state: Tensors) -> int:
        return state["basis"].shape[1] * state["head"].shape[1]

    def stepped(self, state: Tensors, mean: Tensor, phase: Phase) -> Tensors:
        step = state["basis"] @ mean.view(state["basis"].shape[1], -1)
        return state | {"head": state["head"] + self.decay(phase) * step}


class RandomBasis(Learner):
    learned: ClassVar[tuple[str, ...]] = ("head", "prompt")


class PcaBasis(RandomBasis):
    def initial_basis(self) -> Tensor:
        # Not centred: the mean's direction is what lets a client shift its class priors.
        public = self.population.public
        return torch.linalg.eigh(public.T @ public).eigenvectors[:, -self.settings.rank :].contiguous()


class PromptOnly(RandomBasis):
    def initial_basis(self) -> Tensor:
        return torch.zeros(self.population.width, 0)


class FedAvg(Learner):
    """Several exchanges for each episode, each with local, clipped SGD steps on all shared parameters."""

    def phases(self) -> list[Phase]:
        exchanges = [rounds(self.settings.rounds, f"exchange {number}") for number in range(self.settings.exchanges)]
        return [phase for of_round in zip(*exchanges, strict=True) for phase in of_round]

    def summary(self, state: Tensors, episode: Episode, phase: Phase) -> tuple[Tensor, Tensor, Tensor]:
        learned = {name: state[name].clone().requires_grad_() for name in SHARED}
        optimiser = torch.optim.SGD(learned.values(), self.settings.local_rate * self.decay(phase))
        for _ in range(self.settings.local_steps):
            loss, covariance = self._query_loss(state | learned, episode)
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(learned.values(), 1.0)
            optimiser.step()
        return torch.cat([(learned[name].detach() - state[name]).flatten() for name in SHARED]), covariance, loss

    def stepped(self, state: Tensors, mean: Tensor, phase: Phase) -> Tensors:
        return self.moved(state, mean)


class Reptile(PromptOnly):
    """Gradient steps on the whole head, from a shared start that moves towards the clients' ends."""

    learned = ("head",)

    def _descended(self, state: Tensors, features: Tensor, targets: Tensor) -> Tensor:
        head, features = state["head"], prompted(state, features)
        rate = 1 / torch.linalg.eigvalsh(features @ features.T)[-1].clamp(min=1e-12)  # half the largest stable one
        for _ in range(self.settings.local_steps):
            head = head - rate * (features.T @ (features @ head - targets))
        return head

    def summary(self, state: Tensors, episode: Episode, phase: Phase) -> tuple[Tensor, Tensor, Tensor]:
        features = torch.cat([episode.support, episode.query])
        targets = torch.cat([episode.support_targets, episode.query_targets])
        change = state["head"] - self._descended(state, features, targets)
        return change.flatten(), torch.zeros(0, 0), square_loss(prompted(state, features) @ state["head"], targets)

    def personalised(self, state: Tensors, episode: Episode) -> Tensor:
        return prompted(state, episode.query) @ self._descended(state, episode.support, episode.support_targets)


class Known(Learner):
    """The true w_g and B of the synthetic data, under which the paper states its rate."""

    def initial_state(self) -> Tensors:
        return super().initial_state() | self.population.truth

    def phases(self) -> list[Phase]:
        return []


# The oracle is the meta-gradient with one client that holds everybody's episodes.
LEARNERS: dict[str, type[Learner]] = {
    "meta-gradient": Learner,
    "coefficients": Coefficients,
    "prompt-only": PromptOnly,
    "random-basis": RandomBasis,
    "pca-basis": PcaBasis,
    "fedavg": FedAvg,
    "reptile": Reptile,
    "oracle": Learner,
    "known": Known,
}
