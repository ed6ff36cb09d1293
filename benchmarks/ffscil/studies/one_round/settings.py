"""The study's settings. benchmarks/experiments/studies/one_round.toml explains each."""

from typing import Annotated, Literal

from pydantic import Field

from ffscil.io import limits
from ffscil.settings import Clients, Count, Parts, Positive, Rounds, Section, Steps, Weight, Width

Method = Literal[
    "meta-gradient", "coefficients", "prompt-only", "random-basis", "pca-basis", "fedavg", "reptile", "oracle", "known"
]


class OneRoundSettings(Section):
    method: Method
    shift: Literal["label", "domain", "unequal"]
    shots: Count
    rank: Parts
    rounds: Rounds
    weighting: Literal["uniform", "trace", "determinant"]
    shift_weight: Weight
    bits: Literal[2, 4, 8, 32]
    clip: Weight
    noise: Weight

    clients: Clients
    clients_per_round: Clients
    queries: Count
    ridge: Positive
    rate: Positive
    prompt_width: Width
    local_steps: Steps
    local_rate: Positive
    exchanges: Rounds
    concentration: Positive
    test_episodes: Rounds
    per_class: Annotated[int, Field(ge=2, le=limits.COUNT)]
    text_encoder: str
    true_rank: Parts
    width: Width
    deviation: Positive
