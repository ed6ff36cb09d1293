"""The study's settings, and the cases that vary them: every method under every shift, and sweeps of our method."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ffscil.io import limits
from ffscil.settings import Clients, Count, Parts, Positive, Rounds, Section, Steps, Weight, Width
from ffscil.studies.study import Changes

Method = Literal[
    "meta-gradient", "coefficients", "prompt-only", "random-basis", "pca-basis", "fedavg", "reptile", "oracle", "known"
]
METHODS = {
    "prompt-only": "Prompt only",
    "random-basis": "Random basis",
    "pca-basis": "PCA basis",
    "reptile": "Reptile",
    "fedavg": "Multi-round FedAvg",
    "coefficients": "One-round, coefficients",
    "meta-gradient": "One-round, meta-gradient",
    "oracle": "Centralised oracle",
}
SHIFTS = {"label": "Label shift", "domain": "Domain shift", "unequal": "Unequal K"}
OURS = {"method": "meta-gradient"}
LAW_SHOTS, LAW_RANKS = (64, 128, 256, 512), (2, 4, 8)
CLIP = 0.3


class OneRoundSettings(Section):
    method: Method
    """The learner. A sweep runs all of them, and --methods chooses among them."""
    shift: Literal["label", "domain", "unequal"]
    """How the clients differ in the sweeps that name no shift: in labels, in domains, or also in their shots."""
    shots: Count
    """K, the number of labelled examples in an episode, over all classes."""
    rank: Parts
    """r, the number of columns of the basis B."""
    rounds: Rounds
    """The number of training rounds."""
    weighting: Literal["uniform", "trace", "determinant"]
    """How a client's weight follows from the posterior covariance of its coefficients."""
    shift_weight: Weight
    """The gamma of the shift-aware weights 1 / (1 + gamma D). With 0 they are off."""
    bits: Literal[2, 4, 8, 32]
    """The number of bits of each uploaded value."""
    clip: Weight
    """The largest norm of an upload. With 0, nothing is clipped."""
    noise: Weight
    """The expected norm of the noise on an upload, as a multiple of `clip`. It gives no privacy guarantee."""

    clients: Clients
    """The number of clients."""
    clients_per_round: Clients
    """The number of clients that are drawn in each round."""
    queries: Count
    """The number of queries in an episode."""
    ridge: Positive
    """The penalty lambda of the ridge regression."""
    rate: Positive
    """The learning rate of the server's Adam, which decays on a cosine schedule."""
    prompt_width: Width
    """The number of values in the shared prompt."""
    local_steps: Steps
    """The number of a client's gradient steps in FedAvg and Reptile."""
    local_rate: Positive
    """The clients' learning rate in FedAvg, whose gradients are clipped to norm 1."""
    exchanges: Rounds
    """The number of FedAvg's exchanges for each episode."""
    concentration: Positive
    """The concentration of the Dirichlet distribution of label shift, summed over the classes."""
    test_episodes: Rounds
    """The number of test episodes of each client."""
    per_class: Annotated[int, Field(ge=2, le=limits.COUNT)]
    """The number of examples of each class in the training pool."""
    text_encoder: str
    """The sentence encoder for CLINC150: a name on the Hugging Face hub, or a `transformers` folder."""
    true_rank: Parts
    """The rank of the true basis of the synthetic data."""
    width: Width
    """The number of features of the synthetic data."""
    deviation: Positive
    """The standard deviation sigma of the noise on the synthetic targets."""

    @model_validator(mode="after")
    def _noise_needs_clipping(self) -> Self:
        if self.noise and not self.clip:
            raise ValueError("noise is a multiple of clip, which is 0, so none would be added. Set clip too")
        return self


def comparisons() -> list[Changes]:
    return [{"method": method, "shift": shift} for shift in SHIFTS for method in METHODS]


def sweeps(settings: Mapping[str, Any]) -> dict[str, list[Changes]]:
    """List the cases of each sweep under its heading. The first case is the sweep's reference."""

    def scaled(key: str, factors: tuple[float, ...]) -> list[Changes]:
        return [{key: value} for value in dict.fromkeys(max(1, round(settings[key] * f)) for f in (1, *factors))]

    weightings = [{"weighting": name, "shift": "unequal"} for name in ("uniform", "trace", "determinant")]
    cases: dict[str, list[Changes]] = {
        "Shots K": scaled("shots", (0.25, 0.5, 2)),
        "Rank r": scaled("rank", (0.25, 0.5, 2)),
        "Rounds": scaled("rounds", (0.25, 0.5, 2)),
        "Weighting, under unequal K": [*weightings],
        "Quantisation": [{"bits": bits} for bits in (32, 8, 4, 2)],
        "Shift-aware weights, under domain shift": [{"shift_weight": g, "shift": "domain"} for g in (0.0, 1.0, 10.0)],
        "Clipping and noise": [{"clip": 0.0, "noise": 0.0}, *({"clip": CLIP, "noise": n} for n in (0.0, 1.0, 4.0))],
    }
    return {heading: [OURS | case for case in group] for heading, group in cases.items()}


def law() -> list[Changes]:
    """List the cases that test the paper's rate: with the true w_g and B, and K well above r."""
    return [{"method": "known", "shift": "label", "true_rank": r, "shots": k} for r in LAW_RANKS for k in LAW_SHOTS]
